# mypy: allow-untyped-decorators, disable-error-code="import-not-found, import-untyped"
"""The gated delta rule: each head has a matrix that fades, and learns each token's value for its key.

Decoding is one kernel, which reads and writes each matrix once. A prompt goes a tile at a time through the
matrix units: `_mix` convolves, `_solve` works out each tile for any matrix that it may start from, `_carry`
takes the matrix through them, and `_gate` finishes. So a cut at a multiple of `TILE` changes no bit.

In a slot each head has its matrix, a line for each value, and then a copy of its own of the convolution's
inputs. Heads that share their keys would otherwise write what another still reads.
"""

from typing import NamedTuple

import attrs
import torch
import triton
import triton.language as tl
from torch import Tensor

from msr_kernels.cuda.attention import TILE
from msr_kernels.cuda.convolution import Runs, convolve_tile, convolve_token, keep_last, load_lines, own_tile
from msr_kernels.cuda.norm import RmsNorm, add_parts, load_gains, norm_arguments, rms_normed
from msr_kernels.cuda.overlap import overlap, take_turn
from msr_kernels.cuda.tiles import card_of

WIDEST_HEAD = 128
_TILE, _LEVELS = tl.constexpr(TILE), tl.constexpr(TILE.bit_length() - 1)
# The lines that a prompt's token has in `Work`, for each head. After them come its weights within its tile.
_QUERY, _KEY, _VALUE, _READ, _RESULT, _LINES = (tl.constexpr(n) for n in range(6))


@attrs.frozen
class Sizes:
    """The projection has queries, keys, values and gates, and then each head's strength and time step."""

    key_heads: int
    key_dim: int
    heads: int
    value_dim: int
    tiled: bool
    """Head h has key head `h % key_heads`. Otherwise neighbours share one."""
    taps: int

    @property
    def block(self) -> int:
        """The kernels fill up keys and values with zeros, to this width."""
        return max(1 << (max(self.key_dim, self.value_dim) - 1).bit_length(), 32)

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def width(self) -> int:
        return self.channels + self.heads * (self.value_dim + 2)

    @property
    def head_size(self) -> int:
        return self.block * (self.block + 3 * (self.taps - 1))

    @property
    def state_size(self) -> int:
        return self.heads * self.head_size


class Work(NamedTuple):
    """What a prompt's kernels hand each other. Layers may share it."""

    lines: Tensor
    fades: Tensor

    @classmethod
    def for_any(cls, layers: list[Sizes], tokens: int, device: torch.device) -> "Work":
        size = max(it.heads * (_LINES.value * it.block + TILE) for it in layers)
        fades = torch.zeros(tokens * max(it.heads for it in layers), dtype=torch.float32, device=device)
        return cls(torch.zeros(tokens * size, dtype=torch.bfloat16, device=device), fades)


@attrs.frozen
class Delta:
    sizes: Sizes
    taps: Tensor
    """fp32 `[taps, channels]`. The last is for the token itself."""
    rates: Tensor
    """fp32 `[heads, 2]`: the log of what a matrix keeps in a unit of time, and the time step's bias."""
    norm: RmsNorm
    states: Tensor
    """fp32 `[slots, state_size]`."""
    work: Work

    def decode(self, y: Tensor, runs: Runs, out: Tensor) -> None:
        """`y` is `[parts, tokens, width]`, to be summed."""
        weights = self.taps, self.rates, *norm_arguments(self.norm)
        _step[(self.sizes.heads, len(out))](
            y, *weights, self.states, *runs, out, len(y), self.sizes, 16, num_warps=4, **overlap(y.device)
        )

    def read(self, y: Tensor, runs: Runs, tiles: Tensor, out: Tensor) -> None:
        """For pieces of prompts, with their `tiles` from `cut_tiles`. `y` is `[tokens, width]`."""
        heads, sizes, options = self.sizes.heads, self.sizes, overlap(y.device)
        _mix[(3 * heads, len(tiles))](
            y, self.taps, self.states, *runs[:2], tiles, self.work.lines, sizes, num_warps=8, **options
        )
        _solve[(heads, len(tiles))](y, self.rates, tiles, *self.work, sizes, **options)
        stages = 2 if card_of(y.device).shared_bytes >= 160 * 1024 else 1
        _carry[(self.sizes.block // 32, heads)](
            y, self.states, *runs, *self.work, len(y), sizes, 32, num_stages=stages, **options
        )
        _gate[(len(y), triton.cdiv(heads, 8))](
            y, self.work.lines, *norm_arguments(self.norm), out, sizes, 8, **options
        )


@triton.jit
def _columns(
    head: tl.tensor, kind: tl.tensor, dims: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a head's queries, keys, values or gates (`kind` 0 to 3) are projected, and which exist."""
    key_head = head % S.key_heads if S.tiled else head // (S.heads // S.key_heads)
    keys = (kind * S.key_heads + key_head) * S.key_dim
    values = 2 * S.key_heads * S.key_dim + ((kind - 2) * S.heads + head) * S.value_dim
    return tl.where(kind < 2, keys, values) + dims, dims < tl.where(kind < 2, S.key_dim, S.value_dim)


@triton.jit
def _state(states: tl.tensor, slot: tl.tensor, head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return states + (slot.to(tl.int64) * S.heads + head) * S.head_size


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0) + tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + 1e-6)


@triton.jit
def _step(
    y: tl.tensor,
    taps: tl.tensor,
    rates: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    states: tl.tensor,
    lengths: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    PARTS: tl.constexpr,
    S: tl.constexpr,
    BAND: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The matrix goes through in bands, so that reading, arithmetic and writing overlap."""
    BLOCK: tl.constexpr = S.block
    BANDS: tl.constexpr = BLOCK // BAND
    head, first, size = tl.program_id(0), tl.program_id(1), tl.num_programs(1) * S.width
    length, source = tl.load(lengths + first), tl.load(sources + first)
    if length == 0:
        return
    kinds, dims, bands = tl.arange(0, 4)[:, None], tl.arange(0, BLOCK), tl.arange(0, BANDS)[:, None]
    columns, inside = _columns(head, kinds, dims[None, :], S)
    cells, held = tl.arange(0, BAND)[:, None] * BLOCK + dims[None, :], (BLOCK + kinds) * BLOCK + dims[None, :]
    mixes, state, known = inside & (kinds < 3), _state(states, source, head, S), source >= 0
    # All this arrives while the projection still runs.
    recent = load_lines(state + held, mixes & known, S.taps - 1, 3 * BLOCK)
    weights = load_lines(taps + columns, mixes, S.taps, S.channels)
    gains = load_gains(norm + dims, dims < S.value_dim, OFFSET)
    decay, bias = tl.load(rates + 2 * head), tl.load(rates + 2 * head + 1)
    take_turn(OVERLAP)
    for token in range(first, first + length):
        own, target = y + token * S.width, _state(states, tl.load(targets + token), head, S)
        x = add_parts(tl.zeros((4, BLOCK), tl.float32), own, columns, inside, size, PARTS)
        strength = tl.sigmoid(add_parts(0.0, own, S.width - 2 * S.heads + head, length > 0, size, PARTS))
        time = add_parts(0.0, own, S.width - S.heads + head, length > 0, size, PARTS)
        mixed, recent = convolve_token(x, recent, weights, target + held, mixes, 3 * BLOCK)
        x = _silu(tl.where(kinds < 3, mixed, x))
        x = tl.where(kinds < 2, _unit(x), x)
        q, k, v, gate = _line(x, 0), _line(x, 1), _line(x, 2).reshape(BANDS, BAND), _line(x, 3)
        fade, results = tl.exp(decay * _softplus(time + bias)), tl.zeros_like(v)
        for band in tl.range(BANDS, num_stages=4):
            matrix = tl.load(state + band * BAND * BLOCK + cells, known, 0.0) * fade
            news = (_line(v, band) - tl.sum(matrix * k[None, :], 1)) * strength
            matrix += news[:, None] * k[None, :]
            tl.store(target + band * BAND * BLOCK + cells, matrix)
            results = tl.where(bands == band, tl.sum(matrix * q[None, :], 1)[None, :], results)
        result = results.reshape(BLOCK) * S.key_dim**-0.5
        result *= tl.rsqrt(tl.sum(result * result) / S.value_dim + eps) * gains
        tl.store(out + (token * S.heads + head) * S.value_dim + dims, result * gate, dims < S.value_dim)
        state, known = target, length > 0


@triton.jit
def _line(x: tl.tensor, line: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, x.shape[0])[:, None] == line, x, 0.0), 0)


@triton.jit
def _work(lines: tl.tensor, token: tl.tensor, head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return lines + (token * S.heads + head) * (_LINES * S.block + _TILE)


@triton.jit
def _mix(
    y: tl.tensor,
    taps: tl.tensor,
    states: tl.tensor,
    lengths: tl.tensor,
    sources: tl.tensor,
    tiles: tl.tensor,
    lines: tl.tensor,
    S: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A tile's queries, keys or values, for one head."""
    head, kind = tl.program_id(0) // 3, tl.program_id(0) % 3
    tokens, dims = tl.arange(0, _TILE)[:, None], tl.arange(0, S.block)[None, :]
    take_turn(OVERLAP)
    first, length = own_tile(tiles)
    if length == 0:
        return
    source, opens = tl.load(sources + first), tl.load(lengths + first) > 0
    columns, inside = _columns(head, kind, dims, S)
    recent = _state(states, source, head, S) + (S.block + kind) * S.block + dims
    inputs = y + first * S.width + columns, recent, taps + columns, inside, length, opens, source >= 0
    x = _silu(convolve_tile(*inputs, _TILE, S.taps, S.channels, S.width, 3 * S.block, False))
    work = _work(lines, first + tokens, head, S) + kind * S.block + dims
    tl.store(work, tl.where(kind < 2, _unit(x), x), tokens < length)


@triton.jit
def _solve(
    y: tl.tensor,
    rates: tl.tensor,
    tiles: tl.tensor,
    lines: tl.tensor,
    fades: tl.tensor,
    S: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Changes a tile's lines so that, from any matrix M, it learns `news = VALUE - READ @ M`.

    It then gives `QUERY @ M + weights @ news`, and leaves `fade * M + KEY.T @ news`.
    """
    head, tokens, dims = tl.program_id(0), tl.arange(0, _TILE), tl.arange(0, S.block)[None, :]
    take_turn(OVERLAP)
    first, length = own_tile(tiles)
    if length == 0:
        return
    real, later, earlier = tokens < length, tokens[:, None], tokens[None, :]
    work, wanted = _work(lines, first + later, head, S), real[:, None]
    q = tl.load(work + _QUERY * S.block + dims, wanted, 0.0)
    k = tl.load(work + _KEY * S.block + dims, wanted, 0.0)
    v = tl.load(work + _VALUE * S.block + dims, wanted, 0.0)
    steps = y + (first + tokens + 1) * S.width - S.heads + head
    strengths = tl.sigmoid(tl.load(steps - S.heads, real, 0.0).to(tl.float32))
    times = _softplus(tl.load(steps, real, 0.0).to(tl.float32) + tl.load(rates + 2 * head + 1))
    # The log of what is left of M at each token. It only falls.
    left = tl.cumsum(tl.where(real, tl.load(rates + 2 * head) * times, 0.0))
    last, shares, scale = tl.min(left), tl.exp(left), S.key_dim**-0.5
    between = tl.exp(tl.where(later >= earlier, left[:, None] - left[None, :], float("-inf")))
    # The lines are written where they were read.
    tl.debug_barrier()
    tl.store(fades + first * S.heads + head, tl.exp(last))
    tl.store(work + _QUERY * S.block + dims, q.to(tl.float32) * (shares * scale)[:, None], wanted)
    tl.store(work + _KEY * S.block + dims, k.to(tl.float32) * tl.exp(last - left)[:, None], wanted)
    tl.store(work + _LINES * S.block + earlier, tl.dot(q, tl.trans(k)) * between * scale, wanted)
    solved = _inverse(tl.dot(k, tl.trans(k)) * between * strengths[:, None]) * strengths[None, :]
    tl.store(work + _READ * S.block + dims, _fine_dot(solved * shares[None, :], k), wanted)
    tl.store(work + _VALUE * S.block + dims, _fine_dot(solved, v), wanted)


@triton.jit
def _fine_dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """With sixteen bits of `left`. Where keys repeat, its terms all but cancel, and their errors add up."""
    high = left.to(tl.bfloat16)
    return tl.dot(high, right, tl.dot((left - high.to(tl.float32)).to(tl.bfloat16), right))


@triton.jit
def _inverse(overlaps: tl.tensor) -> tl.tensor:
    """Of the identity plus what lies below the diagonal, from blocks that double in size.

    A series in its powers takes as many products, but they grow huge where keys repeat.
    """
    later, earlier = tl.arange(0, _TILE)[:, None], tl.arange(0, _TILE)[None, :]
    apart = tl.where(later > earlier, later ^ earlier, 0)
    inverse = tl.where(later == earlier, 1.0, tl.where(apart == 1, -overlaps, 0.0))
    for level in range(1, _LEVELS):
        # No entry is far above one, and fp16 has three more bits than bf16.
        known, below = inverse.to(tl.float16), tl.where(apart >> level == 1, overlaps, 0.0).to(tl.float16)
        inverse -= tl.dot(tl.dot(known, below).to(tl.float16), known)
    return inverse


@triton.jit(do_not_specialize=["count"])
def _carry(
    y: tl.tensor,
    states: tl.tensor,
    lengths: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    lines: tl.tensor,
    fades: tl.tensor,
    count: tl.tensor,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes some columns of one head's matrix through every run."""
    head, tokens, dims = tl.program_id(1), tl.arange(0, _TILE), tl.arange(0, S.block)
    own = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cells = own * S.block + dims[:, None]
    take_turn(OVERLAP)
    first, length = 0, tl.load(lengths)
    while length > 0:
        source, end = tl.load(sources + first), first + length
        state, target = _state(states, source, head, S), _state(states, tl.load(targets + first), head, S)
        matrix = tl.load(state + cells, source >= 0, 0.0)
        for kind in tl.static_range(3):
            columns, inside = _columns(head, kind, own, S)
            held, inputs = (S.block + kind) * S.block + own, y + first * S.width + columns
            keep_last(
                inputs,
                state + held,
                target + held,
                inside,
                length,
                source >= 0,
                S.taps,
                S.width,
                3 * S.block,
                False,
            )
        for start in range(first, end, _TILE):
            work, real = _work(lines, start + tokens[:, None], head, S), start + tokens[:, None] < end
            narrow = matrix.to(tl.bfloat16)
            known = tl.dot(tl.load(work + _READ * S.block + dims[None, :], real, 0.0), narrow)
            news = (tl.load(work + _VALUE * S.block + own, real, 0.0).to(tl.float32) - known).to(tl.bfloat16)
            result = tl.dot(tl.load(work + _QUERY * S.block + dims[None, :], real, 0.0), narrow)
            result = tl.dot(tl.load(work + _LINES * S.block + tokens[None, :], real, 0.0), news, result)
            writes = tl.trans(tl.load(work + _KEY * S.block + dims[None, :], real, 0.0))
            matrix = tl.dot(writes, news, matrix * tl.load(fades + start * S.heads + head))
            tl.store(work + _RESULT * S.block + own, result, real)
        tl.store(target + cells, matrix)
        first, length = end, tl.load(lengths + end, end < count, 0)


@triton.jit
def _gate(
    y: tl.tensor,
    lines: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    out: tl.tensor,
    S: tl.constexpr,
    HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, dims = tl.program_id(0), tl.arange(0, S.block)[None, :]
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    at, inside = heads * S.value_dim + dims, (heads < S.heads) & (dims < S.value_dim)
    take_turn(OVERLAP)
    results = tl.load(_work(lines, token, heads, S) + _RESULT * S.block + dims, inside, 0.0).to(tl.float32)
    gates = _silu(tl.load(y + token * S.width + S.channels + at, inside, 0.0).to(tl.float32))
    results = rms_normed(results, norm, eps, OFFSET, S.value_dim) * gates
    tl.store(out + token * S.heads * S.value_dim + at, results, inside)
