"""From a payload and sinks to a wired, admitted job. Nothing here touches a channel or a device."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Mapping
from typing import Any

from .._errors import Refused, choices, describe
from .._kinds import Kind, kind_named
from .._plugins.wiring import Blueprint
from .._runner import Step
from .._topology.routes import Wire
from .._topology.shape import REQUEST
from .channels import StreamChannel
from .devices import pack
from .inputs import SeatInput
from .job import Job
from .phase import Phase
from .seat import Seat
from .sinks import Sinks, checked_sinks
from .station import Station

_request_ids = itertools.count(1)
#: One for all executors, since two of them could be handed the same channel.
_claiming = threading.Lock()


class Intake:
    def __init__(self, blueprint: Blueprint, stations: Mapping[str, Station], on_end: Callable[[Job], None]):
        self._stations = stations
        self._on_end = on_end
        self._terminals = blueprint.terminals
        self._graph = blueprint.graph
        self._keys = {
            f"{REQUEST}:{name}": (name, kind_named(kind)) for name, kind in self._graph.fields.items()
        }
        self._resolve = functools.lru_cache(maxsize=256)(self._graph.resolve)

    def plan(self, payload: Mapping[str, Any], sinks: Sinks) -> Job:
        channels = checked_sinks(sinks, self._terminals)
        values = self._checked_payload(payload)
        route, wires = self._resolve(frozenset(values), tuple(channels))
        job = Job(next(_request_ids), route, channels, self._on_end)
        seats = {stage_id: Seat(job, self._stations[stage_id]) for stage_id in route.stages}
        job.seats = list(seats.values())
        readers: dict[str, list[SeatInput]] = {name: [] for name in values}
        for wire in wires:
            entry = _connect(wire, seats)
            if wire.producer == REQUEST:
                readers[wire.port].append(entry)
        for name, channel in channels.items():
            stage_id, port = self._graph.terminals[name]
            seats[stage_id]._outlets[port].sinks[name] = channel
        for name, (kind, value) in values.items():
            if isinstance(value, StreamChannel):
                job.feeds[name] = (value, functools.partial(_pump, job, name, kind, value, readers[name]))
            else:
                _deliver(readers[name], kind, [value], close=True)
        return job

    def _checked_payload(self, payload: Mapping[str, Any]) -> dict[str, tuple[Kind, Any]]:
        if not isinstance(payload, Mapping):
            raise Refused(f"a payload maps 'request:field' to a value; got {type(payload).__name__}")
        values = {}
        for key, value in payload.items():
            if value is None:
                continue
            if key not in self._keys:
                raise Refused(f"no stage of this topology reads '{key}'; {choices(key, self._keys)}")
            name, kind = self._keys[key]
            try:
                values[name] = (
                    kind,
                    _checked_feed(kind, value) if isinstance(value, StreamChannel) else kind.check(value),
                )
            except (TypeError, ValueError) as error:
                raise Refused(f"{key} takes kind '{kind.name}': {error}") from error
        return values


def admit(job: Job) -> None:
    """Ask each stage on the route."""
    for seat in job.seats:
        station = seat._station
        try:
            answer = station.stage.admit(seat)
        except Exception as error:
            reason = str(error) if isinstance(error, ValueError) and str(error) else describe(error)
            raise Refused(f"stage '{station.id}' refused the request: {reason}") from error
        if seat._failure or answer is Step.FAILED:
            raise Refused(f"stage '{station.id}' refused the request: {seat._failure or 'no reason given'}")
        seat.state = None
        seat._phase = Phase.EARLY


def claim_channels(job: Job, *, bounded: bool) -> None:
    """The last thing that can refuse a request, and the first that changes its channels."""
    named = [(f"sink '{name}'", channel) for name, channel in job.sinks.items()]
    named += [(f"{REQUEST}:{name}", channel) for name, (channel, _) in job.feeds.items()]
    with _claiming:
        for index, (name, channel) in enumerate(named):
            if channel._role or channel._cancelled or any(channel is other for _, other in named[:index]):
                raise Refused(
                    f"the channel for {name} has been used; a channel serves one request, in one place"
                )
        for channel, pump in job.feeds.values():
            channel._role, channel._notify = "payload", pump
        for seat in job.seats:
            for sink in (sink for outlet in seat._outlets.values() for sink in outlet.sinks.values()):
                sink._role = "sink"
                if bounded and sink.capacity is not None:
                    sink._limit, sink._notify = sink.capacity, seat._poke
                    seat._brakes.append(sink)
    for _, channel in named:
        channel._cancel_request = job.cancel
        # Its reader may have cancelled a moment ago, and found no request to cancel.
        if channel._cancelled:
            job.cancel()


def _connect(wire: Wire, seats: Mapping[str, Seat]) -> SeatInput:
    consumer, producer = seats[wire.consumer], seats.get(wire.producer)
    kind = kind_named(wire.kind)
    entry = consumer._inputs[wire.input] = SeatInput(consumer, kind, wire.streaming, producer)
    if producer is not None:
        here, there = producer._lane, consumer._lane
        outlet = producer._outlets[wire.port]
        far = kind.travels and here is not there and (here.on_cuda or there.on_cuda)
        (outlet.far if far else outlet.near).append(entry)
        if wire.streaming:
            producer._brakes.append(entry)
    return entry


def _checked_feed(kind: Kind, channel: StreamChannel) -> StreamChannel:
    if channel.capacity is not None:
        raise ValueError("a payload channel can have no capacity, since push never blocks")
    with channel._lock:
        for chunk in channel._chunks:
            kind.check(chunk)
    return channel


def _pump(job: Job, field: str, kind: Kind, channel: StreamChannel, readers: list[SeatInput]) -> None:
    """On the pusher's thread. The channel's lock keeps several pushers' chunks in order."""
    with channel._lock:
        if not job.started or job.ending:
            return
        try:
            chunks = [kind.check(channel._chunks.popleft()) for _ in range(len(channel._chunks))]
        except (TypeError, ValueError) as error:
            job.fail(f"{REQUEST}:{field} takes kind '{kind.name}': {error}")
            return
        _deliver(readers, kind, chunks, close=channel._closed_by_writer and not channel._cancelled)


def _deliver(readers: list[SeatInput], kind: Kind, chunks: list[Any], *, close: bool) -> None:
    for chunk in chunks:
        item = pack(chunk) if kind.travels else chunk
        for reader in readers:
            reader._put(item)
    for reader in readers if close else ():
        reader._close()
