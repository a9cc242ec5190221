# mypy: allow-untyped-decorators, disable-error-code="import-not-found, import-untyped"
"""An input of its own for each layer: made from a table and a projection, and gated by the stream."""

import triton
import triton.language as tl
from torch import Tensor

from msr_kernels.cuda.gates import gate_of
from msr_kernels.cuda.norm import SAMPLED, RmsNorm, add_parts, norm_arguments, rms_normed
from msr_kernels.cuda.overlap import overlap, take_turn
from msr_kernels.cuda.sums import gated


def make_inputs(
    y: Tensor,
    norm: RmsNorm,
    table: Tensor,
    lines: Tensor,
    gains: tuple[float, float, float],
    tokens: Tensor,
    rows: Tensor,
    sampled: Tensor,
    out: Tensor,
) -> None:
    """`(norm(y * gains[0]) + table[lines[token]] * gains[1]) * gains[2]`, as `[tokens, layers, width]`.

    `y` is `[parts, tokens, layers * width]`, to be summed. The tokens are as for `embed`, but none is GIVEN.
    """
    count, layers, width = out.shape
    sizes = len(y), width, triton.next_power_of_2(width)
    _make[(count, layers)](
        y,
        *norm_arguments(norm),
        table,
        lines,
        *map(float, gains),
        tokens,
        rows,
        sampled,
        out,
        *sizes,
        num_warps=2,
        **overlap(y.device),
    )


def gate_input(y: Tensor, own: Tensor, out: Tensor, activation: str) -> None:
    """`activation(y) * own`. `y` is `[parts, tokens, width]`, to be summed."""
    count, width = out.shape
    sizes = own.stride(0), len(y), width, triton.next_power_of_2(width)
    _gate[(count,)](y, own, out, gate_of(activation), *sizes, num_warps=2, **overlap(y.device))


@triton.jit
def _make(
    y: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    table: tl.tensor,
    lines: tl.tensor,
    product_gain: tl.tensor,
    table_gain: tl.tensor,
    gain: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    sampled: tl.tensor,
    out: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    index, layer, layers, columns = (
        tl.program_id(0),
        tl.program_id(1),
        tl.num_programs(1),
        tl.arange(0, BLOCK),
    )
    at, inside = (index * layers + layer) * WIDTH + columns, columns < WIDTH
    take_turn(OVERLAP)
    token, row = tl.load(tokens + index), tl.load(rows + index)
    if (token == SAMPLED) & (row >= 0):
        token = tl.load(sampled + row)
    line = tl.load(lines + token, row >= 0, 0).to(tl.int64)
    listed = tl.load(table + (line * layers + layer) * WIDTH + columns, inside, 0.0).to(tl.float32)
    x = add_parts(tl.zeros((BLOCK,), tl.float32), y, at, inside, tl.num_programs(0) * layers * WIDTH, PARTS)
    x = rms_normed(x * product_gain, norm, eps, OFFSET, WIDTH)
    tl.store(out + at, (x + listed * table_gain) * gain, inside)


@triton.jit
def _gate(
    y: tl.tensor,
    own: tl.tensor,
    out: tl.tensor,
    GATE: tl.constexpr,
    STRIDE: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0), tl.arange(0, BLOCK)
    at, inside = token * WIDTH + columns, columns < WIDTH
    take_turn(OVERLAP)
    x = add_parts(tl.zeros((BLOCK,), tl.float32), y, at, inside, tl.num_programs(0) * WIDTH, PARTS)
    up = tl.load(own + token * STRIDE + columns, inside, 0.0).to(tl.float32)
    tl.store(out + at, gated(x, up, GATE), inside)
