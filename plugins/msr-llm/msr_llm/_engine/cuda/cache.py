"""The paged cache in a GPU's memory, with a pool of pages for each window, and one of slots for states."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from msr_kernels.cuda.attention import PAGE, TILE, Heads
from msr_kernels.cuda.mirror import Mirror
from msr_llm._engine.pages import Pages, Pool, StatePool, pages_for, pages_wanted, slots_least, slots_wanted

_log = logging.getLogger("msr_llm")
_SIZE, _DTYPE = int(PAGE.value), torch.bfloat16
# The rest is for the passes' buffers and for the stages that load later.
_SHARE_OF_FREE_MEMORY = 0.85
_SHARE_FOR_STATES = 0.5

#: A number for each window, or for None, which stands for the layers that have none.
_ByWindow = Mapping[int | None, int]


class Held(NamedTuple):
    """What sizes one layer's cache."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None


class PagedCache:
    """Without `positions`, it is as large as is useful and fits. `most_fed` is the longest feed.

    `slot_sizes` counts the fp32 numbers of each layer that keeps a state, and `guesses` the most in one pass.
    """

    def __init__(
        self,
        layers: Sequence[Held],
        rows: int,
        max_seq: int,
        positions: int | None,
        most_fed: int,
        device: torch.device,
        slot_sizes: Sequence[int] = (),
        guesses: int = 0,
    ) -> None:
        slots = _slot_count(4 * sum(slot_sizes), rows, positions, guesses, device) if slot_sizes else 0
        self.slots = [torch.empty(slots, size, dtype=torch.float32, device=device) for size in slot_sizes]
        counts = _page_counts(layers, rows, max_seq, positions, most_fed, device)
        # Layers of one kind lie together, so that one launch copies a page of them all.
        stores = {
            kind: torch.empty(
                (alike, 2, counts[kind.window], kind.kv_heads, _SIZE, kind.head_dim),
                dtype=_DTYPE,
                device=device,
            )
            for kind, alike in Counter(layers).items()
        }
        self._tables: dict[Pool, Mirror] = {}
        tables, unused = {}, {kind: iter(store) for kind, store in stores.items()}
        for window, count in counts.items():
            table = tables[window] = Mirror((rows, pages_for(max_seq, _SIZE)), torch.int32, device)
            copy = partial(_copy_page, [store for kind, store in stores.items() if kind.window == window])
            self._tables[Pool(count, _SIZE, table.host, copy, window, most_fed)] = table
        self.pages = Pages(list(self._tables), StatePool(slots, rows, guesses, TILE) if slots else None)
        self.layers = []
        for kind in layers:
            keys, values = next(unused[kind])
            self.layers.append(Heads(kind.heads, keys, values, tables[kind.window].device, kind.window))

    def send(self) -> None:
        """Before any pass that uses a page which was taken since."""
        for pool, table in self._tables.items():
            if pool.changed:
                pool.changed = False
                table.send()


def _copy_page(stores: Sequence[Tensor], old: int, new: int) -> None:
    for store in stores:
        store[:, :, new] = store[:, :, old]


def _slot_count(slot_bytes: int, rows: int, positions: int | None, guesses: int, device: torch.device) -> int:
    wanted, least, free = (
        slots_wanted(rows, slot_bytes, positions, guesses),
        slots_least(guesses),
        _free_bytes(device),
    )
    if least * slot_bytes > free:
        raise ValueError(
            f"one request's states take {least * slot_bytes / 2**30:.1f} GiB, but {device} has "
            f"{free / 2**30:.1f} GiB free"
        )
    count = max(min(wanted, int(_SHARE_FOR_STATES * free / slot_bytes)), least)
    if count < slots_least(guesses, rows):
        _log.info("%s has room for the states of %d requests at a time", device, (count - guesses) // 2)
    return count


def _page_counts(
    layers: Sequence[Held],
    rows: int,
    max_seq: int,
    positions: int | None,
    most_fed: int,
    device: torch.device,
) -> _ByWindow:
    def wanted(rows: int, positions: int | None) -> _ByWindow:
        return {
            it.window: pages_wanted(rows, max_seq, positions, _SIZE, it.window, most_fed) for it in layers
        }

    def bytes_of(counts: _ByWindow) -> int:
        return (
            sum(2 * counts[it.window] * it.kv_heads * it.head_dim for it in layers) * _SIZE * _DTYPE.itemsize
        )

    counts, least, free = wanted(rows, positions), wanted(1, None), _free_bytes(device)
    if positions is None and (share := _SHARE_OF_FREE_MEMORY * free / bytes_of(counts)) < 1:
        counts = {window: max(int(share * count), least[window]) for window, count in counts.items()}
        _log.info("%s has room for %s, which all requests share", device, _described(counts))
    if bytes_of(counts) > free:
        raise ValueError(
            f"a cache of {_described(counts)} takes {bytes_of(counts) / 2**30:.1f} GiB, but {device} has "
            f"{free / 2**30:.1f} GiB free; lower {'max_seq' if bytes_of(least) > free else 'cache_tokens'}"
        )
    return counts


def _described(counts: _ByWindow) -> str:
    return " and ".join(
        f"{count * _SIZE} positions" + (f" for the layers with a window of {window}" if window else "")
        for window, count in sorted(counts.items(), key=lambda it: it[0] or 0)
    )


def _free_bytes(device: torch.device) -> int:
    # What an earlier model left with torch's allocator is free too.
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused
