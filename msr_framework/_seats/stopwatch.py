"""How much a stage is in use, and the timing of its calls on other threads than its lane's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter

from .run import Run, count_once

#: A row's name, the stage, the call, its request ids, its start and its end.
TraceCall = Callable[[str, str, str, list[int], float, float], None]


class StageUse:
    """One for each loaded stage, for health checks, metrics and traces. Like a `Clock`, it needs no lock."""

    def __init__(self, stage_id: str) -> None:
        self.stage_id = stage_id
        self.trace: TraceCall | None = None
        #: Only its lane changes these: when the call that it is in there began, the time of those that
        #: have ended, and of its runs that have ended the waits and the time in calls, shared or not.
        self.step_start: float | None = None
        self.on_lane = self.waited = self.served = 0.0
        #: The open calls of its `Stopwatch`es.
        self.started: dict[Stopwatch, float] = {}
        self._open = 0
        #: The time in which it worked only elsewhere, up to `_mark` on a clock that stops during its steps.
        self._elsewhere = self._mark = 0.0
        self._reported = 0.0

    def oldest_start(self) -> float | None:
        """When its oldest open call began, on its lane or beside it."""
        return min(filter(None, (self.step_start, *self.started.copy().values())), default=None)

    def seconds(self) -> float:
        """How long it has worked for anyone, with open calls so far. It never decreases."""
        self.shift((), now := perf_counter(), 0)
        if (seconds := self._elsewhere + now - self._mark) > self._reported:
            self._reported = seconds
        return self._reported

    def shift(self, runs: Sequence[Run], now: float, change: int) -> None:
        """Work that is not on its lane begins, with a `change` of 1, or ends, with -1."""
        step_start = self.step_start
        mark = (now if step_start is None or now < step_start else step_start) - self.on_lane
        if mark > self._mark:
            if self._open:
                self._elsewhere += mark - self._mark
            self._mark = mark
        self._open += change
        for run in runs:
            if change > 0:
                run.begin(now)
            else:
                run.end(now)
            run.aside += change


class Stopwatch:
    """Times one call. It is stopped while the call waits for the runtime: for input, room or a callee."""

    __slots__ = ("_name", "_open", "_row", "_runs", "_use", "_waits")

    def __init__(self, use: StageUse, name: str, row: int | None, runs: Sequence[Run]) -> None:
        """`row` is its place in a trace, if it has one."""
        self._use, self._name, self._row, self._runs = use, name, row, runs
        self._open = False
        #: An item for each wait, since a coroutine may wait for several things at once.
        self._waits: list[None] = []

    def stopped(self) -> _Stopped:
        return _Stopped(self)

    def __enter__(self) -> None:
        self._open = True
        self._run()

    def __exit__(self, *exception: object) -> None:
        self._open = False
        self._halt()

    def _run(self) -> None:
        use, now = self._use, perf_counter()
        # A task or a thread that a function has left behind may wait on its input after the call's end.
        if self._open and self not in use.started:
            use.started[self] = now
            use.shift(self._runs, now, 1)

    def _halt(self) -> None:
        use, end = self._use, perf_counter()
        if (start := use.started.pop(self, None)) is None:
            return
        use.shift(self._runs, end, -1)
        for run in self._runs:
            run.beside += end - start
        if len(self._runs) > 1:
            for run in self._runs:
                run.others += (end - start) * (1 - 1 / len(self._runs))
            count_once(self._runs, end - start)
        if use.trace is not None and self._row is not None:
            ids = [run.request.id for run in self._runs]
            use.trace(f"{use.stage_id} call {self._row + 1}", use.stage_id, self._name, ids, start, end)


class _Stopped:
    """A class, since a generator is inside one for every chunk, and `contextmanager` costs far more."""

    __slots__ = ("_stopwatch",)

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch

    def __enter__(self) -> None:
        self._stopwatch._waits.append(None)
        self._stopwatch._halt()

    def __exit__(self, *exception: object) -> None:
        stopwatch = self._stopwatch
        stopwatch._waits.pop()
        if not stopwatch._waits:
            stopwatch._run()
