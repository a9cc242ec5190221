"""Who has which page of a shared cache. Rows take pages as they grow, and share them while they agree."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray


def pages_for(positions: int, size: int) -> int:
    return -(-positions // size)


def pages_wanted(
    rows: int, max_seq: int, positions: int | None, size: int, window: int | None = None, most_fed: int = 0
) -> int:
    """For the pool of a window. `most_fed` is the most tokens that one row has in a pass."""
    whole = rows * pages_for(max_seq, size)
    return whole if positions is None else min(whole, pages_for(positions, size))


class Pool:
    """`count` pages of `size` positions, for the layers that have one `window`, or none.

    It keeps `table`, of each row's pages, for the kernels. They may read it only from the page that holds the
    first position that a token sees.
    """

    def __init__(
        self,
        count: int,
        size: int,
        table: NDArray[np.int32],
        copy: Callable[[int, int], None],
        window: int | None = None,
    ) -> None:
        self.table, self._size, self._copy = table, size, copy
        self.window = window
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


class Pages:
    """A cache's pools, which hold the same rows."""

    def __init__(self, pools: Sequence[Pool]) -> None:
        self._pools = pools

    def reserve(self, row: int, start: int, end: int) -> bool:
        return all(pool.reserve(row, start, end) for pool in self._pools)

    def keep(self, row: int, length: int) -> None:
        for pool in self._pools:
            pool.keep(row, length)

    def share(self, source: int, target: int, length: int) -> None:
        for pool in self._pools:
            pool.share(source, target, length)

    def reusable(self, row: int, length: int) -> int:
        """The longest start of the row, up to `length`, from which another pass can go on."""
        return length
