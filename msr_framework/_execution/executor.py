"""A loaded topology: its lanes and schedulers, and the way in and out for its requests."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import monotonic

from .._errors import Refused, forked
from .._functions.decorator import FunctionRunner
from .._seats.waker import Waker
from .._topology.wiring import CheckedTopology
from .deadlines import Deadlines
from .intake import Intake
from .job import Job
from .lane import Lane
from .live import LiveRequests
from .scheduler import Scheduler
from .trace import Trace

_log = logging.getLogger(__name__)

#: How long `close` waits for a stage call that does not return.
PATIENCE_SECONDS = 10.0


class Executor:
    def __init__(self, topology: CheckedTopology, *, static_cohorts: bool) -> None:
        self.topology = topology
        self.static_cohorts = static_cohorts
        #: `load_executor` fills these two.
        self.lanes: dict[str, Lane] = {}
        self.schedulers: dict[str, Scheduler] = {}
        self.live = LiveRequests(topology.graph.order)
        self.intake = Intake(topology, self.schedulers, self._ended)
        self._deadlines = Deadlines()
        self._trace: Trace | None = None
        self._pid = os.getpid()
        atexit.register(self.close)

    def fork_problem(self) -> str:
        """Why it cannot work in this process, if that is a fork's child. One that has no threads can."""
        if self._pid == os.getpid():
            return ""
        has_threads = any(lane.thread for lane in self.lanes.values()) or any(
            isinstance(runner, FunctionRunner) for runner in self.topology.runners.values()
        )
        return forked("runtime" if self.static_cohorts else "engine") if has_threads else ""

    def check_process(self) -> None:
        """Before any lock is taken: one that a thread held at the fork is held for ever."""
        if problem := self.fork_problem():
            raise Refused(problem)

    def accept(
        self,
        job: Job,
        *,
        timeout: float | None = None,
        max_pending: int | None = None,
        max_live: int | None = None,
    ) -> None:
        with self.live.lock:
            self.live.check_open()
            # Guesses give way to a real request, so they cannot be why it is turned away.
            guesses = self.live.guesses.values()
            spare = 0 if job.state.is_guess else sum(it.is_guess or it.gave_way for it in guesses)
            if max_live is not None and len(self.live.jobs) - spare >= max_live:
                raise Refused(f"the engine is full: max_live is {max_live}", retryable=True)
            if max_pending is not None and self.pending(newcomer=job) - spare > max_pending:
                raise Refused(f"the engine is full: max_pending is {max_pending}", retryable=True)
            job.claim_channels(bounded=not self.static_cohorts)
            self.live.add(job)
            if timeout is not None:
                self._deadlines.add(job.state, timeout)

    def start(self, jobs: Sequence[Job]) -> None:
        """One message a lane, so that requests started together take their first step together."""
        wakers: dict[Lane, list[Waker]] = {}
        for job in jobs:
            for stage_id, task in job.tasks.items():
                wakers.setdefault(self.schedulers[stage_id].lane, []).append(task.status.waker)
            job.start()
        for lane, own in wakers.items():
            lane.inbox.put(functools.partial(_review_all, own))

    def pending(self, newcomer: Job | None = None) -> int:
        """Requests that hold no slot. One that a lane has yet to put in a free slot does not."""
        over = {s: len(ids) - len(self.schedulers[s].free_slots) for s, ids in self.live.without_slot.items()}
        route = newcomer.route.stages if newcomer else ()
        # A newcomer waits if its first stage is full, or if others already wait further along its way.
        waits = bool(route) and (over[route[0]] >= 0 or any(over[stage_id] > 0 for stage_id in route))
        return sum(count for count in over.values() if count > 0) + waits

    @contextlib.contextmanager
    def tracing(self, path: Path) -> Iterator[None]:
        with path.open("w", encoding="utf-8") as file:
            trace = self._trace = Trace(file, [f"lane {name}" for name in self.lanes])
            for scheduler in self.schedulers.values():
                scheduler.trace_to(trace.call)
            try:
                yield
            finally:
                trace.close()

    def unwind(self) -> None:
        """After a Ctrl-C on a lane without a thread, which may have struck anywhere in the loop."""
        jobs = list(self.live.jobs.values())
        for job in jobs:
            job.state.cancel()
        for lane in self.lanes.values():
            lane.call(lane.read_inbox)
        for scheduler in self.schedulers.values():
            scheduler.clear()
        for job in jobs:
            job.conclude()

    def close(self, patience: float | None = None) -> None:
        if self.fork_problem():
            # The requests and the stages are the parent's.
            return
        was_open = self.live.close()
        atexit.unregister(self.close)
        for job in list(self.live.jobs.values()):
            job.state.cancel()
            if self.static_cohorts and not job.state.started:
                job.conclude()
        self._wake_lanes()
        if any(lane.is_current() for lane in self.lanes.values()):
            # A lane cannot wait for itself. It ends once the call that closed the runtime returns.
            self._deadlines.close(0)
        elif was_open or self.live.jobs:
            self._join(monotonic() + (PATIENCE_SECONDS if patience is None else patience))

    def _join(self, deadline: float) -> None:
        for lane in self.lanes.values():
            if not lane.join(max(0.0, deadline - monotonic())):
                _log.warning("a stage on lane '%s' has not returned; closing without it", lane.name)
        self._deadlines.close(max(0.0, deadline - monotonic()))
        # Only a stuck lane leaves any. Their waiters must not hang with it.
        for job in list(self.live.jobs.values()):
            job.conclude()

    def _ended(self, job: Job) -> None:
        self.live.remove(job)
        self._deadlines.remove(job.state)
        if self._trace is not None:
            self._trace.request(job.state, job.branches.decisions)
        if self.live.all_over():
            self._wake_lanes()

    def _wake_lanes(self) -> None:
        for lane in self.lanes.values():
            lane.inbox.put(lambda: None)


def _review_all(wakers: list[Waker]) -> None:
    for waker in wakers:
        waker.review()
