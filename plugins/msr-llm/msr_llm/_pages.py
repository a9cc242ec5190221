"""Who has which page of a shared cache. Rows take pages as they grow, and share them while they agree."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray


def pages_for(positions: int, size: int) -> int:
    return -(-positions // size)


def pages_wanted(rows: int, max_seq: int, positions: int | None, size: int) -> int:
    whole = rows * pages_for(max_seq, size)
    return whole if positions is None else min(whole, pages_for(positions, size))


class Pages:
    """`count` pages of `size` positions. It keeps `table`, of each row's pages, for the kernels to read."""

    def __init__(
        self, count: int, size: int, table: NDArray[np.int32], copy: Callable[[int, int], None]
    ) -> None:
        self.table, self._size, self._copy = table, size, copy
        self.table[:] = -1
        self.changed = False
        """Set when a row takes a page."""
        self._rows: list[list[int]] = [[] for _ in table]
        self._users = [0] * count
        self._free = list(reversed(range(count)))

    def reserve(self, row: int, start: int, end: int) -> bool:
        """Gives the row pages of its own for these positions, or changes nothing if there are too few."""
        own, first, needed = self._rows[row], start // self._size, pages_for(end, self._size)
        # Nearly every step of every reply ends here.
        if first + 1 == needed <= len(own) and self._users[own[first]] == 1:
            return True
        shared = [n for n in range(first, min(needed, len(own))) if self._users[own[n]] > 1]
        if len(shared) + max(needed - len(own), 0) > len(self._free):
            return False
        for n in shared:
            self._users[old := own[n]] -= 1
            self.table[row, n] = own[n] = self._take()
            self._copy(old, own[n])
        for n in range(len(own), needed):
            own.append(self._take())
            self.table[row, n] = own[n]
        return True

    def keep(self, row: int, length: int) -> None:
        own, kept = self._rows[row], pages_for(length, self._size)
        for page in reversed(own[kept:]):
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)
        del own[kept:]
        self.table[row, kept:] = -1

    def share(self, source: int, target: int, length: int) -> None:
        self.keep(target, 0)
        own = self._rows[target] = self._rows[source][: pages_for(length, self._size)]
        self.table[target, : len(own)], self.changed = own, True
        for page in own:
            self._users[page] += 1

    def _take(self) -> int:
        self._users[page := self._free.pop()] = 1
        self.changed = True
        return page
