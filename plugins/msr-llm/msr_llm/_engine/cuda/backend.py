"""The backend for a GPU: decides which passes a step needs."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from msr_kernels.cuda.attention import TILE
from msr_llm._config import Sampling
from msr_llm._engine.backend import Feed
from msr_llm._engine.cuda.cache import Held, PagedCache
from msr_llm._engine.cuda.fit import check
from msr_llm._engine.cuda.opaque import Design, OpaqueModel
from msr_llm._engine.cuda.passes import MAX_SCORED, Entry, Extras, Passes
from msr_llm._engine.cuda.stack import FusedModel, mlps_in_torch, with_caches
from msr_llm._engine.cuda.states import slot_size
from msr_llm._engine.sampler import allows_only
from msr_llm._model.architecture import Model
from msr_llm._model.family import Transformer
from msr_llm._model.states import StateLayer


class _Request(NamedTuple):
    prompt: Sequence[int]
    sampling: Sampling
    eos: frozenset[int]
    constrained: bool


class CudaBackend:
    """The device runs one token ahead of the host, so that it never waits for Python.

    Before a step hands over a row's token, it starts the pass that reads that token where it was drawn. The
    row's next feed then only collects the result. If the reply ends instead, that pass wrote one position
    past what the row is known to hold, or a state that no later prompt can use, which does no harm.

    A constrained row takes part in that pass too, so its mask is computed while the device works. Only its
    draw waits for the feed that brings the mask.

    With a draft and few rows it does not run ahead, since the next pass is to hold the guesses too.
    """

    name = "cuda"
    max_feed_tokens, prompt_tokens_per_step = 1024, 2048
    # A prompt's values do not depend on where it is cut, but decoding sums in another order.
    reuse_multiple = 16
    cheap_tokens = 16

    def __init__(
        self,
        model: Model,
        max_seq: int,
        max_batch: int,
        cache_tokens: int | None = None,
        has_draft: bool = False,
        levels: int = 1,
        tap: int | None = None,
        design: Design | None = None,
        longest_run: int = 0,
    ) -> None:
        """With a `design`, the model's own code runs. Without one, it must be made of the kernels' parts."""
        fused, extras, slot_sizes = None, Extras(), []
        if design is None:
            check(model)
            fused = cast(Transformer, model)
            design, extras = _design_of(fused), _extras_of(fused, levels, tap)
            slot_sizes = [slot_size(it.mixer) for it in fused.stack.layers if isinstance(it, StateLayer)]
        self.keeps_states, self.longest_run = bool(slot_sizes), longest_run
        if self.keeps_states:
            # A delta rule goes through a prompt in tiles.
            self.reuse_multiple = TILE
        # Torch's rounding depends on a pass's size, so a prompt is read alone, always in the same pieces.
        self._reads_alone = extras.mlps_in_torch
        if self._reads_alone:
            self.max_feed_tokens = self.reuse_multiple = self.prompt_tokens_per_step = 512
        self._vocab, self._max_seq = design.vocab, max_seq
        most_fed, guesses = max(self.max_feed_tokens, longest_run), self.cheap_tokens * has_draft
        cache = self._cache = PagedCache(
            design.layers, max_batch, max_seq, cache_tokens, most_fed, design.device, slot_sizes, guesses
        )
        extras = extras._replace(slots=cache.pages.slots if self.keeps_states else None)
        others = 0 if self._reads_alone else self.prompt_tokens_per_step
        max_read, lines = min(others + most_fed, max_batch * max_seq), max(max_batch, MAX_SCORED)
        runner = (
            OpaqueModel(model, design, cache.layers, max(max_read, lines), lines)
            if fused is None
            else FusedModel(fused, cache.layers, max_seq, max(max_read, lines), lines, cache.slots)
        )
        self._passes = Passes(runner, design.vocab, max_batch, max_read, has_draft, extras)
        self._pages, self._sampler = self._cache.pages, self._passes.sampler
        self._least_to_run_ahead = self.cheap_tokens // 2 + 1 if has_draft else 1
        self._requests: dict[int, _Request] = {}
        self._prompt_ends, self._reply_ends = [0] * max_batch, [0] * max_batch
        #: For each row: how many positions it holds, and the last one that a token has been drawn for.
        self._held, self._drawn = [0] * max_batch, [0] * max_batch
        #: The line of logits that follows each row's first guess.
        self._guess_lines: dict[int, int] = {}
        self._copied = torch.cuda.Event()

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self._passes.embed(tokens)

    def begin(
        self,
        row: int,
        prompt: Sequence[int],
        sampling: Sampling,
        eos: frozenset[int],
        constrained: bool = False,
    ) -> None:
        self._requests[row] = _Request(prompt, sampling, eos, constrained)
        self._prompt_ends[row], self._drawn[row] = len(prompt), 0
        self._reply_ends[row] = min(len(prompt) + sampling.max_tokens, self._max_seq)

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        self._pages.share(source, target, length)
        self._held[target] = length

    def reusable(self, row: int, length: int) -> int:
        return self._pages.reusable(row, length)

    def reserve(self, row: int, start: int, end: int) -> bool:
        # One more, for the pass that runs ahead.
        return self._pages.reserve(row, start, end + (end < self._max_seq))

    def mark(self, row: int, lengths: Sequence[int]) -> None:
        self._pages.mark(row, lengths)

    def keep(self, row: int, length: int) -> None:
        self._pages.keep(row, length)
        self._held[row] = min(self._held[row], length)

    def step(self, feeds: Sequence[Feed]) -> list[int]:
        """Each feed's positions must have been reserved."""
        self._cache.send()
        if pieces := [feed for feed in feeds if feed.start < self._prompt_ends[feed.row]]:
            for number, group in enumerate([[it] for it in pieces] if self._reads_alone else [pieces]):
                if number:
                    torch.cuda.current_stream().synchronize()
                self._read(group)
        if behind := [it for it in feeds if it.guesses or self._held[it.row] < it.start + len(it.tokens)]:
            self._catch_up(behind)
        drawn = {feed.row: feed.start + len(feed.tokens) for feed in feeds if feed.sample}
        if constrained := [feed for feed in feeds if feed.sample and self._requests[feed.row].constrained]:
            self._draw_constrained({feed.row: feed.allowed for feed in constrained})
        ahead = {row: position for row, position in drawn.items() if position + 1 < self._reply_ends[row]}
        tokens = self._collect(ahead if len(drawn) >= self._least_to_run_ahead else {})
        return [tokens[row] for row in drawn]

    def draw_after(self, row: int, guesses: int, allowed: NDArray[np.int32] | None) -> int:
        self._held[row] += 1
        self._drawn[row] += 1
        self._passes.draw([-1] * (self._guess_lines[row] + guesses - 1) + [row])
        if self._requests[row].constrained:
            self._draw_constrained({row: allowed})
        return self._collect({})[row]

    def likeliest(self, feeds: Sequence[Feed]) -> list[tuple[int, float]]:
        self._cache.send()
        # The last tokens go through the pass that gives logits, and so do all of a short feed's.
        cuts = [len(it.tokens) - it.sample if len(it.tokens) * len(feeds) > MAX_SCORED else 0 for it in feeds]
        if pieces := [
            Feed(it.row, it.start, it.tokens[:cut]) for it, cut in zip(feeds, cuts, strict=True) if cut
        ]:
            self._passes.read(pieces)
        entries, lines = [], []
        for feed, cut in zip(feeds, cuts, strict=True):
            entries += self._entries(feed.row, feed.start + cut, feed.tokens[cut:])
            lines += [len(entries) - 1] * feed.sample
        if entries:
            self._passes.score(entries)
        found = self._passes.likeliest(len(entries))
        return [found[line] for line in lines]

    def close(self) -> None:
        self._passes.close()

    def _read(self, feeds: Sequence[Feed]) -> None:
        self._passes.read(feeds)
        last = {}
        for feed, end in zip(feeds, itertools.accumulate(len(it.tokens) for it in feeds), strict=True):
            self._held[feed.row] = feed.start + len(feed.tokens)
            if feed.sample:
                # Only now, while the device is busy reading the prompts.
                self._sampler.begin(feed.row, *self._requests[feed.row])
                self._drawn[feed.row], last[feed.row] = self._held[feed.row], end - 1
        if last:
            self._passes.answer(last)

    def _catch_up(self, feeds: Sequence[Feed]) -> None:
        """Reads the tokens of replies that did not run ahead or that lost their pages, and any guesses."""
        entries, drawing = [], []
        for feed in feeds:
            row, end, start = feed.row, feed.start + len(feed.tokens), max(self._held[feed.row], feed.start)
            # A row that lost its pages after running ahead has its next token already.
            draws = feed.sample and self._drawn[row] < end
            entries += (own := self._entries(row, start, feed.tokens[start - feed.start :], feed.guesses))
            drawing += [row if draws and position == end - 1 else -1 for _, position, *_ in own]
            self._held[row], self._guess_lines[row] = end, len(entries) - len(feed.guesses)
            if draws:
                self._drawn[row] = end
        most = self._passes.most_scored
        for first in range(0, len(entries), most):
            if first:
                torch.cuda.current_stream().synchronize()
            self._passes.score(entries[first : first + most])
            self._passes.draw(drawing[first : first + most])

    def _entries(
        self, row: int, start: int, tokens: Sequence[int], guesses: Sequence[int] = ()
    ) -> list[Entry]:
        """Each token leaves its state in a slot, so they may be cut into passes anywhere."""
        every = [*tokens, *guesses]
        slots = [-1] * (len(every) + 1)
        if self.keeps_states and every:
            source, target, *later = self._pages.slots(row, start, len(tokens), len(guesses))
            slots = [source, *[target] * len(tokens), *later]
        return [(row, start + n, token, slots[n], slots[n + 1]) for n, token in enumerate(every)]

    def _draw_constrained(self, masks: dict[int, NDArray[np.int32] | None]) -> None:
        must_end, lines = {}, self._passes.masks.host
        for line, (row, allowed) in enumerate(masks.items()):
            prompt, sampling, eos, _ = self._requests[row]
            lines[line] = -1 if allowed is None else allowed
            too_early = self._drawn[row] - len(prompt) < sampling.min_tokens
            must_end[row] = int(too_early and allows_only(lines[line], eos, self._vocab))
        self._passes.draw_kept(must_end)

    def _collect(self, ahead: dict[int, int]) -> list[int]:
        """Every row's last token. The device goes on meanwhile, with these rows at these positions."""
        if ahead:
            self._passes.plan_decode(ahead)
        # Every copy comes before the event, so the host's buffers are free again when this returns.
        self._sampler.tokens.fetch()
        self._copied.record()
        if ahead:
            self._passes.decode(len(ahead))
        for row, position in ahead.items():
            self._held[row] = self._drawn[row] = position + 1
        self._copied.synchronize()
        tokens: list[int] = self._sampler.tokens.host.tolist()
        return tokens


def _design_of(model: Transformer) -> Design:
    shape, layers = model.stack.shape, with_caches(model.stack)
    held = [Held(it.shape.heads, it.shape.kv_heads, it.shape.head_dim, it.window) for it in layers]
    return Design(shape.vocab, shape.hidden, held, model.embedding.device)


def _extras_of(model: Transformer, levels: int, tap: int | None) -> Extras:
    axes = model.stack.rotary.axes
    return Extras(0 if axes is None else int(axes.max()) + 1, levels, tap, bool(mlps_in_torch(model.stack)))
