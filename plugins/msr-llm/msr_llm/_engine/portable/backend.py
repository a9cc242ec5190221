"""Backends whose passes and draws are stock torch operators."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from msr_llm._config import Sampling
from msr_llm._engine.backend import Feed
from msr_llm._engine.portable.cache import KvCache, Span
from msr_llm._engine.sampler import Sampler
from msr_llm._model.architecture import Model
from msr_llm._model.layers import Shape


class TorchBackend(ABC):
    """Each piece of a prompt has a pass of its own, and single tokens share one. A subclass runs them."""

    name = "torch"

    def __init__(self, vocab: int, max_batch: int, device: torch.device) -> None:
        self.max_feed_tokens = self.reuse_multiple = self.prompt_tokens_per_step = (
            64 if device.type == "cpu" else 512
        )
        self._vocab, self._max_batch, self._device = vocab, max_batch, device
        self._samplers: dict[int, Sampler] = {}
        self._seeded = [False] * max_batch

    @abstractmethod
    def embed(self, tokens: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def copy_prefix(self, source: int, target: int, length: int) -> None: ...

    @abstractmethod
    def _read(self, feed: Feed) -> Tensor | None:
        """The logits after a piece of a prompt, which may be left out if it does not sample."""

    @abstractmethod
    def _decode(self, feeds: Sequence[Feed]) -> Sequence[Tensor]:
        """The logits after each of some single tokens."""

    def begin(
        self,
        row: int,
        prompt: Sequence[int],
        sampling: Sampling,
        eos: frozenset[int],
        constrained: bool = False,
    ) -> None:
        self._samplers[row] = Sampler(sampling, prompt, eos, self._vocab, self._device)
        self._seeded[row] = sampling.seed is not None

    def step(self, feeds: Sequence[Feed]) -> list[int]:
        draws = zip((feed for feed in feeds if feed.sample), self.forward(feeds), strict=True)
        tokens = [self._samplers[feed.row](logits, feed.allowed) for feed, logits in draws]
        return torch.cat(tokens).tolist() if tokens else []

    def forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        """The fp32 logits after each feed that samples."""
        logits: dict[int, Tensor] = {}
        for index, feed in enumerate(feeds):
            if len(feed.tokens) > 1 and (last := self._read(feed)) is not None:
                logits[index] = last
        if singles := {index: feed for index, feed in enumerate(feeds) if len(feed.tokens) == 1}:
            logits.update(zip(singles, self._decode(list(singles.values())), strict=True))
        return [logits[index].float() for index, feed in enumerate(feeds) if feed.sample]

    def close(self) -> None:
        self._samplers.clear()


class PortableBackend(TorchBackend):
    """Runs any `Model`.

    A matrix product's rounding depends on its shape, and no seeded request's shapes may depend on another's.
    So a decoding pass with a seeded request in it is padded to `max_batch` tokens.
    """

    def __init__(
        self,
        model: Model,
        shape: Shape,
        max_seq: int,
        max_batch: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(shape.vocab, max_batch, device)
        self._model, self._dtype = model, dtype
        self._cache = KvCache(shape, max_batch, max_seq, dtype, device)

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self._model.embed(torch.tensor(tokens, device=self._device)).to(self._dtype)

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        self._cache.copy_prefix(source, target, length)

    def _read(self, feed: Feed) -> Tensor | None:
        states = self._run([feed], padding=0)
        return self._model.logits(states[-1:])[0] if feed.sample else None

    def _decode(self, feeds: Sequence[Feed]) -> Sequence[Tensor]:
        seeded = any(self._seeded[feed.row] for feed in feeds)
        states = self._run(feeds, self._max_batch - len(feeds) if seeded else 0)
        return self._model.logits(states)[: len(feeds)].unbind()

    def _run(self, feeds: Sequence[Feed], padding: int) -> Tensor:
        spans = [Span(feed.row, feed.start, len(feed.tokens)) for feed in feeds]
        positions = [span.start + offset for span in spans for offset in range(span.length)] + [0] * padding
        inputs = [
            self.embed(feed.tokens) if feed.embeds is None else feed.embeds.to(self._device, self._dtype)
            for feed in feeds
        ]
        x = F.pad(torch.cat(inputs), (0, 0, 0, padding))
        return self._model(
            x, torch.tensor(positions, device=self._device), partial(self._cache.attend, spans)
        )
