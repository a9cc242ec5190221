"""`Engine`: requests join and leave between steps, from any thread."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterable, Mapping
from time import perf_counter
from typing import Any, Self

import attrs

from .._errors import Refused, RequestFailed, forked
from .._execution.executor import Sinks
from .._execution.job import Job
from .._outcomes import FinishReason
from .._places import LaneStatus
from .._plugins.registry import StageRegistry
from .._seats.channels import StreamChannel
from .._seats.request import Reply, Response
from .._seats.seat import Pending
from .._stages.shared import SharedResources
from .._topology.config import TopologySource
from .._topology.shape import REQUEST
from .loaded import LoadedTopology, RequestSlot, wait_for
from .loading import load_executor


class Request(RequestSlot, Pending):
    """A request that an `Engine` has started. Await it, or call `result`."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._outcome = job.outcome
        self._pid = os.getpid()

    @property
    def progress(self) -> dict[str, tuple[float, float]]:
        """Stage id to (done, total), for the stages that report it."""
        return dict(self._job.state.progress)

    def done(self) -> bool:
        return self._job.outcome.done()

    def result(self, timeout: float | None = None) -> Response:
        """Wait for the response, failed or not. A `TimeoutError` leaves the request running."""
        self._check_process()
        return wait_for(self._job.outcome) if timeout is None else self._job.outcome.result(timeout)

    def cancel(self) -> None:
        """Safe from any thread, at any time."""
        self._job.state.cancel()

    def confirm(self) -> bool:
        """Make a guess a real request. False if it has already given way, and so is cancelled."""
        return self._job.confirm()

    def __await__(self) -> Generator[Any, None, Response]:
        import asyncio

        self._check_process()
        try:
            return (yield from asyncio.wrap_future(self._job.outcome).__await__())
        except asyncio.CancelledError:
            self.cancel()
            raise

    def _check_process(self) -> None:
        if self._pid != os.getpid() and not self.done():
            raise RuntimeError(forked("request"))


@attrs.frozen(kw_only=True)
class EngineStatus:
    """An engine at one moment, for health checks and metrics."""

    #: Requests that have not ended, and those of them that wait without a slot.
    live: int
    pending: int
    #: Stage id to its slots in use.
    slots_held: Mapping[str, int]
    #: Each stage that is inside a call, to the seconds that its oldest call has taken.
    busy_for: Mapping[str, float]
    #: Stage id to the runs that wait for one of its slots.
    queued: Mapping[str, int] = attrs.Factory(dict)
    #: Stage id to the seconds since load in which it has worked for anyone. Calls at one time count once.
    in_use: Mapping[str, float] = attrs.Factory(dict)
    #: Stage id to the sum of `StageTimings.wait` over its runs that have ended.
    waited: Mapping[str, float] = attrs.Factory(dict)
    #: The lanes that run somewhere else.
    lanes: Mapping[str, LaneStatus] = attrs.Factory(dict)
    #: Why the engine takes no more requests: a lane died, it is closed, or this is a fork's child.
    error: str


class Engine(LoadedTopology):
    """Batches continuously, on any mix of routes, for as long as the application runs."""

    _max_pending: int | None = None
    _max_live: int | None = None

    @classmethod
    def load(
        cls,
        source: TopologySource,
        shared: SharedResources | None = None,
        runners: StageRegistry | None = None,
        *,
        config_root: str | os.PathLike[str] | None = None,
        overrides: Mapping[str, Any] | None = None,
        max_pending: int | None = None,
        max_live: int | None = None,
    ) -> Self:
        """Check a topology (a name, a path or a config), then build every stage and start the lanes."""
        if max_pending is not None and (type(max_pending) is not int or max_pending < 0):
            raise ValueError(f"max_pending is a count or None, not {max_pending!r}")
        if max_live is not None and (type(max_live) is not int or max_live < 1):
            raise ValueError(f"max_live is a positive count or None, not {max_live!r}")
        engine = cls(load_executor(source, shared, runners, config_root, overrides, static_cohorts=False))
        engine._max_pending, engine._max_live = max_pending, max_live
        return engine

    @property
    def stuck_after(self) -> float | None:
        """After this many seconds in one call, a lane that runs somewhere else is ended and started again."""
        return self._executor.stuck_after

    @stuck_after.setter
    def stuck_after(self, seconds: float | None) -> None:
        if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
            raise ValueError(f"stuck_after is a positive number of seconds or None, not {seconds!r}")
        self._executor.stuck_after = seconds

    def submit(
        self, payload: Mapping[str, Any], sinks: Sinks, *, timeout: float | None = None, guess: bool = False
    ) -> Request:
        """Start a request, or raise `Refused`. After `timeout` seconds it fails, wherever it is.

        A `guess` is work that may not be wanted. It is refused unless all its stages are pure, and until
        `Request.confirm` it is cancelled if it keeps a real request waiting.
        """
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise Refused(f"a timeout is a number of seconds or None, not {timeout!r}")
        executor = self._executor
        executor.check_process()
        job = executor.new_job(payload, sinks)
        try:
            if guess:
                if impure := executor.topology.impure(job.route.stages):
                    raise Refused(f"stage '{impure[0]}' is not pure, so it runs on no guess", code="not_pure")
                job.state.mark_as_guess()
            executor.accept(job, timeout=timeout, max_pending=self._max_pending, max_live=self._max_live)
            executor.start([job])
        except Refused:
            job.discard()
            raise
        except KeyboardInterrupt:
            # The caller gets no handle, so nothing else would ever end a request that was accepted.
            if job.id in executor.live.jobs:
                job.state.started = True
                job.state.cancel()
            raise
        return Request(job)

    def generate(
        self, /, *, outputs: Iterable[str] | None = None, timeout: float | None = None, **fields: Any
    ) -> Reply:
        """Run one request to its end. `outputs` defaults to every terminal that the fields can reach."""
        topology = self._executor.topology
        if outputs is None:
            supplied = [name for name, value in fields.items() if value is not None]
            # With none in reach, asking for all of them gets the refusal that says why.
            outputs = topology.graph.reachable(supplied) or self.terminals
        channels = {name: StreamChannel() for name in ([outputs] if isinstance(outputs, str) else outputs)}
        payload = {f"{REQUEST}:{name}": value for name, value in fields.items()}
        request = self.submit(payload, Sinks(**channels), timeout=timeout)
        try:
            response = request.result()
        finally:
            request.cancel()
        if not response.ok:
            raise RequestFailed(response.error, refused=response.refused, code=response.code)
        if FinishReason.CANCELLED in response.terminal_reasons.values():
            raise RequestFailed("the engine was closed before the request had ended")
        return Reply({name: topology.gather(name, list(ch)) for name, ch in channels.items()}, response)

    def status(self) -> EngineStatus:
        executor = self._executor
        if problem := executor.fork_problem():
            return EngineStatus(live=0, pending=0, slots_held={}, busy_for={}, error=problem)
        uses = {stage_id: scheduler.use for stage_id, scheduler in executor.schedulers.items()}
        starts = {stage_id: use.oldest_start() for stage_id, use in uses.items()}
        in_use = {stage_id: use.seconds() for stage_id, use in uses.items()}
        now = perf_counter()
        with executor.live.lock:
            return EngineStatus(
                live=len(executor.live.jobs),
                pending=executor.pending(),
                slots_held={s.id: s.slots_held() for s in executor.schedulers.values()},
                busy_for={stage_id: now - start for stage_id, start in starts.items() if start is not None},
                queued={s.id: s.queued() for s in executor.schedulers.values()},
                in_use=in_use,
                waited={stage_id: use.waited for stage_id, use in uses.items()},
                lanes={name: lane.status() for name, lane in executor.moved.items()},
                error=executor.live.fault or ("the engine is closed" if executor.live.closed else ""),
            )
