"""The lanes, the stations on them and the requests that are live."""

from __future__ import annotations

import atexit
import functools
import logging
import threading
from collections.abc import Sequence
from time import monotonic, perf_counter

from .._errors import Refused
from .._plugins.wiring import Blueprint
from .deadlines import Deadlines
from .intake import Intake, claim_channels
from .job import Job
from .lane import Lane
from .seat import Seat
from .station import Station

_log = logging.getLogger(__name__)

#: How long `close` waits for a stage call that does not return.
PATIENCE_SECONDS = 10.0


class Executor:
    def __init__(self, blueprint: Blueprint, *, static_cohorts: bool) -> None:
        self.blueprint = blueprint
        self.static_cohorts = static_cohorts
        self.lanes: dict[str, Lane] = {}
        self.stations: dict[str, Station] = {}
        self.intake = Intake(blueprint, self.stations, self._ended)
        #: Guards admission and `live`. No step takes it.
        self.lock = threading.RLock()
        self.live: dict[int, Job] = {}
        self.closed = False
        #: Why a lane died, if one has.
        self.fault = ""
        #: The requests that have had no slot yet, by their route's first stage.
        self._unseated: dict[str, set[int]] = {stage_id: set() for stage_id in blueprint.graph.order}
        self._deadlines = Deadlines()
        atexit.register(self.close)

    def check_open(self) -> None:
        if self.fault:
            raise Refused(f"{self.fault}; load the topology again")
        if self.closed:
            raise Refused("the runtime is closed")

    def accept(self, job: Job, *, timeout: float | None = None, max_pending: int | None = None) -> None:
        with self.lock:
            self.check_open()
            if max_pending is not None and self.pending(newcomer=job) > max_pending:
                raise Refused(f"the engine is full: max_pending is {max_pending}", retryable=True)
            claim_channels(job, bounded=not self.static_cohorts)
            self.live[job.id] = job
            self._unseated[job.route.stages[0]].add(job.id)
            if timeout is not None:
                self._deadlines.add(job, timeout)

    def start(self, jobs: Sequence[Job]) -> None:
        """One message a lane, so that requests started together take their first step together."""
        seats = [seat for job in jobs for seat in job.seats]
        for seat in seats:
            seat._poked = True
        for job in jobs:
            job.start()
        for lane in self.lanes.values():
            if own := [seat for seat in seats if seat._lane is lane]:
                lane.inbox.put(functools.partial(_review_all, own))

    def pending(self, newcomer: Job | None = None) -> int:
        """Requests that wait for a first slot. One that a lane has yet to put in a free slot does not."""
        entry = newcomer.route.stages[0] if newcomer else None
        return sum(
            max(0, len(ids) + (stage_id == entry) - len(self.stations[stage_id].free_slots))
            for stage_id, ids in self._unseated.items()
        )

    def leave_queue(self, job: Job) -> None:
        if job.first_slot is None:
            job.first_slot = perf_counter()
            self._unseated[job.route.stages[0]].discard(job.id)

    def cohort_failed(self, error: str, stage_id: str) -> None:
        for job in list(self.live.values()) if self.static_cohorts else ():
            job.fail(error, stage_id)

    def collapse(self, fault: str) -> None:
        with self.lock:
            if self.fault:
                return
            self.fault = fault
            jobs = list(self.live.values())
        _log.error("%s", fault)
        for job in jobs:
            job.fail(fault)

    def unwind(self) -> None:
        """After a Ctrl-C on a lane without a thread, which may have struck anywhere in the loop."""
        jobs = list(self.live.values())
        for job in jobs:
            job.cancel()
        for lane in self.lanes.values():
            lane.call(lane.read_inbox)
            for station in lane.stations:
                station.clear()
        for job in jobs:
            job.conclude()

    def close(self, patience: float | None = None) -> None:
        with self.lock:
            first, self.closed = not self.closed, True
            jobs = list(self.live.values())
        atexit.unregister(self.close)
        for job in jobs:
            job.cancel()
            if self.static_cohorts and not job.started:
                job.conclude()
        self._wake_lanes()
        if any(lane.is_current() for lane in self.lanes.values()):
            # A lane cannot wait for itself. It ends once the call that closed the runtime returns.
            self._deadlines.close(0)
        elif first or self.live:
            self._join(monotonic() + (PATIENCE_SECONDS if patience is None else patience))

    def _join(self, deadline: float) -> None:
        for lane in self.lanes.values():
            if not lane.join(max(0.0, deadline - monotonic())):
                _log.warning("a stage on lane '%s' has not returned; closing without it", lane.name)
        self._deadlines.close(max(0.0, deadline - monotonic()))
        # Only a stuck lane leaves any. Their waiters must not hang with it.
        for job in list(self.live.values()):
            job.conclude()

    def _ended(self, job: Job) -> None:
        with self.lock:
            self.live.pop(job.id, None)
            self._unseated[job.route.stages[0]].discard(job.id)
        self._deadlines.remove(job)
        if (trace := next(iter(self.lanes.values())).trace) is not None:
            trace.request(job)
        if self.closed and not self.live:
            self._wake_lanes()

    def _wake_lanes(self) -> None:
        for lane in self.lanes.values():
            lane.inbox.put(lambda: None)


def _review_all(seats: list[Seat]) -> None:
    for seat in seats:
        seat._station.review(seat)
