# mypy: allow-untyped-decorators, disable-error-code="import-not-found, import-untyped"
"""Matrix products whose rounding does not depend on the number of tokens.

cuBLAS picks its order of summation by shape, so a request's logits would change with its neighbours. Here
each output is summed along the inputs in one order, whatever the tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from msr_kernels.cuda import needs
from msr_kernels.cuda.gates import Clamp, gate_of
from msr_kernels.cuda.norm import add_parts
from msr_kernels.cuda.overlap import let_next_start, overlap, prefetch, take_turn
from msr_kernels.cuda.sums import CHUNK, GROUP, SLICE, gated_tile, sum_grouped, sum_plain, tile_lines
from msr_kernels.cuda.tiles import parts_for, size_of, tile_for
from msr_kernels.grouped import GroupedLinear
from msr_kernels.products import Linear, Product, SlicedLinear

# The most values in one launch, whose kernels count them in 32 bits.
_MOST_VALUES = 2**30


def multiply(x: Tensor, product: Product, out: Tensor) -> None:
    """`product(x)` as `[tokens, outputs]`, or as fp32 `[parts, tokens, outputs]` to be summed."""
    _launch(x, product, out, None)


def multiply_gated(x: Tensor, gate_up: Product, out: Tensor, activation: str | Clamp = "silu") -> None:
    """`activation(gate(x)) * up(x)` in bf16, for `gate` stacked on `up`."""
    _launch(x, gate_up, out, gate_of(activation))


def multiplied(x: Tensor, product: Product) -> Tensor:
    """`product(x)` as a new tensor of the same dtype, for any leading dimensions. It works in bf16."""
    return _allocating(x, product, None)


def multiplied_gated(x: Tensor, gate_up: Product, activation: str = "silu") -> Tensor:
    return _allocating(x, gate_up, gate_of(activation))


def _allocating(x: Tensor, product: Product, gate: str | None) -> Tensor:
    outputs, inputs = size_of(product)
    if x.shape[-1] != inputs:
        raise ValueError(f"this product takes {inputs} inputs, but the tensor's shape is {tuple(x.shape)}")
    # Cut alike for any number of tokens, since the cut decides the rounding.
    width, parts = (outputs, parts_for(product)) if gate is None else (outputs // 2, 1)
    lines = x.reshape(-1, inputs).bfloat16().contiguous()
    wide = gate is None and x.dtype != torch.bfloat16
    out = lines.new_empty(len(lines), width, dtype=torch.float32 if wide else None)
    most = _MOST_VALUES // max(inputs, parts * width)
    for first in range(0, len(lines), most):
        own = out[first : first + most]
        sums = own if parts == 1 else own.new_empty(parts, *own.shape, dtype=torch.float32)
        _launch(lines[first : first + most], product, sums, gate)
        if parts > 1:
            size = own.numel()
            _sum_parts[(triton.cdiv(size, 512),)](sums, own, size, parts, 512, **overlap(x.device))
    return out.view(*x.shape[:-1], width).to(x.dtype)


def _launch(x: Tensor, product: Product, out: Tensor, gate: str | None) -> None:
    (count, inputs), width, halves = x.shape, out.shape[-1], 1 if gate is None else 2
    parts, sliced = len(out) if out.dim() == 3 else 1, isinstance(product, SlicedLinear)
    if isinstance(product, Linear | SlicedLinear) and needs.hopper_kernels_run_on(x.device):
        from msr_kernels.cuda.hopper import product as hopper

        if hopper.takes(x, product, out, gate):
            hopper.launch(x, product, out, parts, gate)
            return
    tile, weight, factors, bits = tile_for(product, count, parts), product.weight, None, 16
    if isinstance(product, GroupedLinear):
        factors, bits = product.factors.view(torch.int32), product.bits
    unit = SLICE.value if factors is None else CHUNK.value
    span = triton.cdiv(inputs, parts * unit) * unit
    grid = triton.cdiv(count, tile.tokens) * triton.cdiv(width * halves, tile.outputs), parts
    common = product.bias, out, count, width, inputs, span, gate, tile.tokens, tile.outputs
    options = {"num_warps": tile.warps, "num_stages": tile.stages, **overlap(x.device)}
    whole = inputs == span * parts
    # Asking ahead knows no edges.
    ahead = min(tile.prefetch, span) if whole and width % 64 == 0 else 0
    even = whole and span % tile.inputs == 0
    _multiply[grid](x, weight, factors, ahead, *common, tile.inputs, bits, sliced, even, **options)


@triton.jit(do_not_specialize=["count"])
def _multiply(
    x: tl.tensor,
    weight: tl.tensor,
    factors: tl.tensor,
    ahead: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    inputs: tl.tensor,
    span: tl.tensor,
    GATE: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    SLICED: tl.constexpr,
    EVEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    GATED: tl.constexpr = GATE is not None
    # Neighbouring programs share their weights, which then come from memory once.
    tiles, own, start = tl.cdiv(count, TOKENS), tl.program_id(0), tl.program_id(1) * span
    first, block, length = own % tiles * TOKENS, own // tiles, tl.minimum(span, inputs - start)
    tokens, lines = first + tl.arange(0, TOKENS)[None, :], tile_lines(block, width, OUTPUTS, GATED)
    x, present, outputs = x + tokens * inputs + start, tokens < count, 2 * width if GATED else width
    # So its lines are two runs, as any tile's are.
    RUN: tl.constexpr = OUTPUTS // 2
    runs = block * RUN + tl.arange(0, 2) * width if GATED else block * OUTPUTS + tl.arange(0, 2) * RUN
    if BITS < 16:
        weight += (start // CHUNK).to(tl.int64) * outputs * 8 * BITS
        factors += start // GROUP * outputs
        if OVERLAP and ahead > 0:
            _ask(weight, runs * 8 * BITS, outputs * 8 * BITS, ahead // CHUNK, RUN * 8 * BITS)
            _ask(factors, runs, outputs, ahead // GROUP, 2 * RUN)
        # Another product follows a gated one. Started early, its programs would crowd into the gaps.
        take_turn(OVERLAP, not GATED)
        total = sum_grouped(
            x, present, weight + lines * 8 * BITS, factors + lines, outputs, length, BITS, EVEN
        )
        let_next_start(OVERLAP and GATED)
    elif SLICED:
        weight += start.to(tl.int64) * outputs
        if OVERLAP and ahead > 0:
            _ask(weight, runs * SLICE, outputs * SLICE, ahead // SLICE, RUN * SLICE)
        take_turn(OVERLAP)
        total = sum_plain(x, present, weight + lines * SLICE, outputs * SLICE, length, INPUTS, EVEN)
    else:
        weight += lines.to(tl.int64) * inputs + start
        if OVERLAP and ahead > 0:
            # Half a line's share to a thread.
            prefetch(weight + tl.arange(0, 2)[None, :] * (ahead // 2), ahead // 2)
        take_turn(OVERLAP)
        total = sum_plain(x, present, weight, SLICE, length, INPUTS, EVEN)
    if GATED:
        if bias is not None:
            total += tl.trans(tl.load(bias + lines)).to(tl.float32)
        _store(gated_tile(total, GATE), None, out, first, block, count, width)
    else:
        _store(total, bias, out, first, block, count, width)


@triton.jit
def _sum_parts(
    parts: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    take_turn(OVERLAP)
    tl.store(
        out + at, add_parts(tl.zeros((BLOCK,), tl.float32), parts, at, at < size, size, PARTS), at < size
    )


@triton.jit
def _ask(base: tl.tensor, runs: tl.tensor, stride: tl.tensor, count: tl.tensor, length: tl.constexpr) -> None:
    """Prefetches both runs in each of the first `count` slices."""
    slices = tl.arange(0, 64)[:, None]
    prefetch(base + slices * stride + runs[None, :], length, slices < count)


@triton.jit
def _store(
    total: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    block: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
) -> None:
    part, tokens = tl.program_id(1), first + tl.arange(0, total.shape[0])[:, None]
    columns = block * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
    if bias is not None:
        total += tl.load(bias + columns, (part == 0) & (columns < width), 0.0).to(tl.float32)
    tl.store(out + (part * count + tokens) * width + columns, total, (tokens < count) & (columns < width))
