"""A timeline in the Trace Event format, which Perfetto opens: lanes, functions, requests, stages and runs."""

from __future__ import annotations

import contextlib
import json
import logging
import threading
from collections.abc import Sequence
from time import perf_counter
from typing import Any, TextIO

import attrs

from .._seats.request import RequestState
from .._seats.run import Run
from .._seats.stopwatch import StageUse
from .._seats.timings import Timings
from .branches import Decision

_log = logging.getLogger(__name__)
#: The least seconds that a point of the counter `in use` sums up.
_USE_WINDOW = 0.05


class Trace:
    """Events are written as they happen, so that a long run's memory stays level."""

    def __init__(self, file: TextIO, rows: Sequence[str], uses: Sequence[StageUse]) -> None:
        self._file = file
        self._lock = threading.RLock()
        self._origin = perf_counter()
        #: Each stage's seconds in use, when they were last written.
        self._in_use, self._sampled = {use: use.seconds() for use in uses}, self._origin
        self._rows: dict[str, int] = {}
        file.write(
            '{"traceEvents": [\n{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "msr"}}'
        )
        for name in rows:
            self._row(name)

    def call(self, row: str, stage_id: str, call: str, requests: list[int], start: float, end: float) -> None:
        self._write(
            ph="X",
            tid=self._row(row),
            name=f"{stage_id} {call}",
            cat=stage_id,
            ts=self._micros(start),
            dur=round(self._micros(end) - self._micros(start), 3),
            args={"requests": requests},
        )

    def request(self, state: RequestState, timings: Timings, decisions: Sequence[Decision]) -> None:
        now, name = perf_counter(), f"request {state.id}"
        marks = [
            ("b", name, state.submitted),
            ("b", "queued", state.submitted),
            ("e", "queued", state.first_slot or now),
        ]
        marks += [
            ("n", f"first {terminal}", state.submitted + at) for terminal, at in state.first_chunk.items()
        ]
        marks += [("n", f"{d.stage_id} {'runs' if d.runs else 'skipped'}: {d.why}", d.at) for d in decisions]
        for phase, label, at in [*marks, ("e", name, now)]:
            self._write(ph=phase, tid=0, id=state.id, cat="request", name=label, ts=self._micros(at))
        for stage_id, own in timings.stages.items():
            start, end = state.submitted + own.start, state.submitted + own.end
            arguments = {"requests": [state.id], **attrs.asdict(own)}
            self._span("stage", f"{state.id} {stage_id}", stage_id, arguments, start, start + own.queued, end)
        self._sample_use(_USE_WINDOW)

    def run(self, run: Run) -> None:
        """One that is not its stage's plain run for the request: an item's, a call's or that of a `uses`."""
        now, request = perf_counter(), run.request.id
        what = "run" if not run.called else "call" if run.item is None else f"item {run.item + 1}"
        name = f"{run.stage_id} {what}"
        arguments = {"requests": [request]}
        self._span("run", str(run.number), name, arguments, run.queued_at, run.seated_at or now, now)

    def close(self) -> None:
        self._sample_use(0.0)
        self._append("\n]}\n", last=True)

    def _span(
        self, category: str, key: str, name: str, arguments: object, start: float, seated: float, end: float
    ) -> None:
        """With its wait for a slot inside it."""
        marks = [("b", name, start), ("b", "queued", start), ("e", "queued", seated), ("e", name, end)]
        for phase, label, at in marks:
            event = {"ph": phase, "id": f"{category} {key}", "name": label, "args": arguments}
            self._write(**event, tid=0, cat=category, ts=self._micros(at))

    def _sample_use(self, window: float) -> None:
        with self._lock:
            if (passed := perf_counter() - self._sampled) <= window:
                return
            seconds = {use: use.seconds() for use in self._in_use}
            shares = {use.stage_id: min(1.0, (seconds[use] - self._in_use[use]) / passed) for use in seconds}
            # A counter's value holds from its time on.
            self._write(ph="C", tid=0, name="in use", ts=self._micros(self._sampled), args=shares)
            self._in_use, self._sampled = seconds, self._sampled + passed

    def _row(self, name: str) -> int:
        with self._lock:
            if name not in self._rows:
                self._rows[name] = len(self._rows) + 1
                self._write(ph="M", tid=self._rows[name], name="thread_name", args={"name": name})
            return self._rows[name]

    def _micros(self, moment: float) -> float:
        return round((moment - self._origin) * 1e6, 3)

    def _write(self, **event: Any) -> None:
        self._append(",\n" + json.dumps({"pid": 1, **event}))

    def _append(self, text: str, *, last: bool = False) -> None:
        with self._lock:
            if self._file.closed:
                return
            try:
                self._file.write(text)
                if last:
                    self._file.close()
            except OSError as error:
                # A full disk must not take the lane down with it.
                _log.error("the trace %s is incomplete: %s", self._file.name, error.strerror)
                with contextlib.suppress(OSError):
                    self._file.close()
