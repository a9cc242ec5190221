"""The backend whose whole step, sampling included, is one call into C."""

from array import array
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from msr_kernels import cpu
from msr_llm._config import Sampling
from msr_llm._engine.backend import Feed
from msr_llm._engine.native.plan import NONE, AttentionPlan
from msr_llm._engine.native.weights import PackedWeights, reserved
from msr_llm._engine.pages import Pages, Pool, StatePool, pages_for, pages_wanted, slots_wanted
from msr_llm._engine.sampler import seed_of

# With less of a layer than this to read, a thread costs more in hand-overs than it saves.
_LEAST_BYTES_PER_THREAD = 256 * 1024
# A feed of a mixture gives each expert about this many tokens, or reading the experts would take longest.
_TOKENS_PER_EXPERT, _LONGEST_FEED = 16, 512
#: A pass's entries, the levels of their embeddings, those, and their lines of the table of `LayerInputs`.
_Inputs = tuple[bytes, int, bytes, bytes]


def useful_threads(weights: PackedWeights, available: int) -> int:
    return max(1, min(available, len(weights.data) // weights.shape.layers // _LEAST_BYTES_PER_THREAD))


def _cache(layers: Sequence[AttentionPlan], pages: int) -> NDArray[np.uint8]:
    """Each page has the fp16 keys and values of all these layers."""
    unit = min(layer.head_dim for layer in layers)
    # An odd number of heads spreads one head's pages over the sets of the processor's caches.
    heads = pages_for(sum(layer.kv_heads * layer.head_dim for layer in layers), unit) | 1
    # Freed pages are used first, so only as many are resident as were ever needed at once.
    return reserved(pages * heads * unit * 2 * cpu.BLOCK * 2).reshape(pages, -1)


def _copy(cache: NDArray[np.uint8], old: int, new: int) -> None:
    cache[new] = cache[old]


class NativeBackend:
    name = "native"
    max_feed_tokens = 48
    prompt_tokens_per_step = 96
    reuse_multiple = 1
    cheap_tokens = 6

    def __init__(
        self,
        weights: PackedWeights,
        max_seq: int,
        max_batch: int,
        threads: int,
        cache_tokens: int | None = None,
        levels: int = 1,
        longest_run: int = 0,
    ) -> None:
        self._weights, self._levels, self.longest_run = weights, levels, longest_run
        plan, shape = weights.plan, weights.shape
        if ratios := [it.mixture.experts // it.mixture.chosen for it in plan.layers if it.mixture.experts]:
            wanted = min(_TOKENS_PER_EXPERT * max(ratios), _LONGEST_FEED)
            self.max_feed_tokens = max(self.max_feed_tokens, wanted)
            self.prompt_tokens_per_step = max(self.prompt_tokens_per_step, wanted)
            # Each further token brings experts of its own to read.
            self.cheap_tokens = 2
        fed, pools, caches = max(self.max_feed_tokens, longest_run), [], []
        writers = [it.attention for it in plan.layers if it.attention.heads and it.attention.shares == NONE]
        for window in sorted({layer.window for layer in writers}):
            count = pages_wanted(max_batch, max_seq, cache_tokens, cpu.BLOCK, window or None, fed)
            cache = _cache([layer for layer in writers if layer.window == window], count)
            table = np.empty((max_batch, pages_for(max_seq, cpu.BLOCK)), np.int32)
            pools.append(Pool(count, cpu.BLOCK, table, partial(_copy, cache), window or None, fed))
            caches.append((window, count, cache, table))
        self.keeps_states = any(it.state.channels for it in plan.layers)
        state_bytes, guesses = 4 * sum(it.state.size for it in plan.layers), self.cheap_tokens
        slots = slots_wanted(max_batch, state_bytes, cache_tokens, guesses) if self.keeps_states else 0
        self._pages = Pages(pools, StatePool(slots, max_batch, guesses) if slots else None)
        #: The line of the last pass's logits that follows each row's own tokens.
        self._lines: dict[int, int] = {}
        self._stand_ins = dict(plan.inputs.stand_ins)
        wanted = max_batch + self.cheap_tokens
        self._session = cpu.open(
            weights.instructions,
            (shape.vocab, shape.hidden, plan.logit_gain, plan.logit_cap),
            (max_batch, max_seq, wanted + self.prompt_tokens_per_step + fed, wanted, threads),
            weights.data,
            weights.layout,
            tuple(plan.layers),
            (plan.inputs.width, plan.inputs.product_gain, plan.inputs.gain),
            tuple((it.reaching(max_seq).frequencies.numpy(), bytes(it.axes), it.gain) for it in plan.ropes),
            tuple(caches),
            (slots, reserved(slots * state_bytes, huge_pages=True)),
        )

    def embed(self, tokens: Sequence[int]) -> Tensor:
        lines = bytearray().join(map(self._weights.embedding, tokens))
        return torch.frombuffer(lines, dtype=torch.float32).view(len(tokens), -1)

    def begin(
        self,
        row: int,
        prompt: Sequence[int],
        sampling: Sampling,
        eos: frozenset[int],
        constrained: bool = False,
    ) -> None:
        cpu.begin(
            self._session,
            row,
            array("i", prompt).tobytes(),
            array("i", eos).tobytes(),
            0 if sampling.greedy else sampling.temperature,
            sampling.top_k if sampling.top_k < self._weights.shape.vocab else 0,
            sampling.top_p,
            sampling.repetition_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
            sampling.min_tokens,
            seed_of(sampling),
        )

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        self._pages.share(source, target, length)

    def reusable(self, row: int, length: int) -> int:
        return self._pages.reusable(row, length)

    def reserve(self, row: int, start: int, end: int) -> bool:
        return self._pages.reserve(row, start, end)

    def mark(self, row: int, lengths: Sequence[int]) -> None:
        self._pages.mark(row, lengths)

    def keep(self, row: int, length: int) -> None:
        self._pages.keep(row, length)

    def step(self, feeds: Sequence[Feed]) -> list[int]:
        inputs = self._inputs(feeds)
        return self._draw(inputs, [(feed.row, 0, feed.allowed) for feed in feeds if feed.sample])

    def draw_after(self, row: int, guesses: int, allowed: NDArray[np.int32] | None) -> int:
        return self._draw((b"", 1, b"", b""), [(row, guesses, allowed)])[0]

    def likeliest(self, feeds: Sequence[Feed]) -> list[tuple[int, float]]:
        lines = [line.numpy() for line in self.forward(feeds)]
        return [(int(line.argmax()), 1 / float(np.exp(line - line.max()).sum())) for line in lines]

    def forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        """The logits after each feed that samples."""
        cpu.step(self._session, *self._inputs(feeds), b"")
        vocab = self._weights.shape.vocab
        logits = np.frombuffer(cpu.logits(self._session), np.float32)
        return [torch.from_numpy(line[:vocab]) for line in logits.reshape(-1, vocab + -vocab % cpu.TILE)]

    def close(self) -> None:
        del self._session, self._pages

    def _draw(self, inputs: _Inputs, draws: Sequence[tuple[int, int, NDArray[np.int32] | None]]) -> list[int]:
        choices = array("i")
        for row, guesses, allowed in draws:
            choices.extend((self._lines[row] + guesses, row))
            if allowed is not None:
                cpu.allow(self._session, row, allowed.tobytes())
        tokens = array("i", cpu.step(self._session, *inputs, choices.tobytes())).tolist()
        if -1 in tokens:
            raise FloatingPointError("the model's logits are not finite")
        return tokens

    def _inputs(self, feeds: Sequence[Feed]) -> _Inputs:
        entries, line = array("i"), 0
        layered = self._levels > 1 and any(it.embeds is not None and it.embeds.dim() == 3 for it in feeds)
        levels, embeds, listed = self._levels if layered else 1, list[bytes](), list[bytes]()
        for feed in feeds:
            tokens = (*feed.tokens, *feed.guesses)
            if not self.reserve(feed.row, feed.start, feed.start + len(tokens)):
                raise MemoryError("the cache has no room for this pass")
            self._add_entries(feed, entries)
            if feed.embeds is None and not layered:
                embeds += map(self._weights.embedding, tokens)
            else:
                embeds.append(_in_levels(self.embed(tokens) if feed.embeds is None else feed.embeds, levels))
            if self._weights.listed is not None:
                listed += map(self._weights.listed, map(self._stand_ins.get, tokens, tokens))
            self._lines[feed.row] = line
            line += (1 + len(feed.guesses)) * feed.sample
        return entries.tobytes(), levels, b"".join(embeds), b"".join(listed)

    def _add_entries(self, feed: Feed, entries: "array[int]") -> None:
        """`Entry` in csrc/decoder.h."""
        row, start, count, guesses = feed.row, feed.start, len(feed.tokens), len(feed.guesses)
        slots = self._pages.slots(row, start, count, guesses) if self.keeps_states else [NONE] * (2 + guesses)
        source, last = slots[0], start + count - 1
        turns = None if feed.positions is None else _in_axes(feed.positions)
        for place in range(start, last + 1 + guesses):
            target = slots[1 + max(place - last, 0)]
            seen = next((run[-1] for run in feed.together if place in run), place) if feed.together else place
            entries.extend((row, place, feed.sample and place >= last, seen, source, target))
            entries.extend((place + feed.shift,) * cpu.MAX_AXES if turns is None else turns[place - start])
            source = target


def _in_levels(embeds: Tensor, levels: int) -> bytes:
    """fp32 `[tokens, levels, hidden]`, with zeros for the levels that they lack."""
    given = embeds.float().numpy().reshape(len(embeds), -1, embeds.shape[-1])
    return np.pad(given, ((0, 0), (0, levels - given.shape[1]), (0, 0))).tobytes()


def _in_axes(positions: Tensor) -> list[list[int]]:
    """`[tokens, MAX_AXES]`. The last axis that is given stands for any that are not."""
    given = positions.reshape(len(positions), -1)
    return given[:, [min(axis, given.shape[1] - 1) for axis in range(cpu.MAX_AXES)]].tolist()
