# mypy: allow-untyped-decorators, disable-error-code="import-not-found, import-untyped"
"""A mixture of experts, whose choices stay on the device.

Routing files each pair of a token and an expert under that expert. A product then takes an expert's pairs a
tile at a time, so its weights come from memory once. Pairs are filed in the order of their arrival, which is
harmless: a token's sums do not depend on its place in a tile.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from msr_kernels.cuda import tiles
from msr_kernels.cuda.gates import Clamp, gate_of
from msr_kernels.cuda.norm import RmsNorm, add_parts, norm_arguments, rms_normed
from msr_kernels.cuda.overlap import let_next_start, overlap, take_turn
from msr_kernels.cuda.sums import SLICE, gated_tile, sum_fp4, sum_grouped, sum_plain, tile_lines
from msr_kernels.grouped import Fp4Linear, GroupedLinear
from msr_kernels.products import Product, SlicedLinear

ALIGNMENT = 16
"""In bytes, of each expert's `starts_of`."""


class Bank(NamedTuple):
    """One product of each expert, all of one form and size. They stay where they are."""

    products: Sequence[Product]
    offsets: Tensor
    """int64 `[experts, 2]`: how many times ALIGNMENT its weights and its factors lie from the first's."""
    biases: Tensor | None

    @classmethod
    def of(cls, products: Sequence[Product]) -> "Bank":
        starts = torch.tensor([starts_of(it) for it in products])
        offsets = ((starts - starts[0]) // ALIGNMENT).to(products[0].weight.device)
        biases = [it.bias for it in products if it.bias is not None]
        return cls(products, offsets, torch.stack(biases) if biases else None)


def starts_of(product: Product) -> tuple[int, int]:
    """The addresses of its weights and its factors."""
    return product.weight.data_ptr(), _factors(product).data_ptr()


class Routing(NamedTuple):
    """How a token's scores become its experts' shares."""

    experts: int
    chosen: int
    normalise: bool
    gains: Tensor | None = None
    has_gate: bool = False
    """After the experts' scores comes that of a shared expert's gate."""


class Groups(NamedTuple):
    """A pass's pairs. Pair `rank * tokens + token` is a token's choice of that rank."""

    sizes: Tensor
    """int32 `[experts]`: how many each expert has. `route` counts on from what it finds, so zero them."""
    members: Tensor
    """int32 `[experts, most tokens]`."""
    shares: Tensor
    """fp32 `[chosen + 1, tokens]`. The last line is for the shared expert's gate."""


def route(scores: Tensor, rows: Tensor, routing: Routing, groups: Groups) -> None:
    """`scores` is fp32 `[parts, tokens, width]`, to be summed. A token whose row is negative has no pairs."""
    parts, count, width = scores.shape
    block = triton.next_power_of_2(routing.experts)
    sizes = groups.members.shape[1], width, parts, block
    _route[(count,)](scores, rows, *groups, *routing, *sizes, num_warps=1, **overlap(scores.device))


def multiply_in(x: Tensor, gate_up: Bank, groups: Groups, out: Tensor, activation: str | Clamp) -> None:
    """As `multiply_gated`, from `[tokens, hidden]` to `[chosen, tokens, inner]`."""
    _launch(x, gate_up, groups, out, gate_of(activation))


def multiply_out(x: Tensor, down: Bank, groups: Groups, out: Tensor) -> None:
    """Straight after `multiply_in`, from its result to `[chosen, tokens, hidden]`, times the shares."""
    _launch(x, down, groups, out, None)


def join(
    parts: Tensor,
    after: RmsNorm | None,
    shared: Tensor | None,
    shared_after: RmsNorm | None,
    gates: Tensor | None,
    out: Tensor,
) -> None:
    """`after(parts) + shared_after(shared) * gates`. Both are `[parts, tokens, hidden]`, to be summed."""
    count, width = out.shape
    block = triton.next_power_of_2(width)
    _join[(count,)](
        parts,
        *norm_arguments(after),
        shared,
        *norm_arguments(shared_after),
        gates,
        out,
        len(parts),
        0 if shared is None else len(shared),
        width,
        block,
        num_warps=min(max(block // 256, 1), 16),
        **overlap(out.device),
    )


def _factors(product: Product) -> Tensor:
    """Any other tensor will do for a product that has none."""
    if isinstance(product, GroupedLinear | Fp4Linear):
        return product.factors.view(torch.int32)
    return product.weight


def _launch(x: Tensor, bank: Bank, groups: Groups, out: Tensor, gate: str | None) -> None:
    (chosen, count, width), first, experts = out.shape, bank.products[0], len(bank.products)
    (outputs, inputs), pairs = tiles.size_of(first), chosen * count
    tile = tiles.expert_tile_for(first, pairs, experts)
    # Only an expert's last tile may be part full.
    most = min(pairs, (pairs + experts * (tile.tokens - 1)) // tile.tokens)
    _multiply_groups[(triton.cdiv(outputs, tile.outputs), most)](
        x,
        first.weight,
        _factors(first),
        bank.offsets,
        bank.biases,
        *groups,
        out,
        count,
        groups.members.shape[1],
        inputs,
        width,
        experts,
        triton.next_power_of_2(experts),
        gate,
        tile.tokens,
        tile.outputs,
        tile.inputs,
        first.bits if isinstance(first, GroupedLinear) else 16,
        isinstance(first, Fp4Linear),
        isinstance(first, SlicedLinear),
        inputs % tile.inputs == 0,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **overlap(x.device),
    )


@triton.jit(do_not_specialize=["room"])
def _route(
    scores: tl.tensor,
    rows: tl.tensor,
    sizes: tl.tensor,
    members: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALISE: tl.constexpr,
    gains: tl.tensor,
    HAS_GATE: tl.constexpr,
    room: tl.tensor,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, count, every = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    real, row = every < EXPERTS, tl.load(rows + token)
    gain = 1.0 if gains is None else tl.load(gains + every, real, 0.0).to(tl.float32)
    take_turn(OVERLAP)
    scores += token * WIDTH
    own = add_parts(tl.zeros((BLOCK,), tl.float32), scores, every, real, count * WIDTH, PARTS)
    if HAS_GATE:
        gate = add_parts(0.0, scores, EXPERTS, row >= 0, count * WIDTH, PARTS)
        tl.store(shares + CHOSEN * count + token, tl.sigmoid(gate))
    # Integers in the same order, of which a warp finds the largest in one instruction, even among NaNs.
    keys = own.to(tl.int32, bitcast=True)
    keys ^= keys >> 31 & 0x7FFFFFFF
    ranks = tl.full((BLOCK,), -1, tl.int32)
    for rank in tl.static_range(CHOSEN):
        free = real & (ranks < 0)
        best = free & (keys == tl.max(tl.where(free, keys, -(2**31))))
        ranks = tl.where(every == tl.min(tl.where(best, every, BLOCK)), rank, ranks)
    pairs, taken = ranks * count + token, (ranks >= 0) & (row >= 0)
    places = tl.atomic_add(sizes + every, 1, taken, sem="relaxed")
    own = tl.where(ranks >= 0 if NORMALISE else real, own, float("-inf"))
    weights = tl.exp(own - tl.max(own))
    tl.store(shares + pairs, weights / tl.sum(weights) * gain, taken)
    tl.store(members + every * room + places, pairs, taken)


@triton.jit(do_not_specialize=["count", "room"])
def _multiply_groups(
    x: tl.tensor,
    weight: tl.tensor,
    factors: tl.tensor,
    offsets: tl.tensor,
    biases: tl.tensor,
    sizes: tl.tensor,
    members: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    room: tl.tensor,
    inputs: tl.tensor,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    GATE: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    FP4: tl.constexpr,
    SLICED: tl.constexpr,
    EVEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    GATED: tl.constexpr = GATE is not None
    LINES: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    block, tile, every = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    # The gated product waits for the routing. The one after it finds its pairs while that still runs.
    if GATED:
        take_turn(OVERLAP, False)
    # An expert's tiles are neighbours, so that the later ones find its weights in the L2 cache.
    counts = tl.load(sizes + every, every < EXPERTS, 0)
    spans = tl.cdiv(counts, TOKENS)
    before = tl.cumsum(spans) <= tile
    expert, first = tl.sum(before.to(tl.int32)), (tile - tl.sum(tl.where(before, spans, 0))) * TOKENS
    if expert >= EXPERTS:
        return
    places = first + tl.arange(0, TOKENS)
    present = places < tl.load(sizes + expert)
    pairs = tl.load(members + expert * room + places, present, 0)
    weight += tl.load(offsets + 2 * expert) * 8
    factors += tl.load(offsets + 2 * expert + 1) * 4
    if not GATED:
        take_turn(OVERLAP)
    x += (pairs % count if GATED else pairs)[None, :] * inputs
    lines, inside = tile_lines(block, WIDTH, OUTPUTS, GATED), present[None, :]
    if FP4:
        total = sum_fp4(x, inside, weight + lines * 32, factors + lines, LINES, inputs, EVEN)
    elif BITS < 16:
        total = sum_grouped(x, inside, weight + lines * 8 * BITS, factors + lines, LINES, inputs, BITS, EVEN)
    elif SLICED:
        total = sum_plain(x, inside, weight + lines * SLICE, LINES * SLICE, inputs, INPUTS, EVEN)
    else:
        total = sum_plain(x, inside, weight + lines * inputs, SLICE, inputs, INPUTS, EVEN)
    # Started earlier, the next product's programs would crowd into the gaps between these.
    let_next_start(OVERLAP and GATED)
    if biases is not None:
        total += tl.trans(tl.load(biases + expert * LINES + lines)).to(tl.float32)
    result = gated_tile(total, GATE) if GATED else total * tl.load(shares + pairs, present, 0.0)[:, None]
    columns = block * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(out + pairs[:, None] * WIDTH + columns, result, present[:, None] & (columns < WIDTH))


@triton.jit
def _join(
    parts: tl.tensor,
    after: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    shared: tl.tensor,
    shared_after: tl.tensor,
    shared_eps: tl.tensor,
    SHARED_OFFSET: tl.constexpr,
    gates: tl.tensor,
    out: tl.tensor,
    PARTS: tl.constexpr,
    SHARED_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, columns, size = tl.program_id(0), tl.arange(0, BLOCK), tl.num_programs(0) * WIDTH
    at, inside, zeros = token * WIDTH + columns, columns < WIDTH, tl.zeros((BLOCK,), tl.float32)
    take_turn(OVERLAP)
    total = rms_normed(add_parts(zeros, parts, at, inside, size, PARTS), after, eps, OFFSET, WIDTH)
    if shared is not None:
        y = add_parts(zeros, shared, at, inside, size, SHARED_PARTS)
        y = rms_normed(y, shared_after, shared_eps, SHARED_OFFSET, WIDTH)
        total += y if gates is None else y * tl.load(gates + token)
    tl.store(out + at, total, inside)
