# mypy: allow-untyped-decorators, disable-error-code="import-not-found, import-untyped"
"""The mixture of experts for a few tokens, in a form that a CUDA graph can hold.

The choice of experts stays on the device, and each pair of a token and an expert has programs of its own.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor


def route(x: Tensor, rows: Tensor, router: Tensor, chosen: int, normalise: bool) -> tuple[Tensor, Tensor]:
    """Each token's experts and their shares, `[chosen, tokens]`. A token whose row is negative has none."""
    experts = x.new_empty(chosen, len(x), dtype=torch.int32)
    shares = x.new_empty(chosen, len(x), dtype=torch.float32)
    logits, block = F.linear(x, router), triton.next_power_of_2(len(router))
    _route[(len(x),)](logits, rows, experts, shares, len(router), block, chosen, normalise, num_warps=1)
    return experts, shares


def mix(x: Tensor, experts: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor, out: Tensor) -> None:
    """Writes each chosen expert's share of the result to `out`, fp32 `[chosen, tokens, hidden]`."""
    (_, hidden, inner), pairs = down.shape, experts.numel()
    gated = x.new_empty(pairs, inner)
    _gate[(pairs, triton.cdiv(inner, 8))](x, gate_up, experts, gated, len(x), hidden, inner, 8, 512)
    _lower[(pairs, triton.cdiv(hidden, 32))](gated, down, experts, shares, out, inner, hidden, 32, 128)


@triton.jit
def _route(
    logits: tl.tensor,
    rows: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALISE: tl.constexpr,
) -> None:
    token, every = tl.program_id(0), tl.arange(0, BLOCK)
    scores = tl.load(logits + token * COUNT + every, every < COUNT, float("-inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores))
    ranks = tl.full((BLOCK,), -1, tl.int32)
    for rank in tl.static_range(CHOSEN):
        free = (ranks < 0) & (every < COUNT)
        # Written so that some free expert is taken even if the scores are not numbers.
        worse = scores < tl.max(tl.where(free, scores, float("-inf")))
        ranks = tl.where(every == tl.min(tl.where(free & ~worse, every, BLOCK)), rank, ranks)
    total = tl.sum(tl.where(ranks >= 0, weights, 0.0)) if NORMALISE else tl.sum(weights)
    at = ranks * tl.num_programs(0) + token
    tl.store(experts + at, tl.where(tl.load(rows + token) < 0, -1, every), ranks >= 0)
    tl.store(shares + at, weights / total, ranks >= 0)


@triton.jit
def _product(
    x: tl.tensor, weight: tl.tensor, lines: tl.tensor, INPUTS: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    """These lines of a matrix, times one token."""
    total = tl.zeros((lines.shape[0], STRIDE), tl.float32)
    for first in tl.static_range(0, INPUTS, STRIDE):
        columns = first + tl.arange(0, STRIDE)[None, :]
        weights = tl.load(weight + lines[:, None] * INPUTS + columns, columns < INPUTS, 0.0)
        total += weights.to(tl.float32) * tl.load(x + columns, columns < INPUTS, 0.0).to(tl.float32)
    return tl.sum(total, 1)


@triton.jit
def _gate(
    x: tl.tensor,
    gate_up: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    TOKENS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    LINES: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    pair = tl.program_id(0)
    expert = tl.load(experts + pair).to(tl.int64)
    if expert >= 0:
        lines = tl.program_id(1) * LINES + tl.arange(0, LINES)
        token, matrix = x + pair % TOKENS * INPUTS, gate_up + expert * 2 * OUTPUTS * INPUTS
        gate = _product(token, matrix, lines % OUTPUTS, INPUTS, STRIDE)
        up = _product(token, matrix, OUTPUTS + lines % OUTPUTS, INPUTS, STRIDE)
        tl.store(out + pair * OUTPUTS + lines, gate * tl.sigmoid(gate) * up, lines < OUTPUTS)


@triton.jit
def _lower(
    x: tl.tensor,
    down: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    LINES: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    pair, lines = tl.program_id(0), tl.program_id(1) * LINES + tl.arange(0, LINES)
    expert = tl.load(experts + pair).to(tl.int64)
    result = tl.zeros((LINES,), tl.float32)
    if expert >= 0:
        result = _product(
            x + pair * INPUTS, down + expert * OUTPUTS * INPUTS, lines % OUTPUTS, INPUTS, STRIDE
        )
        result *= tl.load(shares + pair)
    tl.store(out + pair * OUTPUTS + lines, result, lines < OUTPUTS)
