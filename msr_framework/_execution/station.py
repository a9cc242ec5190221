"""A stage with its slots: the step loop. Everything here runs on the stage's lane."""

from __future__ import annotations

import copy
import heapq
import json
import logging
import reprlib
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from .._errors import describe
from .._kinds import kind_named
from .._plugins.stage_check import defines
from .._runner import FinishReason, Runner, Step
from ..hookspecs import IStage
from .heap import Heap
from .phase import Phase
from .seat import Seat

if TYPE_CHECKING:
    from .lane import Lane

_log = logging.getLogger(__name__)
_MORE, _BLOCKED, _DONE = Step.MORE, Step.BLOCKED, Step.DONE


class Station:
    def __init__(self, stage_id: str, stage: IStage, runner: Runner, width: int, lane: Lane) -> None:
        self.id = stage_id
        self.stage = stage
        self.width = width
        self.lane = lane
        self.ports = {name: kind_named(port.kind) for name, port in runner.ports.items()}
        self._together = defines(stage, "step_cohort")
        self.clear()

    def clear(self) -> None:
        #: A heap, so that the rows in use stay low and a batched stage can skip the rest.
        self.free_slots = list(range(self.width))
        self._queue: Heap[Seat] = Heap()
        self._ready: list[Seat] = []

    def has_work(self) -> bool:
        return bool(self._ready or (self.free_slots and self._queue.items))

    def turn(self) -> None:
        """Seat the newcomers, then give every ready seat one step."""
        while self.free_slots and self._queue.items:
            self._prepare(self._queue.pop())
        seats, self._ready = self._ready, []
        if not self._together:
            for seat in seats:
                if self._may_step(seat):
                    self._settle(seat, self._call(seat, "step", self.stage.step))
        elif cohort := [seat for seat in seats if self._may_step(seat)]:
            for seat, answer in zip(cohort, self._step_cohort(cohort), strict=True):
                self._settle(seat, answer)

    def review(self, seat: Seat) -> None:
        """Move a seat on if anything now allows it. Looking twice does no harm."""
        seat._poked = False
        phase = seat._phase
        if phase is Phase.FINISHED:
            return
        if seat._job.ending:
            self._finish(seat, seat._job.reason)
            return
        if not seat._sealed and _all_closed(seat):
            seat._sealed = seat._changed = True
        if phase is Phase.EARLY:
            if _can_prepare(seat):
                seat._phase = Phase.QUEUED
                self._queue.push(seat._job.id, seat._job.id, seat)
        elif phase is Phase.PAUSED or (seat._changed and (phase is Phase.ASLEEP or phase is Phase.WAITING)):
            seat._phase = Phase.READY
            self._ready.append(seat)

    def _prepare(self, seat: Seat) -> None:
        if not seat._job.ending:
            with self.lane.executor.lock:
                self.lane.executor.leave_queue(seat._job)
                seat._slot = heapq.heappop(self.free_slots)
            if self._call(seat, "prepare", self.stage.prepare) is Step.FAILED:
                seat.fail("prepare gave no reason")
            seat._prepared = not seat._failure
        self._settle(seat, _MORE)

    def _may_step(self, seat: Seat) -> bool:
        if seat._job.ending:
            self.review(seat)
            return False
        for brake in seat._brakes:
            if brake._full():
                # A reader pokes only a paused seat, so look again once the pause is there for it to see.
                seat._phase = Phase.PAUSED
                if brake._full():
                    return False
                seat._phase = Phase.READY
        seat._changed = seat._waits = False
        return True

    def _settle(self, seat: Seat, answer: object) -> None:
        if answer is not _MORE and answer is not _BLOCKED and answer is not _DONE and not seat._failure:
            seat.fail(
                f"a step must return Step.MORE, BLOCKED, DONE or seat.fail(why), not {reprlib.repr(answer)}"
            )
        if seat._job.ending:
            self._finish(seat, seat._job.reason)
        elif answer is _DONE:
            self._finish(seat, FinishReason.COMPLETED)
        elif answer is _MORE or seat._changed:
            seat._phase = Phase.READY
            self._ready.append(seat)
        elif seat._waits:
            seat._phase = Phase.WAITING
        elif seat._sealed:
            seat.fail(
                "it has stalled: it returned BLOCKED having read nothing, and all its inputs have closed"
            )
            self._finish(seat, FinishReason.FAILED)
        else:
            seat._phase = Phase.ASLEEP
            for entry in seat._inputs.values():
                entry._unpause_producer()

    def _finish(self, seat: Seat, reason: FinishReason) -> None:
        if seat._phase is Phase.QUEUED:
            self._queue.remove(seat._job.id)
        seat._phase = Phase.FINISHED
        report = None
        try:
            # Later, its slot may be another request's.
            if seat._job.ending:
                seat._abandon._run_wakes()
            seat._abandon._wakes.clear()
            self._call(seat, "finish", lambda seat: self.stage.finish(seat, reason))
            report = self._call(seat, "diagnostics", self._diagnostics)
        finally:
            if seat._slot is not None:
                heapq.heappush(self.free_slots, seat._slot)
            seat._slot = seat.state = seat._future = None
            for entry in seat._inputs.values():
                entry._discard()
            seat._inputs.clear()
            seat._job.seat_finished(seat, report)
            seat._outlets, seat._brakes = {}, []

    def _diagnostics(self, seat: Seat) -> dict[str, Any] | None:
        report = self.stage.diagnostics(seat)
        if report is None:
            return None
        if not isinstance(report, Mapping):
            raise TypeError(f"diagnostics must be a mapping, not {reprlib.repr(report)}")
        json.dumps(dict(report))
        # The stage may reuse its mapping for the next request.
        return copy.deepcopy(dict(report))

    def _call(self, seat: Seat, name: str, method: Callable[[Seat], Any]) -> Any:
        seat._in_call = True
        start = perf_counter()
        try:
            return method(seat)
        except BaseException as error:
            self._blame([seat], name, error)
            return None
        finally:
            end = perf_counter()
            seat._in_call = False
            seat._busy += end - start
            if self.lane.trace is not None:
                self.lane.trace.call(self, name, [seat], start, end)

    def _step_cohort(self, cohort: list[Seat]) -> Sequence[object]:
        for seat in cohort:
            seat._in_call = True
        start = perf_counter()
        try:
            answers = self.stage.step_cohort(list(cohort))
            if not isinstance(answers, list | tuple) or len(answers) != len(cohort):
                raise TypeError(
                    f"expected a Step for each of {len(cohort)} seats, got {reprlib.repr(answers)}"
                )
            return answers
        except BaseException as error:
            self.lane.executor.cohort_failed(self._blame(cohort, "step_cohort", error), self.id)
            return [None] * len(cohort)
        finally:
            end = perf_counter()
            for seat in cohort:
                seat._in_call = False
                seat._busy += end - start
            if self.lane.trace is not None:
                self.lane.trace.call(self, "step_cohort", cohort, start, end)

    def _blame(self, seats: list[Seat], call: str, error: BaseException) -> str:
        """Even `sys.exit()` in a stage fails only its requests. Ctrl-C belongs to the caller, though."""
        if isinstance(error, KeyboardInterrupt) and self.lane.thread is None:
            raise error
        message = f"stage '{self.id}' failed in {call}: {describe(error)}"
        _log.warning("%s", message, exc_info=error)
        if fault := self.lane.placement.fault():
            self.lane.die(f"{fault} (found when {message})")
        for seat in seats:
            seat._failure = seat._failure or message
            seat._job.fail(message, self.id)
        return message


def _all_closed(seat: Seat) -> bool:
    for entry in seat._inputs.values():  # noqa: SIM110 - this runs for every chunk, and all() is slower
        if not entry._closed:
            return False
    return True


def _can_prepare(seat: Seat) -> bool:
    inputs = seat._inputs.values()
    streams = [entry._lets_prepare() for entry in inputs if entry._streaming]
    return all(entry._closed for entry in inputs if not entry._streaming) and (any(streams) or not streams)
