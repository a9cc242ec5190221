"""Who has which page of a shared cache. Rows take pages as they grow, and share them while they agree."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

# The lengths, apart from its end, from which a row with a window can go on.
_MARKS = 2
# Held before each window, since the next prompt may part from a row a little before its end or its mark.
_BEHIND = 64
# Reserved past a feed, for guesses and for a pass that runs ahead.
_AHEAD = 8


def pages_for(positions: int, size: int) -> int:
    return -(-positions // size)


def pages_wanted(
    rows: int, max_seq: int, positions: int | None, size: int, window: int | None = None, most_fed: int = 0
) -> int:
    """For the pool of a window. `most_fed` is the most tokens that one row has in a pass."""
    each = pages_for(max_seq, size)
    if window is not None:
        spans = [window + _BEHIND] * _MARKS + [window + _BEHIND + most_fed + _AHEAD]
        # A span may start anywhere in a page.
        each = min(each, sum(pages_for(span, size) + 1 for span in spans))
    return rows * each if positions is None else min(rows * each, pages_for(positions, size))


class Pool:
    """`count` pages of `size` positions, for the layers that have one `window`, or none.

    It keeps `table`, of each row's pages, for the kernels. They may read it only from the page that holds the
    first position that a token sees: a row gives back the pages behind its window, except at its marks.
    """

    def __init__(
        self,
        count: int,
        size: int,
        table: NDArray[np.int32],
        copy: Callable[[int, int], None],
        window: int | None = None,
        most_fed: int = 0,
    ) -> None:
        self.table, self._size, self._copy = table, size, copy
        self.window, self._reach = window, most_fed + _AHEAD
        self.table[:] = -1
        self.changed = False
        """Set when a row takes a page."""
        #: Each row's pages, by their places in its table.
        self._rows: list[dict[int, int]] = [{} for _ in table]
        self._marks: list[Sequence[int]] = [() for _ in table]
        self._users = [0] * count
        self._free = list(reversed(range(count)))

    def lacks(self, row: int, start: int, end: int) -> list[int] | None:
        """Where the row needs pages of its own to write these positions, or None if too few are free.

        With a window, only the next feed's positions count, and the pages that have fallen behind go first.
        """
        own, first = self._rows[row], start // self._size
        # Nearly every step of every reply ends here.
        if first == (end - 1) // self._size and first in own and self._users[own[first]] == 1:
            return []
        if self.window is not None:
            end = min(end, start + self._reach)
            marked = [self._seen(length, _BEHIND) for length in self._marks[row]]
            oldest = self._seen(start, _BEHIND).start
            self._drop(row, [n for n in own if n < oldest and not any(n in it for it in marked)])
        places = [
            n for n in range(first, pages_for(end, self._size)) if n not in own or self._users[own[n]] > 1
        ]
        return places if len(places) <= len(self._free) else None

    def take(self, row: int, places: Sequence[int]) -> None:
        own = self._rows[row]
        for n in places:
            self._users[page := self._free.pop()] = 1
            if n in own:
                self._users[own[n]] -= 1
                self._copy(own[n], page)
            self.table[row, n] = own[n] = page
            self.changed = True

    def keep(self, row: int, length: int) -> None:
        kept = pages_for(length, self._size)
        self._drop(row, [n for n in self._rows[row] if n >= kept])

    def share(self, source: int, target: int, length: int) -> None:
        self.keep(target, 0)
        kept = pages_for(length, self._size)
        own = self._rows[target] = {n: page for n, page in self._rows[source].items() if n < kept}
        self.table[target, :kept], self.changed = self.table[source, :kept], True
        for page in own.values():
            self._users[page] += 1

    def mark(self, row: int, lengths: Sequence[int]) -> None:
        self._marks[row] = lengths

    def reusable(self, row: int, length: int) -> int:
        own = self._rows[row]
        while self.window is not None and (gone := [n for n in self._seen(length) if n not in own]):
            length = max((n + 1 for n in own if n < gone[0]), default=0) * self._size
        return length

    def _seen(self, length: int, more: int = 0) -> range:
        """The places of the pages that the token after `length` others sees, with `more` positions before."""
        assert self.window is not None
        return range(max(length + 1 - self.window - more, 0) // self._size, pages_for(length, self._size))

    def _drop(self, row: int, places: Sequence[int]) -> None:
        for n in reversed(places):
            self._users[page := self._rows[row].pop(n)] -= 1
            self.table[row, n] = -1
            if not self._users[page]:
                self._free.append(page)


class Pages:
    """A cache's pools, which hold the same rows. `Paged` says what the methods do."""

    def __init__(self, pools: Sequence[Pool]) -> None:
        self._pools = pools

    def reserve(self, row: int, start: int, end: int) -> bool:
        wanted = []
        for pool in self._pools:
            if (places := pool.lacks(row, start, end)) is None:
                return False
            if places:
                wanted.append((pool, places))
        for pool, places in wanted:
            pool.take(row, places)
        return True

    def keep(self, row: int, length: int) -> None:
        for pool in self._pools:
            pool.keep(row, length)

    def share(self, source: int, target: int, length: int) -> None:
        for pool in self._pools:
            pool.share(source, target, length)

    def mark(self, row: int, lengths: Sequence[int]) -> None:
        for pool in self._pools:
            pool.mark(row, lengths)

    def reusable(self, row: int, length: int) -> int:
        while (least := min(pool.reusable(row, length) for pool in self._pools)) < length:
            length = least
        return length
