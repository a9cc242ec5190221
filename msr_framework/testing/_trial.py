"""A scripted request, and the wrapper that plays its script between the real stage's steps."""

from __future__ import annotations

import copy
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from .._errors import FunctionError, LoadError
from .._execution.executor import Sinks
from .._functions.stage import FunctionStage
from .._outcomes import FinishReason, Step
from .._runtimes.engine import Request
from .._seats.channels import StreamChannel
from .._seats.request import Response
from .._seats.seat import Seat
from .._stages.check import defines, stage_faults
from .._stages.interface import IStage
from .._stages.runner import Runner

T = TypeVar("T")


class Chunks:
    """An input as it would come from upstream: empty in `admit`, then one chunk a step, then its end."""

    def __init__(self, *chunks: Any) -> None:
        self.chunks = chunks


class Trial:
    request: Request

    def __init__(
        self,
        runner: Runner,
        inputs: Mapping[str, Any],
        *,
        cancel_after: int | None = None,
        burst: bool = False,
        keep_copies: bool = False,
    ) -> None:
        self.steps = 0
        self.raised: BaseException | None = None
        self.wrong_emit = self.chose_to_fail = False
        self.seat: weakref.ref[Seat] | None = None
        #: Each chunk as it was right after the call that emitted it.
        self.copies: dict[str, list[Any]] = {port: [] for port in runner.ports} if keep_copies else {}
        self._cancel_after = cancel_after
        self._channels = {port: StreamChannel() for port in runner.ports}
        self.sinks = Sinks(**self._channels)
        self.payload: dict[str, Any] = {}
        self._feeds: list[tuple[StreamChannel, deque[Any], bool]] = []
        for name, value in inputs.items():
            if isinstance(value, Chunks):
                paced = not burst and name in runner.inputs and runner.inputs[name].streaming
                self._feeds.append((StreamChannel(), deque(value.chunks), paced))
                value = self._feeds[-1][0]
            self.payload[f"request:{name}"] = value

    @property
    def response(self) -> Response:
        return self.request.result()

    def emitted(self) -> dict[str, list[Any]]:
        return {port: list(channel._chunks) for port, channel in self._channels.items()}

    def begin(self, request: Request) -> None:
        self.request = request
        self._advance()

    def stepped(self) -> None:
        self.steps += 1
        for port, copies in self.copies.items():
            copies += copy.deepcopy(self.emitted()[port][len(copies) :])
        self._advance()

    def _advance(self) -> None:
        if self.steps == self._cancel_after:
            self.request.cancel()
        for channel, left, paced in self._feeds:
            if paced and left:
                channel.push(left.popleft())
            elif channel.reason is None:
                while left:
                    channel.push(left.popleft())
                channel.close()


class Observer(IStage):
    def __init__(self, stage: IStage) -> None:
        self.stage = stage
        if isinstance(stage, FunctionStage):
            # One chunk a step, so that each is seen as it was when it was yielded.
            stage.most_ahead = 1
        self.trials: dict[int, Trial] = {}
        #: The one that is being submitted.
        self.next: Trial | None = None

    def preallocate(self) -> None:
        if faults := stage_faults(self.stage):
            raise LoadError("; ".join(faults))
        self.stage.preallocate()

    def admit(self, seat: Seat) -> object:
        if self.next is not None:
            self.trials[seat.request_id], self.next.seat = self.next, weakref.ref(seat)
        return self.stage.admit(seat)

    def prepare(self, seat: Seat) -> object:
        return self._watched([seat], lambda: self.stage.prepare(seat))

    def step(self, seat: Seat) -> Step:
        return self._watched([seat], lambda: self.stage.step(seat), stepping=True)

    def finish(self, seat: Seat, reason: FinishReason) -> object:
        return self._watched([seat], lambda: self.stage.finish(seat, reason))

    def diagnostics(self, seat: Seat) -> Mapping[str, Any] | None:
        return self._watched([seat], lambda: self.stage.diagnostics(seat))

    def close(self) -> None:
        self.stage.close()

    def wait_until_idle(self, timeout: float | None) -> None:
        """A cancelled request does not wait for its function, but the next trial should."""
        if isinstance(self.stage, FunctionStage):
            self.stage.caller.wait_until_idle(timeout)

    def _watched(self, seats: Sequence[Seat], call: Callable[[], T], *, stepping: bool = False) -> T:
        trials = [self.trials[seat.request_id] for seat in seats]
        before = {seat: seat._run.failure for seat in seats}
        try:
            answer = call()
        except Exception as error:
            for trial in trials:
                trial.raised = trial.raised or (error.raised if isinstance(error, FunctionError) else error)
                # A function has no `seat.fail`: this is its way to turn an input down.
                trial.chose_to_fail |= isinstance(error, FunctionError) and isinstance(
                    error.raised, ValueError
                )
            raise
        for seat, trial in zip(seats, trials, strict=True):
            trial.wrong_emit = seat._run.rejected
            trial.chose_to_fail |= not before[seat] and bool(seat._run.failure) and not seat._run.rejected
            if stepping:
                trial.stepped()
        return answer


class _CohortObserver(Observer):
    def step_cohort(self, seats: list[Seat]) -> Sequence[Step]:
        return self._watched(seats, lambda: self.stage.step_cohort(seats), stepping=True)


def observed(stage: object) -> Observer:
    if not isinstance(stage, IStage):
        raise LoadError(f"build must return an msr.IStage, not {type(stage).__name__}")
    return _CohortObserver(stage) if defines(stage, "step_cohort") else Observer(stage)
