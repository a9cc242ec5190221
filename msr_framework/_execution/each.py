"""`each`: a stage of the executor's own, with no slots, that calls the real one for every item."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import attrs

from .._outcomes import Step
from .._seats.seat import Seat
from .._stages.callee import CalledRun, Calling
from .._stages.interface import IStage
from .._topology.routes import Wire


def around(name: str) -> str:
    """The name of the input that brings a template's texts before and after each `{item}`."""
    return f"{name} template"


@attrs.define
class _Progress:
    #: The chunks of the inputs that go whole to every run.
    whole: dict[str, list[Any]]
    #: For each `each` input, the items that have come and have no run yet.
    items: dict[str, deque[Any]]
    ports: list[str]
    #: In the items' order, until their outputs are passed on.
    runs: deque[CalledRun] = attrs.Factory(deque)
    started: int = 0


class Each(IStage):
    def __init__(self, stage_id: str, wires: Sequence[Wire], slots: int) -> None:
        self._stage_id = stage_id
        self._wires = {wire.name: wire for wire in wires if wire.each}
        # Enough that one slow item does not leave slots empty, since those after it wait to be passed on.
        self._most_open = 4 * slots + 16

    def prepare(self, seat: Seat) -> None:
        host = seat._run.job.host_of(self._stage_id)
        whole = {
            name: seat.inputs[name].read() if declared.streaming else _joined(seat, name)
            for name, declared in host.inputs.items()
            if name in seat.inputs and name not in self._wires
        }
        items: dict[str, deque[Any]] = {name: deque() for name in self._wires}
        seat.state = _Progress(whole, items, [port for port in host.ports if seat.wants(port)])

    def step(self, seat: Seat) -> Step:
        state: _Progress = seat.state
        while state.runs and state.runs[0].done() and not seat.abandon.requested:
            if seat._run.room() <= 0:
                return Step.MORE
            self._pass_on(seat, state)
        lacking: list[str] = []
        while len(state.runs) < self._most_open and not seat.abandon.requested:
            if lacking := [name for name in self._wires if not self._has_item(seat, name)]:
                break
            self._start(seat, state)
        seat.progress(state.started - len(state.runs), state.started + max(map(len, state.items.values())))
        ended = [name for name in lacking if seat.inputs[name].ended]
        if ended and (longer := [name for name in self._wires if name not in lacking]):
            counts = f"'{ended[0]}' has {state.started} and '{longer[0]}' has more"
            return seat.fail(f"the items of its 'each' inputs are paired, but {counts}")
        if len(ended) < len(lacking):
            # While it waits for one input, it must not count as busy and so hold up another's producer.
            return Step.BLOCKED
        return seat.wait() if state.runs else Step.DONE

    def _has_item(self, seat: Seat, name: str) -> bool:
        items, kind = seat.state.items[name], self._wires[name].kind
        # Reading no more than is needed lets the runtime pause a producer that is far ahead.
        for chunk in () if items else seat.inputs[name].read():
            if kind in ("images", "segments"):
                items += ([item] for item in chunk)
            elif kind == "image" and isinstance(chunk, list):
                items += chunk
            else:
                items.append(chunk)
        return bool(items)

    def _start(self, seat: Seat, state: _Progress) -> None:
        inputs = dict(state.whole)
        for name, wire in self._wires.items():
            item = state.items[name].popleft()
            inputs[name] = [item.join(seat.inputs[around(name)].value) if wire.template else item]
        state.runs.append(CalledRun(Calling(seat._run), self._stage_id, inputs, state.ports, state.started))
        state.started += 1

    def _pass_on(self, seat: Seat, state: _Progress) -> None:
        run = state.runs.popleft()
        for port in state.ports:
            if chunks := run.read(port):
                try:
                    seat.emit(port, seat._run.host.port_kinds[port].join(chunks))
                except ValueError as error:
                    seat.fail(f"with 'each', a run gives one value on the port '{port}', but {error}")


def _joined(seat: Seat, name: str) -> list[Any]:
    """Once, and not again by every run."""
    source = seat.inputs[name]
    return [source.value] if source.read() else []
