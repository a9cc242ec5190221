"""`MultiStageRuntime`: one static cohort at a time: submit, run, take."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from concurrent.futures import wait
from typing import Any, Self

from .._elsewhere.checking import check_topology
from .._errors import Refused
from .._execution.executor import PATIENCE_SECONDS, Executor, Sinks
from .._execution.job import Job
from .._plugins.registry import StageRegistry
from .._seats.request import Response
from .._stages.shared import SharedResources
from .._topology.config import MultiStageConfig, TopologySource, rechecked
from .._topology.routes import Route
from .loaded import LoadedTopology, RequestSlot, wait_for
from .loading import load_executor


class MultiStageRuntime(LoadedTopology):
    """Runs requests that share a route as one cohort."""

    def __init__(self, executor: Executor | None = None) -> None:
        super().__init__(executor)
        self._cohort: list[Job] = []
        self._has_run = self._running = False
        self._lock = threading.RLock()

    @classmethod
    def load(
        cls,
        source: TopologySource,
        shared: SharedResources | None = None,
        runners: StageRegistry | None = None,
        *,
        config_root: str | os.PathLike[str] | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> Self:
        """Check a topology (a name, a path or a config), then build every stage."""
        return cls(load_executor(source, shared, runners, config_root, overrides, static_cohorts=True))

    @staticmethod
    def check_loadable(config: MultiStageConfig, runners: StageRegistry | None = None) -> None:
        """Raise `TopologyError` for all that `load` checks before it builds. It touches no device."""
        check_topology(rechecked(config), runners)

    def submit(self, payload: Mapping[str, Any], sinks: Sinks) -> RequestSlot:
        """Seat a request in the cohort, or raise `Refused`. The payload is borrowed until `take`."""
        self._executor.check_process()
        with self._lock:
            job = self._executor.new_job(payload, sinks)
            try:
                self._check_room(job.route)
                self._executor.accept(job)
            except Refused:
                job.discard()
                raise
            self._cohort.append(job)
            return RequestSlot(job)

    def run(self) -> list[Response]:
        """Drive the cohort to its end. The responses are in admission order."""
        self._executor.check_process()
        with self._lock:
            self._check_idle("run")
            jobs = [] if self._has_run else list(self._cohort)
            responses = [job.outcome for job in self._cohort]
            self._has_run = self._running = True
        try:
            _drive(self._executor, jobs)
            return [response.result() for response in responses]
        finally:
            self._running = False

    def cancel(self, slot: RequestSlot) -> None:
        """Cancel one member. Safe from any thread, at any time."""
        if isinstance(slot, RequestSlot):
            slot._job.state.cancel()

    def take(self) -> None:
        """Free every seat and reset every stage. If a `reset` raised, its error is raised at the end."""
        self._executor.check_process()
        with self._lock:
            self._check_idle("take")
            cohort, self._cohort, self._has_run = self._cohort, [], False
            for job in cohort:
                job.state.cancel()
                job.conclude()
            errors = []
            for scheduler in () if self._executor.live.closed else self._executor.schedulers.values():
                try:
                    scheduler.lane.call(scheduler.stage.reset)
                except Exception as error:
                    error.add_note(f"raised by reset() of stage '{scheduler.id}'")
                    errors.append(error)
            if errors:
                raise errors[0]

    def _check_idle(self, call: str) -> None:
        if self._running:
            raise RuntimeError(f"cannot {call}() while run() is in progress")

    def _check_room(self, route: Route) -> None:
        if self._has_run:
            raise Refused("the cohort is full: it has run, so call take() first", retryable=True)
        if not self._cohort:
            return
        seated = self._cohort[0].route
        if route != seated:
            routes = f"({', '.join(route.stages)}) than the cohort's ({', '.join(seated.stages)})"
            raise Refused(f"this request takes another route {routes}", retryable=True)
        narrowest = min(map(self._executor.scheduler_of, route.stages), key=lambda scheduler: scheduler.slots)
        if len(self._cohort) >= narrowest.slots:
            limit = f"stage '{narrowest.id}' takes {narrowest.slots} at a time"
            raise Refused(f"the cohort is full: {limit}", retryable=True)


def _drive(executor: Executor, jobs: list[Job]) -> None:
    """Start accepted jobs together and wait for them, working on this thread if the lane has none."""
    lane = next(iter(executor.lanes.values()))
    outcomes = [job.outcome for job in jobs]
    for job in jobs:
        job.restart_clock()
    try:
        executor.start(jobs)
        if lane.thread is None:
            lane.call(lambda: lane.work_until(lambda: not executor.live.jobs))
        for outcome in outcomes:
            wait_for(outcome)
    except BaseException:
        if lane.thread is None:
            executor.unwind()
        for job in jobs:
            job.state.cancel()
        wait(outcomes, PATIENCE_SECONDS)
        raise
