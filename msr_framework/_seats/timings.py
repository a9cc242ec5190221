"""Where a request's time went: the clock that divides it among its runs, and the figures that result."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import attrs


@attrs.frozen(kw_only=True)
class StageTimings:
    """Seconds, for all of one stage's runs in one request."""

    #: From the request's start: when its inputs let it begin, and when its last run ended.
    start: float
    end: float
    #: Its parts of the request's total. Calls that overlap divide their time equally as `work`. Time in
    #: which there is no call is the `wait` of the stage that makes the next.
    wait: float
    work: float
    #: From `start` to its first slot, whatever other stages did meanwhile.
    queued: float
    #: How long it was paused because a consumer or a sink was full.
    held: float
    #: The stage's time that the request used. A batched step is divided among its runs.
    used: float


@attrs.frozen(kw_only=True)
class Timings:
    """Seconds. The first three count from the request's start: `submit`, or `run` for a static cohort."""

    #: Until its first slot.
    queued: float
    #: Terminal to its first chunk. A terminal that gave none is absent.
    first_chunk: Mapping[str, float]
    total: float
    #: Stage to the time spent in calls for this request. A batched step counts in full for each of its seats.
    busy: Mapping[str, float]
    #: The stages that began, in that order. Their `wait` and `work`, and `outside`, add up to `total`.
    stages: Mapping[str, StageTimings] = attrs.Factory(dict)
    #: The time in no stage, as when the request waits for the application to read or to push.
    outside: float = 0.0


class Clock:
    """A request's time, shared out as it passes, so that its memory does not grow with its steps.

    Lanes change it without a lock. The GIL changes hands only at a call or a loop, so an update has neither.
    """

    __slots__ = ("at", "level", "working")

    def __init__(self, at: float) -> None:
        #: All time before this has been given to someone.
        self.at = at
        #: The calls that are open.
        self.working = 0
        #: The work of a call that had been open all along. A real call's is the rise during it.
        self.level = 0.0

    def skip(self, now: float) -> None:
        """Give no stage the time since the last call."""
        if not self.working and now > self.at:
            self.at = now


#: No time passes on it.
_STOPPED = Clock(math.inf)


class Timed:
    """What a `Run` knows of its time."""

    __slots__ = (
        "aside", "away", "beside", "busy", "clock", "has_stopwatch", "held_for", "in_call", "others",
        "overlap", "paused_at", "queued_at", "seated_at", "wait", "work",
    )  # fmt: skip

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        #: Whether it is in a call on its lane.
        self.in_call = False
        self.queued_at = self.seated_at = self.paused_at = 0.0
        #: The time of its calls on the lane; of its function, beside the lane; and of an `IStage`'s waits
        #: for work of its own elsewhere.
        self.busy = self.beside = self.away = 0.0
        #: Of batched calls: the part that other runs used, and that another run of its request counts.
        self.others = self.overlap = 0.0
        self.wait = self.work = self.held_for = 0.0
        #: Its open calls that are not on the lane.
        self.aside = 0
        #: Whether it is a function's, whose work beside the lane is timed exactly.
        self.has_stopwatch = False

    @property
    def used(self) -> float:
        # A function's steps only move its values, and may overlap its call.
        return (0.0 if self.has_stopwatch else self.busy) + self.beside + self.away - self.others

    def begin(self, now: float) -> None:
        clock = self.clock
        # Another thread may have read the time later, and got here first.
        if (passed := now - clock.at) > 0.0:
            if clock.working:
                clock.level += passed / clock.working
            else:
                self.wait += passed
            clock.at = now
        clock.working += 1
        self.work -= clock.level

    def end(self, now: float) -> None:
        clock = self.clock
        if (passed := now - clock.at) > 0.0:
            clock.level += passed / (clock.working or 1)
            clock.at = now
        clock.working -= 1
        self.work += clock.level

    def leave_clock(self, now: float) -> None:
        """It takes no more of its request's time, though a function that was abandoned may go on."""
        if self.aside:
            self.begin(now)
            self.end(now)
        clock, self.clock = self.clock, _STOPPED
        clock.working -= self.aside
        self.work += self.aside * clock.level
        self.aside = 0


def begin_batch(runs: Sequence[Timed], now: float) -> None:
    """`begin` for each run of a batched step, where a call for each would be a tenth of the step's cost."""
    for run in runs:
        run.in_call = True
        clock = run.clock
        if (passed := now - clock.at) > 0.0:
            if clock.working:
                clock.level += passed / clock.working
            else:
                run.wait += passed
            clock.at = now
        clock.working += 1
        run.work -= clock.level


def end_batch(runs: Sequence[Timed], now: float, took: float) -> None:
    others = took - took / len(runs)
    for run in runs:
        run.in_call = False
        clock = run.clock
        if (passed := now - clock.at) > 0.0:
            clock.level += passed / (clock.working or 1)
            clock.at = now
        clock.working -= 1
        run.work += clock.level
        run.busy += took
        run.others += others


@attrs.define
class Account:
    """The sums of a request's runs at one stage. Its moments are readings of `perf_counter`."""

    start: float = math.inf
    seated: float = math.inf
    end: float = 0.0
    busy: float = 0.0
    wait: float = 0.0
    work: float = 0.0
    held: float = 0.0
    used: float = 0.0

    def add(self, run: Timed, now: float) -> None:
        self.busy += run.busy + run.beside - run.overlap
        if run.queued_at:
            self.end = now
            if run.queued_at < self.start:
                self.start = run.queued_at
            if 0.0 < run.seated_at < self.seated:
                self.seated = run.seated_at
            self.wait += run.wait
            self.work += run.work
            self.held += run.held_for
            self.used += run.used

    def timings(self, origin: float) -> StageTimings:
        return StageTimings(
            start=self.start - origin,
            end=self.end - origin,
            wait=self.wait,
            work=self.work,
            queued=min(self.seated, self.end) - self.start,
            held=self.held,
            used=self.used,
        )


def timings_of(
    accounts: Mapping[str, Account], first_chunk: Mapping[str, float], start: float, seated: float, end: float
) -> Timings:
    begun = sorted((it.start, stage_id) for stage_id, it in accounts.items() if it.end)
    stages = {stage_id: accounts[stage_id].timings(start) for _, stage_id in begun}
    return Timings(
        queued=seated - start,
        first_chunk=first_chunk,
        total=end - start,
        busy={stage_id: account.busy for stage_id, account in accounts.items()},
        stages=stages,
        outside=max(0.0, end - start - sum(it.wait + it.work for it in stages.values())),
    )
