"""The calls that a stage is in on other threads than its lane's, timed for health checks and traces."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter

from .run import Run, count_once

#: A row's name, the stage, the call, its request ids, its start and its end.
TraceCall = Callable[[str, str, str, list[int], float, float], None]


class SideCalls:
    """One for each stage. Only its `Stopwatch`es change it."""

    def __init__(self, stage_id: str) -> None:
        self.stage_id = stage_id
        self.started: dict[Stopwatch, float] = {}
        self.trace: TraceCall | None = None

    def oldest_start(self) -> float | None:
        return min(self.started.copy().values(), default=None)


class Stopwatch:
    """Times one call. It is stopped while the call waits for the runtime: for input, room or a callee."""

    __slots__ = ("_calls", "_name", "_open", "_row", "_runs", "_waits")

    def __init__(self, calls: SideCalls, name: str, row: int = 0, runs: Sequence[Run] = ()) -> None:
        self._calls, self._name, self._row, self._runs = calls, name, row, runs
        self._open = False
        #: An item for each wait, since a coroutine may wait for several things at once.
        self._waits: list[None] = []

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        self._waits.append(None)
        self._halt()
        try:
            yield
        finally:
            self._waits.pop()
            # A task or a thread that a function has left behind may wait on its input after the call's end.
            if self._open and not self._waits:
                self._run()

    def __enter__(self) -> None:
        self._open = True
        self._run()

    def __exit__(self, *exception: object) -> None:
        self._open = False
        self._halt()

    def _run(self) -> None:
        self._calls.started.setdefault(self, perf_counter())

    def _halt(self) -> None:
        calls, end = self._calls, perf_counter()
        if (start := calls.started.pop(self, None)) is None:
            return
        for run in self._runs:
            run.beside += end - start
        if len(self._runs) > 1:
            count_once(self._runs, end - start)
        if calls.trace is not None and self._runs:
            ids = [run.request.id for run in self._runs]
            calls.trace(f"{calls.stage_id} call {self._row + 1}", calls.stage_id, self._name, ids, start, end)
