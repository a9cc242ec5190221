"""The requests that have not ended, and whether more are taken."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable

from .._errors import Refused
from .._seats.request_state import RequestState
from .._seats.status import Phase
from .job import Job

_log = logging.getLogger(__name__)


class LiveRequests:
    """Changed only through its methods."""

    def __init__(self, stage_ids: Iterable[str]) -> None:
        #: Guards admission and the fields below. No step takes it.
        self.lock = threading.RLock()
        self.jobs: dict[int, Job] = {}
        self.closed = False
        #: Why a lane died, if one has.
        self.fault = ""
        #: The requests that hold no slot, by the next stage of their route.
        self.without_slot: dict[str, set[int]] = {stage_id: set() for stage_id in stage_ids}
        self._waits_at: dict[int, str] = {}
        self.guesses: dict[int, RequestState] = {}

    def check_open(self) -> None:
        if self.fault:
            raise Refused(f"{self.fault}; load the topology again")
        if self.closed:
            raise Refused("the runtime is closed")

    def all_over(self) -> bool:
        return self.closed and not self.jobs

    def add(self, job: Job) -> None:
        with self.lock:
            self.jobs[job.id] = job
            self._set_wait(job.id, job.route.stages[0])
            if job.state.is_guess:
                self.guesses[job.id] = job.state

    def got_slot(self, request: RequestState) -> None:
        request.note_first_slot()
        with self.lock:
            self._set_wait(request.id, None)

    def left_stage(self, request: RequestState) -> None:
        """A request that is between two stages waits as much as one that is before its first."""
        with self.lock:
            if job := self.jobs.get(request.id):
                ahead = [
                    task.status for task in job.tasks.values() if task.status.phase is not Phase.FINISHED
                ]
                waits = ahead and all(status.slot is None for status in ahead)
                self._set_wait(job.id, ahead[0].stage_id if waits else None)

    def _set_wait(self, request_id: int, stage_id: str | None) -> None:
        if (earlier := self._waits_at.pop(request_id, None)) is not None:
            self.without_slot[earlier].discard(request_id)
        if stage_id is not None:
            self._waits_at[request_id] = stage_id
            self.without_slot[stage_id].add(request_id)

    def remove(self, job: Job) -> None:
        with self.lock:
            self.jobs.pop(job.id, None)
            self.guesses.pop(job.id, None)
            self._set_wait(job.id, None)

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
