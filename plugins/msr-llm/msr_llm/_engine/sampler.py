"""Chooses one request's tokens, in stock torch operators on the logits' device."""

import secrets
from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from msr_llm._config import Sampling


def seed_of(sampling: Sampling) -> int:
    """The request's seed as 64 unsigned bits, or a fresh one."""
    return secrets.randbits(64) if sampling.seed is None else int(sampling.seed) % 2**64


def allows_only(allowed: NDArray[np.int32], tokens: Collection[int], vocab: int) -> bool:
    """Whether a mask leaves nothing but these tokens."""
    others = _unpack(allowed, vocab)
    others[list(tokens)] = False
    return not others.any()


def _unpack(allowed: NDArray[np.int32], vocab: int) -> NDArray[np.bool_]:
    return np.unpackbits(allowed.view(np.uint8), count=vocab, bitorder="little").view(np.bool_)


class Samplers(Protocol):
    """A sampler for each row of a `Decoder`, on its back end."""

    def begin(self, row: int, prompt: Sequence[int], sampling: Sampling, eos: Collection[int]) -> None:
        """Starts a request. `eos` may not be chosen before `sampling.min_tokens` tokens."""

    def __call__(self, logits: Tensor, rows: Tensor) -> Tensor:
        """Draws for each of a step's `rows` that is not -1, from its line of `logits`, `[rows, vocab]`.

        Gives the int32 `[rows]` buffer that holds the token that each row drew last.
        """


class Sampler:
    """Applies, in this order: penalties, the mask, `min_tokens`, temperature, `top_k` and `top_p`."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        eos: Collection[int],
        vocab: int,
        device: torch.device,
    ) -> None:
        self._sampling, self._ends = sampling, eos
        self._eos = torch.tensor(sorted(eos), dtype=torch.long, device=device)
        self._seen = torch.zeros(vocab, dtype=torch.bool, device=device)
        self._seen[torch.tensor(prompt, dtype=torch.long, device=device)] = True
        self._generator = torch.Generator(device).manual_seed(seed_of(sampling))
        counted = sampling.presence_penalty or sampling.frequency_penalty
        self._drawn = torch.zeros(vocab, dtype=torch.float32, device=device) if counted else None
        self._count = 0

    def __call__(self, logits: Tensor, allowed: NDArray[np.int32] | None = None) -> Tensor:
        """The next token, as a tensor of one element, from fp32 `[vocab]` logits.

        `allowed` has a bit for each token that may be chosen. If it leaves only end tokens, the reply ends
        even before `min_tokens`.
        """
        sampling = self._sampling
        if (penalty := sampling.repetition_penalty) != 1:
            logits = torch.where(
                self._seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits
            )
        if (drawn := self._drawn) is not None:
            logits = logits - (sampling.presence_penalty * (drawn > 0) + sampling.frequency_penalty * drawn)
        too_early = self._count < sampling.min_tokens
        if allowed is not None:
            barred = torch.from_numpy(~_unpack(allowed, len(logits))).to(logits.device)
            logits = logits.masked_fill(barred, -torch.inf)
            too_early = too_early and not allows_only(allowed, self._ends, len(logits))
        if too_early:
            logits = logits.index_fill(0, self._eos, -torch.inf)
        token = logits.argmax(0, keepdim=True) if sampling.greedy else self._race(logits)
        self._seen.index_fill_(0, token, True)
        if drawn is not None:
            drawn.index_add_(0, token, drawn.new_ones(1))
        self._count += 1
        return token

    def _race(self, logits: Tensor) -> Tensor:
        """A fair draw, as the largest of some scores. Unlike a running sum, it barely feels rounding."""
        sampling = self._sampling
        # One for every token, so that a token's luck does not depend on which others are in the race.
        luck = torch.rand(len(logits), generator=self._generator, device=logits.device)
        tokens = torch.arange(len(logits), device=logits.device)
        if 0 < sampling.top_k < len(logits):
            tokens = tokens[~(logits < logits.topk(int(sampling.top_k)).values[-1])]
            logits, luck = logits[tokens], luck[tokens]
        chances = (logits / sampling.temperature).softmax(0)
        if sampling.top_p < 1:
            # Those below this cannot together make up what top_p leaves out, so they need no sorting.
            likely = (~(chances < (1 - sampling.top_p) / 2 / len(chances))).nonzero()[:, 0]
            tokens, chances, luck = tokens[likely], chances[likely], luck[likely]
            ranked = chances.sort(descending=True).values
            last = (ranked.cumsum(0)[:-1] < sampling.top_p).sum(0, keepdim=True)
            chances = chances.masked_fill(chances < ranked[last], 0)
        # Luck comes in steps of 2**-24, and with a wait of 0 any token would win, however unlikely.
        waits = luck.clamp_min_(2**-25).neg_().log1p_().neg_()
        return tokens[(chances / waits).argmax(0, keepdim=True)]
