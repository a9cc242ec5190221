"""Who has which page of a shared cache, and which slot for a state.

Rows take pages as they grow, and share them while they agree.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

# The lengths, apart from its end, from which a row with a window can go on.
_MARKS = 2
# Held before each window, since the next prompt may part from a row a little before its end or its mark.
_BEHIND = 64
# Reserved past a feed, for guesses and for a pass that runs ahead.
_AHEAD = 8
# Past the two slots that a row works with: the snapshots that are of use to it, and the memory for all rows'.
_SNAPSHOTS, _SNAPSHOT_BYTES = 10, 512 * 2**20
# A cache of limited positions has one such snapshot for so many.
_POSITIONS_PER_SNAPSHOT = 256
# Apart from its marks, a row keeps this many states in its prompt and in its reply, at least this far apart.
_TRAIL, _STRIDE = 4, 32
# They lie about evenly this far back from its end, and ever more thinly before that.
_NEAR = 256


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


def slots_least(guesses: int = 0, rows: int = 1) -> int:
    """For so many rows at a time. A pass may read each one's state from one slot and write it to another."""
    return 2 * rows + guesses


def slots_wanted(rows: int, state_bytes: int, positions: int | None = None, guesses: int = 0) -> int:
    """For a `StatePool`. `state_bytes` is of all layers together, and `guesses` the most in one pass."""
    snapshots = min(rows * _SNAPSHOTS, _SNAPSHOT_BYTES // max(state_bytes, 1))
    if positions is not None:
        snapshots = min(snapshots, positions // _POSITIONS_PER_SNAPSHOT)
    # With fewer, one row alone would lose a mark.
    return slots_least(guesses, rows) + max(snapshots, _TRAIL)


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
        self._marks[row] = lengths[:_MARKS]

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


class StatePool:
    """`count` slots, each for the states of all layers after some start of a text.

    A state cannot be taken back, so a row keeps snapshots: at its marks, and a trail of others, for texts
    that part from it elsewhere. A snapshot costs no copy, since the next pass just writes another slot.
    Only lengths that are a `multiple` are of use to later prompts, and only those in a prompt unless it is 1.

    No more rows hold anything than `slots_least` allows. So there is always a snapshot that can give way.
    """

    def __init__(self, count: int, rows: int, guesses: int = 0, multiple: int = 1) -> None:
        if count < slots_least(guesses):
            raise ValueError(f"a request needs {slots_least(guesses)} slots for its states, not {count}")
        self._most_rows, self._multiple = (count - guesses) // 2, multiple
        self._holders: set[int] = set()
        #: Each row's slots by length: those of its last pass, which never give way, and its snapshots.
        self._working: list[dict[int, int]] = [{} for _ in range(rows)]
        self._snapshots: list[dict[int, int]] = [{} for _ in range(rows)]
        self._marks: list[Sequence[int]] = [() for _ in range(rows)]
        #: When each row was last marked, which is when its prompt came.
        self._turns, self._clock = [0] * rows, itertools.count()
        self._users = [0] * count
        self._free = list(reversed(range(count)))

    def slots(self, row: int, start: int, count: int, guesses: int = 0) -> list[int]:
        self._rest_at(row, start)
        working = self._working[row]
        if start and not working:
            raise ValueError(f"row {row} has no state after {start} tokens to go on from")
        if (source := working.get(start, -1)) >= 0 and self._is_worth_keeping(row, start):
            self._snapshots[row][start] = source
            self._users[source] += 1
            self._thin(row, start)
        if count:
            in_place = source >= 0 and self._users[source] == 1
            working[start + count] = working.pop(start) if in_place else self._new()
        for length in range(start + count + 1, start + count + guesses + 1):
            working[length] = self._new()
        return [source, *(working[start + count + n] for n in range(guesses + 1))]

    def lacks(self, row: int, start: int, end: int) -> list[int] | None:
        """As `Pool.lacks`. All that a row can lack is its place among those that hold slots."""
        if row in self._holders:
            return []
        return [0] if len(self._holders) < self._most_rows else None

    def take(self, row: int, places: Sequence[int]) -> None:
        self._holders.add(row)

    def keep(self, row: int, length: int) -> None:
        self._rest_at(row, length)
        if not length:
            self._holders.discard(row)

    def share(self, source: int, target: int, length: int) -> None:
        self.keep(target, 0)
        held = self._snapshots[source] | self._working[source]
        self._snapshots[target] = {n: slot for n, slot in held.items() if n <= length}
        for slot in self._snapshots[target].values():
            self._users[slot] += 1
        self._rest_at(target, length)

    def mark(self, row: int, lengths: Sequence[int]) -> None:
        self._marks[row], self._turns[row] = lengths, next(self._clock)

    def reusable(self, row: int, length: int) -> int:
        return max((n for n in (*self._working[row], *self._snapshots[row]) if n <= length), default=0)

    def _rest_at(self, row: int, length: int) -> None:
        """Leaves the row no later state, and none to work with but any at this length."""
        working, snapshots = self._working[row], self._snapshots[row]
        if length not in working and length in snapshots:
            working[length] = snapshots[length]
            self._users[snapshots[length]] += 1
        self._drop(working, [n for n in working if n != length])
        self._drop(snapshots, [n for n in snapshots if n > length])

    def _is_worth_keeping(self, row: int, length: int) -> bool:
        marks, snapshots = self._marks[row], self._snapshots[row]
        if length in marks:
            return length not in snapshots
        if self._multiple > 1 and (length % self._multiple or length > max(marks, default=0)):
            return False
        return length - max(snapshots, default=0) >= _STRIDE

    def _thin(self, row: int, end: int) -> None:
        """Drops the unmarked snapshots that leave the smallest gaps, for their distance from the end."""
        snapshots, marks = self._snapshots[row], self._marks[row]
        # A reply's trail does not crowd out its prompt's.
        first = last if end > (last := max(marks, default=0)) else 0
        while len(trail := [n for n in snapshots if n > first and n not in marks]) > _TRAIL:
            lengths = [0, *sorted(snapshots)]
            gaps = [
                ((after - before) / (end - n + _NEAR), n)
                for before, n, after in zip(lengths, lengths[1:], lengths[2:], strict=False)
                if n in trail
            ]
            self._drop(snapshots, [min(gaps)[1]])

    def _new(self) -> int:
        if not self._free:
            self._evict()
        self._users[slot := self._free.pop()] = 1
        return slot

    def _evict(self) -> None:
        """Frees the snapshot whose prompt is oldest. Rows' last marks, which next turns need, go last.

        An unmarked one counts as older by a prompt for each row. One that many rows have, as after a system
        prompt, counts as newer by one for each.
        """
        worth: dict[int, tuple[bool, int, int]] = {}
        for snapshots, marks, turn in zip(self._snapshots, self._marks, self._turns, strict=True):
            for length, slot in snapshots.items():
                newness = turn + self._users[slot] - (length not in marks) * len(self._turns)
                own = length in marks[-1:], newness, length
                worth[slot] = max(own, worth.get(slot, own))
        in_use = {slot for working in self._working for slot in working.values()}
        least = min(worth.keys() - in_use, key=worth.__getitem__)
        for snapshots in self._snapshots:
            if snapshots.get(length := worth[least][-1]) == least:
                self._drop(snapshots, [length])

    def _drop(self, held: dict[int, int], lengths: Iterable[int]) -> None:
        for length in lengths:
            self._users[slot := held.pop(length)] -= 1
            if not self._users[slot]:
                self._free.append(slot)


class Pages:
    """A cache's pools, which hold the same rows. `Paged` says what the methods do."""

    def __init__(self, pools: Sequence[Pool], states: StatePool | None = None) -> None:
        self._pools: Sequence[Pool | StatePool] = pools if states is None else [*pools, states]
        self._states = states

    def slots(self, row: int, start: int, count: int, guesses: int = 0) -> list[int]:
        """For a row's tokens in a pass: the slot to read, or -1 for zeros; the slot for the state after
        `count` tokens, which may be the same; and one for the state after each guess that follows them.

        It is called once for each row and pass, in the passes' order, and after `reserve`.
        """
        assert self._states is not None
        return self._states.slots(row, start, count, guesses)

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
