"""The native step's cache: blocks of positions, which rows take as they grow and share while they agree."""

import mmap

import numpy as np

from msr_llm._cpu._step import BLOCK
from msr_llm._model._layers import Shape


def blocks_for(positions: int) -> int:
    return -(-positions // BLOCK)


class Pages:
    def __init__(self, shape: Shape, rows: int, max_seq: int, positions: int | None) -> None:
        count = rows * blocks_for(max_seq)
        count = count if positions is None else min(count, blocks_for(positions))
        block_bytes = (shape.layers * shape.kv_heads | 1) * 2 * BLOCK * shape.head_dim * 2
        # Freed blocks are used first, so only as many are resident as were ever needed at once.
        memory = mmap.mmap(-1, count * block_bytes, flags=mmap.MAP_PRIVATE)
        self.memory = np.frombuffer(memory, np.uint8).reshape(count, block_bytes)
        #: What the step reads of `_rows`.
        self.table = np.full((rows, blocks_for(max_seq)), -1, np.int32)
        self._rows: list[list[int]] = [[] for _ in range(rows)]
        self._users = [0] * count
        self._free = list(reversed(range(count)))

    def reserve(self, row: int, start: int, end: int) -> bool:
        """Gives the row blocks of its own for these positions, or changes nothing if there are too few."""
        own, needed = self._rows[row], blocks_for(end)
        shared = [n for n in range(start // BLOCK, min(needed, len(own))) if self._users[own[n]] > 1]
        if len(shared) + max(needed - len(own), 0) > len(self._free):
            return False
        for n in shared:
            self._users[old := own[n]] -= 1
            self.table[row, n] = own[n] = self._take()
            self.memory[own[n]] = self.memory[old]
        for n in range(len(own), needed):
            own.append(self._take())
            self.table[row, n] = own[n]
        return True

    def keep(self, row: int, length: int) -> None:
        own, kept = self._rows[row], blocks_for(length)
        for block in reversed(own[kept:]):
            self._users[block] -= 1
            if not self._users[block]:
                self._free.append(block)
        del own[kept:]
        self.table[row, kept:] = -1

    def share(self, source: int, target: int, length: int) -> None:
        self.keep(target, 0)
        own = self._rows[target] = self._rows[source][: blocks_for(length)]
        self.table[target, : len(own)] = own
        for block in own:
            self._users[block] += 1

    def _take(self) -> int:
        self._users[block := self._free.pop()] = 1
        return block
