"""From a payload and sinks to a connected job. Nothing here touches a channel or a device."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from .._errors import Refused, choices
from .._kinds import KindRules, kind_named
from .._seats.channels import StreamChannel
from .._topology.routes import Condition, port_of
from .._topology.shape import REQUEST
from .._topology.wiring import CheckedTopology
from .connections import Connections
from .job import Job
from .scheduler import Scheduler
from .sinks import Sinks, checked_sinks

_request_ids = itertools.count(1)


class Intake:
    def __init__(
        self, topology: CheckedTopology, schedulers: Mapping[str, Scheduler], on_end: Callable[[Job], None]
    ) -> None:
        self._schedulers = schedulers
        self._on_end = on_end
        self._terminals = topology.terminals
        self._graph = topology.graph
        self._kinds = {f"{REQUEST}:{name}": kind_named(kind) for name, kind in self._graph.fields.items()}
        self._resolve = functools.lru_cache(maxsize=256)(self._graph.resolve)

    def new_job(self, payload: Mapping[str, Any], sinks: Sinks) -> Job:
        channels = checked_sinks(sinks, self._terminals)
        values = self._checked_payload(payload)
        plan = self._resolve(frozenset(map(port_of, values)), tuple(channels))
        job = Job(next(_request_ids), plan, self._on_end)
        job.tasks.update(
            {stage_id: self._schedulers[stage_id].new_task(job) for stage_id in plan.route.stages}
        )
        connections = Connections(job, values)
        for wire in plan.wires:
            if isinstance(wire, Condition):
                connections.add_condition(wire)
            else:
                connections.add_input(wire)
        for name, sources in plan.terminals.items():
            connections.add_terminal(name, self._terminals[name], sources, channels[name])
            for stage_id in plan.writers(None)[name]:
                job.tasks[stage_id].status.feeds += (self._terminals[name],)
        connections.deliver_fields(self._graph.fields)
        return job

    def admit(self, job: Job) -> None:
        """Ask each stage on the route. One that may be skipped cannot refuse until it is chosen."""
        for stage_id, task in job.tasks.items():
            try:
                self._schedulers[stage_id].admit(task)
            except Refused as refusal:
                if not job.branches.may_skip(stage_id):
                    raise
                job.branches.hold_refusal(task, refusal)

    def _checked_payload(self, payload: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(payload, Mapping):
            raise Refused(f"a payload maps 'request:field' to a value; got {type(payload).__name__}")
        values = {}
        for key, value in payload.items():
            if value is None:
                continue
            if key not in self._kinds:
                raise Refused(f"no stage of this topology reads '{key}'; {choices(key, self._kinds)}")
            kind = self._kinds[key]
            try:
                values[key] = (
                    _checked_feed(kind, value) if isinstance(value, StreamChannel) else kind.check(value)
                )
            except (TypeError, ValueError) as error:
                raise Refused(f"{key} takes kind '{kind.name}': {error}") from error
        return values


def _checked_feed(kind: KindRules, channel: StreamChannel) -> StreamChannel:
    if channel.capacity is not None:
        raise ValueError("a payload channel can have no capacity, since push never blocks")
    with channel._lock:
        for chunk in channel._chunks:
            kind.check(chunk)
    return channel
