"""The backend that runs wherever torch does, and that the others are tested against."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from msr_llm._backend import Feed
from msr_llm._cache import KvCache, Span
from msr_llm._config import Sampling
from msr_llm._decoder import Decoder
from msr_llm._sampler import Sampler


class PortableBackend:
    """A matrix product's rounding depends on its shape, so no seeded request's shapes depend on another's.

    Each piece of a prompt has a pass of its own, and a decoding pass with a seeded request in it is padded
    to `max_batch` tokens.
    """

    def __init__(self, decoder: Decoder, rope: tuple[Tensor, Tensor], max_batch: int) -> None:
        self.max_feed_tokens = self.reuse_multiple = self.prompt_tokens_per_step = (
            64 if decoder.device.type == "cpu" else 512
        )
        self._decoder, self._max_batch = decoder, max_batch
        self._cos, self._sin = (table.to(decoder.device, decoder.dtype) for table in rope)
        self._cache = KvCache(decoder.shape, max_batch, len(self._cos), decoder.dtype, decoder.device)
        self._samplers: dict[int, Sampler] = {}
        self._seeded = [False] * max_batch

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self._decoder.embed(tokens)

    def begin(
        self,
        row: int,
        prompt: Sequence[int],
        sampling: Sampling,
        eos: frozenset[int],
        constrained: bool = False,
    ) -> None:
        self._samplers[row] = Sampler(sampling, prompt, eos, self._decoder.shape.vocab, self._decoder.device)
        self._seeded[row] = sampling.seed is not None

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        self._cache.copy_prefix(source, target, length)

    def step(self, feeds: Sequence[Feed]) -> list[int]:
        draws = zip((feed for feed in feeds if feed.sample), self.forward(feeds), strict=True)
        tokens = [self._samplers[feed.row](logits, feed.allowed) for feed, logits in draws]
        return torch.cat(tokens).tolist() if tokens else []

    def forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        """The logits after each feed that samples."""
        logits: dict[int, Tensor] = {}
        for index, feed in enumerate(feeds):
            if len(feed.tokens) > 1:
                hidden = self._run([feed], padding=0)
                if feed.sample:
                    logits[index] = self._decoder.logits(hidden[-1:])[0]
        if singles := {index: feed for index, feed in enumerate(feeds) if len(feed.tokens) == 1}:
            seeded = any(self._seeded[feed.row] for feed in singles.values())
            hidden = self._run(list(singles.values()), self._max_batch - len(singles) if seeded else 0)
            logits.update(zip(singles, self._decoder.logits(hidden), strict=False))
        return [logits[index] for index, feed in enumerate(feeds) if feed.sample]

    def close(self) -> None:
        self._samplers.clear()

    def _run(self, feeds: Sequence[Feed], padding: int) -> Tensor:
        decoder = self._decoder
        spans = [Span(feed.row, feed.start, len(feed.tokens)) for feed in feeds]
        positions = [span.start + offset for span in spans for offset in range(span.length)] + [0] * padding
        inputs = [
            decoder.embed(feed.tokens)
            if feed.embeds is None
            else feed.embeds.to(decoder.device, decoder.dtype)
            for feed in feeds
        ]
        x = F.pad(torch.cat(inputs), (0, 0, 0, padding))
        return decoder(x, self._cos[positions], self._sin[positions], partial(self._cache.attend, spans))
