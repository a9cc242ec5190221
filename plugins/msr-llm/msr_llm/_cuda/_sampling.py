# mypy: allow-untyped-decorators, disable-error-code="import-not-found, import-untyped"
"""Chooses tokens on the device, by the rules of `msr_llm._sampler`.

A draw is a race: each token's score gets Gumbel noise that depends only on the seed, the token and how many
were drawn before, and the best allowed token wins. Nothing is sorted.
"""

from collections.abc import Collection, Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from msr_llm._config import Sampling
from msr_llm._cuda._mirror import Mirror
from msr_llm._cuda._overlap import overlap, take_turn
from msr_llm._sampler import seed_of

_SEEN, _EOS = tl.constexpr(1), tl.constexpr(2)
_SEED, _TOP_K, _MIN_TOKENS, _COUNT = (tl.constexpr(column) for column in range(4))
_TEMPERATURE, _TOP_P, _PENALTY = (tl.constexpr(column) for column in range(3))
# The noise spans less than this, so a token this far below the likeliest cannot win.
_REACH = tl.constexpr(32.0)
_BLOCK = 2048


class DeviceSampler:
    """A sampler for each row. `tokens`, int32 `[rows]`, holds what each drew last."""

    def __init__(self, rows: int, vocab: int, device: torch.device) -> None:
        self.tokens = Mirror((rows,), torch.int32, device)
        self._vocab, self._blocks = vocab, triton.cdiv(vocab, _BLOCK)
        self._marks = Mirror((rows, vocab), torch.uint8, device)
        self._integers = Mirror((rows, 4), torch.int64, device)
        self._reals = Mirror((rows, 4), torch.float32, device)
        self._scores, self._race = (
            torch.empty(rows, vocab, dtype=torch.float32, device=device) for _ in "sr"
        )
        self._leaders = torch.empty(rows, self._blocks, dtype=torch.int32, device=device)
        self._tops = torch.empty(rows, self._blocks, 2, dtype=torch.float32, device=device)

    def begin(self, row: int, prompt: Sequence[int], sampling: Sampling, eos: Collection[int]) -> None:
        marks = self._marks.host[row]
        marks[:] = 0
        marks[list(prompt)] = _SEEN.value
        marks[list(eos)] |= _EOS.value
        top_k = sampling.top_k if sampling.top_k < self._vocab else 0
        self._integers.host[row].view(np.uint64)[:] = seed_of(sampling), top_k, sampling.min_tokens, 0
        temperature = 0 if sampling.greedy else sampling.temperature
        self._reals.host[row, :3] = temperature, sampling.top_p, sampling.repetition_penalty
        for mirror in (self._marks, self._integers, self._reals):
            mirror.send(row)

    def __call__(self, logits: Tensor, rows: Tensor) -> None:
        """Draws from each line of `logits`, `[n, vocab]`, for its row. A negative row is skipped."""
        state = (rows, self._marks.device, self._integers.device, self._reals.device)
        work = (self._scores, self._race, self._leaders, self._tops)
        options = overlap(logits.device)
        _score[(self._blocks, len(logits))](
            logits, *state, *work, self._vocab, _BLOCK, num_warps=4, **options
        )
        block = min(triton.next_power_of_2(self._vocab), 16384)
        _choose[(len(logits),)](
            self.tokens.device,
            *state,
            *work,
            self._vocab,
            self._blocks,
            triton.next_power_of_2(self._blocks),
            block,
            num_warps=max(block // 1024, 1),
            **options,
        )


@triton.jit
def _score(
    logits: tl.tensor,
    rows: tl.tensor,
    marks: tl.tensor,
    integers: tl.tensor,
    reals: tl.tensor,
    scores: tl.tensor,
    race: tl.tensor,
    leaders: tl.tensor,
    tops: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One block of the vocabulary: its top score without and with noise, and the token that leads."""
    block, line = tl.program_id(0), tl.program_id(1)
    take_turn(OVERLAP)
    row = tl.load(rows + line)
    if row < 0:
        return
    integers += 4 * row
    reals += 4 * row
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    inside, entry = tokens < VOCAB, line * tl.num_programs(0) + block
    score = tl.load(logits + line * VOCAB + tokens, inside, float("-inf")).to(tl.float32)
    mark = tl.load(marks + row * VOCAB + tokens, inside, 0)
    count, temperature = tl.load(integers + _COUNT), tl.load(reals + _TEMPERATURE)
    penalty = tl.load(reals + _PENALTY)
    score = tl.where((mark & _SEEN) != 0, tl.where(score < 0, score * penalty, score / penalty), score)
    score = tl.where(((mark & _EOS) != 0) & (count < tl.load(integers + _MIN_TOKENS)), float("-inf"), score)
    noisy = score
    if temperature > 0:
        score /= temperature
        noisy = score + _gumbel(tl.load(integers + _SEED), tokens, count)
    if _filters(integers, reals):
        tl.store(scores + line * VOCAB + tokens, score, inside)
        tl.store(race + line * VOCAB + tokens, noisy, inside)
        tl.store(tops + 2 * entry, tl.max(score))
    tl.store(tops + 2 * entry + 1, tl.max(noisy))
    tl.store(leaders + entry, _best(noisy, tokens, VOCAB))


@triton.jit
def _filters(integers: tl.tensor, reals: tl.tensor) -> tl.tensor:
    cut = (tl.load(integers + _TOP_K) > 0) | (tl.load(reals + _TOP_P) < 1)
    return cut & (tl.load(reals + _TEMPERATURE) > 0)


@triton.jit
def _gumbel(seed: tl.tensor, tokens: tl.tensor, count: tl.tensor) -> tl.tensor:
    zeros = tl.zeros(tokens.shape, tl.uint32)
    bits, _, _, _ = tl.philox(seed, tokens.to(tl.uint32), zeros + count.to(tl.uint32), zeros, zeros)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The winners' waits are tiny, where 1 - uniform would lose their digits.
    wait = tl.where(uniform < 1e-3, uniform + uniform * uniform / 2, -tl.log(1 - uniform))
    return -tl.log(wait)


@triton.jit
def _best(values: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """The first token with the largest value; some real token even if the values are not numbers."""
    return tl.minimum(tl.min(tl.where(values == tl.max(values), tokens, VOCAB)), VOCAB - 1)


@triton.jit
def _choose(
    chosen: tl.tensor,
    rows: tl.tensor,
    marks: tl.tensor,
    integers: tl.tensor,
    reals: tl.tensor,
    scores: tl.tensor,
    race: tl.tensor,
    leaders: tl.tensor,
    tops: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCKS_PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    line = tl.program_id(0)
    take_turn(OVERLAP)
    row = tl.load(rows + line)
    if row < 0:
        return
    integers += 4 * row
    reals += 4 * row
    scores += line * VOCAB
    race += line * VOCAB
    blocks = line * BLOCKS + tl.minimum(tl.arange(0, BLOCKS_PADDED), BLOCKS - 1)
    token = _best(tl.load(tops + 2 * blocks + 1), tl.load(leaders + blocks), VOCAB)
    top_k, top_p = tl.load(integers + _TOP_K).to(tl.int32), tl.load(reals + _TOP_P)
    if _filters(integers, reals):
        top = tl.max(tl.load(tops + 2 * blocks))
        floor = _top_k_floor(scores, top, top_k, VOCAB, BLOCK)
        total, token = _survey(scores, race, top, floor, VOCAB, BLOCK)
        # A winner outside the nucleus shows that the nucleus lies among the tokens likelier than it.
        unsure = top_p < 1
        while unsure:
            likelier, rival = _survey(scores, race, top, tl.load(scores + token) - top, VOCAB, BLOCK)
            unsure = (likelier > 0) & (likelier >= top_p * total)
            token = tl.where(unsure, rival, token)
    tl.store(chosen + row, token)
    tl.store(marks + row * VOCAB + token, tl.load(marks + row * VOCAB + token) | _SEEN)
    tl.atomic_add(integers + _COUNT, 1, sem="relaxed")


@triton.jit
def _top_k_floor(
    scores: tl.tensor, top: tl.tensor, top_k: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """By bisection, the distance from the top score that only the `top_k` best, and their ties, are above."""
    low, high = tl.full((), -_REACH, tl.float32), tl.full((), 0.0, tl.float32)
    pivot, searching = low, top_k > 0
    while searching:
        above = tl.zeros((BLOCK,), tl.int32)
        for first in range(0, VOCAB, BLOCK):
            tokens = first + tl.arange(0, BLOCK)
            above += (tl.load(scores + tokens, tokens < VOCAB, float("-inf")) - top > pivot).to(tl.int32)
        count = tl.sum(above)
        low, high = tl.where(count >= top_k, pivot, low), tl.where(count >= top_k, high, pivot)
        pivot = (low + high) / 2
        searching = (count != top_k) & (low < pivot) & (pivot < tl.minimum(high, -1e-9))
    return low


@triton.jit
def _survey(
    scores: tl.tensor,
    race: tl.tensor,
    top: tl.tensor,
    floor: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Of the tokens whose distance from the top score is above `floor`: their weight, and their winner."""
    SIZE: tl.constexpr = BLOCK // 2
    mass = tl.zeros((SIZE,), tl.float32)
    best, winners = tl.full((SIZE,), float("-inf"), tl.float32), tl.zeros((SIZE,), tl.int32)
    for first in range(0, VOCAB, SIZE):
        tokens = first + tl.arange(0, SIZE)
        score = tl.load(scores + tokens, tokens < VOCAB, float("-inf")) - top
        noisy = tl.load(race + tokens, tokens < VOCAB, float("-inf"))
        mass += tl.where(score > floor, tl.exp(score), 0.0)
        ahead = (score > floor) & (noisy > best)
        best, winners = tl.where(ahead, noisy, best), tl.where(ahead, tokens, winners)
    return tl.sum(mass), _best(best, winners, VOCAB)
