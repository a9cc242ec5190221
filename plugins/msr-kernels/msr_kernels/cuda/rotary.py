# mypy: allow-untyped-decorators, disable-error-code="import-not-found, import-untyped"
"""Between the projection and attention: the heads' norms, their rotation, and the write to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from msr_kernels.cuda.attention import locate
from msr_kernels.cuda.overlap import overlap, take_turn


def rotate_and_store(
    qkv: Tensor,
    rows: Tensor,
    positions: Tensor,
    rope: tuple[Tensor, Tensor],
    keys: Tensor,
    values: Tensor,
    queries: Tensor,
    *,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
    angles: Tensor | None = None,
    _pages: Tensor | None = None,
) -> None:
    """Writes `queries`, `[tokens, heads, head_dim]`, and each token's place in `keys` and `values`.

    `qkv` is `[tokens, width]` or parts to be summed; the cache is `[rows, kv_heads, max_seq, head_dim]`.
    A token with a negative row is padding. Its line of the half-width cosines and sines in `rope` is its
    entry in `angles`, or else its position. `_pages` is private, as for attention.
    """
    count, heads, head_dim = queries.shape
    _, kv_heads, max_seq, _ = keys.shape
    part_size = count * qkv.shape[-1]
    _rotate_and_store[(count, triton.cdiv(heads + 2 * kv_heads, 8))](
        qkv,
        rows,
        positions,
        positions if angles is None else angles,
        *rope,
        q_norm,
        k_norm,
        keys,
        values,
        _pages,
        queries,
        part_size,
        max_seq,
        1 if _pages is None else _pages.shape[1],
        eps,
        qkv.numel() // part_size,
        heads,
        kv_heads,
        head_dim // 2,
        triton.next_power_of_2(head_dim // 2),
        8,
        **overlap(qkv.device),
    )


@triton.jit(do_not_specialize=["max_seq", "width"])
def _rotate_and_store(
    qkv: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    angles: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    queries: tl.tensor,
    part_size: tl.tensor,
    max_seq: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    head = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    dims = tl.arange(0, BLOCK)[None, :]
    inside = (dims < HALF) & (head < HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    take_turn(OVERLAP)
    row, position, angle = tl.load(rows + token), tl.load(positions + token), tl.load(angles + token)
    index, place = locate(pages, width, tl.maximum(row, 0), tl.where(row < 0, 0, position))

    qkv += (token * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + dims
    low, high = tl.zeros((HEAD_BLOCK, BLOCK), tl.float32), tl.zeros((HEAD_BLOCK, BLOCK), tl.float32)
    for part in tl.static_range(PARTS):
        low += tl.load(qkv + part * part_size, inside, 0.0).to(tl.float32)
        high += tl.load(qkv + part * part_size + HALF, inside, 0.0).to(tl.float32)
    inside &= row >= 0
    cos = tl.load(cosines + angle * HALF + dims, (dims < HALF) & (row >= 0), 0.0).to(tl.float32)
    sin = tl.load(sines + angle * HALF + dims, (dims < HALF) & (row >= 0), 0.0).to(tl.float32)

    a, b = low, high
    if q_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        a *= scale * _gains(q_norm, k_norm, is_query, dims, dims < HALF)
        b *= scale * _gains(q_norm, k_norm, is_query, dims + HALF, dims < HALF)
    a, b = a * cos - b * sin, b * cos + a * sin

    _store_halves(queries + (token * HEADS + head) * 2 * HALF + dims, a, b, inside & is_query, HALF)
    kv_head = tl.where(is_value, head - HEADS - KV_HEADS, head - HEADS)
    at = ((index * KV_HEADS + kv_head) * max_seq + place) * 2 * HALF + dims
    _store_halves(keys + at, a, b, inside & ~is_query & ~is_value, HALF)
    _store_halves(values + at, low, high, inside & is_value, HALF)


@triton.jit
def _gains(
    q_norm: tl.tensor, k_norm: tl.tensor, is_query: tl.tensor, dims: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    gains = tl.where(is_query, tl.load(q_norm + dims, inside, 0.0), tl.load(k_norm + dims, inside, 0.0))
    return gains.to(tl.float32)


@triton.jit
def _store_halves(
    at: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> None:
    tl.store(at, low, mask)
    tl.store(at + HALF, high, mask)
