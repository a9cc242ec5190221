# mypy: allow-untyped-decorators, disable-error-code="import-not-found, import-untyped"
"""The residual stream: embedding tokens into it, adding to it, its RMS norm, and its logits' cap."""

from typing import Protocol

import triton
import triton.language as tl
from torch import Tensor

from msr_kernels.cuda.overlap import overlap, take_turn

GIVEN = tl.constexpr(-1)
"""In place of a token: its embedding is already in the stream."""
SAMPLED = tl.constexpr(-2)
"""In place of a token: the one that its row sampled last."""


class RmsNorm(Protocol):
    """Its result is multiplied by `weight + offset`."""

    @property
    def weight(self) -> Tensor: ...

    @property
    def eps(self) -> float: ...

    @property
    def offset(self) -> float: ...


def embed(table: Tensor, tokens: Tensor, rows: Tensor, sampled: Tensor, out: Tensor, gain: float) -> None:
    """Writes each token's embedding, times `gain`, to `out`, and zeros where its row is negative."""
    width = table.shape[1]
    _embed[(len(out),)](table, tokens, rows, sampled, out, width, triton.next_power_of_2(width), gain)


def add_norm(
    stream: Tensor,
    norm: RmsNorm | None,
    out: Tensor,
    update: Tensor | None = None,
    after: RmsNorm | None = None,
    gain: float = 1.0,
    stream_gain: float = 1.0,
) -> None:
    """Makes `stream` `(stream + after(update) * gain) * stream_gain`, and writes that, or its norm, to `out`.

    All are `[tokens, width]`, but `update` may be `[parts, tokens, width]`: parts still to be summed.
    """
    _launch(stream, *norm_arguments(norm), out, update, after, gain, stream_gain)


def norm_arguments(norm: RmsNorm | None) -> tuple[Tensor | None, float, float]:
    return (None, 0.0, 0.0) if norm is None else (norm.weight, norm.eps, norm.offset)


def normed(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """The RMS norm over the last dimension, as a new tensor."""
    lines, out = x.reshape(-1, x.shape[-1]), x.new_empty(x.shape)
    if len(lines):
        _launch(lines if lines.stride(1) == 1 else lines.contiguous(), weight, eps, offset, out)
    return out


def cap_logits(logits: Tensor, gain: float, cap: float | None) -> None:
    """Multiplies them in place, and then caps them softly."""
    if gain != 1 or cap is not None:
        count, vocab = logits.shape
        _cap[(triton.cdiv(vocab, 2048), count)](logits, gain, cap, vocab, 2048, **overlap(logits.device))


def _launch(
    stream: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float,
    out: Tensor,
    update: Tensor | None = None,
    after: RmsNorm | None = None,
    gain: float = 1.0,
    stream_gain: float = 1.0,
) -> None:
    count, width = stream.shape
    block = triton.next_power_of_2(width)
    _add_norm[(count,)](
        stream,
        update,
        weight,
        out,
        stream.numel(),
        eps,
        *((None, None, None) if after is None else (after.weight, after.eps, after.offset)),
        # No constant, since each layer may have its own.
        None if stream_gain == 1 else float(stream_gain),
        offset,
        gain,
        width,
        stream.stride(0),
        0 if update is None else update.numel() // stream.numel(),
        block,
        num_warps=min(max(block // 256, 1), 16),
        **overlap(stream.device),
    )


@triton.jit
def soft_cap(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """`cap * tanh(x / cap)`. The card's own tanh has only eleven bits."""
    return cap - 2 * cap / (tl.exp(x * (2 / cap)) + 1)


@triton.jit
def load_gains(at: tl.tensor, inside: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    gains = tl.load(at, inside, 0.0).to(tl.float32)
    if OFFSET != 0:
        gains += OFFSET
    return gains


@triton.jit
def rms_normed(
    x: tl.tensor, weight: tl.tensor, eps: tl.tensor, OFFSET: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Over the last dimension, which is zero past `WIDTH`. Without a weight, `x` as it is."""
    if weight is not None:
        columns = tl.arange(0, x.shape[-1])
        gains = load_gains(weight + columns, columns < WIDTH, OFFSET)
        x *= tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / WIDTH + eps) * gains
    return x


@triton.jit
def _embed(
    table: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    sampled: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GAIN: tl.constexpr,
) -> None:
    index, columns = tl.program_id(0), tl.arange(0, BLOCK)
    token, row = tl.load(tokens + index), tl.load(rows + index)
    if (token == SAMPLED) & (row >= 0):
        token = tl.load(sampled + row)
    if (token != GIVEN) | (row < 0):
        values = tl.load(table + token.to(tl.int64) * WIDTH + columns, (columns < WIDTH) & (row >= 0), 0.0)
        if GAIN != 1:
            values = values.to(tl.float32) * GAIN
        tl.store(out + index * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def _add_norm(
    stream: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    part_size: tl.tensor,
    eps: tl.tensor,
    after: tl.tensor,
    after_eps: tl.tensor,
    AFTER_OFFSET: tl.constexpr,
    stream_gain: tl.tensor,
    OFFSET: tl.constexpr,
    GAIN: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Four to a thread in every dtype. Trading them would take shared memory, which a product has filled.
    columns = tl.max_contiguous(tl.arange(0, BLOCK), min(BLOCK, 4))
    inside, at = columns < WIDTH, tl.program_id(0) * WIDTH + columns
    own = tl.program_id(0) * STRIDE + columns
    if weight is not None:
        gains = load_gains(weight + columns, inside, OFFSET)
    if after is not None:
        after_gains = load_gains(after + columns, inside, AFTER_OFFSET)
    take_turn(OVERLAP)
    x = tl.load(stream + own, inside, 0.0).to(tl.float32)
    if PARTS > 0:
        if after is None and GAIN == 1:
            x = add_parts(x, update, at, inside, part_size, PARTS)
        else:
            y = add_parts(tl.zeros_like(x), update, at, inside, part_size, PARTS)
            if after is not None:
                y *= tl.rsqrt(tl.sum(y * y) / WIDTH + after_eps) * after_gains
            x += y * GAIN
        if stream_gain is not None:
            x *= stream_gain
        tl.store(stream + own, x, inside)
    tl.store(out + at, x if weight is None else x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gains, inside)


@triton.jit
def add_parts(
    total: tl.tensor, parts: tl.tensor, at: tl.tensor, inside: tl.tensor, size: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    for part in tl.static_range(PARTS):
        total += tl.load(parts + part * size + at, inside, 0.0).to(tl.float32)
    return total


@triton.jit
def _cap(
    logits: tl.tensor,
    GAIN: tl.constexpr,
    CAP: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    logits += tl.program_id(1) * VOCAB + tokens
    take_turn(OVERLAP)
    values = tl.load(logits, tokens < VOCAB) * GAIN
    if CAP is not None:
        values = soft_cap(values, CAP)
    tl.store(logits, values, tokens < VOCAB)
