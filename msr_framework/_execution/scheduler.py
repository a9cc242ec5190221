"""A stage with its slots: the step loop. From `has_work` on, all runs on the stage's lane."""

from __future__ import annotations

import copy
import functools
import heapq
import json
import logging
import reprlib
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

from .._errors import FunctionError, Refused, describe
from .._kinds import kind_named
from .._outcomes import FinishReason, Step
from .._seats.seat import Seat
from .._seats.status import Phase, SeatStatus, failure_message, refusal_by
from .._seats.waker import Waker
from .._stages.calls import Stopwatch, TraceCall
from .._stages.check import defines
from .._stages.context import StageContext
from .._stages.interface import IStage
from .._stages.runner import Runner
from .heap import Heap
from .job import Job
from .lane import Lane
from .live import LiveRequests
from .task import Task

_log = logging.getLogger(__name__)
_MORE, _BLOCKED, _DONE = Step.MORE, Step.BLOCKED, Step.DONE
#: A stage whose requests have each had this many seconds of it is doing long work. While other stages of
#: its lane have work, it then rests so many times as long as its turn took.
LONG_SECONDS, REST = 2.0, 4


class Scheduler:
    def __init__(
        self,
        ctx: StageContext,
        stage: IStage,
        runner: Runner,
        lane: Lane,
        live: LiveRequests,
        *,
        static_cohorts: bool,
    ) -> None:
        self.id = ctx.stage_id
        self.stage = stage
        self.slots = ctx.max_batch
        self.lane = lane
        self.stated_limits = ctx._stated
        self._side_calls = ctx._calls
        self._trace: TraceCall | None = None
        #: When the call that it is in on its lane began.
        self._call_start: float | None = None
        self._live, self._static_cohorts = live, static_cohorts
        self._ports = {name: kind_named(port.kind) for name, port in runner.ports.items()}
        self._together = defines(stage, "step_cohort")
        self.clear()

    def clear(self) -> None:
        #: A heap, so that the rows in use stay low and a batched stage can skip the rest.
        self.free_slots = list(range(self.slots))
        self._queue: Heap[Task] = Heap()
        self._ready: list[Task] = []
        #: Those that were guesses when they came here, and hold a slot or wait for one.
        self._guesses: dict[int, SeatStatus] = {}
        self._rest_until = 0.0

    def new_task(self, job: Job) -> Task:
        status = SeatStatus(job.state, self.id, Waker(self.lane.inbox.put))
        task = Task(status, self._ports, self.lane.placement, job.task_finished)
        status.waker.connect(functools.partial(self._review, task))
        return task

    def admit(self, task: Task) -> None:
        """On the caller's thread, before the request starts. Raises `Refused`."""
        status = task.status
        try:
            with Stopwatch(self._side_calls, "admit"):
                if self.stage.admit(task.seat) is Step.FAILED:
                    status.fail("no reason given")
        except Exception as error:
            reason = str(error) if isinstance(error, ValueError) and str(error) else describe(error)
            raise refusal_by(self.id, reason, error.code if isinstance(error, Refused) else None) from error
        finally:
            task.seat.state = None
            refusal = status.end_admission()
        if refusal:
            raise refusal_by(self.id, refusal)

    def busy_since(self) -> float | None:
        """When its oldest open call began, on its lane or beside it."""
        return min(filter(None, (self._call_start, self._side_calls.oldest_start())), default=None)

    def trace_to(self, trace: TraceCall) -> None:
        self._trace = self._side_calls.trace = trace

    def has_work(self) -> bool:
        return bool(self._ready or (self.free_slots and self._queue.items))

    def rests_until(self) -> float:
        return 0.0 if self.free_slots and self._queue.items else self._rest_until

    def turn(self) -> None:
        """Give free slots to the newcomers, then give every ready seat one step."""
        start = perf_counter()
        while self.free_slots and self._queue.items:
            self._prepare(self._queue.pop())
        tasks, self._ready = self._ready, []
        if not self._together:
            for task in tasks:
                if self._may_step(task):
                    self._settle(task, self._call(task, "step", self.stage.step))
        elif cohort := [task for task in tasks if self._may_step(task)]:
            for task, answer in zip(cohort, self._step_cohort(cohort), strict=True):
                self._settle(task, answer)
        self._rest_until = 0.0
        # The newest is last, and most often settles it.
        if self._ready and all(task.status.busy > LONG_SECONDS for task in reversed(self._ready)):
            self._rest_until = (now := perf_counter()) + REST * (now - start)

    def close(self) -> None:
        try:
            self.stage.close()
        except Exception:
            _log.exception("stage '%s' failed in close", self.id)
        # A handle that the application keeps must not keep the weights.
        del self.stage

    def _review(self, task: Task) -> None:
        """Move a seat on if anything now allows it. Looking twice does no harm."""
        status = task.status
        phase = status.phase
        if phase is Phase.FINISHED:
            return
        if status.request.ending or task.skipped:
            self._finish(task, FinishReason.SKIPPED if task.skipped else status.request.reason)
            return
        if not status.inputs_closed and task.inputs_closed():
            status.inputs_closed = True
            status.waker.note_change()
        if phase is Phase.EARLY:
            if task.can_prepare():
                task.drop_missing_inputs()
                status.phase = Phase.QUEUED
                self._queue.push(status.request.id, status.request.id, task)
                if status.request.is_guess:
                    self._guesses[status.request.id] = status
                self._make_room()
        elif phase is Phase.QUEUED:
            # It may be a guess that has just been confirmed.
            self._make_room()
        elif phase is Phase.PAUSED or (
            status.waker.changed and (phase is Phase.ASLEEP or phase is Phase.WAITING)
        ):
            status.phase = Phase.READY
            self._ready.append(task)

    def _make_room(self) -> None:
        """Drop the newest guesses, as many as keep real requests waiting here."""
        if not self._guesses or len(self._queue.items) <= len(self.free_slots):
            return
        leaving = [status for status in self._guesses.values() if status.request.ending]
        guesses = [s for s in self._guesses.values() if s.request.is_guess and not s.request.ending]
        not_real = sum(status.phase is Phase.QUEUED for status in leaving + guesses)
        if len(self._queue.items) > not_real:
            lacking = len(self._queue.items) - len(self.free_slots) - len(leaving)
            for status in guesses[::-1][: max(0, lacking)]:
                status.request.give_way()

    def _prepare(self, task: Task) -> None:
        status = task.status
        if not status.request.ending:
            with self._live.lock:
                self._live.got_slot(status.request)
                status.slot = heapq.heappop(self.free_slots)
            if self._call(task, "prepare", self.stage.prepare) is Step.FAILED:
                status.fail("prepare gave no reason")
            status.prepared = not status.failure
        self._settle(task, _MORE)

    def _may_step(self, task: Task) -> bool:
        status = task.status
        if status.request.ending:
            self._review(task)
            return False
        if task.outputs.room() <= 0:
            # A reader notifies only a paused seat, so look again once the pause is there for it to see.
            status.phase = Phase.PAUSED
            if task.outputs.room() <= 0:
                return False
            status.phase = Phase.READY
        status.waker.begin_step()
        return True

    def _settle(self, task: Task, answer: object) -> None:
        status = task.status
        if answer is not _MORE and answer is not _BLOCKED and answer is not _DONE:
            status.fail(
                f"a step must return Step.MORE, BLOCKED, DONE or seat.fail(why), not {reprlib.repr(answer)}"
            )
        if status.request.ending:
            self._finish(task, status.request.reason)
        elif answer is _DONE:
            self._finish(task, FinishReason.COMPLETED)
        elif answer is _MORE or status.waker.changed:
            status.phase = Phase.READY
            self._ready.append(task)
        elif status.waker.expected:
            status.phase = Phase.WAITING
        elif status.inputs_closed:
            status.fail(
                "it has stalled: it returned BLOCKED having read nothing, and all its inputs have closed"
            )
            self._finish(task, FinishReason.FAILED)
        else:
            status.phase = Phase.ASLEEP
            task.resume_producers()

    def _finish(self, task: Task, reason: FinishReason) -> None:
        status = task.status
        if status.phase is Phase.QUEUED:
            self._queue.remove(status.request.id)
        status.phase = Phase.FINISHED
        report = None
        try:
            task.end_abandon_callbacks()
            self._call(task, "finish", lambda seat: self.stage.finish(seat, reason))
            report = self._call(task, "diagnostics", self._diagnostics)
        finally:
            if status.slot is not None:
                heapq.heappush(self.free_slots, status.slot)
            status.slot = None
            self._guesses.pop(status.request.id, None)
            self._live.left_stage(status.request)
            task.finish(report)

    def _diagnostics(self, seat: Seat) -> dict[str, Any] | None:
        report = self.stage.diagnostics(seat)
        if report is None:
            return None
        if not isinstance(report, Mapping):
            raise TypeError(f"diagnostics must be a mapping, not {reprlib.repr(report)}")
        json.dumps(dict(report))
        # The stage may reuse its mapping for the next request.
        return copy.deepcopy(dict(report))

    def _call(self, task: Task, name: str, method: Callable[[Seat], Any]) -> Any:
        status = task.status
        status.in_call = True
        start = self._call_start = perf_counter()
        try:
            return method(task.seat)
        except BaseException as error:
            self._blame([task], name, error)
            return None
        finally:
            end, self._call_start = perf_counter(), None
            status.in_call = False
            status.busy += end - start
            if self._trace is not None:
                self._trace(f"lane {self.lane.name}", self.id, name, [status.request.id], start, end)

    def _step_cohort(self, cohort: list[Task]) -> Sequence[object]:
        for task in cohort:
            task.status.in_call = True
        start = self._call_start = perf_counter()
        try:
            answers = self.stage.step_cohort([task.seat for task in cohort])
            if not isinstance(answers, list | tuple) or len(answers) != len(cohort):
                raise TypeError(
                    f"expected a Step for each of {len(cohort)} seats, got {reprlib.repr(answers)}"
                )
            return answers
        except BaseException as error:
            message = self._blame(cohort, "step_cohort", error)
            if self._static_cohorts:
                self._live.fail_all(message, self.id)
            return [None] * len(cohort)
        finally:
            end, self._call_start = perf_counter(), None
            for task in cohort:
                task.status.in_call = False
                task.status.busy += end - start
            if self._trace is not None:
                requests = [task.status.request.id for task in cohort]
                self._trace(f"lane {self.lane.name}", self.id, "step_cohort", requests, start, end)

    def _blame(self, tasks: list[Task], call: str, error: BaseException) -> str:
        """Even `sys.exit()` in a stage fails only its requests. Ctrl-C belongs to the caller, though."""
        if isinstance(error, KeyboardInterrupt) and self.lane.thread is None:
            raise error
        if isinstance(error, FunctionError):
            call, error = error.name, error.raised
        if isinstance(error, Refused) and not error.retryable and len(tasks) == 1:
            tasks[0].status.refuse(str(error) or "no reason given", error.code)
            return str(refusal_by(self.id, str(error)))
        cause = describe(error)
        _log.warning("%s", failure_message(self.id, cause, call), exc_info=error)
        # An exception's text may quote one request's data. Only a static cohort's all have one caller.
        if fault := self.lane.placement.fault():
            self.lane.die(f"{fault} (found when {failure_message(self.id, type(error).__name__, call)})")
        if len(tasks) > 1 and not self._static_cohorts:
            cause = f"{type(error).__name__}, in a step shared with other requests; the log has its message"
        for task in tasks:
            task.status.fail(cause, call)
        return failure_message(self.id, cause, call)
