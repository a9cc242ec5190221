"""From a payload and sinks to a connected job. Nothing here touches a channel or a device."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from .._errors import Refused, choices
from .._kinds import KindRules, kind_named
from .._seats.channels import StreamChannel
from .._seats.devices import send, to_host
from .._seats.receivers import Receiver, Terminal
from .._topology.shape import REQUEST
from .._topology.wiring import CheckedTopology
from .feed import Feed, deliver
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
        route, wires = self._resolve(frozenset(key.partition(":")[2] for key in values), tuple(channels))
        job = Job(next(_request_ids), route, self._on_end)
        tasks = job.tasks = {stage_id: self._schedulers[stage_id].new_task(job) for stage_id in route.stages}
        readers: dict[str, list[Receiver]] = {key: [] for key in values}
        for wire in wires:
            consumer, producer, kind = tasks[wire.consumer], tasks.get(wire.producer), kind_named(wire.kind)
            queue = consumer.add_input(
                wire.input, kind, wire.streaming, [producer.status] if producer else []
            )
            if producer is None:
                readers[wire.source].append(queue)
                continue
            here, there = producer.placement, consumer.placement
            far = kind.travels and here is not there and (here.on_cuda or there.on_cuda)
            producer.outputs.connect(wire.port, queue, send if far else None, may_pause=wire.streaming)
        for name, channel in channels.items():
            stage_id, port = self._graph.terminals[name]
            producer = tasks[stage_id]
            terminal = job.terminals[name] = Terminal(name, channel, job.state, [producer.status])
            far = producer.placement.on_cuda and kind_named(self._terminals[name]).travels
            bounded = channel.capacity is not None
            producer.outputs.connect(port, terminal, to_host if far else None, may_pause=bounded)
        for key, value in values.items():
            if isinstance(value, StreamChannel):
                job.feeds.append(Feed(key, self._kinds[key], value, readers[key], job.state))
            else:
                deliver(readers[key], self._kinds[key], [value], close=True)
        return job

    def admit(self, job: Job) -> None:
        """Ask each stage on the route."""
        for stage_id, task in job.tasks.items():
            self._schedulers[stage_id].admit(task)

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
