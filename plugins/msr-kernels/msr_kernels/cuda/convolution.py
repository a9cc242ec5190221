# mypy: allow-untyped-decorators, disable-error-code="import-not-found, import-untyped"
"""A short causal convolution of each channel by itself, whose last inputs a request keeps in a slot."""

from typing import NamedTuple

import attrs
import triton
import triton.language as tl
from torch import Tensor

from msr_kernels.cuda.attention import TILE
from msr_kernels.cuda.norm import add_parts
from msr_kernels.cuda.overlap import overlap, take_turn

MOST_TAPS = tl.constexpr(8)


class Runs(NamedTuple):
    """A pass's tokens are runs, end to end, each of one request. All are int32 `[tokens]`.

    They are read early, so the kernel just before must not write them.
    """

    lengths: Tensor
    """A run's length at its first token, and zero at every other."""
    sources: Tensor
    """At a run's first token: the slot that it starts from, or -1 for zeros."""
    targets: Tensor
    """The slot for the state after each token, or in a prompt, at a run's first token, after the run.
    It may be the run's source, but no other run's."""


@attrs.frozen
class GatedConvolution:
    """`second * (convolved(first * x) + bias)`, for a projection of `first`, `second` and `x`."""

    taps: Tensor
    """fp32 `[taps, channels]`. The last is for the token itself."""
    bias: Tensor | None
    states: Tensor
    """fp32 `[slots, (taps - 1) * channels]`, the oldest input first."""

    def decode(self, y: Tensor, runs: Runs, out: Tensor) -> None:
        """`y` is `[parts, tokens, width]`, to be summed."""
        taps, channels = self.taps.shape
        _step[(triton.cdiv(channels, 128), len(out))](
            y, self.taps, self.bias, self.states, *runs, out, len(y), taps, channels, 128, **overlap(y.device)
        )

    def read(self, y: Tensor, runs: Runs, tiles: Tensor, out: Tensor) -> None:
        """For pieces of prompts, with their `tiles` from `cut_tiles`. `y` is `[tokens, width]`."""
        taps, channels = self.taps.shape
        _read[(triton.cdiv(channels, 64), len(tiles))](
            y,
            self.taps,
            self.bias,
            self.states,
            *runs,
            tiles,
            out,
            taps,
            channels,
            TILE,
            64,
            **overlap(y.device),
        )


@triton.jit
def own_tile(tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first token and the length of the tile that the grid's second axis counts."""
    return tl.load(tiles + 4 * tl.program_id(1)), tl.load(tiles + 4 * tl.program_id(1) + 3)


@triton.jit
def load_lines(at: tl.tensor, inside: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr) -> tl.tuple:
    lines: tl.tuple = ()
    for n in tl.static_range(COUNT):
        lines += (tl.load(at + n * STRIDE, inside, 0.0),)
    return lines


@triton.jit
def convolve_token(
    x: tl.tensor,
    recent: tl.tuple,
    taps: tl.tuple,
    target: tl.tensor,
    inside: tl.tensor,
    STRIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """Its result, and the inputs to keep, which it also writes to `target`."""
    inputs, total = recent + (x,), tl.zeros_like(x)  # noqa: RUF005 (Triton cannot unpack a tuple)
    # The target may be the source, which several threads may read.
    tl.debug_barrier()
    for n in tl.static_range(len(taps)):
        total = tl.fma(inputs[n], taps[n], total)
        if n > 0:
            tl.store(target + (n - 1) * STRIDE, inputs[n], inside)
    return total, inputs[1:]


@triton.jit
def _inputs_at(
    y: tl.tensor,
    recent: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    opens: tl.tensor,
    known: tl.tensor,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """`at` counts tokens from `y`'s. If that `opens` a run, earlier ones are in `recent`, if `known`."""
    early = opens & (at < 0)
    x = tl.load(y + at * WIDTH, inside & ~early, 0.0).to(tl.float32)
    if GATED:
        x *= tl.load(y + at * WIDTH + 2 * STRIDE, inside & ~early, 0.0).to(tl.float32)
    return tl.where(early, tl.load(recent + (at + TAPS - 1) * STRIDE, inside & early & known, 0.0), x)


@triton.jit
def convolve_tile(
    y: tl.tensor,
    recent: tl.tensor,
    taps: tl.tensor,
    inside: tl.tensor,
    length: tl.tensor,
    opens: tl.tensor,
    known: tl.tensor,
    TILE: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """The first four are lines, with an entry for each channel. Tokens from `length` on give zeros."""
    tokens = tl.arange(0, TILE)[:, None]
    total, wanted = tl.zeros((TILE, y.shape[1]), tl.float32), inside & (tokens < length)
    for n in tl.static_range(TAPS):
        x = _inputs_at(y, recent, tokens + n + 1 - TAPS, wanted, opens, known, TAPS, WIDTH, STRIDE, GATED)
        total = tl.fma(x, tl.load(taps + n * CHANNELS, inside, 0.0).broadcast_to(x.shape), total)
    return total


@triton.jit
def keep_last(
    y: tl.tensor,
    recent: tl.tensor,
    target: tl.tensor,
    inside: tl.tensor,
    length: tl.tensor,
    known: tl.tensor,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """Writes the last inputs of the run that starts at `y`. Nothing may read `recent` afterwards."""
    lines = tl.arange(0, MOST_TAPS)[:, None]
    inside &= lines < TAPS - 1
    x = _inputs_at(y, recent, length + lines + 1 - TAPS, inside, True, known, TAPS, WIDTH, STRIDE, GATED)
    tl.debug_barrier()
    tl.store(target + lines * STRIDE, x, inside)


@triton.jit
def _step(
    y: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    lengths: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    PARTS: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    SLOT: tl.constexpr = (TAPS - 1) * CHANNELS
    own, first = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    length, source = tl.load(lengths + first), tl.load(sources + first).to(tl.int64)
    if length == 0:
        return
    inside, size, zeros = own < CHANNELS, tl.num_programs(1) * 3 * CHANNELS, tl.zeros((BLOCK,), tl.float32)
    recent = load_lines(states + source * SLOT + own, inside & (source >= 0), TAPS - 1, CHANNELS)
    weights = load_lines(taps + own, inside, TAPS, CHANNELS)
    base = zeros if bias is None else tl.load(bias + own, inside, 0.0).to(tl.float32)
    take_turn(OVERLAP)
    for token in range(first, first + length):
        at, target = token * 3 * CHANNELS + own, states + tl.load(targets + token).to(tl.int64) * SLOT + own
        gate = add_parts(zeros, y, at, inside, size, PARTS)
        second = add_parts(zeros, y, at + CHANNELS, inside, size, PARTS)
        x = add_parts(zeros, y, at + 2 * CHANNELS, inside, size, PARTS)
        mixed, recent = convolve_token(gate * x, recent, weights, target, inside, CHANNELS)
        tl.store(out + token * CHANNELS + own, second * (mixed + base), inside)


@triton.jit
def _read(
    y: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    lengths: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    SLOT: tl.constexpr = (TAPS - 1) * CHANNELS
    WIDTH: tl.constexpr = 3 * CHANNELS
    own, tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :], tl.arange(0, TILE)[:, None]
    take_turn(OVERLAP)
    first, length = own_tile(tiles)
    if length == 0:
        return
    run, source = tl.load(lengths + first), tl.load(sources + first).to(tl.int64)
    inputs, recent, inside, known = (
        y + first * WIDTH + own,
        states + source * SLOT + own,
        own < CHANNELS,
        source >= 0,
    )
    mixed = convolve_tile(
        inputs,
        recent,
        taps + own,
        inside,
        length,
        run > 0,
        known,
        TILE,
        TAPS,
        CHANNELS,
        WIDTH,
        CHANNELS,
        True,
    )
    if bias is not None:
        mixed += tl.load(bias + own, inside, 0.0).to(tl.float32)
    mixed *= tl.load(inputs + tokens * WIDTH + CHANNELS, inside & (tokens < length), 0.0).to(tl.float32)
    tl.store(out + (first + tokens) * CHANNELS + own, mixed, inside & (tokens < length))
    # Only a run's first tile reads the slot, so that one writes it.
    if run > 0:
        target = states + tl.load(targets + first).to(tl.int64) * SLOT + own
        keep_last(inputs, recent, target, inside, run, known, TAPS, WIDTH, CHANNELS, True)
