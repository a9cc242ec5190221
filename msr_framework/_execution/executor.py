"""A loaded topology: its lanes and schedulers, and the way in for its requests."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any, Protocol

from .._errors import Refused, choices, forked
from .._functions.decorator import FunctionRunner
from .._kinds import ITEMISED, KindRules, field_kind
from .._places import LaneStatus
from .._reports import Limits
from .._seats.channels import StreamChannel
from .._seats.run import Run
from .._seats.stopwatch import StageUse
from .._topology.config import MultiStageConfig
from .._topology.routes import port_of
from .._topology.shape import REQUEST, as_tuple
from .._topology.wiring import CheckedTopology
from .each import Each
from .job import Items, Job, Stages
from .lane import Lane
from .live import LiveRequests
from .scheduler import Scheduler
from .trace import Trace

_log = logging.getLogger(__name__)
_request_ids = itertools.count(1)

#: How long `close` waits for a stage call that does not return.
PATIENCE_SECONDS = 10.0


class Sinks:
    """Channels by terminal name, also readable as attributes. None means not attached."""

    def __init__(self, /, **channels: StreamChannel | None) -> None:
        for name, channel in channels.items():
            if channel is not None and not isinstance(channel, StreamChannel):
                raise TypeError(f"sink '{name}' must be a StreamChannel or None, not {channel!r}")
        self.__dict__.update(channels)

    def __getattr__(self, name: str) -> Any:
        if name in ("text", "audio", "video"):
            return None
        raise AttributeError(f"there is no sink named '{name}'")

    def __repr__(self) -> str:
        return f"Sinks({', '.join(_attached(self))})"

    def attached_terminals(self, config: MultiStageConfig) -> list[str]:
        """The `stage:port` ids of the terminals that have a channel."""
        channels = _attached(self)
        return [
            s for name, sources in config.terminals.items() if name in channels for s in as_tuple(sources)
        ]


def _attached(sinks: Sinks) -> dict[str, StreamChannel]:
    return {name: channel for name, channel in vars(sinks).items() if channel is not None}


class Moved(Protocol):
    """What an executor needs of a lane that runs somewhere else."""

    def status(self) -> LaneStatus: ...

    def end(self) -> None:
        """End its far sides now, whatever they are doing."""


class Executor:
    def __init__(self, topology: CheckedTopology, *, static_cohorts: bool) -> None:
        graph = topology.graph
        self.topology = topology
        self.live = LiveRequests(topology.loaded, static_cohorts=static_cohorts)
        #: Loading fills these three. The last two have the loaded stages, and none that `uses` another.
        self.lanes: dict[str, Lane] = {}
        self.schedulers: dict[str, Scheduler] = {}
        self.stated_limits: dict[str, list[Limits]] = {}
        self.moved: dict[str, Moved] = {}
        #: The seconds in one call after which a far side is ended and started again.
        self.stuck_after: float | None = None
        fields = {
            f"{REQUEST}:{name}": field_kind(kind, listed=graph.is_listed(f"{REQUEST}:{name}"))
            for name, kind in graph.fields.items()
        }
        self._stages = Stages(graph, fields, topology.terminals, self.live)
        self._mappers: list[Scheduler] = []
        self._resolve = functools.lru_cache(maxsize=256)(graph.resolve)
        self._pid = os.getpid()
        atexit.register(self.close)

    def add(self, loaded: Scheduler) -> None:
        """On its lane: give a stage that has loaded its places in the graph."""
        topology, lane = self.topology, loaded.lane
        self.schedulers[loaded.id] = loaded
        for stage_id in (s for s in topology.graph.order if topology.config.host_of(s) == loaded.id):
            self._stages.hosts[stage_id] = loaded
            if stage_id in topology.graph.each:
                each = Each(stage_id, topology.graph.into[stage_id], loaded.slots)
                mapper = Scheduler(each, topology.runners[stage_id], lane, StageUse(stage_id), slots=0)
                self._stages.mappers[stage_id] = mapper
                self._mappers.append(mapper)
                lane.add(mapper)

    def scheduler_of(self, stage_id: str) -> Scheduler:
        return self.schedulers[self.topology.config.host_of(stage_id)]

    def fork_problem(self) -> str:
        """Why it cannot work in this process, if that is a fork's child. One that has no threads can."""
        if self._pid == os.getpid():
            return ""
        has_threads = any(lane.thread for lane in self.lanes.values()) or any(
            isinstance(runner, FunctionRunner) for runner in self.topology.runners.values()
        )
        return forked("runtime" if self.live.static_cohorts else "engine") if has_threads else ""

    def check_process(self) -> None:
        """Before any lock is taken: one that a thread held at the fork is held for ever."""
        if problem := self.fork_problem():
            raise Refused(problem)

    def new_job(self, payload: Mapping[str, Any], sinks: Sinks) -> Job:
        """Check a request, find its route and connect its runs. It touches no channel and no device."""
        self.live.check_open()
        channels = _checked_sinks(sinks, self._stages.terminals)
        values = _checked_payload(payload, self._stages)
        plan = self._resolve(frozenset(map(port_of, values)), tuple(channels))
        job = Job(next(_request_ids), plan, self._stages)
        job.connect(values, channels)
        return job

    def accept(
        self,
        job: Job,
        *,
        timeout: float | None = None,
        max_pending: int | None = None,
        max_live: int | None = None,
    ) -> None:
        """Raises `Refused` if a stage does not admit it, or if there is no room."""
        job.admit()
        with self.live.lock:
            self.live.check_open()
            # Guesses give way to a real request, so they cannot be why it is turned away.
            guesses = self.live.guesses.values()
            spare = 0 if job.state.is_guess else sum(it.is_guess or it.gave_way for it in guesses)
            if max_live is not None and len(self.live.jobs) - spare >= max_live:
                raise Refused(f"the engine is full: max_live is {max_live}", retryable=True)
            if max_pending is not None and self.pending(newcomer=job) - spare > max_pending:
                raise Refused(f"the engine is full: max_pending is {max_pending}", retryable=True)
            job.claim_channels()
            self.live.add(job, job.host_of(job.route.stages[0]).id, timeout)

    def start(self, jobs: Sequence[Job]) -> None:
        """One message a lane, so that requests started together take their first step together."""
        runs: dict[Lane, list[Run]] = {}
        for job in jobs:
            for stage_id, run in job.runs.items():
                runs.setdefault(self.scheduler_of(stage_id).lane, []).append(run)
            job.start()
        for lane, own in runs.items():
            lane.inbox.put(functools.partial(_review_all, own))

    def pending(self, newcomer: Job | None = None) -> int:
        """Requests that hold no slot. One that a lane has yet to put in a free slot does not."""
        over = {s: len(ids) - len(self.schedulers[s].free_slots) for s, ids in self.live.without_slot.items()}
        route = [newcomer.host_of(stage_id).id for stage_id in newcomer.route.stages] if newcomer else []
        # A newcomer waits if its first stage is full, or if others already wait further along its way.
        waits = bool(route) and (over[route[0]] >= 0 or any(over[stage_id] > 0 for stage_id in route))
        return sum(count for count in over.values() if count > 0) + waits

    @contextlib.contextmanager
    def tracing(self, path: Path) -> Iterator[None]:
        with path.open("w", encoding="utf-8") as file:
            rows = [f"lane {name}" for name in self.lanes]
            trace = self.live.trace = Trace(file, rows, [it.use for it in self.schedulers.values()])
            for scheduler in [*self.schedulers.values(), *self._mappers]:
                scheduler.use.trace = trace.call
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
        for scheduler in [*self.schedulers.values(), *self._mappers]:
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
            if self.live.static_cohorts and not job.state.started:
                job.conclude()
        self.live.wake_lanes()
        if any(lane.is_current() for lane in self.lanes.values()):
            # A lane cannot wait for itself. It ends once the call that closed the runtime returns.
            self.live.deadlines.close(0)
        elif was_open or self.live.jobs:
            self._join(monotonic() + (PATIENCE_SECONDS if patience is None else patience))

    def _join(self, deadline: float) -> None:
        for lane in self.lanes.values():
            if not lane.join(max(0.0, deadline - monotonic())):
                _log.warning("a stage on lane '%s' has not returned; closing without it", lane.name)
        for moved in self.moved.values():
            moved.end()
        self.live.deadlines.close(max(0.0, deadline - monotonic()))
        # Only a stuck lane leaves any. Their waiters must not hang with it.
        for job in list(self.live.jobs.values()):
            job.conclude()


def _review_all(runs: list[Run]) -> None:
    for run in runs:
        run.review()


def _checked_sinks(sinks: Sinks, terminals: Mapping[str, str]) -> dict[str, StreamChannel]:
    if not isinstance(sinks, Sinks):
        raise Refused(f"sinks must be an msr.Sinks, not {type(sinks).__name__}")
    channels = _attached(sinks)
    if not channels:
        raise Refused(f"no sink is attached; this topology's terminals are {', '.join(terminals)}")
    for name, channel in channels.items():
        if name not in terminals:
            raise Refused(f"sink '{name}' has no terminal in this topology; {choices(name, terminals)}")
        if channel._kind not in (None, terminals[name]):
            raise Refused(f"terminal '{name}' gives {terminals[name]}, but its sink is for {channel._kind}")
        if channel.reason is not None or channel._chunks:
            raise Refused(f"the channel for sink '{name}' has been used; a channel serves one request")
    return channels


def _checked_payload(payload: Mapping[str, Any], stages: Stages) -> dict[str, Any]:
    if not isinstance(payload, Mapping):
        raise Refused(f"a payload maps 'request:field' to a value; got {type(payload).__name__}")
    values = {}
    for key, value in payload.items():
        if value is None:
            continue
        if (kind := stages.fields.get(key)) is None:
            raise Refused(f"no stage of this topology reads '{key}'; {choices(key, stages.fields)}")
        try:
            values[key] = checked_field(kind, value, listed=stages.graph.is_listed(key))
        except (TypeError, ValueError) as error:
            raise Refused(f"{key} takes kind '{kind.name}': {error}") from error
    return values


def checked_field(kind: KindRules, value: Any, *, listed: bool) -> Any:
    """Raises TypeError or ValueError. A field is `listed` if an `each` reads it."""
    if isinstance(value, StreamChannel):
        if value.capacity is not None:
            raise ValueError("a payload channel can have no capacity, since push never blocks")
        with value._lock:
            for chunk in value._chunks:
                kind.check(chunk)
        return value
    if not listed or kind.name in ITEMISED or not isinstance(value, list | tuple):
        return kind.check(value)
    items = Items()
    for item in value:
        try:
            items.append(kind.check(item))
        except (TypeError, ValueError) as error:
            raise ValueError(f"item {len(items) + 1}: {error}") from error
    return items
