"""A stage with its slots: the step loop. From `has_work` on, all runs on the stage's lane."""

from __future__ import annotations

import copy
import heapq
import json
import logging
import reprlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from time import perf_counter
from typing import Any

import attrs

from .._errors import FunctionError, Refused, RunFailed, describe
from .._kinds import KindRules, kind_named
from .._outcomes import FinishReason, Step
from .._seats.request import Failure
from .._seats.run import Phase, Run, count_once, failure_message, refusal_by
from .._seats.seat import Seat
from .._seats.stopwatch import StageUse, Stopwatch
from .._seats.timings import begin_batch, end_batch
from .._stages.callee import Calling, calling
from .._stages.check import defines
from .._stages.interface import IStage
from .._stages.runner import Runner
from .lane import Lane
from .live import Heap

_log = logging.getLogger(__name__)
_MORE, _BLOCKED, _DONE = Step.MORE, Step.BLOCKED, Step.DONE
#: A stage whose runs have each had this many seconds of it is doing long work. While other stages of
#: its lane have work, it then rests so many times as long as its turn took.
LONG_SECONDS, REST = 2.0, 4


@attrs.define
class _Share:
    """One request's called runs at a stage: how many hold a slot or are queued, and those behind them."""

    count: int = 0
    behind: OrderedDict[int, Run] = attrs.Factory(OrderedDict)


class Scheduler:
    """With no `slots`, it steps any number of runs. That is for `Each`, whose real work takes slots."""

    def __init__(
        self,
        stage: IStage,
        runner: Runner,
        lane: Lane,
        use: StageUse,
        *,
        slots: int,
        callees: Collection[str] = (),
    ) -> None:
        self.id = use.stage_id
        self.stage, self.slots, self.callees, self.use = stage, slots, callees, use
        self.inputs, self.ports, self.one_of = runner.inputs, runner.ports, runner.one_of
        self.port_kinds: Mapping[str, KindRules] = {n: kind_named(p.kind) for n, p in runner.ports.items()}
        self.lane, self.placement, self.post = lane, lane.placement, lane.inbox.put
        self._live = lane.live
        self._together = defines(stage, "step_cohort")
        self.clear()

    def clear(self) -> None:
        #: A heap, so that the rows in use stay low and a batched stage can skip the rest.
        self.free_slots = list(range(self.slots))
        self._queue: Heap[Run] = Heap()
        self._ready: list[Run] = []
        #: By request.
        self._shares: dict[int, _Share] = {}
        #: Those that were guesses when they came here, and hold a slot or wait for one.
        self._guesses: dict[int, Run] = {}
        #: Those that hold a slot, while a stage of their request that calls others may be slowing them.
        self._slowed: set[Run] = set()
        self._rest_until = 0.0

    def on_its_lane(self) -> bool:
        return self.lane.is_current()

    def admit(self, run: Run) -> None:
        """On the caller's thread, before the run starts. Raises `Refused`."""
        seat = run.seat = Seat(run)
        try:
            with Stopwatch(self.use, "admit", None, [run]):
                if self.stage.admit(seat) is Step.FAILED:
                    run.fail("no reason given")
        except Exception as error:
            reason = str(error) if isinstance(error, ValueError) and str(error) else describe(error)
            code = error.code if isinstance(error, Refused) else None
            raise refusal_by(run.stage_id, reason, code) from error
        finally:
            seat.state = None
            refusal, run.failure, run.phase = run.failure, "", Phase.EARLY
        if refusal:
            raise refusal_by(run.stage_id, refusal)

    def forget(self, run: Run) -> None:
        """`admit` has claimed nothing."""

    def slots_held(self) -> int:
        return self.slots - len(self.free_slots)

    def queued(self) -> int:
        """On any thread: the runs that wait for a slot."""
        return len(self._queue.items) + sum(len(share.behind) for share in list(self._shares.values()))

    def has_work(self) -> bool:
        return bool(self._ready or (self.free_slots and self._queue.items))

    def rests_until(self) -> float:
        return 0.0 if self.free_slots and self._queue.items else self._rest_until

    def turn(self) -> None:
        """Give free slots to the newcomers, then give every ready run one step."""
        start = perf_counter()
        while self.free_slots and self._queue.items:
            self._prepare(self._queue.pop())
        ready: list[Run] = []
        runs, self._ready = self._ready, ready
        # The usual cases are settled here, since a call costs more than the tests do.
        if not self._together:
            step = self.stage.step
            for run in runs:
                if not (run.fate.ending or (run.limiting and run.room() <= 0)) or self._may_step(run):
                    run.changed = run.expected = False
                    if (answer := self._call(run, "step", step)) is _MORE and not run.fate.ending:
                        ready.append(run)
                    else:
                        self._settle(run, answer)
        elif cohort := [
            run
            for run in runs
            if not (run.fate.ending or (run.limiting and run.room() <= 0)) or self._may_step(run)
        ]:
            for run, answer in zip(cohort, self._step_cohort(cohort), strict=True):
                if answer is _MORE and not run.fate.ending:
                    ready.append(run)
                else:
                    self._settle(run, answer)
        self._rest_until = 0.0
        # The newest is last, and most often settles it.
        is_long = ready and ready[-1].busy > LONG_SECONDS and all(run.busy > LONG_SECONDS for run in ready)
        if is_long and self.slots:
            self._rest_until = (now := perf_counter()) + REST * (now - start)

    def close(self) -> None:
        try:
            self.stage.close()
        except Exception:
            _log.exception("stage '%s' failed in close", self.id)
        # A handle that the application keeps must not keep the weights.
        del self.stage

    def review(self, run: Run) -> None:
        """Move a run on if anything now allows it. Looking twice does no harm."""
        phase = run.phase
        if phase is Phase.FINISHED:
            return
        if run.fate.ending or run.skipped:
            self._finish(run, FinishReason.SKIPPED if run.skipped else run.fate.reason)
            return
        if not run.inputs_closed and run.all_inputs_closed():
            run.inputs_closed = run.changed = True
        if phase is Phase.EARLY:
            if run.can_prepare():
                self._arrive(run)
        elif phase is Phase.QUEUED:
            # It may be a guess that has just been confirmed.
            self._make_room()
        elif phase is Phase.PAUSED or (run.changed and (phase is Phase.ASLEEP or phase is Phase.WAITING)):
            if phase is not Phase.ASLEEP:
                run.stop_waiting()
            run.phase = Phase.READY
            self._ready.append(run)

    def _arrive(self, run: Run) -> None:
        for name, queue in run.queues.items():
            if queue.missing:
                del run.inputs[name]
        now = perf_counter()
        # If nothing has worked for its request since, it has been waiting for this lane to look at it.
        run.queued_at = now if run.clock.working else run.clock.at
        if not self.slots:
            self._prepare(run)
        elif not run.called:
            self._enqueue(run, run.request.submitted)
        elif (share := self._shares.setdefault(run.request.id, _Share())).count < self.slots:
            share.count += 1
            self._enqueue(run, now)
        else:
            # It joins the end of the queue when one of those ends, so that a long list holds up nobody.
            run.phase, share.behind[run.number] = Phase.BEHIND, run

    def _enqueue(self, run: Run, since: float) -> None:
        run.phase = Phase.QUEUED
        self._queue.push(since, run.number, run)
        if run.request.is_guess:
            self._guesses[run.number] = run
        self._make_room()

    def _make_room(self) -> None:
        """If runs must wait here, hurry those that hold the slots, and drop guesses that are in the way."""
        if len(self._queue.items) <= len(self.free_slots):
            return
        # A stage that holds their output back may itself be waiting for this slot, or have hours of items.
        while self._slowed:
            for queue in self._slowed.pop().job.holding_back:
                queue.stop_holding_back()
        if not self._guesses:
            return
        leaving = [run for run in self._guesses.values() if run.fate.ending]
        guesses = [run for run in self._guesses.values() if run.request.is_guess and not run.fate.ending]
        if len(self._queue.items) > sum(run.phase is Phase.QUEUED for run in leaving + guesses):
            lacking = len(self._queue.items) - len(self.free_slots) - len(leaving)
            # The newest first. One guess may have several runs here.
            for request in dict.fromkeys(run.request for run in reversed(guesses)):
                if lacking > 0:
                    lacking -= sum(run.request is request for run in guesses)
                    request.give_way()

    def _prepare(self, run: Run) -> None:
        if not run.fate.ending:
            if self.slots:
                self._seat(run)
            if self._call(run, "prepare", self.stage.prepare) is Step.FAILED:
                run.fail("prepare gave no reason")
            run.prepared = not run.failure
        self._settle(run, _MORE)

    def _seat(self, run: Run) -> None:
        run.seated_at = perf_counter()
        run.request.first_slot = run.request.first_slot or run.seated_at
        with self._live.lock:
            self._live.got_slot(run.request)
            run.slot = heapq.heappop(self.free_slots)
        if run.job.holding_back and not run.called:
            self._slowed.add(run)
            self._make_room()

    def _may_step(self, run: Run) -> bool:
        """For a run that is ending, or had no room."""
        if run.fate.ending:
            self.review(run)
            return False
        # A reader notifies only a paused run, so look again once the pause is there for it to see.
        run.phase = Phase.PAUSED
        if run.room() <= 0:
            run.paused_at = perf_counter()
            return False
        run.phase = Phase.READY
        return True

    def _settle(self, run: Run, answer: object) -> None:
        if answer is not _MORE and answer is not _BLOCKED and answer is not _DONE:
            run.fail(
                f"a step must return Step.MORE, BLOCKED, DONE or seat.fail(why), not {reprlib.repr(answer)}"
            )
        if run.fate.ending:
            self._finish(run, run.fate.reason)
        elif answer is _DONE:
            if run.call_failure is not None and not run.catches:
                # It never asked how that run ended, and may have taken half an answer for the whole.
                run.fate.end_with(run.call_failure)
            self._finish(run, run.fate.reason)
        elif answer is _MORE or run.changed:
            run.phase = Phase.READY
            self._ready.append(run)
        elif run.expected:
            run.phase = Phase.WAITING
            run.go_away()
        # A called run wakes its caller before it leaves `calls`, hence the second look at `changed`.
        elif run.inputs_closed and not run.calls and not run.changed:
            run.fail(
                "it has stalled: it returned BLOCKED having read nothing, and all its inputs have closed"
            )
            self._finish(run, FinishReason.FAILED)
        else:
            run.phase = Phase.ASLEEP
            for queue in run.queues.values():
                queue.resume_producer()

    def _finish(self, run: Run, reason: FinishReason) -> None:
        phase, run.phase = run.phase, Phase.FINISHED
        if phase is Phase.QUEUED:
            self._queue.remove(run.number)
        run.stop_waiting()
        if phase in Phase.IDLE or run.calls:
            # If its request ends in another stage's queue, this run must not take that wait for its own.
            run.leave_clock(perf_counter())
        report = None
        try:
            # Before `finish`: later, the slot may be another run's.
            if run.fate.ending:
                run.tell_of_abandon()
            run.on_abandon.clear()
            self._call(run, "finish", lambda seat: self.stage.finish(seat, reason))
            report = self._call(run, "diagnostics", self._diagnostics)
        finally:
            if run.slot is not None:
                heapq.heappush(self.free_slots, run.slot)
            run.slot = None
            self._guesses.pop(run.number, None)
            self._slowed.discard(run)
            if run.called and phase is not Phase.EARLY:
                self._leave_share(run)
            run.leave_clock(perf_counter())
            self.use.waited += run.wait
            self.use.served += run.used + run.others
            run.free()
            run.job.run_ended(run, report)

    def _leave_share(self, run: Run) -> None:
        # After a Ctrl-C, `clear` may have forgotten it.
        share = self._shares.get(run.request.id)
        if share is None or share.behind.pop(run.number, None) is not None:
            return
        if share.behind:
            self._enqueue(share.behind.popitem(last=False)[1], perf_counter())
        elif share.count > 1:
            share.count -= 1
        else:
            del self._shares[run.request.id]

    def _diagnostics(self, seat: Seat) -> dict[str, Any] | None:
        report = self.stage.diagnostics(seat)
        if report is None:
            return None
        if not isinstance(report, Mapping):
            raise TypeError(f"diagnostics must be a mapping, not {reprlib.repr(report)}")
        json.dumps(dict(report))
        # The stage may reuse its mapping for the next request.
        return copy.deepcopy(dict(report))

    def _call(self, run: Run, name: str, method: Callable[[Seat], Any]) -> Any:
        run.in_call = True
        use = self.use
        start = use.step_start = perf_counter()
        run.begin(start)
        try:
            return _as_caller(run, method) if self.callees else method(run.seat)
        except BaseException as error:
            self._blame([run], name, error)
            return None
        finally:
            end = perf_counter()
            use.step_start = None
            use.on_lane += (took := end - start)
            run.in_call = False
            run.busy += took
            run.end(end)
            if use.trace is not None:
                name = name if self.slots else "each"
                use.trace(f"lane {self.lane.name}", run.stage_id, name, [run.request.id], start, end)

    def _step_cohort(self, cohort: list[Run]) -> Sequence[object]:
        use, seats = self.use, []
        for run in cohort:
            run.changed = run.expected = False
            seats.append(run.seat)
        start = use.step_start = perf_counter()
        begin_batch(cohort, start)
        try:
            answers = self.stage.step_cohort(seats)
            if not isinstance(answers, list | tuple) or len(answers) != len(cohort):
                raise TypeError(
                    f"expected a Step for each of {len(cohort)} seats, got {reprlib.repr(answers)}"
                )
            return answers
        except BaseException as error:
            message = self._blame(cohort, "step_cohort", error)
            if message and self._live.static_cohorts:
                self._live.fail_all(message, self.id)
            return [None] * len(cohort)
        finally:
            end = perf_counter()
            use.step_start = None
            use.on_lane += (took := end - start)
            end_batch(cohort, end, took)
            if self._shares:
                count_once(cohort, took)
            if (trace := use.trace) is not None:
                requests = [run.request.id for run in cohort]
                trace(f"lane {self.lane.name}", self.id, "step_cohort", requests, start, end)

    def _blame(self, runs: list[Run], call: str, error: BaseException) -> str:
        """Even `sys.exit()` in a stage fails only its runs. Ctrl-C belongs to the caller, though."""
        if isinstance(error, KeyboardInterrupt) and self.lane.thread is None:
            raise error
        if isinstance(error, FunctionError):
            call, error = error.name, error.raised
        if isinstance(error, Refused) and not error.retryable and len(runs) == 1:
            runs[0].refuse(str(error) or "no reason given", error.code)
            return str(refusal_by(runs[0].stage_id, str(error)))
        if isinstance(error, RunFailed) and all(run.fate.ending for run in runs):
            # Its own cancel has reached what it called, in the middle of this step. That is no failure.
            for run in runs:
                run.failure = run.failure or str(error)
            return ""
        if isinstance(error, RunFailed) and error.stage_id and len(runs) == 1:
            # What it called has failed, and it did not catch that: the blame stays where it was.
            runs[0].failure = str(error)
            runs[0].fate.end_with(Failure(str(error), error.stage_id, error.refused, error.code))
            return str(error)
        cause = describe(error)
        _log.warning("%s", failure_message(self.id, cause, call), exc_info=error)
        # An exception's text may quote one request's data. Only a static cohort's all have one caller.
        if fault := self.lane.placement.fault():
            self.lane.die(f"{fault} (found when {failure_message(self.id, type(error).__name__, call)})")
        if len({run.request for run in runs}) > 1 and not self._live.static_cohorts:
            cause = f"{type(error).__name__}, in a step shared with other requests; the log has its message"
        for run in runs:
            run.fail(cause, call)
        return failure_message(self.id, cause, call)


def _as_caller(run: Run, method: Callable[[Seat], Any]) -> Any:
    token = calling.set(Calling(run))
    try:
        return method(run.seat)
    finally:
        calling.reset(token)
