"""Backends whose passes and draws are stock torch operators."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, cast

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from msr_llm._config import Sampling
from msr_llm._engine.backend import Feed
from msr_llm._engine.portable.cache import Span, TorchCache
from msr_llm._engine.portable.decoder import tap_and_add
from msr_llm._engine.sampler import Sampler
from msr_llm._model.architecture import Model
from msr_llm._model.family import Transformer
from msr_llm._model.layers import Layer, Shape
from msr_llm._model.states import StateLayer


class TorchBackend(ABC):
    """Each piece of a prompt has a pass of its own, and single tokens share one. A subclass runs them."""

    name = "torch"
    keeps_states, longest_run = False, 0

    def __init__(self, vocab: int, max_batch: int, device: torch.device) -> None:
        self.max_feed_tokens = self.reuse_multiple = self.prompt_tokens_per_step = (
            64 if device.type == "cpu" else 512
        )
        self._vocab, self._max_batch, self._device = vocab, max_batch, device
        self._samplers: dict[int, Sampler] = {}
        self._seeded = [False] * max_batch
        self._prompt_ends: dict[int, int] = {}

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
        self._seeded[row], self._prompt_ends[row] = sampling.seed is not None, len(prompt)

    def step(self, feeds: Sequence[Feed]) -> list[int]:
        draws = zip((feed for feed in feeds if feed.sample), self.forward(feeds), strict=True)
        tokens = [self._samplers[feed.row](logits, feed.allowed) for feed, logits in draws]
        return torch.cat(tokens).tolist() if tokens else []

    def forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        """The fp32 logits after each feed that samples."""
        logits: dict[int, Tensor] = {}
        singles: dict[int, Feed] = {}
        for index, feed in enumerate(feeds):
            if len(feed.tokens) == 1 and all(it is None for it in (feed.embeds, feed.positions, feed.states)):
                singles[index] = feed
            elif (last := self._read(feed)) is not None:
                logits[index] = last
        if singles:
            logits.update(zip(singles, self._decode(list(singles.values())), strict=True))
        return [logits[index].float() for index, feed in enumerate(feeds) if feed.sample]

    def close(self) -> None:
        self._samplers.clear()


class PortableBackend(TorchBackend):
    """Runs any `Model`. Embeddings with levels, states, runs and a `tap` are for a `Transformer`.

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
        cache_tokens: int | None = None,
        tap: int = 0,
        layers: Mapping[int, tuple[Shape, int | None]] | None = None,
        longest_run: int = 0,
    ) -> None:
        """`layers` gives each layer's heads and window, for a model that is not made of parts."""
        super().__init__(shape.vocab, max_batch, device)
        # Any other model names its windows only as it attends, and so must be given all that they could see.
        layers = layers or dict.fromkeys(range(shape.layers), (shape, None))
        states: dict[int, int] = {}
        self._takes_tokens = False
        if isinstance(model, Transformer):
            model = attrs.evolve(model, stack=model.stack.reaching(max_seq, device))
            layers = {
                it.index: (it.shape, it.window if type(it) is Layer else None)
                for it in model.stack.layers
                if not isinstance(it, StateLayer) and it.shares is None
            }
            states = {
                it.index: it.mixer.state_size for it in model.stack.layers if isinstance(it, StateLayer)
            }
            self._takes_tokens = model.stack.inputs is not None
        self.keeps_states, self.longest_run = bool(states), longest_run
        self._model, self._dtype, self._tap = model, dtype, tap
        most_fed = max(self.max_feed_tokens, longest_run)
        self._cache = TorchCache(
            layers, max_batch, max_seq, dtype, device, cache_tokens, most_fed, states, self.reuse_multiple
        )
        self._pages = self._cache.pages

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self._model.embed(torch.tensor(tokens, device=self._device)).to(self._dtype)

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

    def _read(self, feed: Feed) -> Tensor | None:
        if feed.start >= self._prompt_ends.get(feed.row, feed.start + 1):
            return self._decode_again(feed)
        start, count = feed.start, len(feed.tokens)
        x = self.embed(feed.tokens) if feed.embeds is None else feed.embeds.to(self._device, self._dtype)
        positions = torch.arange(start, start + count) if feed.positions is None else feed.positions
        positions, spans = positions.to(self._device), [Span(feed.row, start, count, bool(feed.together))]
        attend, extras = self._cache.attend(spans), self._extras(spans, feed.tokens)
        if x.dim() == 2 and feed.states is None:
            states = self._model(x, positions, attend, **extras)
        else:
            x = x.view(count, -1, x.shape[-1])
            tapped, visit = tap_and_add(x, self._tap)
            states = cast(Transformer, self._model).stack(x[:, 0], positions, attend, visit, **extras)
            if feed.states is not None:
                feed.states.copy_(tapped)
        return self._model.logits(states[-1:])[0] if feed.sample else None

    def _decode_again(self, feed: Feed) -> Tensor:
        """A reply that lost its pages is read in passes of the shape that wrote it, for the same bits."""
        singles = [Feed(feed.row, feed.start + n, [it], shift=feed.shift) for n, it in enumerate(feed.tokens)]
        for first in range(0, len(singles), self._max_batch):
            last = self._decode(singles[first : first + self._max_batch])[-1]
        return last

    def _decode(self, feeds: Sequence[Feed]) -> Sequence[Tensor]:
        padding = self._max_batch - len(feeds) if any(self._seeded[feed.row] for feed in feeds) else 0
        tokens, spans = [feed.tokens[0] for feed in feeds], [Span(feed.row, feed.start, 1) for feed in feeds]
        x = F.pad(self.embed(tokens), (0, 0, 0, padding))
        positions = torch.tensor(
            [feed.start + feed.shift for feed in feeds] + [0] * padding, device=self._device
        )
        states = self._model(
            x, positions, self._cache.attend(spans), **self._extras(spans, tokens + [0] * padding)
        )
        return self._model.logits(states)[: len(feeds)].unbind()

    def _extras(self, spans: Sequence[Span], tokens: Sequence[int]) -> dict[str, Any]:
        """Only what the model's parts need, since a plain `Model` takes neither."""
        extras: dict[str, Any] = {"carry": self._cache.carry(spans)} if self.keeps_states else {}
        if self._takes_tokens:
            extras["tokens"] = torch.tensor(tokens, device=self._device)
        return extras
