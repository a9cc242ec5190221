"""The language model's passes. Each fills in its inputs and replays its graph, and does not wait.

A pass's inputs are lines of int32, the first of which holds its tokens' rows. A negative row is padding. They
are copied in stream order, so a pass may be used again only once the stream has passed that copy.
"""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from msr_kernels.cuda.attention import TILE, cut_tiles
from msr_kernels.cuda.convolution import Runs
from msr_kernels.cuda.graphs import Graphs, sizes_up_to
from msr_kernels.cuda.mirror import Mirror
from msr_kernels.cuda.norm import GIVEN, SAMPLED
from msr_llm._engine.backend import Feed
from msr_llm._engine.cuda.opaque import OpaqueModel
from msr_llm._engine.cuda.sampling import DeviceSampler, likeliest
from msr_llm._engine.cuda.stack import Beside, FusedModel

MAX_SCORED = 32
# Of a pass's inputs: where the lines of its `Runs` start.
_RUNS = -len(Runs._fields)

Entry = tuple[int, int, int, int, int]
"""A token to be scored: its row, its position, itself, and the slots for the states before and after it."""


class Extras(NamedTuple):
    """What a model may need beside tokens. `Feed` says what the first three mean."""

    axes: int = 0
    levels: int = 1
    tap: int | None = None
    mlps_in_torch: bool = False
    """Their rounding depends on a pass's size, so all passes that decode or score have the same."""
    slots: Callable[[int, int, int], list[int]] | None = None
    """`Pages.slots`, if it keeps states."""


class Passes:
    def __init__(
        self,
        model: FusedModel | OpaqueModel,
        vocab: int,
        rows: int,
        max_read: int,
        has_draft: bool,
        extras: Extras,
    ) -> None:
        device, lines, hidden = model.states.device, max(rows, MAX_SCORED), model.states.shape[1]
        self._model, self._rows, self._extras = model, rows, extras
        self.sampler = DeviceSampler(lines, vocab, device)
        self.logits = torch.zeros(lines, vocab, dtype=torch.float32, device=device)
        self._picked = model.states.new_zeros(rows, hidden)
        self._shifts = np.zeros(rows, np.int32)
        self._positions = Mirror((max_read, extras.axes), torch.int32, device) if extras.axes else None
        self._levels = model.states.new_zeros(max_read, extras.levels - 1, hidden)
        self._tapped = model.states.new_zeros(0 if extras.tap is None else max_read, hidden)

        # Rows, places, tokens, rotary positions and runs.
        self._decoding, self._scoring = (_inputs(4 - _RUNS, lines, device) for _ in range(2))
        # Rows, places, tokens or GIVEN, tokens, the last places that they may see, and runs.
        self._reading = _inputs(5 - _RUNS, max_read, device)
        self._decoding.host[2] = SAMPLED.value
        self._tiles = Mirror((max_read // TILE + rows, 4), torch.int32, device)
        self._answering, self._masking = _inputs(2, rows, device), _inputs(2, rows, device)
        self._drawing = _inputs(1, MAX_SCORED, device)
        self._best = Mirror((MAX_SCORED, 2), torch.float32, device)
        self.masks = Mirror((rows, -(-vocab // 32)), torch.int32, device)

        batches, few = sizes_up_to(rows, 1, 32), sizes_up_to(MAX_SCORED, 2, 32)
        # A draft's guesses must fit one pass.
        alike = [lines if has_draft else rows] if extras.mlps_in_torch else None
        self.most_scored = min(alike[0], MAX_SCORED) if alike else MAX_SCORED
        graphs, reads = partial(Graphs, pool=torch.cuda.graph_pool_handle()), sizes_up_to(max_read, 32, 256)
        # Only their `step` is sure to fit a graph.
        eager = extras.mlps_in_torch
        self._graphs: dict[str, Callable[[int], object]] = {
            "read": self._run_read if eager else graphs(self._run_read, reads),
            "decode": graphs(self._run_decode, alike or batches),
            "answer": graphs(self._run_answer, batches),
            "score": graphs(self._run_score, alike or few),
            "draw": graphs(lambda n: self.sampler(self.logits[:n], self._drawing.device[0, :n]), few),
            "draw_kept": graphs(self._run_draw_kept, batches),
        }
        if has_draft:
            self._graphs["likeliest"] = graphs(lambda n: likeliest(self.logits[:n], self._best.device), few)
        if eager:
            # So that no request waits for its kernels to be compiled.
            for size in reads:
                self._run_read(size)

    def embed(self, tokens: Sequence[int]) -> Tensor:
        """On the host, because a prompt's worth of device memory for each image would grow after load."""
        pieces, line = [], self._reading.device[2, : len(self._model.stream)]
        for piece in torch.tensor(tokens, dtype=torch.int32).split(len(line)):
            ids = line[: len(piece)].copy_(piece)
            # No token is negative, so the tokens can stand in for their rows.
            self._embed(ids, ids)
            pieces.append(self._model.stream[: len(ids)].to("cpu", torch.float32))
        return torch.cat(pieces)

    def read(self, feeds: Sequence[Feed]) -> None:
        """Pieces of prompts, end to end."""
        rows, places, tokens, named, ahead, lengths, sources, targets = self._reading.host
        rows[:], lengths[:] = -1, 0
        if self._extras.levels > 1:
            self._levels.zero_()
        tiles, spans, first = [], [], 0
        for feed in feeds:
            length = len(feed.tokens)
            spans.append(own := slice(first, first + length))
            named[own] = feed.tokens
            tokens[own] = named[own] if feed.embeds is None else GIVEN.value
            rows[own], places[own] = feed.row, np.arange(feed.start, feed.start + length)
            ahead[own] = places[own.stop - 1] if feed.together else places[own]
            if self._extras.slots is not None:
                lengths[first] = length
                sources[first], targets[first] = self._extras.slots(feed.row, feed.start, length)
            if feed.embeds is not None:
                self._give(own, feed.embeds)
            if self._positions is not None:
                self._shifts[feed.row] = feed.shift
                given = places[own] + feed.shift if feed.positions is None else feed.positions.numpy()
                self._positions.host[own] = given.reshape(length, -1)
            tiles += cut_tiles(first, feed.row, feed.start, length)
            first += length
        self._tiles.host[:] = 0
        self._tiles.host[: len(tiles)] = tiles
        self._reading.send()
        self._tiles.send()
        if self._positions is not None:
            self._positions.send()
        self._graphs["read"](first)
        for feed, own in zip(feeds, spans, strict=True):
            if feed.states is not None:
                feed.states.copy_(self._tapped[own])

    def answer(self, places: Mapping[int, int]) -> None:
        """After `read`, draws for each row the token that follows its place in that pass."""
        _send(self._answering, places, places.values())
        self._graphs["answer"](len(places))

    def plan_decode(self, positions: Mapping[int, int]) -> None:
        if (slots := self._extras.slots) is not None:
            pairs = [slots(row, position, 1) for row, position in positions.items()]
            _note_runs(self._decoding, positions, *zip(*pairs, strict=True))
        self._plan(self._decoding, positions, positions.values())

    def decode(self, count: int) -> None:
        """Each planned row reads the token that it drew last, and draws the next."""
        self._graphs["decode"](count)

    def score(self, entries: Sequence[Entry]) -> None:
        """A line of `logits` for each, with the bits that `decode` would give."""
        rows, places, tokens, sources, targets = zip(*entries, strict=True)
        if self._extras.slots is not None:
            _note_runs(self._scoring, rows, sources, targets)
        self._plan(self._scoring, rows, places, tokens)
        self._graphs["score"](len(entries))

    def draw(self, rows: Sequence[int]) -> None:
        """After `score`, draws from each line for its row."""
        _send(self._drawing, rows)
        self._graphs["draw"](len(rows))

    def likeliest(self, count: int) -> list[tuple[int, float]]:
        """After `score`, each line's likeliest token and its chance. This one waits for the device."""
        self._graphs["likeliest"](count)
        self._best.fetch()
        torch.cuda.current_stream().synchronize()
        return [(int(token), chance) for token, chance in self._best.host[:count].tolist()]

    def draw_kept(self, must_end: Mapping[int, int]) -> None:
        """For constrained rows, each with its line of `masks`."""
        self.masks.send(slice(len(must_end)))
        _send(self._masking, must_end, must_end.values())
        self._graphs["draw_kept"](len(must_end))

    def close(self) -> None:
        # A pass may still be running on the memory that is about to be freed.
        torch.cuda.current_stream().synchronize()
        self._graphs.clear()

    def _give(self, own: slice, embeds: Tensor) -> None:
        if embeds.dim() == 3:
            self._levels[own] = embeds[:, 1:]
            embeds = embeds[:, 0]
        self._model.stream[own] = embeds.to(self._model.stream.dtype)

    def _plan(
        self, inputs: Mirror, rows: Collection[int], places: Collection[int], *tokens: Collection[int]
    ) -> None:
        if self._extras.axes:
            inputs.host[3, : len(rows)] = self._shifts[list(rows)] + list(places)
        _send(inputs, rows, places, *tokens)

    def _embed(self, tokens: Tensor, rows: Tensor) -> None:
        self._model.embed(tokens, rows, self.sampler.tokens.device)

    def _logits(self, states: Tensor) -> Tensor:
        self._model.logits(states, logits := self.logits[: len(states)])
        return logits

    def _logits_after(self, inputs: Tensor, rows_repeat: bool) -> Tensor:
        rows, places, tokens, positions, *runs = inputs
        self._embed(tokens, rows)
        beside = Beside(Runs(*runs), tokens, self.sampler.tokens.device)
        return self._logits(
            self._model.decode(rows, places, positions if self._extras.axes else None, rows_repeat, beside)
        )

    def _run_decode(self, count: int) -> None:
        inputs = self._decoding.device[:, :count]
        self.sampler(self._logits_after(inputs, rows_repeat=False), inputs[0])

    def _run_score(self, count: int) -> None:
        self._logits_after(self._scoring.device[:, :count], rows_repeat=True)

    def _run_read(self, count: int) -> None:
        rows, places, tokens, named, ahead, *runs = self._reading.device[:, :count]
        tiles = self._tiles.device[: count // TILE + min(count, self._rows)]
        positions = None if self._positions is None else self._positions.device[:count]
        self._embed(tokens, rows)
        self._visit(0, self._model.stream[:count])
        visits = self._extras.levels > 1 or self._extras.tap
        beside = Beside(Runs(*runs), named, self.sampler.tokens.device, ahead)
        self._model.read(rows, places, tiles, positions, self._visit if visits else None, beside)

    def _visit(self, depth: int, states: Tensor) -> None:
        if depth == self._extras.tap:
            self._tapped[: len(states)] = states
        if 0 < depth < self._extras.levels:
            states += self._levels[: len(states), depth - 1]

    def _run_answer(self, count: int) -> None:
        rows, places = self._answering.device[:, :count]
        states = torch.index_select(self._model.states, 0, places, out=self._picked[:count])
        self.sampler(self._logits(states), rows)

    def _run_draw_kept(self, count: int) -> None:
        rows, must_end = self._masking.device[:, :count]
        self.sampler.draw_kept(rows, must_end, self.masks.device)


def _note_runs(inputs: Mirror, rows: Collection[int], sources: Sequence[int], targets: Sequence[int]) -> None:
    """A row's tokens are neighbours."""
    lengths, first = inputs.host[_RUNS], 0
    lengths[:] = 0
    for _, run in itertools.groupby(rows):
        lengths[first] = length = len(list(run))
        first += length
    inputs.host[_RUNS + 1 :, :first] = sources, targets


def _send(inputs: Mirror, *lines: Collection[int]) -> None:
    inputs.host[0] = -1
    for target, line in zip(inputs.host, lines, strict=False):
        target[: len(line)] = list(line)
    inputs.send()


def _inputs(lines: int, count: int, device: torch.device) -> Mirror:
    # Triton compiles a kernel again for each alignment of its arguments, so every line starts alike.
    inputs = Mirror((lines, -(-count // 4) * 4), torch.int32, device)
    _send(inputs)
    return inputs
