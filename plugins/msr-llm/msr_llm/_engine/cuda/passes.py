"""The language model's passes. Each fills in its inputs and replays its graph, and does not wait.

A pass's inputs are lines of int32, the first of which holds its tokens' rows. A negative row is padding. They
are copied in stream order, so a pass may be used again only once the stream has passed that copy.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from msr_kernels.cuda.attention import TILE, cut_tiles
from msr_kernels.cuda.graphs import Graphs, sizes_up_to
from msr_kernels.cuda.mirror import Mirror
from msr_kernels.cuda.norm import GIVEN, SAMPLED, embed
from msr_kernels.cuda.product import multiply
from msr_llm._engine.backend import Feed
from msr_llm._engine.cuda.cache import PagedCache
from msr_llm._engine.cuda.sampling import DeviceSampler, likeliest
from msr_llm._engine.cuda.stack import FusedStack
from msr_llm._model.family import Transformer

MAX_SCORED = 32


class Passes:
    def __init__(
        self, model: Transformer, cache: PagedCache, max_seq: int, rows: int, max_read: int, has_draft: bool
    ) -> None:
        shape, device, lines = model.stack.shape, model.embedding.device, max(rows, MAX_SCORED)
        self._model, self._rows = model, rows
        self._stack = FusedStack(
            model.stack, cache.store, max_seq, max(max_read, lines), lines, cache.table.device
        )
        self.sampler = DeviceSampler(lines, shape.vocab, device)
        self.logits = torch.zeros(lines, shape.vocab, dtype=torch.float32, device=device)
        self._picked = model.embedding.new_zeros(rows, shape.hidden)

        # Rows, positions and tokens.
        self._decoding, self._reading, self._scoring = (
            _inputs(3, n, device) for n in (rows, max_read, MAX_SCORED)
        )
        self._decoding.host[2] = SAMPLED.value
        self._tiles = Mirror((max_read // TILE + rows, 4), torch.int32, device)
        self._answering, self._masking = _inputs(2, rows, device), _inputs(2, rows, device)
        self._drawing = _inputs(1, MAX_SCORED, device)
        self._best = Mirror((MAX_SCORED, 2), torch.float32, device)
        self.masks = Mirror((rows, -(-shape.vocab // 32)), torch.int32, device)

        batches, few = sizes_up_to(rows, 1, 32), sizes_up_to(MAX_SCORED, 2, 32)
        self._graphs = {
            "decode": Graphs(self._run_decode, batches),
            "read": Graphs(self._run_read, sizes_up_to(max_read, 32, 256)),
            "answer": Graphs(self._run_answer, batches),
            "score": Graphs(self._run_score, few),
            "draw": Graphs(lambda n: self.sampler(self.logits[:n], self._drawing.device[0, :n]), few),
            "draw_kept": Graphs(self._run_draw_kept, batches),
        }
        if has_draft:
            self._graphs["likeliest"] = Graphs(lambda n: likeliest(self.logits[:n], self._best.device), few)

    def embed(self, tokens: Sequence[int]) -> Tensor:
        """On the host, because a prompt's worth of device memory for each image would grow after load."""
        pieces, line = [], self._reading.device[2, : len(self._stack.stream)]
        for piece in torch.tensor(tokens, dtype=torch.int32).split(len(line)):
            ids = line[: len(piece)].copy_(piece)
            # No token is negative, so the tokens can stand in for their rows.
            pieces.append(self._embed(ids, ids).to("cpu", copy=True))
        return torch.cat(pieces)

    def read(self, feeds: Sequence[Feed]) -> None:
        """Pieces of prompts, end to end."""
        rows, positions, tokens = self._reading.host
        rows[:] = -1
        tiles, first = [], 0
        for feed in feeds:
            length = len(feed.tokens)
            own = slice(first, first + length)
            tokens[own] = feed.tokens if feed.embeds is None else GIVEN.value
            rows[own], positions[own] = feed.row, np.arange(feed.start, feed.start + length)
            if feed.embeds is not None:
                self._stack.stream[own] = feed.embeds.float()
            tiles += cut_tiles(first, feed.row, feed.start, length)
            first += length
        self._tiles.host[:] = 0
        self._tiles.host[: len(tiles)] = tiles
        self._reading.send()
        self._tiles.send()
        self._graphs["read"](first)

    def answer(self, places: Mapping[int, int]) -> None:
        """After `read`, draws for each row the token that follows its place in that pass."""
        _send(self._answering, places, places.values())
        self._graphs["answer"](len(places))

    def plan_decode(self, positions: Mapping[int, int]) -> None:
        _send(self._decoding, positions, positions.values())

    def decode(self, count: int) -> None:
        """Each planned row reads the token that it drew last, and draws the next."""
        self._graphs["decode"](count)

    def score(self, entries: Sequence[tuple[int, int, int]]) -> None:
        """A line of `logits` for each row, position and token, with the bits that `decode` would give."""
        _send(self._scoring, *zip(*entries, strict=True))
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

    def _embed(self, tokens: Tensor, rows: Tensor) -> Tensor:
        out = self._stack.stream[: len(tokens)]
        embed(self._model.embedding, tokens, rows, self.sampler.tokens.device, out)
        return out

    def _logits(self, states: Tensor) -> Tensor:
        multiply(states, self._model.head, logits := self.logits[: len(states)])
        return logits

    def _logits_after(self, rows: Tensor, positions: Tensor, tokens: Tensor, rows_repeat: bool) -> Tensor:
        self._embed(tokens, rows)
        return self._logits(self._stack.decode(rows, positions, rows_repeat=rows_repeat))

    def _run_decode(self, count: int) -> None:
        rows, positions, tokens = self._decoding.device[:, :count]
        self.sampler(self._logits_after(rows, positions, tokens, rows_repeat=False), rows)

    def _run_score(self, count: int) -> None:
        rows, positions, tokens = self._scoring.device[:, :count]
        self._logits_after(rows, positions, tokens, rows_repeat=True)

    def _run_read(self, count: int) -> None:
        rows, positions, tokens = self._reading.device[:, :count]
        self._embed(tokens, rows)
        self._stack.read(rows, positions, self._tiles.device[: count // TILE + min(count, self._rows)])

    def _run_answer(self, count: int) -> None:
        rows, places = self._answering.device[:, :count]
        states = torch.index_select(self._stack.states, 0, places, out=self._picked[:count])
        self.sampler(self._logits(states), rows)

    def _run_draw_kept(self, count: int) -> None:
        rows, must_end = self._masking.device[:, :count]
        self.sampler.draw_kept(rows, must_end, self.masks.device)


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
