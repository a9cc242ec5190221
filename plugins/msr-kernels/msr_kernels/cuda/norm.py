# mypy: allow-untyped-decorators, disable-error-code="import-not-found, import-untyped"
"""The residual stream: embedding tokens into it, adding to it, and its RMS norm."""

import triton
import triton.language as tl
from torch import Tensor

from msr_kernels.cuda.overlap import overlap, take_turn

GIVEN = tl.constexpr(-1)
"""In place of a token: its embedding is already in the stream."""
SAMPLED = tl.constexpr(-2)
"""In place of a token: the one that its row sampled last."""


def embed(table: Tensor, tokens: Tensor, rows: Tensor, sampled: Tensor, out: Tensor) -> None:
    """Writes each token's embedding to `out`, and zeros where its row is negative."""
    width = table.shape[1]
    _embed[(len(out),)](table, tokens, rows, sampled, out, width, triton.next_power_of_2(width))


def add_norm(stream: Tensor, update: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None:
    """Adds `update` to `stream` in place, and writes the sum's norm to `out`. All are `[tokens, width]`.

    `update` may be `[parts, tokens, width]`: parts that are still to be summed.
    """
    count, width = stream.shape
    parts = 0 if update is None else update.numel() // stream.numel()
    block = triton.next_power_of_2(width)
    _add_norm[(count,)](
        stream,
        update,
        weight,
        out,
        stream.numel(),
        eps,
        width,
        parts,
        block,
        num_warps=min(max(block // 256, 1), 16),
        **overlap(stream.device),
    )


@triton.jit
def _embed(
    table: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    sampled: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, columns = tl.program_id(0), tl.arange(0, BLOCK)
    token, row = tl.load(tokens + index), tl.load(rows + index)
    if (token == SAMPLED) & (row >= 0):
        token = tl.load(sampled + row)
    if (token != GIVEN) | (row < 0):
        values = tl.load(table + token.to(tl.int64) * WIDTH + columns, (columns < WIDTH) & (row >= 0), 0.0)
        tl.store(out + index * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def _add_norm(
    stream: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    part_size: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Four to a thread in every dtype. Trading them would take shared memory, which a product has filled.
    columns = tl.max_contiguous(tl.arange(0, BLOCK), min(BLOCK, 4))
    inside, at = columns < WIDTH, tl.program_id(0) * WIDTH + columns
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    take_turn(OVERLAP)
    x = tl.load(stream + at, inside, 0.0).to(tl.float32)
    if PARTS > 0:
        for part in tl.static_range(PARTS):
            x += tl.load(update + part * part_size + at, inside, 0.0).to(tl.float32)
        tl.store(stream + at, x, inside)
    tl.store(out + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain, inside)
