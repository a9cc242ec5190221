"""Chooses one request's tokens, in stock torch operators on the logits' device."""

import secrets
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from msr_llm._config import Sampling


def seed_of(sampling: Sampling) -> int:
    """The request's seed as 64 unsigned bits, or a fresh one."""
    return secrets.randbits(64) if sampling.seed is None else int(sampling.seed) % 2**64


class Sampler:
    """Applies transformers' rules in its order: penalty, `min_tokens`, temperature, `top_k`, `top_p`."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        eos: Collection[int],
        vocab: int,
        device: torch.device,
    ) -> None:
        self._sampling = sampling
        self._eos = torch.tensor(sorted(eos), dtype=torch.long, device=device)
        self._seen = torch.zeros(vocab, dtype=torch.bool, device=device)
        self._seen[torch.tensor(prompt, dtype=torch.long, device=device)] = True
        self._generator = torch.Generator(device).manual_seed(seed_of(sampling))
        self._count = 0

    def __call__(self, logits: Tensor) -> Tensor:
        """The next token, as a tensor of one element, from fp32 `[vocab]` logits."""
        sampling = self._sampling
        if (penalty := sampling.repetition_penalty) != 1:
            logits = torch.where(
                self._seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits
            )
        if self._count < sampling.min_tokens:
            logits = logits.index_fill(0, self._eos, -torch.inf)
        token = (logits if sampling.greedy else self._race(logits)).argmax(0, keepdim=True)
        self._seen.index_fill_(0, token, True)
        self._count += 1
        return token

    def _race(self, logits: Tensor) -> Tensor:
        """Scores whose largest is a fair draw. Unlike a running sum, it barely feels rounding."""
        sampling = self._sampling
        logits = logits / sampling.temperature
        if 0 < sampling.top_k < len(logits):
            logits = logits.masked_fill(logits < logits.topk(int(sampling.top_k)).values[-1], -torch.inf)
        probabilities = logits.softmax(0)
        if sampling.top_p < 1:
            ranked = probabilities.sort(descending=True).values
            last = (ranked.cumsum(0)[:-1] < sampling.top_p).sum(0, keepdim=True)
            probabilities = probabilities.masked_fill(probabilities < ranked[last], 0)
        waits = torch.empty_like(probabilities).exponential_(generator=self._generator)
        return probabilities / waits.clamp_min_(1e-20)
