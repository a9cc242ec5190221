"""The backend whose whole step, sampling included, is one call into C."""

import mmap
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
from msr_llm._engine.native.plan import LayerPlan
from msr_llm._engine.native.weights import PackedWeights
from msr_llm._engine.pages import Pages, Pool, pages_for, pages_wanted
from msr_llm._engine.sampler import seed_of

# With less of a layer than this to read, a thread costs more in hand-overs than it saves.
_LEAST_BYTES_PER_THREAD = 256 * 1024


def useful_threads(weights: PackedWeights, available: int) -> int:
    return max(1, min(available, len(weights.data) // weights.shape.layers // _LEAST_BYTES_PER_THREAD))


def _cache(layers: Sequence[LayerPlan], pages: int) -> NDArray[np.uint8]:
    """Each page has the fp16 keys and values of all these layers."""
    unit = min(layer.head_dim for layer in layers)
    # An odd number of heads spreads one head's pages over the sets of the processor's caches.
    heads = pages_for(sum(layer.kv_heads * layer.head_dim for layer in layers), unit) | 1
    page_bytes = heads * unit * 2 * cpu.BLOCK * 2
    # Freed pages are used first, so only as many are resident as were ever needed at once.
    memory = mmap.mmap(-1, pages * page_bytes, flags=mmap.MAP_PRIVATE | cpu.MAP_NORESERVE)
    return np.frombuffer(memory, np.uint8).reshape(pages, page_bytes)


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
    ) -> None:
        self._weights = weights
        plan, shape, fed = weights.plan, weights.shape, self.max_feed_tokens
        pools, caches = [], []
        for window in sorted({layer.window for layer in plan.layers}):
            count = pages_wanted(max_batch, max_seq, cache_tokens, cpu.BLOCK, window or None, fed)
            cache = _cache([layer for layer in plan.layers if layer.window == window], count)
            table = np.empty((max_batch, pages_for(max_seq, cpu.BLOCK)), np.int32)
            pools.append(Pool(count, cpu.BLOCK, table, partial(_copy, cache), window or None, fed))
            caches.append((window, count, cache, table))
        self._pages = Pages(pools)
        #: The line of the last pass's logits that follows each row's own tokens.
        self._lines: dict[int, int] = {}
        wanted = max_batch + self.cheap_tokens
        tokens = wanted + self.prompt_tokens_per_step + self.max_feed_tokens
        rotaries = [rope.reaching(max_seq) for rope in plan.ropes]
        self._session = cpu.open(
            weights.instructions,
            (shape.vocab, shape.hidden, plan.logit_gain, plan.logit_cap),
            (max_batch, max_seq, tokens, wanted, threads),
            weights.data,
            weights.layout,
            tuple(plan.layers),
            tuple((rotary.frequencies.numpy(), rotary.gain) for rotary in rotaries),
            tuple(caches),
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
        return self._draw((b"", b""), [(row, guesses, allowed)])[0]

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

    def _draw(
        self, inputs: tuple[bytes, bytes], draws: Sequence[tuple[int, int, NDArray[np.int32] | None]]
    ) -> list[int]:
        choices = array("i")
        for row, guesses, allowed in draws:
            choices.extend((self._lines[row] + guesses, row))
            if allowed is not None:
                cpu.allow(self._session, row, allowed.tobytes())
        tokens = array("i", cpu.step(self._session, *inputs, choices.tobytes())).tolist()
        if -1 in tokens:
            raise FloatingPointError("the model's logits are not finite")
        return tokens

    def _inputs(self, feeds: Sequence[Feed]) -> tuple[bytes, bytes]:
        """A pass's entries and their embeddings."""
        entries, line = array("i"), 0
        embeds: list[bytes] = []
        for feed in feeds:
            last = feed.start + len(feed.tokens) - 1
            end = last + 1 + len(feed.guesses)
            if not self.reserve(feed.row, feed.start, end):
                raise MemoryError("the cache has no room for this pass")
            for position in range(feed.start, end):
                entries.extend((feed.row, position, feed.sample and position >= last))
            if feed.embeds is None:
                embeds += map(self._weights.embedding, (*feed.tokens, *feed.guesses))
            else:
                embeds.append(feed.embeds.float().numpy().tobytes())
            self._lines[feed.row] = line
            line += (end - last) * feed.sample
        return entries.tobytes(), b"".join(embeds)
