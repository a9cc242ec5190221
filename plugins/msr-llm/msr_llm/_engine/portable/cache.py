"""Keys and values in pages and states in slots, and attention and mixers over them in torch."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from msr_llm._engine.pages import Pages, Pool, StatePool, pages_for, pages_wanted, slots_wanted
from msr_llm._model.layers import Attend, Shape, capped
from msr_llm._model.states import Carry, Mixer

_PAGE = 64


class Span(NamedTuple):
    """Consecutive tokens of a pass that belong to one row of the cache."""

    row: int
    start: int
    length: int
    together: bool = False
    """Whether they see each other in a layer that sees ahead."""


class _Layout(NamedTuple):
    """Where a pass lies in one pool."""

    slots: Tensor
    """Each token's place in the pool's pages, taken end to end."""
    seen: list[tuple[int, int | Tensor]]
    """For each span: the position at which the first page that it sees begins, and the page or pages."""


class _Store:
    """A pool, and for each of its layers `[2, kv_heads, pages, size, head_dim]`."""

    def __init__(
        self, layers: Mapping[int, Tensor], rows: int, max_seq: int, window: int | None, most_fed: int
    ) -> None:
        self.layers, some = layers, next(iter(layers.values()))
        self._device, (count, self._size) = some.device, some.shape[2:4]
        #: How much of each page has been written.
        self._filled = np.zeros(count, np.int64)
        table = np.empty((rows, pages_for(max_seq, self._size)), np.int32)
        self.pool = Pool(count, self._size, table, partial(_copy, layers, self._filled), window, most_fed)

    def layout(self, spans: Sequence[Span]) -> _Layout:
        size, slots = self._size, []
        seen: list[tuple[int, int | Tensor]] = []
        for row, start, length, _ in spans:
            places, offsets = np.divmod(np.arange(start, start + length), size)
            written = self.pool.table[row, places].astype(np.int64)
            self._filled[written] = offsets + 1
            slots.append(written * size + offsets)
            first = _first_seen(start, self.pool.window) // size
            pages = self.pool.table[row, first : places[-1] + 1]
            seen.append(
                (first * size, int(pages[0]) if len(pages) == 1 else torch.tensor(pages).to(self._device))
            )
        return _Layout(torch.from_numpy(np.concatenate(slots)).to(self._device), seen)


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
        states: Mapping[int, int] | None = None,
        multiple: int = 1,
    ) -> None:
        """`layers` gives each one's heads, and the window that is all that it need hold.

        `states` gives the size of each other layer's state. `multiple` is as in `StatePool`.
        """
        self._windows = {index: window for index, (_, window) in layers.items()}
        self._stores: dict[int | None, _Store] = {}
        for window in set(self._windows.values()):
            # Torch must copy pages to attend over several. So where none need be saved, a row is one page.
            size = max_seq if window is None and positions is None else _PAGE
            count = pages_wanted(rows, max_seq, positions, size, window, most_fed)
            own = {
                index: torch.empty(2, shape.kv_heads, count, size, shape.head_dim, dtype=dtype, device=device)
                for index, (shape, its_window) in layers.items()
                if its_window == window
            }
            self._stores[window] = _Store(own, rows, max_seq, window, most_fed)
        states = states or {}
        slots = slots_wanted(rows, torch.float32.itemsize * sum(states.values()), positions)
        self._states = {
            index: torch.empty(slots, size, dtype=torch.float32, device=device)
            for index, size in states.items()
        }
        pool = StatePool(slots, rows, multiple=multiple) if states else None
        self.pages = Pages([store.pool for store in self._stores.values()], pool)

    def attend(self, spans: Sequence[Span]) -> Attend:
        """For one pass. Each span attends over its own length, and tokens after the last are padding."""
        for row, start, length, _ in spans:
            if not self.pages.reserve(row, start, start + length):
                raise MemoryError("the cache has no room for this pass")
        return partial(self._attend, spans, {window: it.layout(spans) for window, it in self._stores.items()})

    def carry(self, spans: Sequence[Span]) -> Carry:
        """For the same pass, after `attend`. Spans are advanced in order, so a row may have several."""
        return partial(self._carry, [(it.length, *self.pages.slots(*it[:3])) for it in spans])

    def _carry(self, spans: Sequence[tuple[int, ...]], layer: int, mixer: Mixer, y: Tensor) -> Tensor:
        store, results, done = self._states[layer], [], 0
        for length, source, target in spans:
            # A copy, since somebody else's mixer may change what it is given.
            state = torch.zeros_like(store[0]) if source < 0 else store[source].clone()
            result, store[target] = mixer.advance(y[done : done + length], state)
            results.append(result)
            done += length
        return F.pad(torch.cat(results), (0, 0, 0, len(y) - done))

    def _attend(
        self,
        spans: Sequence[Span],
        layouts: Mapping[int | None, _Layout],
        layer: int,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        window: int | None = None,
        scale: float | None = None,
        cap: float | None = None,
        sinks: Tensor | None = None,
        sees_ahead: bool = False,
    ) -> Tensor:
        store, (slots, seen) = self._stores[self._windows[layer]].layers[layer], layouts[self._windows[layer]]
        if k is not None and v is not None:
            new = torch.stack([k[: len(slots)], v[: len(slots)]]).transpose(1, 2)
            store.flatten(2, 3).index_copy_(2, slots, new.to(store.dtype))
        # In bf16, a GPU's attention is very slow for each length that it has not seen, and all are new here.
        dtype = torch.float32 if q.is_cuda else q.dtype
        out, done = torch.zeros_like(q), 0
        for (_, start, length, together), (base, pages) in zip(spans, seen, strict=True):
            own, first = slice(done, done + length), _first_seen(start, window)
            held = (
                store[:, :, pages] if isinstance(pages, int) else store.index_select(2, pages).flatten(2, 3)
            )
            keys, values = held[:, None, :, first - base : start + length - base].to(dtype)
            mask = None
            if length > 1:
                mask = q.new_ones(length, keys.shape[2], dtype=torch.bool)
                mask = mask if together and sees_ahead else mask.tril_(start - first)
                mask = mask if window is None else mask.triu_(start - first - window + 1)
            mixed = _attention(q[None, own].transpose(1, 2).to(dtype), keys, values, mask, scale, cap, sinks)
            out[own] = mixed[0].transpose(0, 1)
            done += length
        return out


def _copy(layers: Mapping[int, Tensor], filled: NDArray[np.int64], old: int, new: int) -> None:
    length = filled[new] = filled[old]
    for store in layers.values():
        store[:, :, new, :length] = store[:, :, old, :length]


def _first_seen(position: int, window: int | None) -> int:
    return 0 if window is None else max(position + 1 - window, 0)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    if cap is None and sinks is None:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    groups = q.float().unflatten(1, (k.shape[1], -1))
    scores = capped(groups @ k.float()[:, :, None].mT * (scale or q.shape[-1] ** -0.5), cap)
    if mask is not None:
        scores.masked_fill_(~mask, -torch.inf)
    if sinks is not None:
        own = sinks.float().view(k.shape[1], -1, 1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, own], -1)
    return (scores.softmax(-1)[..., : k.shape[2]] @ v.float()[:, :, None]).flatten(1, 2)
