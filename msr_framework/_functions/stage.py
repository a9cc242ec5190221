"""The `IStage` behind a function. Its steps move values between a seat and a call that runs elsewhere."""

from __future__ import annotations

import functools
import reprlib
import threading
import weakref
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from .._errors import FunctionError, Refused
from .._kinds import NESTED, copied
from .._outcomes import FinishReason, Step
from .._seats.run import BACKLOG
from .._seats.seat import Seat
from .._seats.stopwatch import Stopwatch
from .._stages.context import StageContext
from .._stages.interface import IStage
from .batch import Batch
from .call import AsyncStream, Call, SyncStream
from .plain import Caller, PlainCaller
from .signature import InputParameter, Signature


class FunctionStage(IStage):
    #: How many chunks a generator may yield before its lane has taken any.
    most_ahead = BACKLOG

    def __init__(self, target: Callable[..., Any], signature: Signature, ctx: StageContext) -> None:
        super().__init__(ctx)
        self._signature = signature
        self._stopwatch = functools.partial(Stopwatch, ctx._use, signature.name)
        self._calls: set[Call] = set()
        self._admitted: weakref.WeakSet[Seat] = weakref.WeakSet()
        self.caller = _caller(signature, ctx)
        setup = signature.setup
        try:
            self._target = self.caller.set_up(lambda: setup.call(target, ctx, {}) if setup else target)
        except BaseException:
            self.caller.close(lambda: None)
            raise
        self._to_copy = [p.name for p in signature.inputs if p.kind in NESTED and not p.streaming]

    def _function(self, inputs: dict[str, Any]) -> Any:
        """It may change its own messages and options. The caller and the other stages keep theirs."""
        copies = {name: copied(inputs[name]) for name in self._to_copy}
        return self._signature.parameters.call(self._target, self.ctx, inputs | copies)

    @property
    def may_refuse(self) -> bool:
        """Whether `admit` has anything to check."""
        return self._signature.admit is not None or any(p.types for p in self._signature.inputs)

    def admit(self, seat: Seat) -> None:
        for parameter in self._signature.inputs:
            if parameter.types and parameter.name in seat.inputs and seat.inputs[parameter.name].ended:
                _value(parameter, seat)
        if (check := self._signature.admit) is None:
            return
        checked = [p for p in self._signature.inputs if p.name in self._signature.admit_names]
        if all(seat.inputs[p.name].ended for p in checked if p.name in seat.inputs):
            values = {parameter.name: _value(parameter, seat) for parameter in checked}
            if all(value is not Parameter.empty for value in values.values()):
                self._check(check, values)
                self._admitted.add(seat)

    def _check(self, check: Callable[..., object], inputs: dict[str, Any]) -> None:
        signature = self._signature
        known = {"self": self._target, **dict.fromkeys(signature.parameters.context, self.ctx), **inputs}
        values = {n: known[n] if n in known else getattr(self.ctx.config, n) for n in signature.admit_names}
        check(**values | {name: copied(values[name]) for name in self._to_copy if name in values})

    def prepare(self, seat: Seat) -> None:
        stopwatch = self._stopwatch(seat.slot or 0, [seat._run])
        seat._run.has_stopwatch = True
        call = Call(seat._run, stopwatch, self.most_ahead)
        for parameter in self._signature.inputs:
            name = parameter.name
            if name in seat.inputs and parameter.streaming:
                value = call.streams[name] = (AsyncStream if self._signature.is_async else SyncStream)(call)
            elif (value := _value(parameter, seat)) is Parameter.empty:
                seat.state = {"not_called": f"its input '{name}' ended with no value"}
                return
            call.inputs[name] = value
        if self._signature.admit and seat not in self._admitted:
            # What it reads came from another stage, too late for `submit`.
            self._check(self._signature.admit, call.inputs)
        call.inputs.update(dict.fromkeys(self._signature.reports, call.diagnostics))
        seat.state = call
        self._calls.add(call)
        self._start(seat, call)

    def finish(self, seat: Seat, reason: FinishReason) -> None:
        if isinstance(call := seat.state, Call):
            self._calls.discard(call)
            call.abandon()

    def diagnostics(self, seat: Seat) -> Mapping[str, Any] | None:
        # A copy, since a call that was abandoned may still write to it.
        return seat.state.diagnostics.copy() or None if isinstance(seat.state, Call) else seat.state

    def close(self) -> None:
        while self._calls:  # only after a Ctrl-C that kept `finish` from them
            self._calls.pop().abandon()
        self.caller.close(getattr(self._target if self._signature.setup else None, "close", lambda: None))

    def step(self, seat: Seat) -> Step:
        call = seat.state
        if not isinstance(call, Call):
            return Step.DONE
        # Read first: all the results that came before are then there to be emitted.
        done, paused = call.done, call.pause.begun
        emitted = self._emit_results(seat, call)
        if done:
            if call.error is not None:
                raise FunctionError(self._signature.name, call.error)
            return Step.DONE
        starved = self._fill_streams(seat, call)
        if paused and emitted:
            # The next step comes only when there is room.
            return Step.MORE
        if paused:
            call.pause.end()
        # While it waits for one input, it must not count as busy and so hold up the producers of another.
        return Step.BLOCKED if starved else seat.wait()

    def _start(self, seat: Seat, call: Call) -> None:
        raise NotImplementedError

    def _emit_results(self, seat: Seat, call: Call) -> bool:
        ports, count = self._signature.ports, len(call.results)
        for _ in range(count):
            result = call.results[0]
            chunks = result if self._signature.has_fields else (result,)
            if result is not None and not (isinstance(chunks, tuple) and len(chunks) == len(ports)):
                seat.fail(f"it gave {reprlib.repr(result)}, not a NamedTuple of {', '.join(ports)}")
                break
            for port, chunk in zip(ports, chunks or (), strict=False):
                if chunk is not None:
                    seat.emit(port, chunk)
            call.results.popleft()
        return count > 0

    def _fill_streams(self, seat: Seat, call: Call) -> bool:
        """Gives whether the function waits for a chunk that has not come."""
        starved = False
        for name, stream in call.streams.items():
            # Reading no more than the function takes lets the runtime pause a producer that is far ahead.
            if not stream.chunks:
                chunks = seat.inputs[name].read()
                stream.fill(chunks, seat.inputs[name].ended)
                if not (chunks or stream.ended):
                    starved |= stream.wait.begun
                    continue
            stream.wait.end()
        return starved


class CallStage(FunctionStage):
    """A call for each request."""

    def _start(self, seat: Seat, call: Call) -> None:
        self._fill_streams(seat, call)
        self.caller.start(self._function, call, is_generator=self._signature.is_generator)


class BatchStage(FunctionStage):
    """One call at a time, for all the requests that wait."""

    def __init__(self, target: Callable[..., Any], signature: Signature, ctx: StageContext) -> None:
        super().__init__(target, signature, ctx)
        self._prepared: list[Call] = []
        self._waiting: list[Call] = []
        self._lock = threading.Lock()

    def step(self, seat: Seat) -> Step:
        # Not in `prepare`: by the first step of a turn, all its newcomers have been prepared.
        if self._prepared:
            with self._lock:
                is_first = not self._waiting
                self._waiting = [call for call in self._waiting if not call.abandoned] + self._prepared
            self._prepared = []
            if is_first:
                self.caller.start_batch(self._function, self._take)
        return super().step(seat)

    def finish(self, seat: Seat, reason: FinishReason) -> None:
        self._prepared = [call for call in self._prepared if call is not seat.state]
        super().finish(seat, reason)

    def _start(self, seat: Seat, call: Call) -> None:
        self._prepared.append(call)

    def _take(self) -> Batch:
        with self._lock:
            calls, self._waiting = self._waiting, []
        return Batch(calls, functools.partial(self._stopwatch, 0))


def _value(parameter: InputParameter, seat: Seat) -> Any:
    """What the function gets for a whole input, or `Parameter.empty` if it cannot be called."""
    if parameter.name in seat.inputs and (given := seat.inputs[parameter.name].value) is not None:
        if parameter.types and (isinstance(given, bool) or not isinstance(given, parameter.types)):
            wanted = parameter.types[0].__name__
            raise Refused(f"its input '{parameter.name}' must be of type {wanted}, not {reprlib.repr(given)}")
        return given
    return None if parameter.takes_none and not parameter.optional else parameter.default


def _caller(signature: Signature, ctx: StageContext) -> Caller:
    limit = 1 if signature.batch else ctx.max_batch
    if not signature.is_async:
        return PlainCaller(ctx, limit)
    # Only here, since importing asyncio would slow every command.
    from .asynchronous import AsyncCaller

    return AsyncCaller(ctx, limit)
