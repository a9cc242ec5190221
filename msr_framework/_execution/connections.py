"""Connecting a new job's tasks to each other, to the request's fields and to its sinks."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from .._kinds import kind_named
from .._outcomes import FinishReason
from .._seats.channels import StreamChannel
from .._seats.devices import send, to_host
from .._seats.outputs import Carry
from .._seats.receivers import Receiver, Terminal
from .._seats.status import SeatStatus
from .._topology.config import to_raw
from .._topology.routes import Condition, Wire, port_of, producer_of
from .._topology.shape import REQUEST
from .branches import ConditionReader
from .choice import Choice
from .feed import Feed, deliver
from .job import Job


class Connections:
    def __init__(self, job: Job, payload: Mapping[str, Any]) -> None:
        self._job, self._payload = job, payload
        self._field_readers: dict[str, list[Receiver]] = {key: [] for key in payload}

    def add_condition(self, condition: Condition) -> None:
        (source,) = condition.sources
        supplied = producer_of(source) != REQUEST or source in self._payload
        reader = ConditionReader(condition, supplied=supplied)
        self._job.branches.add_condition(self._job.tasks[condition.consumer], reader)
        if supplied:
            self._connect(source, reader, None, may_pause=False)

    def add_input(self, wire: Wire) -> None:
        consumer, kind = self._job.tasks[wire.consumer], kind_named(wire.kind)
        queue = consumer.add_input(wire.name, kind, wire.streaming, self._producers(wire.sources))
        choice = None
        if self._is_open(wire.sources):
            self._job.branches.add_input(consumer, wire, choice := Choice(queue, queue.mark_missing))
        for source in wire.sources:
            here, there = self._job.tasks.get(producer_of(source), consumer).placement, consumer.placement
            far = kind.travels and here is not there and (here.on_cuda or there.on_cuda)
            receiver = choice.add(producer_of(source)) if choice else queue
            self._connect(source, receiver, send if far else None, may_pause=wire.streaming)
        if wire.constant is not None and (choice or not wire.sources):
            # A copy, so that what one request does to it does not reach the next.
            constant = kind.check(to_raw(wire.constant))
            deliver([choice.add(REQUEST) if choice else queue], kind, [constant], close=True)

    def add_terminal(self, name: str, kind: str, sources: Sequence[str], channel: StreamChannel) -> None:
        job = self._job
        terminal = job.terminals[name] = Terminal(name, channel, job.state, self._producers(sources))
        choice = None
        if self._is_open(sources):
            choice = Choice(terminal, functools.partial(terminal.close, FinishReason.SKIPPED))
            job.branches.add_terminal(choice)
        for source in sources:
            far = job.tasks[producer_of(source)].placement.on_cuda and kind_named(kind).travels
            receiver = choice.add(producer_of(source)) if choice else terminal
            self._connect(source, receiver, to_host if far else None, may_pause=channel.capacity is not None)

    def deliver_fields(self, kinds: Mapping[str, str]) -> None:
        """Last, when every field's readers are known."""
        job = self._job
        for key, value in self._payload.items():
            kind, readers = kind_named(kinds[port_of(key)]), self._field_readers[key]
            if isinstance(value, StreamChannel):
                job.feeds.append(Feed(key, kind, value, readers, job.state, job.advance))
            else:
                deliver(readers, kind, [value], close=True)

    def _is_open(self, sources: Sequence[str]) -> bool:
        """A first source that is sure to run is the only one that a plan keeps."""
        return bool(sources) and self._job.branches.may_skip(producer_of(sources[0]))

    def _producers(self, sources: Sequence[str]) -> list[SeatStatus]:
        return [self._job.tasks[name].status for name in map(producer_of, sources) if name != REQUEST]

    def _connect(self, source: str, receiver: Receiver, carry: Carry | None, *, may_pause: bool) -> None:
        producer, _, port = source.partition(":")
        if producer == REQUEST:
            self._field_readers[source].append(receiver)
        else:
            self._job.tasks[producer].outputs.connect(port, receiver, carry, may_pause=may_pause)
