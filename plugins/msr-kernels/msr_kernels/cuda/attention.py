# mypy: allow-untyped-decorators, disable-error-code="import-not-found, import-untyped"
"""Causal attention over the cache, which reads only as far as each token's own position.

Queries and results are `[tokens, heads, head_dim]`; keys and values `[rows, kv_heads, max_seq, head_dim]`.
The private `_pages` is an int32 table of each row's pages, for a cache of `[pages, kv_heads, 64, head_dim]`.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from msr_kernels.cuda.overlap import overlap, prefetch, take_turn

TILE = 64
"""The most tokens in one tile of a prompt."""
PAGE = tl.constexpr(64)
SPLITS = 8
LEAST_SPLIT = 256
_KEYS = PAGE.value


class TokenAttention:
    """For decoding. Several programs share a long row, cut by its length alone, and the last joins up."""

    def __init__(self, max_tokens: int, heads: int, head_dim: int, device: torch.device) -> None:
        self._sums = torch.empty(max_tokens, heads, SPLITS, head_dim, dtype=torch.float32, device=device)
        self._weights = torch.empty(max_tokens, heads, SPLITS, dtype=torch.float32, device=device)
        self._arrived = torch.zeros(max_tokens, heads, dtype=torch.int32, device=device)

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        rows: Tensor,
        positions: Tensor,
        out: Tensor,
        *,
        _pages: Tensor | None = None,
    ) -> None:
        """Each token attends to its row, up to and with its position. A negative row is skipped.

        `rows` and `positions` are read early, so the kernel just before this one must not write them.
        """
        count, heads, head_dim = queries.shape
        _, kv_heads, max_seq, _ = keys.shape
        group = heads // kv_heads
        width = 1 if _pages is None else _pages.shape[1]
        _attend_tokens[(kv_heads, count, programs_sharing(count, kv_heads, max_seq * width))](
            queries,
            keys,
            values,
            _pages,
            rows,
            positions,
            out,
            self._sums,
            self._weights,
            self._arrived,
            max_seq,
            width,
            softmax_scale(head_dim),
            group,
            _padded(group),
            head_dim,
            _padded(head_dim),
            _KEYS,
            SPLITS,
            LEAST_SPLIT,
            num_warps=4 if head_dim > 64 else 2,
            # Looking up the pages takes two stages of its own.
            num_stages=(3 if _pages is None else 5) if head_dim <= 128 else 1,
            **overlap(queries.device),
        )


def cut_tiles(first: int, row: int, start: int, length: int) -> list[tuple[int, int, int, int]]:
    """The tiles of a piece of a prompt: its index in the pass, its row, its position and its length."""
    return [(first + done, row, start + done, min(TILE, length - done)) for done in range(0, length, TILE)]


def attend_tiles(
    queries: Tensor, keys: Tensor, values: Tensor, tiles: Tensor, out: Tensor, *, _pages: Tensor | None = None
) -> None:
    """For prompts. `tiles` is int32 `[n, 4]`, from `cut_tiles`; one of length 0 is skipped."""
    _, heads, head_dim = queries.shape
    _, kv_heads, max_seq, _ = keys.shape
    _attend_tiles[(heads, len(tiles))](
        queries,
        keys,
        values,
        _pages,
        tiles,
        out,
        max_seq,
        1 if _pages is None else _pages.shape[1],
        softmax_scale(head_dim),
        heads // kv_heads,
        TILE,
        head_dim,
        _padded(head_dim),
        _KEYS,
        num_stages=2 if head_dim <= 128 else 1,
        **overlap(queries.device),
    )


def programs_sharing(count: int, kv_heads: int, max_seq: int) -> int:
    """For each token's row. One with nothing to do still takes its turn, so many tokens get few each."""
    return min(SPLITS, math.ceil(max_seq / LEAST_SPLIT), max(1024 // (kv_heads * count), 2))


def softmax_scale(head_dim: int) -> float:
    """For a softmax in base 2."""
    return math.log2(math.e) / math.sqrt(head_dim)


def _padded(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 16)


@triton.jit
def locate(
    pages: tl.tensor, width: tl.tensor, row: tl.tensor, position: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Where a row's position is in the cache: its first index, and its third."""
    if pages is None:
        index, place = row, position
    else:
        index, place = tl.load(pages + row * width + position // PAGE), position % PAGE
    return index.to(tl.int64), place


@triton.jit
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    width: tl.tensor,
    row: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    last: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Attention to positions `start` to `end`, for each query up to its `last`, and its weights' log sum."""
    dims = tl.arange(0, q.shape[1])[None, :]
    top = tl.full((q.shape[0],), float("-inf"), tl.float32)
    mass = tl.zeros((q.shape[0],), tl.float32)
    total = tl.zeros(q.shape, tl.float32)
    for first in range(start, end, KEYS):
        places = first + tl.arange(0, KEYS)
        index, place = locate(pages, width, row, first)
        at = (index * stride + place) * DIM + (tl.arange(0, KEYS)[:, None] * DIM + dims)
        inside = (places[:, None] < end) & (dims < DIM)
        k, v = tl.load(keys + at, inside, 0.0), tl.load(values + at, inside, 0.0)
        scores = tl.where(places[None, :] <= last, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        mass = mass * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * fade[:, None])
        top = new_top
    return total / mass[:, None], top + tl.log2(mass)


@triton.jit(do_not_specialize=["max_seq", "width"])
def _attend_tokens(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    weights: tl.tensor,
    arrived: tl.tensor,
    max_seq: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    LEAST_SPLIT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    kv_head, kv_heads, token, own = tl.program_id(0), tl.num_programs(0), tl.program_id(1), tl.program_id(2)
    row, length = tl.load(rows + token), tl.load(positions + token).to(tl.int32) + 1
    span = tl.maximum(tl.cdiv(length, SPLITS * KEYS) * KEYS, LEAST_SPLIT)
    # Joining two splits costs more than it saves.
    span = tl.where(length <= 2 * LEAST_SPLIT, length, span)
    splits = tl.cdiv(length, span)
    if (row < 0) | (own >= splits):
        return
    members, dims = tl.arange(0, GROUP_BLOCK), tl.arange(0, DIM_BLOCK)[None, :]
    heads, real = (token * kv_heads + kv_head) * GROUP + members, members < GROUP
    at, inside = heads[:, None] * DIM + dims, real[:, None] & (dims < DIM)
    keys += kv_head.to(tl.int64) * max_seq * DIM
    values += kv_head.to(tl.int64) * max_seq * DIM
    stride = kv_heads * max_seq
    if OVERLAP and DIM % 8 == 0:
        # One thread asks for the first keys, and one for the first values.
        threads = tl.arange(0, 128)
        index, place = locate(pages, width, row, own * span)
        cache = tl.where(threads == 0, keys.to(tl.int64), values.to(tl.int64))
        prefetch(
            cache + 2 * (index * stride + place) * DIM,
            tl.minimum(length - own * span, KEYS) * DIM,
            threads < 2,
        )
    take_turn(OVERLAP)
    q = tl.load(queries + at, inside, 0.0)
    sums += heads[:, None] * SPLITS * DIM + dims
    weights += heads * SPLITS
    arrived += token * kv_heads + kv_head
    for split in range(own, splits, tl.num_programs(2)):
        start, end = split * span, tl.minimum(split * span + span, length)
        result, weight = _attend(
            q, keys, values, pages, width, row, stride, start, end, end - 1, scale, DIM, KEYS
        )
        if splits == 1:
            tl.store(out + at, result, inside)
        else:
            tl.store(sums + split * DIM, result, inside)
            tl.store(weights + split, weight, real)
            # One thread counts for the program, so the others' stores must come first.
            tl.debug_barrier()
            if tl.atomic_add(arrived, 1, sem="acq_rel") == splits - 1:
                tl.store(arrived, 0)
                tl.store(out + at, _join(sums, weights, splits, real, inside, DIM, SPLITS), inside)


@triton.jit
def _join(
    sums: tl.tensor,
    weights: tl.tensor,
    splits: tl.tensor,
    real: tl.tensor,
    inside: tl.tensor,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """The splits' weighted mean, in their own order rather than that of their arrival."""
    top = tl.load(weights, real, 0.0, cache_modifier=".cg")
    mass = tl.full(top.shape, 1.0, tl.float32)
    total = tl.load(sums, inside, 0.0, cache_modifier=".cg")
    for split in tl.static_range(1, SPLITS):
        weight = tl.load(weights + split, real & (split < splits), float("-inf"), cache_modifier=".cg")
        part = tl.load(sums + split * DIM, inside & (split < splits), 0.0, cache_modifier=".cg")
        new_top = tl.maximum(top, weight)
        fade, share = tl.exp2(top - new_top), tl.exp2(weight - new_top)
        total, mass, top = total * fade[:, None] + part * share[:, None], mass * fade + share, new_top
    return total / mass[:, None]


@triton.jit(do_not_specialize=["max_seq", "width"])
def _attend_tiles(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    max_seq: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head, heads = tl.program_id(0), tl.num_programs(0)
    tiles += 4 * tl.program_id(1)
    take_turn(OVERLAP)
    first, row, start, length = tl.load(tiles), tl.load(tiles + 1), tl.load(tiles + 2), tl.load(tiles + 3)
    if length == 0:
        return
    tokens, dims = tl.arange(0, TILE)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
    at, inside = ((first + tokens) * heads + head) * DIM + dims, (tokens < length) & (dims < DIM)
    own, stride, end = (head // GROUP).to(tl.int64) * max_seq * DIM, heads // GROUP * max_seq, start + length
    q = tl.load(queries + at, inside, 0.0)
    # Blocks of keys start at position 0 wherever the tile starts, so the cut of a prompt changes no bit.
    result, _ = _attend(
        q, keys + own, values + own, pages, width, row, stride, 0, end, start + tokens, scale, DIM, KEYS
    )
    tl.store(out + at, result, inside)
