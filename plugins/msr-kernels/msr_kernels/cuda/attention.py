# mypy: allow-untyped-decorators, disable-error-code="import-not-found, import-untyped"
"""Causal attention over the cache, which reads only from each token's window to its own position.

Queries and results are `[tokens, heads, head_dim]`.
"""

import math

import attrs
import torch
import triton
import triton.language as tl
from torch import Tensor

from msr_kernels.cuda.norm import RmsNorm, soft_cap
from msr_kernels.cuda.overlap import overlap, prefetch, take_turn

TILE = 64
"""The most tokens in one tile of a prompt."""
PAGE = tl.constexpr(64)
SPLITS = 8
LEAST_SPLIT = 256
WIDEST_HEAD = 512
_LOG2_E = tl.constexpr(math.log2(math.e))


@attrs.frozen
class Heads:
    """One layer's attention: its `count` heads of queries, its cache, and how they meet."""

    count: int
    keys: Tensor
    """`[rows, kv_heads, max_seq, head_dim]`, or with `pages`, `[pages, kv_heads, PAGE, head_dim]`."""
    values: Tensor
    pages: Tensor | None = None
    """An int32 table of each row's pages. Its entries before the page where a window starts are not read."""
    window: int | None = None
    scale: float | None = None
    """Multiplies the scores, in place of one over the root of `head_dim`."""
    cap: float | None = None
    """A soft cap on the scaled scores."""
    rope: tuple[Tensor, Tensor] | None = None
    """Cosines and sines, fp32 `[lines, n]`. Dimension i turns with i + n, and those from 2n on stay."""
    norms: tuple[RmsNorm, RmsNorm] | None = None
    """For each head of queries, and of keys. They have one `eps` and one `offset`."""
    v_norm: RmsNorm | None = None
    sinks: Tensor | None = None
    """`[count]`: a score that takes its share of each head's softmax, and has no value."""
    gated: bool = False
    """In the projection each query is followed by a gate, whose sigmoid multiplies the head's result."""
    values_are_keys: bool = False
    """The projection has no values. They are the keys, before those are normalised or turned."""
    borrows: bool = False
    """The projection has only queries, and the cache is one that an earlier layer writes."""

    @property
    def is_plain(self) -> bool:
        """Whether it has none of the last five."""
        others = self.gated or self.values_are_keys or self.borrows
        return self.v_norm is None and self.sinks is None and not others

    @property
    def kv_heads(self) -> int:
        return self.keys.shape[1]

    @property
    def head_dim(self) -> int:
        return self.keys.shape[3]

    @property
    def width(self) -> int:
        """Of the table of pages."""
        return 1 if self.pages is None else self.pages.shape[1]

    @property
    def turned(self) -> int:
        """How many pairs of dimensions turn."""
        return 0 if self.rope is None else self.rope[0].shape[1]

    def in_base_two(self) -> tuple[float, float | None]:
        """The scale and the cap, for a softmax in that base."""
        unit = math.log2(math.e)
        scale = unit / math.sqrt(self.head_dim) if self.scale is None else unit * self.scale
        return scale, None if self.cap is None else unit * self.cap

    def programs_sharing(self, tokens: int) -> int:
        """For each token's row. One with nothing to do still takes its turn, so many tokens get few each."""
        longest = min(self.keys.shape[2] * self.width, (self.window or math.inf) + PAGE.value)
        return min(SPLITS, math.ceil(longest / LEAST_SPLIT), max(1024 // (self.kv_heads * tokens), 2))


class TokenAttention:
    """For decoding. Several programs share a long row, cut by its length alone, and the last joins up.

    It serves any layer whose heads are no more and no wider than these.
    """

    def __init__(self, max_tokens: int, heads: int, head_dim: int, device: torch.device) -> None:
        self._sums = torch.empty(max_tokens, heads, SPLITS, head_dim, dtype=torch.float32, device=device)
        self._weights = torch.empty(max_tokens, heads, SPLITS, dtype=torch.float32, device=device)
        self._arrived = torch.zeros(max_tokens, heads, dtype=torch.int32, device=device)

    def __call__(
        self,
        heads: Heads,
        queries: Tensor,
        rows: Tensor,
        positions: Tensor,
        out: Tensor,
        gates: Tensor | None,
    ) -> None:
        """Each token attends to its row, up to and with its position. A negative row is skipped.

        `rows` and `positions` are read early, so the kernel just before this one must not write them.
        """
        count, head_dim, group = len(queries), heads.head_dim, heads.count // heads.kv_heads
        _attend_tokens[(heads.kv_heads, count, heads.programs_sharing(count))](
            queries,
            heads.keys,
            heads.values,
            heads.pages,
            rows,
            positions,
            out,
            self._sums,
            self._weights,
            self._arrived,
            heads.sinks,
            gates,
            heads.keys.shape[2],
            heads.width,
            *heads.in_base_two(),
            heads.window,
            group,
            _padded(group),
            head_dim,
            _padded(head_dim),
            _keys_at_once(head_dim),
            SPLITS,
            LEAST_SPLIT,
            num_warps=2 if head_dim <= 64 else 4 if head_dim <= 256 else 8,
            # Looking up the pages takes two stages of its own.
            num_stages=3 if heads.pages is None else 5,
            **overlap(queries.device),
        )


def cut_tiles(first: int, row: int, start: int, length: int) -> list[tuple[int, int, int, int]]:
    """The tiles of a piece of a prompt: its index in the pass, its row, its position and its length."""
    return [(first + done, row, start + done, min(TILE, length - done)) for done in range(0, length, TILE)]


def attend_tiles(
    heads: Heads, queries: Tensor, tiles: Tensor, out: Tensor, gates: Tensor | None, ahead: Tensor | None
) -> None:
    """For prompts. `tiles` is int32 `[n, 4]`, from `cut_tiles`; one of length 0 is skipped.

    `ahead` is the last place that each token sees, if that may lie past its own. Its window stays as it is.
    """
    head_dim = heads.head_dim
    _attend_tiles[(heads.count, len(tiles))](
        queries,
        heads.keys,
        heads.values,
        heads.pages,
        tiles,
        out,
        heads.sinks,
        gates,
        ahead,
        heads.keys.shape[2],
        heads.width,
        *heads.in_base_two(),
        heads.window,
        heads.count // heads.kv_heads,
        TILE,
        head_dim,
        _padded(head_dim),
        _keys_at_once(head_dim),
        num_warps=4 if head_dim <= 256 else 8,
        num_stages=2 if head_dim <= 256 else 1,
        **overlap(queries.device),
    )


def _keys_at_once(head_dim: int) -> int:
    """As many as fill the shared memory that a page of heads 128 wide does, which every card has."""
    return int(min(PAGE.value * 128 // _padded(head_dim), PAGE.value))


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
def _first_block(position: tl.tensor, WINDOW: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """Where the keys start that hold the first one which this position sees."""
    return 0 if WINDOW is None else tl.maximum(position + 1 - WINDOW, 0) // KEYS * KEYS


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
    cap: tl.tensor,
    WINDOW: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    ahead: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor]:
    """Attention to positions `start` to `end`, for each query up to its `last`, and its weights' log sum."""
    dims = tl.arange(0, q.shape[1])[None, :]
    # With a window, a query may see nothing of the first keys.
    top = tl.full((q.shape[0],), float("-inf") if WINDOW is None else -1e30, tl.float32)
    mass = tl.zeros((q.shape[0],), tl.float32)
    total = tl.zeros(q.shape, tl.float32)
    for first in range(start, end, KEYS):
        places = first + tl.arange(0, KEYS)
        index, place = locate(pages, width, row, first)
        at = (index * stride + place) * DIM + (tl.arange(0, KEYS)[:, None] * DIM + dims)
        inside = (places[:, None] < end) & (dims < DIM)
        k, v = tl.load(keys + at, inside, 0.0), tl.load(values + at, inside, 0.0)
        seen = places[None, :] <= (last if ahead is None else ahead)
        if WINDOW is not None:
            seen &= places[None, :] > last - WINDOW
        scores = tl.dot(q, tl.trans(k)) * scale
        if cap is not None:
            scores = soft_cap(scores, cap)
        scores = tl.where(seen, scores, float("-inf"))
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
    sinks: tl.tensor,
    gates: tl.tensor,
    max_seq: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    WINDOW: tl.constexpr,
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
    row, position = tl.load(rows + token), tl.load(positions + token).to(tl.int32)
    base = _first_block(position, WINDOW, KEYS)
    length = position + 1 - base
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
        index, place = locate(pages, width, row, base + own * span)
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
    sink = None if sinks is None else tl.load(sinks + kv_head * GROUP + members, real, 0.0)
    for split in range(own, splits, tl.num_programs(2)):
        start, end = base + split * span, base + tl.minimum(split * span + span, length)
        last = end - 1 if WINDOW is None else position
        result, weight = _attend(
            q, keys, values, pages, width, row, stride, start, end, last, scale, cap, WINDOW, DIM, KEYS
        )
        if splits == 1:
            _finish(out + at, result, weight, sink, gates, at, inside)
        else:
            tl.store(sums + split * DIM, result, inside)
            tl.store(weights + split, weight, real)
            # One thread counts for the program, so the others' stores must come first.
            tl.debug_barrier()
            if tl.atomic_add(arrived, 1, sem="acq_rel") == splits - 1:
                tl.store(arrived, 0)
                _finish(
                    out + at,
                    *_join(sums, weights, splits, real, inside, DIM, SPLITS),
                    sink,
                    gates,
                    at,
                    inside,
                )


@triton.jit
def _finish(
    target: tl.tensor,
    result: tl.tensor,
    weight: tl.tensor,
    sink: tl.tensor,
    gates: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
) -> None:
    """`weight` is the log of the sum of the keys' weights, in base two."""
    if sink is not None:
        result /= (1 + tl.exp2(sink.to(tl.float32) * _LOG2_E - weight))[:, None]
    if gates is not None:
        result *= tl.load(gates + at, inside, 0.0).to(tl.float32)
    tl.store(target, result, inside)


@triton.jit
def _join(
    sums: tl.tensor,
    weights: tl.tensor,
    splits: tl.tensor,
    real: tl.tensor,
    inside: tl.tensor,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The splits' weighted mean, in their own order rather than that of their arrival, and their weight."""
    top = tl.load(weights, real, 0.0, cache_modifier=".cg")
    mass = tl.full(top.shape, 1.0, tl.float32)
    total = tl.load(sums, inside, 0.0, cache_modifier=".cg")
    for split in tl.static_range(1, SPLITS):
        weight = tl.load(weights + split, real & (split < splits), float("-inf"), cache_modifier=".cg")
        part = tl.load(sums + split * DIM, inside & (split < splits), 0.0, cache_modifier=".cg")
        new_top = tl.maximum(top, weight)
        fade, share = tl.exp2(top - new_top), tl.exp2(weight - new_top)
        total, mass, top = total * fade[:, None] + part * share[:, None], mass * fade + share, new_top
    return total / mass[:, None], top + tl.log2(mass)


@triton.jit(do_not_specialize=["max_seq", "width"])
def _attend_tiles(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    gates: tl.tensor,
    ahead: tl.tensor,
    max_seq: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    WINDOW: tl.constexpr,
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
    # Blocks of keys start at the same positions wherever the tile does, so a prompt's cut changes no bit.
    base, last = _first_block(start, WINDOW, KEYS), start + tokens
    reach = None if ahead is None else tl.load(ahead + first + tokens, tokens < length, start)
    if ahead is not None:
        end = tl.max(reach) + 1
    keys, values = keys + own, values + own
    result, weight = _attend(
        q, keys, values, pages, width, row, stride, base, end, last, scale, cap, WINDOW, DIM, KEYS, reach
    )
    _finish(out + at, result, weight, None if sinks is None else tl.load(sinks + head), gates, at, inside)
