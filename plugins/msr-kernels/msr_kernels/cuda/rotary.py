# mypy: allow-untyped-decorators, disable-error-code="import-not-found, import-untyped"
"""Between the projection and attention: the heads' norms, their rotation, and the write to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from msr_kernels.cuda.attention import Heads, locate
from msr_kernels.cuda.norm import load_gains
from msr_kernels.cuda.overlap import overlap, take_turn


def rotate_and_store(
    heads: Heads,
    qkv: Tensor,
    rows: Tensor,
    positions: Tensor,
    angles: Tensor | None,
    queries: Tensor,
    gates: Tensor | None,
) -> None:
    """Writes `queries` and any `gates`, `[tokens, heads, head_dim]`, and each token's place in the cache.

    `qkv` is `[tokens, width]` or parts to be summed. A token with a negative row is padding. Its line of the
    rope is its entry in `angles`, or else its position.
    """
    count, half = len(queries), heads.head_dim // 2
    part_size, kv_heads = count * qkv.shape[-1], 0 if heads.borrows else heads.kv_heads
    _rotate_and_store[(count, triton.cdiv(heads.count * (1 + heads.gated) + 2 * kv_heads, 8))](
        qkv,
        rows,
        positions,
        positions if angles is None else angles,
        *(heads.rope if heads.rope and heads.turned else (None, None)),
        *([norm.weight for norm in heads.norms] if heads.norms else (None, None)),
        heads.keys,
        heads.values,
        heads.pages,
        queries,
        gates,
        *((heads.v_norm.weight, heads.v_norm.eps, heads.v_norm.offset) if heads.v_norm else (None,) * 3),
        heads.values_are_keys,
        part_size,
        heads.keys.shape[2],
        heads.width,
        *((heads.norms[0].eps, heads.norms[0].offset) if heads.norms else (0.0, 0.0)),
        qkv.numel() // part_size,
        heads.count,
        kv_heads,
        half,
        heads.turned,
        triton.next_power_of_2(half),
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
    gates: tl.tensor,
    v_norm: tl.tensor,
    v_eps: tl.tensor,
    V_OFFSET: tl.constexpr,
    VALUES_ARE_KEYS: tl.constexpr,
    part_size: tl.tensor,
    max_seq: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TURNED: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    head = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    pairs = tl.arange(0, BLOCK)[None, :]
    # Here the queries come first, then the keys, the values and the gates.
    GATES: tl.constexpr = 0 if gates is None else HEADS
    FIRST_GATE: tl.constexpr = HEADS + 2 * KV_HEADS
    inside = (pairs < HALF) & (head < FIRST_GATE + GATES)
    # The dimensions that stay as they are make pairs too, which turn by no angle.
    if TURNED == HALF or TURNED == 0:
        dims, apart = pairs, HALF
    else:
        dims, apart = (
            tl.where(pairs < TURNED, pairs, pairs + TURNED),
            tl.where(pairs < TURNED, TURNED, HALF - TURNED),
        )
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    source = tl.where(is_value, head - KV_HEADS, head) if VALUES_ARE_KEYS else head
    if gates is not None:
        source = tl.where(is_query, 2 * head, source + GATES)
        source = tl.where(head < FIRST_GATE, source, 2 * (head - FIRST_GATE) + 1)
    take_turn(OVERLAP)
    row, position, angle = tl.load(rows + token), tl.load(positions + token), tl.load(angles + token)
    index, place = locate(pages, width, tl.maximum(row, 0), tl.where(row < 0, 0, position))

    qkv += (token * (FIRST_GATE + GATES - (KV_HEADS if VALUES_ARE_KEYS else 0)) + source) * 2 * HALF + dims
    low, high = tl.zeros((HEAD_BLOCK, BLOCK), tl.float32), tl.zeros((HEAD_BLOCK, BLOCK), tl.float32)
    for part in tl.static_range(PARTS):
        low += tl.load(qkv + part * part_size, inside, 0.0).to(tl.float32)
        high += tl.load(qkv + part * part_size + apart, inside, 0.0).to(tl.float32)
    inside &= row >= 0
    if TURNED > 0:
        turns = (pairs < TURNED) & (row >= 0)
        cos = tl.load(cosines + angle * TURNED + pairs, turns, 1.0 if TURNED < HALF else 0.0).to(tl.float32)
        sin = tl.load(sines + angle * TURNED + pairs, turns, 0.0).to(tl.float32)

    if gates is not None:
        gates += (token * HEADS + head - FIRST_GATE) * 2 * HALF + dims
        _store_pairs(gates, apart, tl.sigmoid(low), tl.sigmoid(high), inside & (head >= FIRST_GATE))
        inside &= head < FIRST_GATE
    a, b = low, high
    if q_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        a *= scale * _gains(q_norm, k_norm, is_query, dims, pairs < HALF, OFFSET)
        b *= scale * _gains(q_norm, k_norm, is_query, dims + apart, pairs < HALF, OFFSET)
    if v_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + v_eps)
        low *= scale * load_gains(v_norm + dims, pairs < HALF, V_OFFSET)
        high *= scale * load_gains(v_norm + dims + apart, pairs < HALF, V_OFFSET)
    if TURNED > 0:
        a, b = a * cos - b * sin, b * cos + a * sin

    _store_pairs(queries + (token * HEADS + head) * 2 * HALF + dims, apart, a, b, inside & is_query)
    kv_head = tl.where(is_value, head - HEADS - KV_HEADS, head - HEADS)
    at = ((index * KV_HEADS + kv_head) * max_seq + place) * 2 * HALF + dims
    _store_pairs(keys + at, apart, a, b, inside & ~is_query & ~is_value)
    _store_pairs(values + at, apart, low, high, inside & is_value)


@triton.jit
def _gains(
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    is_query: tl.tensor,
    dims: tl.tensor,
    inside: tl.tensor,
    OFFSET: tl.constexpr,
) -> tl.tensor:
    return tl.where(
        is_query, load_gains(q_norm + dims, inside, OFFSET), load_gains(k_norm + dims, inside, OFFSET)
    )


@triton.jit
def _store_pairs(at: tl.tensor, apart: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor) -> None:
    tl.store(at, low, mask)
    tl.store(at + apart, high, mask)
