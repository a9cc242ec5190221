"""Remembers what each row of the cache holds, so that a prompt starts where an earlier one agrees with it."""

import itertools
import operator
from collections.abc import Sequence

from msr_llm._engine.backend import Backend


class PrefixCache:
    """Rows are chosen here rather than by the seat's slot, so that a new conversation evicts the oldest.

    A position's key is its token, or for an image's position a number that names the image.
    """

    def __init__(self, backend: Backend, rows: int) -> None:
        self._backend = backend
        self._keys: list[list[int]] = [[] for _ in range(rows)]
        self._free = list(range(rows))

    def claim(self, keys: Sequence[int]) -> tuple[int, int]:
        """A row for this prompt, and how many of its positions the row now holds."""
        best, shared = self._best(keys)
        # Going on in place saves a copy, but is not worth the loss of another conversation.
        in_place = best in self._free and 4 * shared >= 3 * len(self._keys[best])
        row = best if in_place else self._free[0]
        self._free.remove(row)
        return row, self._fill(row, best, shared, keys)

    def refill(self, row: int, keys: Sequence[int]) -> int:
        """The same for a claimed row that has been emptied."""
        return self._fill(row, *self._best(keys), keys)

    def forget(self, row: int) -> None:
        self._keys[row] = []

    def forget_oldest(self) -> int | None:
        """Empties the free row that was used longest ago, and gives it. None if all are empty."""
        row = next((row for row in self._free if self._keys[row]), None)
        if row is not None:
            self.forget(row)
        return row

    def extend(self, row: int, keys: Sequence[int]) -> None:
        self._keys[row] += keys

    def release(self, row: int) -> None:
        self._free.append(row)

    def _best(self, keys: Sequence[int]) -> tuple[int, int]:
        shared = [common_length(held, keys) for held in self._keys]
        best = max(range(len(shared)), key=lambda row: (shared[row], row in self._free))
        return best, shared[best]

    def _fill(self, row: int, source: int, shared: int, keys: Sequence[int]) -> int:
        # The last position is always computed, for its logits.
        length = min(shared, len(keys) - 1)
        length -= length % self._backend.reuse_multiple
        if row != source:
            self.forget(row)
            if length:
                self._backend.copy_prefix(source, row, length)
        self._keys[row] = list(keys[:length])
        return length


def common_length(held: Sequence[int], keys: Sequence[int]) -> int:
    # All in C: with many rows, a Python loop over each would hold up a GPU's step.
    different = itertools.compress(itertools.count(), map(operator.ne, held, keys))
    return next(different, min(len(held), len(keys)))
