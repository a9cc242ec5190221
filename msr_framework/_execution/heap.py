"""A priority queue that forgets removed entries."""

from __future__ import annotations

import heapq
from typing import Generic, TypeVar

T = TypeVar("T")


class Heap(Generic[T]):
    """Items by request id, lowest rank first. Every operation is logarithmic, or constant on average."""

    def __init__(self) -> None:
        self.items: dict[int, T] = {}
        self._ranks: list[tuple[float, int]] = []

    def push(self, rank: float, request_id: int, item: T) -> None:
        self.items[request_id] = item
        heapq.heappush(self._ranks, (rank, request_id))

    def remove(self, request_id: int) -> None:
        self.items.pop(request_id, None)
        # Behind a head that never moves, dead entries would pile up for as long as the process runs.
        if len(self._ranks) > 2 * len(self.items) + 64:
            self._ranks = sorted(entry for entry in self._ranks if entry[1] in self.items)

    def lowest_rank(self) -> float:
        while self._ranks[0][1] not in self.items:
            heapq.heappop(self._ranks)
        return self._ranks[0][0]

    def pop(self) -> T:
        self.lowest_rank()
        return self.items.pop(heapq.heappop(self._ranks)[1])
