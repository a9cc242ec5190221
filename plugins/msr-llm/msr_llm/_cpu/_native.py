"""The backend whose whole step, sampling included, is one call into C."""

import mmap
from array import array
from collections.abc import Sequence

import attrs
import numpy as np
import torch
from torch import Tensor

from msr_llm._backend import Feed
from msr_llm._config import Sampling
from msr_llm._cpu import _step
from msr_llm._cpu._weights import FORMATS, PackedWeights, raw
from msr_llm._sampler import seed_of

# With less of a layer than this to read, a thread costs more in hand-overs than it saves.
_LEAST_BYTES_PER_THREAD = 256 * 1024


def useful_threads(weights: PackedWeights, available: int) -> int:
    return max(1, min(available, len(weights.data) // weights.shape.layers // _LEAST_BYTES_PER_THREAD))


class NativeBackend:
    max_feed_tokens = 48
    prompt_tokens_per_step = 96
    reuse_multiple = 1

    def __init__(self, weights: PackedWeights, max_seq: int, max_batch: int, threads: int) -> None:
        shape = weights.shape
        self._weights = weights
        blocks = -(-max_seq // _step.BLOCK)
        block_bytes = (shape.layers * shape.kv_heads | 1) * 2 * _step.BLOCK * shape.head_dim * 2
        # A row's positions lie in order, so only as much of this is resident as has been used.
        memory = mmap.mmap(-1, max_batch * blocks * block_bytes, flags=mmap.MAP_PRIVATE)
        self._cache = np.frombuffer(memory, np.uint8).reshape(max_batch, blocks, block_bytes)
        self._session = _step.open(
            weights.instructions,
            attrs.astuple(shape),
            weights.head_norms,
            (max_batch, max_seq, max_batch + self.prompt_tokens_per_step + self.max_feed_tokens, threads),
            weights.data,
            raw(weights.embedding),
            FORMATS[weights.embedding.dtype],
            raw(torch.cat(weights.rotary(torch.arange(max_seq)), dim=1)),
            self._cache,
        )

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self._weights.embedding[list(tokens)].float()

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
        blocks = -(-length // _step.BLOCK)
        self._cache[target, :blocks] = self._cache[source, :blocks]

    def step(self, feeds: Sequence[Feed]) -> list[int]:
        for feed in feeds:
            if feed.sample and feed.allowed is not None:
                _step.allow(self._session, feed.row, feed.allowed.tobytes())
        tokens = array("i", self._run(feeds, sample=True)).tolist()
        if -1 in tokens:
            raise FloatingPointError("the model's logits are not finite")
        return tokens

    def forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        """The logits after each feed that samples."""
        vocab = self._weights.shape.vocab
        logits = np.frombuffer(self._run(feeds, sample=False), np.float32)
        return list(torch.from_numpy(logits.reshape(-1, vocab + -vocab % _step.TILE))[:, :vocab])

    def close(self) -> None:
        del self._session, self._cache

    def _run(self, feeds: Sequence[Feed], sample: bool) -> bytearray:
        entries, embeds = array("i"), b""
        for feed in feeds:
            for position, token in enumerate(feed.tokens, feed.start):
                entries.extend((token if feed.embeds is None else -1, feed.row, position, False))
            entries[-1] = feed.sample
            if feed.embeds is not None:
                embeds += raw(feed.embeds.float()).tobytes()
        return _step.step(self._session, entries.tobytes(), embeds, sample)
