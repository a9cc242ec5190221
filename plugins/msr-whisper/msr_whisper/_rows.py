"""The caches of the windows being read, a row for each, and the two ways to run the model on them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from msr_framework.modeling import capture_graph
from msr_vad.transcriber import WINDOW_FRAMES
from msr_whisper._decoder import Choice
from msr_whisper._encoder import Thinned, log_mel
from msr_whisper._heard import Heard, HeardFloats, HeardRounded
from msr_whisper._layers import attend, causal_bias
from msr_whisper._model import Model

Scores = NDArray[np.float32]

_NO_SCORES: Scores = np.zeros(0, np.float32)


class Feed(NamedTuple):
    """Tokens for one row, from `position` on. With no `choice`, the answer is not read."""

    row: int
    tokens: Sequence[int]
    position: int
    choice: Choice | None


class Answer(NamedTuple):
    """For `Choice.ALL`, the `scores` of all tokens; for another choice, the `token` and its own score."""

    token: int
    log_probability: float
    scores: Scores


class Rows(Protocol):
    def encode(self, row: int, power: Tensor, thinned: Thinned | None = None) -> Iterator[int]:
        """Puts a window into a row, in pieces. Each gives its cost, in positions taken through a layer.

        `thinned` is given only for a model that `thins`.
        """

    def decode(self, feeds: Sequence[Feed]) -> list[Answer]: ...

    def heard(self, row: int) -> Heard: ...


def _cache(model: Model, rows: int, length: int) -> Tensor:
    """`[layers, keys and values, rows, heads, length, width]`"""
    shape = model.shape
    heads = shape.decoder_attention_heads
    size = (shape.decoder_layers, 2, rows, heads, length, shape.d_model // heads)
    return torch.empty(size, dtype=model.dtype, device=model.device)


def _answer(feed: Feed, best: list[float], scores: Tensor, index: int) -> Answer:
    if feed.choice is Choice.ALL:
        return Answer(0, 0.0, scores[index].to("cpu", copy=True).numpy())
    return Answer(int(best[0]), best[1], _NO_SCORES)


class EagerRows:
    """For a CPU: only the rows in use are computed, and each attends to no more than its own length."""

    def __init__(self, model: Model, count: int) -> None:
        self._model = model
        self._own = _cache(model, count, model.shape.max_target_positions)
        # Views are made once, since making one costs as much as a small product.
        self._own_views = [list(self._own[:, :, row]) for row in range(count)]
        self._heard: dict[int, Heard] = {}

    def encode(self, row: int, power: Tensor, thinned: Thinned | None = None) -> Iterator[int]:
        model, shape = self._model, self._model.shape
        mel = log_mel(power).to(model.device, model.dtype)
        if model.rounds:
            heard = self._heard[row] = HeardRounded(model.encoder, shape.decoder_attention_heads, thinned)
            return heard.encode(mel, shape.decoder_layers)
        out = _cache(model, 1, len(thinned.positions) if thinned else shape.max_source_positions)[:, :, 0]
        self._heard[row] = HeardFloats(out, thinned.bias if thinned else None)
        return model.encoder.encode(mel, out, thinned)

    def heard(self, row: int) -> Heard:
        return self._heard[row]

    def decode(self, feeds: Sequence[Feed]) -> list[Answer]:
        decoder, heads = self._model.decoder, self._model.shape.decoder_attention_heads
        sizes = [len(feed.tokens) for feed in feeds]
        total = sum(sizes)
        masks = [causal_bias(n, f.position + n) if n > 1 else None for f, n in zip(feeds, sizes, strict=True)]

        heard = [self._heard[feed.row] for feed in feeds]

        def joined(results: list[Tensor], dimension: int) -> Tensor:
            return torch.cat(results, dimension) if len(results) > 1 else results[0]

        def own(layer: int, qkv: Tensor) -> Tensor:
            results, by_feed = (
                [],
                qkv.view(total, 3, heads, -1).permute(1, 2, 0, 3).split_with_sizes(sizes, 2),
            )
            for feed, new, size, mask in zip(feeds, by_feed, sizes, masks, strict=True):
                cache = self._own_views[feed.row][layer].narrow(2, 0, feed.position + size)
                cache.narrow(2, feed.position, size).copy_(new[1:])
                results.append(attend(new[:1], cache[:1], cache[1:], mask))
            return joined(results, 2).transpose(1, 2).reshape(total, -1)

        def cross(layer: int, queries: Tensor) -> Tensor:
            pairs = zip(heard, queries.split_with_sizes(sizes), strict=True)
            return joined([window.attend(layer, its, window.bias) for window, its in pairs], 0)

        inputs = [(token, at) for feed in feeds for at, token in enumerate(feed.tokens, feed.position)]
        tokens, positions = torch.tensor(inputs).T
        x = decoder.advance(tokens, positions, own, cross)
        if all(feed.choice is None for feed in feeds):
            return [Answer(0, 0.0, _NO_SCORES)] * len(feeds)
        scores = decoder.scores(
            x[[end - 1 for end in itertools.accumulate(sizes)]] if total > len(feeds) else x
        )
        best = decoder.choose(scores, torch.tensor([feed.choice or 0 for feed in feeds])).tolist()
        return [_answer(feed, best[index], scores, index) for index, feed in enumerate(feeds)]


class StaticRows:
    """For a GPU: every row is computed at every step, so one graph serves all, whichever are in use."""

    def __init__(self, model: Model, count: int) -> None:
        shape, device = model.shape, model.device
        self._model = model
        self._own = _cache(model, count, shape.max_target_positions).zero_()
        self._cross = _cache(model, count, shape.max_source_positions).zero_()
        self._encoded = _cache(model, 1, shape.max_source_positions)[:, :, 0]
        self._mel = torch.zeros(shape.num_mel_bins, WINDOW_FRAMES, dtype=model.dtype, device=device)
        # A row that sits a step out writes to the last position, which no window reaches.
        self._idle = [(0, shape.max_target_positions - 1, 0)] * count
        self._inputs = torch.tensor(self._idle, device=device)
        self._outputs = torch.zeros(count, 2, device=device)
        self._scores = torch.zeros(count, shape.vocab_size, device=device)
        self._rows = torch.arange(count, device=device)
        self._steps = torch.arange(shape.max_target_positions, device=device)
        self._encode: Callable[[], None] = self._run_encoder
        self._decode: Callable[[], None] = self._run_decoder

    def capture(self) -> None:
        self._encode = capture_graph(self._run_encoder)
        self._decode = capture_graph(self._run_decoder)

    def encode(self, row: int, power: Tensor, thinned: Thinned | None = None) -> Iterator[int]:
        self._mel.copy_(log_mel(power).to(self._mel.dtype))
        self._encode()
        self._cross[:, :, row] = self._encoded
        # A mask does not hide a NaN that the row's last window may have left.
        self._own[:, :, row].zero_()
        yield self._model.shape.max_source_positions

    def heard(self, row: int) -> Heard:
        return HeardFloats(self._cross[:, :, row], None)

    def decode(self, feeds: Sequence[Feed]) -> list[Answer]:
        # The graph takes one token a row. Counting back puts the last of every feed in the last run.
        for left in range(max(len(feed.tokens) for feed in feeds), 0, -1):
            inputs = self._idle.copy()
            for feed in feeds:
                if (at := len(feed.tokens) - left) >= 0:
                    inputs[feed.row] = (feed.tokens[at], feed.position + at, feed.choice or 0)
            self._inputs.copy_(torch.tensor(inputs))
            self._decode()
        best = self._outputs.tolist()
        return [_answer(feed, best[feed.row], self._scores, feed.row) for feed in feeds]

    def _run_encoder(self) -> None:
        for _ in self._model.encoder.encode(self._mel, self._encoded):
            pass

    def _run_decoder(self) -> None:
        count, heads = len(self._rows), self._model.shape.decoder_attention_heads
        tokens, positions, choices = self._inputs.T
        mask = torch.where(self._steps <= positions[:, None, None, None], 0.0, -torch.inf).to(self._own.dtype)

        def own(layer: int, qkv: Tensor) -> Tensor:
            new, cache = qkv.view(count, 3, heads, -1), self._own[layer]
            cache[:, self._rows, :, positions] = new[:, 1:]
            return attend(new[:, 0, :, None], cache[0], cache[1], mask).reshape(count, -1)

        def cross(layer: int, queries: Tensor) -> Tensor:
            keys, values = self._cross[layer]
            return attend(queries.view(count, heads, 1, -1), keys, values).reshape(count, -1)

        decoder = self._model.decoder
        self._scores.copy_(decoder.scores(decoder.advance(tokens, positions, own, cross)))
        self._outputs.copy_(decoder.choose(self._scores, choices))
