"""The backend for bf16 on a GPU: fills in each pass's inputs and replays its graph."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from msr_llm._backend import Feed
from msr_llm._config import Sampling
from msr_llm._cuda._attention import TILE, cut_tiles
from msr_llm._cuda._forward import Forward
from msr_llm._cuda._graphs import Graphs, sizes_up_to
from msr_llm._cuda._mirror import Mirror
from msr_llm._cuda._norm import GIVEN, SAMPLED
from msr_llm._model._llama import LlamaModel
from msr_llm._sampler import allows_only


class _Request(NamedTuple):
    prompt: Sequence[int]
    sampling: Sampling
    eos: frozenset[int]
    constrained: bool


class CudaBackend:
    """The device runs one token ahead of the host, so that it never waits for Python.

    Before a step hands over a row's token, it starts the pass that reads that token where it was drawn. The
    row's next feed then only collects the result. If the reply ends instead, that pass wrote one position
    past what the row is known to hold, which does no harm.

    A constrained row takes part in that pass too, so its mask is computed while the device works. Only its
    draw waits for the feed that brings the mask.
    """

    max_feed_tokens, prompt_tokens_per_step = 1024, 2048
    # A prompt's values do not depend on where it is cut, but decoding sums in another order.
    reuse_multiple = 16

    def __init__(self, model: LlamaModel, max_seq: int, max_batch: int) -> None:
        device, self._vocab, self._max_seq = model.embedding.device, model.stack.shape.vocab, max_seq
        most = max(
            min(
                self.prompt_tokens_per_step + self.max_feed_tokens,
                max_batch * min(self.max_feed_tokens, self._max_seq),
            ),
            max_batch,
        )
        self._max_batch = max_batch
        self._forward = Forward(model, max_seq, max_batch, most)
        self._sampler = self._forward.sampler
        self._prompt_ends, self._reply_ends = [0] * max_batch, [0] * max_batch
        self._requests: dict[int, _Request] = {}
        self._drawn = torch.cuda.Event()

        # Rows, positions and tokens; the rows and places of the prompts that end; tiles for attention.
        self._decoding = _inputs(3, max_batch, device)
        self._reading = _inputs(3, most, device)
        self._answering = _inputs(2, max_batch, device)
        self._tiles = Mirror((most // TILE + max_batch, 4), torch.int32, device)
        self._decoding.host[2] = SAMPLED.value
        # The constrained rows that draw, whether each must end, and their masks.
        self._masking = _inputs(2, max_batch, device)
        self._masks = Mirror((max_batch, -(-self._vocab // 32)), torch.int32, device)

        batches = sizes_up_to(max_batch, 1, 32)
        self._decode = Graphs(lambda n: self._forward.decode(*self._decoding.device[:, :n]), batches)
        self._answer = Graphs(lambda n: self._forward.answer(*self._answering.device[:, :n]), batches)
        self._draw_kept = Graphs(self._run_draw_kept, batches)
        self._read = Graphs(self._run_read, sizes_up_to(most, 32, 256))

    def embed(self, tokens: Sequence[int]) -> Tensor:
        """On the host, because a prompt's worth of device memory for each image would grow after load."""
        pieces = []
        for piece in torch.tensor(tokens, dtype=torch.int32).split(len(self._forward.stack.stream)):
            ids = self._reading.device[2, : len(piece)].copy_(piece)
            # No token is negative, so the tokens can stand in for their rows.
            pieces.append(self._forward.embed(ids, ids).to("cpu", copy=True))
        return torch.cat(pieces)

    def begin(
        self,
        row: int,
        prompt: Sequence[int],
        sampling: Sampling,
        eos: frozenset[int],
        constrained: bool = False,
    ) -> None:
        self._requests[row] = _Request(prompt, sampling, eos, constrained)
        self._prompt_ends[row] = len(prompt)
        self._reply_ends[row] = min(len(prompt) + sampling.max_tokens, self._max_seq)

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        self._forward.stack.cache.copy_prefix(source, target, length)

    def step(self, feeds: Sequence[Feed]) -> list[int]:
        if pieces := [feed for feed in feeds if feed.start < self._prompt_ends[feed.row]]:
            self._read_pieces(pieces)
            self._draw_first_tokens(pieces)
        if constrained := [feed for feed in feeds if feed.sample and self._requests[feed.row].constrained]:
            self._draw_constrained(constrained)
        drawn = {feed.row: feed.start + len(feed.tokens) for feed in feeds if feed.sample}
        if ahead := {
            row: position for row, position in drawn.items() if position + 1 < self._reply_ends[row]
        }:
            _send(self._decoding, ahead)
        # Every copy comes before the event, so the host's buffers are free again when the step returns.
        self._sampler.tokens.fetch()
        self._drawn.record()
        if ahead:
            self._decode(len(ahead))
        self._drawn.synchronize()
        tokens = self._sampler.tokens.host.tolist()
        return [tokens[row] for row in drawn]

    def close(self) -> None:
        # A pass may still be running on the memory that is about to be freed.
        torch.cuda.current_stream().synchronize()
        del self._decode, self._answer, self._draw_kept, self._read

    def _run_read(self, count: int) -> None:
        rows, positions, tokens = self._reading.device[:, :count]
        self._forward.read(rows, positions, tokens, self._tiles.device[: count // TILE + self._max_batch])

    def _run_draw_kept(self, count: int) -> None:
        rows, must_end = self._masking.device[:, :count]
        self._sampler.draw_kept(rows, must_end, self._masks.device)

    def _read_pieces(self, feeds: Sequence[Feed]) -> None:
        rows, positions, tokens = self._reading.host
        rows[:] = -1
        tiles, first = [], 0
        for feed in feeds:
            length = len(feed.tokens)
            own = slice(first, first + length)
            tokens[own] = feed.tokens if feed.embeds is None else GIVEN.value
            rows[own], positions[own] = feed.row, np.arange(feed.start, feed.start + length)
            if feed.embeds is not None:
                self._forward.stack.stream[own] = feed.embeds.float()
            tiles += cut_tiles(first, feed.row, feed.start, length)
            first += length
        self._tiles.host[:] = 0
        self._tiles.host[: len(tiles)] = tiles
        self._reading.send()
        self._tiles.send()
        self._read(first)

    def _draw_first_tokens(self, feeds: Sequence[Feed]) -> None:
        """Samplers are set up only here, while the device is busy reading their prompts."""
        ends = itertools.accumulate(len(feed.tokens) for feed in feeds)
        if last := {feed.row: end - 1 for feed, end in zip(feeds, ends, strict=True) if feed.sample}:
            for row in last:
                self._sampler.begin(row, *self._requests[row])
            _send(self._answering, last)
            self._answer(len(last))

    def _draw_constrained(self, feeds: Sequence[Feed]) -> None:
        must_end = {}
        for line, feed in enumerate(feeds):
            prompt, sampling, eos, _ = self._requests[feed.row]
            self._masks.host[line] = -1 if feed.allowed is None else feed.allowed
            too_early = feed.start + len(feed.tokens) - len(prompt) < sampling.min_tokens
            must_end[feed.row] = too_early and allows_only(self._masks.host[line], eos, self._vocab)
        self._masks.send(slice(len(feeds)))
        _send(self._masking, must_end)
        self._draw_kept(len(feeds))


def _send(inputs: Mirror, values: Mapping[int, int]) -> None:
    """Rows and a value for each, as a pass's first two lines."""
    inputs.host[0] = -1
    inputs.host[0, : len(values)], inputs.host[1, : len(values)] = list(values), list(values.values())
    inputs.send()


def _inputs(lines: int, count: int, device: torch.device) -> Mirror:
    """Lines of a pass's inputs, the first of which holds rows: all padding at first."""
    # Triton compiles a kernel again for each alignment of its arguments, so every line starts alike.
    inputs = Mirror((lines, -(-count // 4) * 4), torch.int32, device)
    inputs.host[0] = -1
    inputs.send()
    return inputs
