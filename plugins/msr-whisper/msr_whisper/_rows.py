"""The caches of the windows being read, a row for each, and the two ways to run the model on them."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from msr_framework.modeling import capture_graph
from msr_whisper._decoder import Choice
from msr_whisper._encoder import Thinned
from msr_whisper._features import WINDOW_FRAMES, log_mel
from msr_whisper._layers import attend
from msr_whisper._model import Model


class Feed(NamedTuple):
    """One token for one row. With no `choice` the next token is known, and the answer is not read."""

    row: int
    token: int
    position: int
    choice: Choice | None


class Answer(NamedTuple):
    token: int
    log_probability: float
    log_no_speech: float


class Rows(Protocol):
    def encode(self, row: int, power: Tensor, thinned: Thinned | None = None) -> Iterator[int]:
        """Puts a window into a row, in pieces. Each gives its cost, in positions taken through a layer.

        `thinned` is given only for a model that `thins`.
        """

    def decode(self, feeds: Sequence[Feed]) -> list[Answer]: ...


def _cache(model: Model, rows: int, length: int) -> Tensor:
    """`[layers, keys and values, rows, heads, length, width]`"""
    shape = model.shape
    heads = shape.decoder_attention_heads
    size = (shape.decoder_layers, 2, rows, heads, length, shape.d_model // heads)
    return torch.empty(size, dtype=model.dtype, device=model.device)


def _answers(table: Tensor) -> list[Answer]:
    return [Answer(int(token), best, no_speech) for token, best, no_speech in table.tolist()]


class EagerRows:
    """For a CPU: only the rows in use are computed, and each attends to no more than its own length."""

    def __init__(self, model: Model, count: int) -> None:
        self._model = model
        self._own = _cache(model, count, model.shape.max_target_positions)
        self._cross = _cache(model, count, model.shape.max_source_positions)
        # Views are made once, since making one costs as much as a small product.
        self._own_views = [list(self._own[:, :, row]) for row in range(count)]
        self._heard: dict[int, list[tuple[Tensor, Tensor, Tensor | None]]] = {}

    def encode(self, row: int, power: Tensor, thinned: Thinned | None = None) -> Iterator[int]:
        model, total = self._model, self._model.shape.max_source_positions
        count, bias = (len(thinned.positions), thinned.bias) if thinned else (total, None)
        out = self._cross[:, :, row, :, :count]
        self._heard[row] = [(keys[None], values[None], bias) for keys, values in out]
        return model.encoder.encode(log_mel(power).to(model.device, model.dtype), out, thinned)

    def decode(self, feeds: Sequence[Feed]) -> list[Answer]:
        heads, device = self._model.shape.decoder_attention_heads, self._model.device

        def own(layer: int, qkv: Tensor) -> Tensor:
            results = []
            for feed, new in zip(feeds, qkv.view(len(feeds), 3, heads, 1, -1), strict=True):
                cache = self._own_views[feed.row][layer].narrow(2, 0, feed.position + 1)
                cache.narrow(2, feed.position, 1).copy_(new[1:])
                results.append(attend(new[:1], cache[:1], cache[1:]))
            return torch.cat(results).view(len(feeds), -1)

        def cross(layer: int, queries: Tensor) -> Tensor:
            results = [
                attend(query, *self._heard[feed.row][layer])
                for feed, query in zip(feeds, queries.view(len(feeds), 1, heads, 1, -1), strict=True)
            ]
            return torch.cat(results).view(len(feeds), -1)

        inputs = [(feed.token, feed.position, feed.choice or 0) for feed in feeds]
        tokens, positions, choices = torch.tensor(inputs, device=device).T
        x = self._model.decoder.advance(tokens, positions, own, cross)
        if all(feed.choice is None for feed in feeds):
            return [Answer(0, 0.0, 0.0)] * len(feeds)
        return _answers(self._model.decoder.choose(x, choices))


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
        self._outputs = torch.zeros(count, 3, device=device)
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

    def decode(self, feeds: Sequence[Feed]) -> list[Answer]:
        inputs = self._idle.copy()
        for feed in feeds:
            inputs[feed.row] = (feed.token, feed.position, feed.choice or 0)
        self._inputs.copy_(torch.tensor(inputs))
        self._decode()
        answers = _answers(self._outputs)
        return [answers[feed.row] for feed in feeds]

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
        self._outputs.copy_(decoder.choose(decoder.advance(tokens, positions, own, cross), choices))
