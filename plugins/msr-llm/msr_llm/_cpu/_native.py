"""The backend whose whole step, sampling included, is one call into C."""

from array import array
from collections.abc import Sequence

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from msr_llm._backend import Feed
from msr_llm._config import Sampling
from msr_llm._cpu import _step
from msr_llm._cpu._pages import Pages
from msr_llm._cpu._weights import PackedWeights, raw
from msr_llm._sampler import seed_of

# With less of a layer than this to read, a thread costs more in hand-overs than it saves.
_LEAST_BYTES_PER_THREAD = 256 * 1024


def useful_threads(weights: PackedWeights, available: int) -> int:
    return max(1, min(available, len(weights.data) // weights.shape.layers // _LEAST_BYTES_PER_THREAD))


class NativeBackend:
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
        self._pages = Pages(weights.shape, max_batch, max_seq, cache_tokens)
        #: The line of the last pass's logits that follows each row's own tokens.
        self._lines: dict[int, int] = {}
        wanted = max_batch + self.cheap_tokens
        tokens = wanted + self.prompt_tokens_per_step + self.max_feed_tokens
        self._session = _step.open(
            weights.instructions,
            attrs.astuple(weights.shape),
            weights.head_norms,
            (max_batch, max_seq, tokens, wanted, len(self._pages.memory), threads),
            weights.data,
            weights.layout,
            raw(torch.cat(weights.rotary(torch.arange(max_seq)), dim=1)),
            self._pages.memory,
            self._pages.table,
        )

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return torch.from_numpy(self._weights.embed(list(tokens)))

    def begin(
        self,
        row: int,
        prompt: Sequence[int],
        sampling: Sampling,
        eos: frozenset[int],
        constrained: bool = False,
    ) -> None:
        _step.begin(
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

    def reserve(self, row: int, start: int, end: int) -> bool:
        return self._pages.reserve(row, start, end)

    def keep(self, row: int, length: int) -> None:
        self._pages.keep(row, length)

    def step(self, feeds: Sequence[Feed]) -> list[int]:
        inputs = self._inputs(feeds)
        return self._draw(inputs, [(feed.row, 0, feed.allowed) for feed in feeds if feed.sample])

    def draw_after(self, row: int, guesses: int, allowed: NDArray[np.int32] | None) -> int:
        return self._draw((b"", b""), [(row, guesses, allowed)])[0]

    def forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        """The logits after each feed that samples."""
        _step.step(self._session, *self._inputs(feeds), b"")
        vocab = self._weights.shape.vocab
        logits = np.frombuffer(_step.logits(self._session), np.float32)
        return [torch.from_numpy(line[:vocab]) for line in logits.reshape(-1, vocab + -vocab % _step.TILE)]

    def close(self) -> None:
        del self._session, self._pages

    def _draw(
        self, inputs: tuple[bytes, bytes], draws: Sequence[tuple[int, int, NDArray[np.int32] | None]]
    ) -> list[int]:
        choices = array("i")
        for row, guesses, allowed in draws:
            choices.extend((self._lines[row] + guesses, row))
            if allowed is not None:
                _step.allow(self._session, row, allowed.tobytes())
        tokens = array("i", _step.step(self._session, *inputs, choices.tobytes())).tolist()
        if -1 in tokens:
            raise FloatingPointError("the model's logits are not finite")
        return tokens

    def _inputs(self, feeds: Sequence[Feed]) -> tuple[bytes, bytes]:
        """A pass's entries and their embeddings."""
        embeds = self._weights.embed([token for feed in feeds for token in (*feed.tokens, *feed.guesses)])
        entries, first, line = array("i"), 0, 0
        for feed in feeds:
            last = feed.start + len(feed.tokens) - 1
            end = last + 1 + len(feed.guesses)
            if not self.reserve(feed.row, feed.start, end):
                raise MemoryError("the cache has no room for this pass")
            for position in range(feed.start, end):
                entries.extend((feed.row, position, feed.sample and position >= last))
            if feed.embeds is not None:
                embeds[first : first + len(feed.tokens)] = feed.embeds.float().numpy()
            self._lines[feed.row] = line
            first += end - feed.start
            line += (end - last) * feed.sample
        return entries.tobytes(), embeds.tobytes()
