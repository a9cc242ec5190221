# mypy: allow-untyped-decorators, disable-error-code="import-not-found, import-untyped"
"""The loops that sum one tile of a product along its inputs. All give `[tokens, outputs]` in fp32.

They add sixteen inputs at a time in the same order, so a tile's shape and its loop change no bit.
"""

import triton
import triton.language as tl

from msr_kernels import grouped
from msr_kernels.products import SlicedLinear

GROUP, CHUNK = tl.constexpr(grouped.GROUP), tl.constexpr(grouped.CHUNK)
SLICE = tl.constexpr(SlicedLinear.SLICE)

# These take two weights at once. In bf16, 0x4300 with seven low bits is 128 plus their value. 0x4308 is thus
# 136, and 0x4380 is 256, which turns the eighth bit into a sign.
_FOUR_BITS = tl.constexpr("""{
    .reg .b32 value, minus_one, zero;
    mov.b32 minus_one, 0xbf80bf80;
    mov.b32 zero, 0x43084308;
    shr.b32 value, $1, SHIFT;
    lop3.b32 value, value, 0x000f000f, 0x43004300, 0xea;
    fma.rn.bf16x2 value, zero, minus_one, value;
    fma.rn.bf16x2 $0, value, $2, $3;
}""")
_EIGHT_BITS = tl.constexpr("""{
    .reg .b32 value, minus_one, zero;
    mov.b32 minus_one, 0xbf80bf80;
    shr.b32 value, $1, SHIFT;
    lop3.b32 zero, value, 0x00800080, 0x43004300, 0xea;
    lop3.b32 value, value, 0x007f007f, 0x43004300, 0xea;
    fma.rn.bf16x2 value, zero, minus_one, value;
    fma.rn.bf16x2 $0, value, $2, $3;
}""")


# $2 holds a chunk's four powers. `Fp4Linear` says where the bits are.
_FP4 = tl.constexpr("""{
    .reg .b32 value, more, scale, zero;
    mov.b32 zero, 0x80008000;
    prmt.b32 scale, $2, 0, 0x4PLACE4PLACE;
    shl.b32 scale, scale, 7;
    MOVES
    fma.rn.bf16x2 $0, value, scale, zero;
} // $3""")
_LAST_MOVES = tl.constexpr("""
    shl.b32 value, $1, 1;
    and.b32 value, value, 0x80008000;
    shr.b32 more, $1, 5;
    lop3.b32 value, more, 0x01000100, value, 0xea;
    shr.b32 more, $1, 4;
    lop3.b32 value, more, 0x00c000c0, value, 0xea;
""")
_FP4_REST = tl.constexpr(2.0 ** (126 - grouped.Fp4Linear.RAISED))


@triton.constexpr_function
def _unpacking_fp4(place: int) -> str:
    moves = f"shl.b32 value, $1, {3 * place}; and.b32 value, value, 0x81c081c0;"
    text = str(_FP4.value).replace("MOVES", _LAST_MOVES.value if place == 3 else moves)
    return text.replace("PLACE", str(place))


@triton.constexpr_function
def _unpacking(bits: int, place: int) -> str:
    return str((_FOUR_BITS if bits == 4 else _EIGHT_BITS).value).replace("SHIFT", str(bits * place))


@triton.jit
def tile_lines(block: tl.tensor, width: tl.tensor, OUTPUTS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """A column of the matrix's lines. A gated tile alternates those of the gate and of what it gates."""
    lines = block * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    return tl.minimum(lines // 2, width - 1) + lines % 2 * width if GATED else tl.minimum(lines, width - 1)


@triton.jit
def gated_tile(total: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    gate, up = tl.split(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)))
    return gated(gate, up, GATE)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(GATE, "=&r,r,r", [gate, up], tl.float32, True, 1)


@triton.jit
def sum_plain(
    x: tl.tensor,
    present: tl.tensor,
    weight: tl.tensor,
    stride: tl.tensor,
    length: tl.tensor,
    INPUTS: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """`x` is a line of pointers to tokens, and `weight` a column to outputs, with slices `stride` apart."""
    steps = tl.arange(0, INPUTS)
    weight += (steps // SLICE * stride + steps % SLICE)[None, :]
    x += steps[:, None]
    # The weights are the left operand, because the matrix units want that one tall.
    total = tl.zeros((weight.shape[0], x.shape[1]), tl.float32)
    for done in range(0, length, INPUTS):
        if EVEN:
            left, right = tl.load(weight), tl.load(x, present, 0.0)
        else:
            left = tl.load(weight, steps[None, :] < length - done, 0.0)
            right = tl.load(x, present & (steps[:, None] < length - done), 0.0)
        total = tl.dot(left, right, total)
        weight += INPUTS // SLICE * stride
        x += INPUTS
    return tl.trans(total)


@triton.jit
def sum_grouped(
    x: tl.tensor,
    present: tl.tensor,
    words: tl.tensor,
    factors: tl.tensor,
    outputs: tl.tensor,
    length: tl.tensor,
    BITS: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """For a `GroupedLinear`, whose weights become bf16 in registers, on their way to the matrix units."""
    steps = tl.arange(0, GROUP)
    words += steps[None, :]
    x += steps[:, None]
    total = tl.zeros((words.shape[0], x.shape[1]), tl.float32)
    for done in range(0, length, CHUNK):
        for half in tl.static_range(BITS // 4):
            packed = tl.load(words + half * GROUP)
            for place in tl.static_range(16 // BITS):
                group = half * 2 + place
                pair = tl.load(factors + group * outputs)
                scale = pair.to(tl.int16).to(tl.bfloat16, bitcast=True)
                centre = (pair >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
                left = tl.inline_asm_elementwise(
                    _unpacking(BITS, place), "=r,r,r,r", [packed, scale, centre], tl.bfloat16, True, 2
                )
                inside = present if EVEN else present & (steps[:, None] < length - done - group * GROUP)
                total = tl.dot(left, tl.load(x + group * GROUP, inside, 0.0), total)
        words += outputs * 8 * BITS
        factors += outputs * (CHUNK // GROUP)
        x += CHUNK
    return tl.trans(total)


@triton.jit
def sum_fp4(
    x: tl.tensor,
    present: tl.tensor,
    words: tl.tensor,
    factors: tl.tensor,
    outputs: tl.tensor,
    length: tl.tensor,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """The same for an `Fp4Linear`."""
    steps = tl.arange(0, GROUP)
    words += steps[None, :]
    x += steps[:, None]
    total = tl.zeros((words.shape[0], x.shape[1]), tl.float32)
    for done in range(0, length, CHUNK):
        packed, powers = tl.load(words), tl.load(factors)
        for place in tl.static_range(4):
            left = tl.inline_asm_elementwise(
                _unpacking_fp4(place), "=r,r,r,r", [packed, powers], tl.bfloat16, True, 2
            )
            inside = present if EVEN else present & (done + place * GROUP < length)
            total = tl.dot(left, tl.load(x + place * GROUP, inside, 0.0), total)
        words += outputs * GROUP
        factors += outputs
        x += CHUNK
    return tl.trans(total * _FP4_REST)
