"""Remembers what each row of the cache holds, so that a prompt starts where an earlier one agrees with it."""

import itertools
import operator
from collections.abc import Sequence

from msr_llm._backend import Backend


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
        shared = [_common_length(held, keys) for held in self._keys]
        best = max(range(len(shared)), key=lambda row: (shared[row], row in self._free))
        # The last position is always computed, for its logits.
        length = min(shared[best], len(keys) - 1)
        length -= length % self._backend.reuse_multiple
        # Going on in place saves a copy, but is not worth the loss of another conversation.
        in_place = best in self._free and 4 * shared[best] >= 3 * len(self._keys[best])
        row = best if in_place else self._free[0]
        if row != best:
            self._keys[row] = []
            if length:
                self._backend.copy_prefix(best, row, length)
        self._keys[row] = list(keys[:length])
        self._free.remove(row)
        return row, length

    def extend(self, row: int, keys: Sequence[int]) -> None:
        self._keys[row] += keys

    def release(self, row: int) -> None:
        self._free.append(row)


def _common_length(held: Sequence[int], keys: Sequence[int]) -> int:
    # All in C: with many rows, a Python loop over each would hold up a GPU's step.
    different = itertools.compress(itertools.count(), map(operator.ne, held, keys))
    return next(different, min(len(held), len(keys)))
