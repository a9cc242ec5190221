# mypy: allow-untyped-decorators, disable-error-code="import-not-found, import-untyped"
"""Chooses tokens on the device, by the rules of `msr_llm._engine.sampler`.

A draw is a race: each token's score gets Gumbel noise that depends only on the seed, the token and how many
were drawn before, and the best allowed token wins. Nothing is sorted.
"""

import triton
import triton.language as tl

from msr_kernels.cuda.overlap import take_turn

SEEN, EOS = tl.constexpr(1), tl.constexpr(2)
# A row has a line of integers and a line of reals.
COLUMNS = tl.constexpr(8)
_SEED, _TOP_K, _MIN_TOKENS, _COUNT, _CONSTRAINED = (tl.constexpr(column) for column in range(5))
_TEMPERATURE, _TOP_P, _PENALTY, _PRESENCE, _FREQUENCY = (tl.constexpr(column) for column in range(5))
# The noise spans less than this, so a token this far below the likeliest cannot win.
_REACH = tl.constexpr(32.0)


@triton.jit
def score(
    logits: tl.tensor,
    kept: tl.tensor,
    masks: tl.tensor,
    must_end: tl.tensor,
    rows: tl.tensor,
    marks: tl.tensor,
    counts: tl.tensor,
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
    """One block of the vocabulary: its top score without and with noise, and the token that leads.

    Without `masks`, a constrained row's logits only go to `kept`. With them, they come from there.
    """
    block, line = tl.program_id(0), tl.program_id(1)
    take_turn(OVERLAP)
    row = tl.load(rows + line)
    if row < 0:
        return
    integers += COLUMNS * row
    reals += COLUMNS * row
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    inside, entry, own = tokens < VOCAB, line * tl.num_programs(0) + block, row * VOCAB + tokens
    count, temperature = tl.load(integers + _COUNT), tl.load(reals + _TEMPERATURE)
    too_early = count < tl.load(integers + _MIN_TOKENS)
    if masks is None:
        value = tl.load(logits + line * VOCAB + tokens, inside, float("-inf")).to(tl.float32)
        if tl.load(integers + _CONSTRAINED) != 0:
            tl.store(kept + own, value, inside)
    else:
        words = tl.load(masks + line * ((VOCAB + 31) // 32) + tokens // 32, inside, 0)
        value = tl.where(((words >> (tokens % 32)) & 1) != 0, tl.load(kept + own, inside, 0.0), float("-inf"))
        too_early &= tl.load(must_end + line) == 0
    mark, penalty = tl.load(marks + own, inside, 0), tl.load(reals + _PENALTY)
    value = tl.where((mark & SEEN) != 0, tl.where(value < 0, value * penalty, value / penalty), value)
    presence, frequency = tl.load(reals + _PRESENCE), tl.load(reals + _FREQUENCY)
    if (presence != 0) | (frequency != 0):
        times = tl.load(counts + own, inside, 0)
        value -= tl.where(times > 0, presence + frequency * times, 0.0)
    value = tl.where(((mark & EOS) != 0) & too_early, float("-inf"), value)
    noisy = value
    if temperature > 0:
        value /= temperature
        noisy = value + _gumbel(tl.load(integers + _SEED), tokens, count)
    if _filters(integers, reals):
        tl.store(scores + line * VOCAB + tokens, value, inside)
        tl.store(race + line * VOCAB + tokens, noisy, inside)
        tl.store(tops + 2 * entry, tl.max(value))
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
def choose(
    chosen: tl.tensor,
    rows: tl.tensor,
    marks: tl.tensor,
    counts: tl.tensor,
    integers: tl.tensor,
    reals: tl.tensor,
    scores: tl.tensor,
    race: tl.tensor,
    leaders: tl.tensor,
    tops: tl.tensor,
    MASKED: tl.constexpr,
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
    integers += COLUMNS * row
    reals += COLUMNS * row
    if (tl.load(integers + _CONSTRAINED) != 0) != MASKED:
        return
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
    tl.store(marks + row * VOCAB + token, tl.load(marks + row * VOCAB + token) | SEEN)
    tl.atomic_add(counts + row * VOCAB + token, 1, sem="relaxed")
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
        value = tl.load(scores + tokens, tokens < VOCAB, float("-inf")) - top
        noisy = tl.load(race + tokens, tokens < VOCAB, float("-inf"))
        mass += tl.where(value > floor, tl.exp(value), 0.0)
        ahead = (value > floor) & (noisy > best)
        best, winners = tl.where(ahead, noisy, best), tl.where(ahead, tokens, winners)
    return tl.sum(mass), _best(best, winners, VOCAB)


@triton.jit
def survey_line(logits: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> None:
    line = tl.program_id(0)
    logits += line * VOCAB
    tops = tl.full((BLOCK,), float("-inf"), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        tops = tl.maximum(tops, tl.load(logits + tokens, tokens < VOCAB, float("-inf")))
    total, token = _survey(logits, logits, tl.max(tops), -_REACH, VOCAB, BLOCK)
    tl.store(out + 2 * line, token.to(tl.float32))
    tl.store(out + 2 * line + 1, 1 / total)
