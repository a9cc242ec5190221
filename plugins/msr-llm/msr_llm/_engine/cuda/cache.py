"""The paged cache in a GPU's memory."""

import logging

import torch

from msr_kernels.cuda.attention import PAGE
from msr_kernels.cuda.mirror import Mirror
from msr_llm._engine.pages import Pages, Pool, pages_for, pages_wanted
from msr_llm._engine.portable.cache import KvCache
from msr_llm._model.layers import Shape

_log = logging.getLogger("msr_llm")
# The rest is for the passes' buffers and for the stages that load later.
_SHARE_OF_FREE_MEMORY = 0.85


class PagedCache:
    """`store` has a row for each page. Without `positions`, it is as large as is useful and fits."""

    def __init__(
        self,
        shape: Shape,
        rows: int,
        max_seq: int,
        positions: int | None,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        size = PAGE.value
        count, least = pages_wanted(rows, max_seq, positions, size), pages_for(max_seq, size)
        page_bytes = 2 * shape.layers * shape.kv_heads * size * shape.head_dim * dtype.itemsize
        free = _free_bytes(device)
        if positions is None and count > (
            room := max(int(_SHARE_OF_FREE_MEMORY * free) // page_bytes, least)
        ):
            _log.info("%s has room for %d positions, which all requests share", device, room * size)
            count = room
        if count * page_bytes > free:
            raise ValueError(
                f"a cache of {count * size} positions takes {count * page_bytes / 2**30:.1f} GiB, "
                f"but {device} has {free / 2**30:.1f} GiB free; "
                f"lower {'max_seq' if count == least else 'cache_tokens'}"
            )
        store = self.store = KvCache(shape, count, size, dtype, device)
        self.table = Mirror((rows, least), torch.int32, device)
        self._pool = Pool(count, size, self.table.host, lambda old, new: store.copy_prefix(old, new, size))
        self.pages = Pages([self._pool])

    def send(self) -> None:
        """Before any pass that uses a page which was taken since."""
        if self._pool.changed:
            self._pool.changed = False
            self.table.send()


def _free_bytes(device: torch.device) -> int:
    # What an earlier model left with torch's allocator is free too.
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused
