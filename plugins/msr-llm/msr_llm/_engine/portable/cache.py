"""Keys and values in pages, and attention over them in torch."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from msr_llm._engine.pages import Pages, Pool, pages_for, pages_wanted
from msr_llm._model.layers import Attend, Shape, capped

_PAGE = 64


class Span(NamedTuple):
    """Consecutive tokens of a pass that belong to one row of the cache."""

    row: int
    start: int
    length: int


class _Layout(NamedTuple):
    """Where a pass lies in one pool."""

    slots: Tensor
    """Each token's place in the pool's pages, taken end to end."""
    seen: list[tuple[int, Tensor]]
    """The pages that each span sees, and before them the position at which the first begins."""


class TorchCache:
    def __init__(
        self,
        layers: Mapping[int, tuple[Shape, int | None]],
        rows: int,
        max_seq: int,
        dtype: torch.dtype,
        device: torch.device,
        positions: int | None = None,
        most_fed: int = 0,
    ) -> None:
        """`layers` gives each one's heads, and the window that is all that it need hold."""
        self._device = device
        self._pools: list[Pool] = []
        #: For each layer: the number of its pool, and `[2, kv_heads, pages, _PAGE, head_dim]`.
        self._stores: dict[int, tuple[int, Tensor]] = {}
        for window in dict.fromkeys(window for _, window in layers.values()):
            count = pages_wanted(rows, max_seq, positions, _PAGE, window, most_fed)
            stores = {
                index: torch.empty(
                    2, shape.kv_heads, count, _PAGE, shape.head_dim, dtype=dtype, device=device
                )
                for index, (shape, its_window) in layers.items()
                if its_window == window
            }
            self._stores |= {index: (len(self._pools), store) for index, store in stores.items()}
            table = np.empty((rows, pages_for(max_seq, _PAGE)), np.int32)
            self._pools.append(
                Pool(count, _PAGE, table, partial(_copy, [*stores.values()]), window, most_fed)
            )
        self.pages = Pages(self._pools)

    def attend(self, spans: Sequence[Span]) -> Attend:
        """For one pass. Each span attends over its own length, and tokens after the last are padding."""
        for row, start, length in spans:
            if not self.pages.reserve(row, start, start + length):
                raise MemoryError("the cache has no room for this pass")
        return partial(self._attend, spans, [self._layout(pool, spans) for pool in self._pools])

    def _layout(self, pool: Pool, spans: Sequence[Span]) -> _Layout:
        slots, seen = [], []
        for row, start, length in spans:
            places, first = np.arange(start, start + length), _first_seen(start, pool.window) // _PAGE
            slots.append(pool.table[row, places // _PAGE].astype(np.int64) * _PAGE + places % _PAGE)
            pages = pool.table[row, first : pages_for(start + length, _PAGE)]
            seen.append((first * _PAGE, torch.tensor(pages, device=self._device)))
        return _Layout(torch.from_numpy(np.concatenate(slots)).to(self._device), seen)

    def _attend(
        self,
        spans: Sequence[Span],
        layouts: Sequence[_Layout],
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int | None = None,
        scale: float | None = None,
        cap: float | None = None,
    ) -> Tensor:
        pool, store = self._stores[layer]
        slots, seen = layouts[pool]
        new = torch.stack([k[: len(slots)], v[: len(slots)]]).transpose(1, 2)
        store.flatten(2, 3).index_copy_(2, slots, new.to(store.dtype))
        # In bf16, a GPU's attention is very slow for each length that it has not seen, and all are new here.
        dtype = torch.float32 if q.is_cuda else q.dtype
        out, done = torch.zeros_like(q), 0
        for (_, start, length), (base, pages) in zip(spans, seen, strict=True):
            own, first = slice(done, done + length), _first_seen(start, window)
            held = store.index_select(2, pages).flatten(2, 3)[
                :, None, :, first - base : start + length - base
            ]
            keys, values = held.to(dtype)
            mask = None
            if length > 1:
                mask = q.new_ones(length, keys.shape[2], dtype=torch.bool).tril_(start - first)
                mask = mask if window is None else mask.triu_(start - first - window + 1)
            mixed = _attention(q[None, own].transpose(1, 2).to(dtype), keys, values, mask, scale, cap)
            out[own] = mixed[0].transpose(0, 1)
            done += length
        return out


def _copy(stores: Sequence[Tensor], old: int, new: int) -> None:
    for store in stores:
        store[:, :, new] = store[:, :, old]


def _first_seen(position: int, window: int | None) -> int:
    return 0 if window is None else max(position + 1 - window, 0)


class KvCache:
    def __init__(
        self, shape: Shape, rows: int, max_seq: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        size = (shape.layers, rows, shape.kv_heads, max_seq, shape.head_dim)
        self.keys = torch.empty(size, dtype=dtype, device=device)
        self.values = torch.empty(size, dtype=dtype, device=device)

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        for cache in (self.keys, self.values):
            cache[:, target, :, :length] = cache[:, source, :, :length]

    def attend(
        self,
        spans: Sequence[Span],
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int | None = None,
        scale: float | None = None,
        cap: float | None = None,
    ) -> Tensor:
        """Stores and attends, each span over its own length. Tokens after the last span are padding."""
        out = torch.zeros_like(q)
        # In bf16, a GPU's attention is very slow for each length that it has not seen, and all are new here.
        dtype = torch.float32 if q.is_cuda else q.dtype
        first = 0
        for row, start, length in spans:
            own, end = slice(first, first + length), start + length
            keys, values = self.keys[layer, row, :, :end], self.values[layer, row, :, :end]
            keys[:, start:] = k[own].transpose(0, 1)
            values[:, start:] = v[own].transpose(0, 1)
            mask = q.new_ones(length, end, dtype=torch.bool).tril_(start) if length > 1 else None
            if window is not None and end > window:
                mask = q.new_ones(length, end, dtype=torch.bool).tril_(start).triu_(start - window + 1)
            queries, keys, values = (x[None].to(dtype) for x in (q[own].transpose(0, 1), keys, values))
            mixed = _attention(queries, keys, values, mask, scale, cap)
            out[own] = mixed[0].transpose(0, 1)
            first += length
        return out


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, cap: float | None
) -> Tensor:
    if cap is None:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    groups = q.float().unflatten(1, (k.shape[1], -1))
    scores = capped(groups @ k.float()[:, :, None].mT * (scale or q.shape[-1] ** -0.5), cap)
    if mask is not None:
        scores.masked_fill_(~mask, -torch.inf)
    return (scores.softmax(-1) @ v.float()[:, :, None]).flatten(1, 2)
