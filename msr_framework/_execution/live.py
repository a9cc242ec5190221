"""The requests that have not ended: whether more are taken, which of them wait, and their timeouts."""

from __future__ import annotations

import heapq
import logging
import threading
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Generic, Protocol, TypeVar

from .._errors import Refused
from .._seats.request import RequestState
from .trace import Trace

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Live(Protocol):
    state: RequestState

    def conclude(self) -> None: ...


class LiveRequests:
    """Changed only through its methods."""

    def __init__(self, stage_ids: Iterable[str], *, static_cohorts: bool) -> None:
        self.static_cohorts = static_cohorts
        self.deadlines = Deadlines()
        self.trace: Trace | None = None
        #: How to put a message in each lane's inbox.
        self.lanes: list[Callable[[Callable[[], object]], None]] = []
        #: Guards admission and the fields below. No step takes it.
        self.lock = threading.RLock()
        self.jobs: dict[int, Live] = {}
        self.closed = False
        #: Why a lane died, if one has.
        self.fault = ""
        self.guesses: dict[int, RequestState] = {}
        #: The requests that hold no slot, by the loaded stage that is next on their route.
        self.without_slot: dict[str, set[int]] = {stage_id: set() for stage_id in stage_ids}
        self._waits_at: dict[int, str] = {}
        self._slots_held: dict[int, int] = {}

    def check_open(self) -> None:
        if self.fault:
            raise Refused(f"{self.fault}; load the topology again")
        if self.closed:
            raise Refused("the runtime is closed")

    def all_over(self) -> bool:
        return self.closed and not self.jobs

    def add(self, job: Live, first_stage: str, timeout: float | None) -> None:
        request = job.state
        with self.lock:
            self.jobs[request.id], self._slots_held[request.id] = job, 0
            self._set_wait(request.id, first_stage)
            if request.is_guess:
                self.guesses[request.id] = request
            if timeout is not None:
                self.deadlines.add(request, timeout)

    def got_slot(self, request: RequestState) -> None:
        with self.lock:
            if request.id in self.jobs:
                self._slots_held[request.id] += 1
                self._set_wait(request.id, None)

    def left_stage(self, request: RequestState, next_stage: str | None, *, had_slot: bool) -> None:
        """A request that is between two stages waits as much as one that is before its first."""
        with self.lock:
            if request.id in self.jobs:
                self._slots_held[request.id] -= had_slot
                self._set_wait(request.id, None if self._slots_held[request.id] else next_stage)

    def _set_wait(self, request_id: int, stage_id: str | None) -> None:
        if (earlier := self._waits_at.pop(request_id, None)) is not None:
            self.without_slot[earlier].discard(request_id)
        if stage_id is not None:
            self._waits_at[request_id] = stage_id
            self.without_slot[stage_id].add(request_id)

    def remove(self, request: RequestState) -> None:
        with self.lock:
            self.jobs.pop(request.id, None)
            self.guesses.pop(request.id, None)
            self._slots_held.pop(request.id, None)
            self._set_wait(request.id, None)
        self.deadlines.remove(request)
        if self.all_over():
            self.wake_lanes()

    def wake_lanes(self) -> None:
        for post in self.lanes:
            post(lambda: None)

    def fail_all(self, error: str, stage_id: str | None = None) -> None:
        for job in list(self.jobs.values()):
            job.state.fail(error, stage_id)

    def break_down(self, fault: str) -> None:
        """Fail every request, and take no more."""
        with self.lock:
            if self.fault:
                return
            self.fault = fault
        _log.error("%s", fault)
        self.fail_all(fault)

    def close(self) -> bool:
        """Take no more requests. Gives whether they were still taken."""
        with self.lock:
            was_open, self.closed = not self.closed, True
        return was_open


class Deadlines:
    """Timeouts: one sleeping thread for all requests."""

    def __init__(self) -> None:
        self._due: Heap[tuple[RequestState, float]] = Heap()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closed = False

    def add(self, request: RequestState, timeout: float) -> None:
        with self._changed:
            deadline = monotonic() + timeout
            if not self._due.items or deadline < self._due.lowest_rank():
                self._changed.notify()
            self._due.push(deadline, request.id, (request, timeout))
            if self._thread is None:
                self._thread = threading.Thread(target=self._watch, name="msr-timeouts", daemon=True)
                self._thread.start()

    def remove(self, request: RequestState) -> None:
        if request.id in self._due.items:
            with self._changed:
                self._due.remove(request.id)

    def close(self, patience: float) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(patience)

    def _watch(self) -> None:
        while self._expire_next():
            pass

    def _expire_next(self) -> bool:
        with self._changed:
            while not self._closed:
                left = self._due.lowest_rank() - monotonic() if self._due.items else threading.TIMEOUT_MAX
                if left <= 0:
                    break
                self._changed.wait(min(left, threading.TIMEOUT_MAX))
            if self._closed:
                return False
            request, timeout = self._due.pop()
        if not request.ending:
            request.fail(f"the request timed out after {timeout:g} s")
        return True


class Heap(Generic[T]):
    """Items by key, lowest rank first. Every operation is logarithmic, or constant on average."""

    def __init__(self) -> None:
        self.items: dict[int, T] = {}
        self._ranks: list[tuple[float, int]] = []

    def push(self, rank: float, key: int, item: T) -> None:
        self.items[key] = item
        heapq.heappush(self._ranks, (rank, key))

    def remove(self, key: int) -> None:
        self.items.pop(key, None)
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
