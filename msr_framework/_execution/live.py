"""The requests that have not ended, and whether more are taken."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable

from .._errors import Refused
from .._seats.request_state import RequestState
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
        #: The requests that have had no slot yet, by their route's first stage.
        self.without_slot: dict[str, set[int]] = {stage_id: set() for stage_id in stage_ids}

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
            self.without_slot[job.route.stages[0]].add(job.id)

    def got_slot(self, request: RequestState) -> None:
        request.note_first_slot()
        with self.lock:
            if job := self.jobs.get(request.id):
                self.without_slot[job.route.stages[0]].discard(job.id)

    def remove(self, job: Job) -> None:
        with self.lock:
            self.jobs.pop(job.id, None)
            self.without_slot[job.route.stages[0]].discard(job.id)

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
