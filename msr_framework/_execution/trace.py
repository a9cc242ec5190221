"""A timeline in the Trace Event format, which Perfetto opens: a row for each lane, and one for requests."""

from __future__ import annotations

import contextlib
import json
import logging
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from .executor import Executor
    from .job import Job
    from .seat import Seat
    from .station import Station

_log = logging.getLogger(__name__)


class Trace:
    """Events are written as they happen, so that a long run's memory stays level."""

    def __init__(self, file: TextIO, lanes: Sequence[str]) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._origin = perf_counter()
        self._rows = {name: row for row, name in enumerate(lanes, 1)}
        file.write(
            '{"traceEvents": [\n{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "msr"}}'
        )
        for name, row in self._rows.items():
            self._write(ph="M", tid=row, name="thread_name", args={"name": f"lane {name}"})

    def call(self, station: Station, call: str, seats: Sequence[Seat], start: float, end: float) -> None:
        self._write(
            ph="X",
            tid=self._rows[station.lane.name],
            name=f"{station.id} {call}",
            cat=station.id,
            ts=self._micros(start),
            dur=round(self._micros(end) - self._micros(start), 3),
            args={"requests": [seat.request_id for seat in seats]},
        )

    def request(self, job: Job) -> None:
        now, name = perf_counter(), f"request {job.id}"
        marks = [
            ("b", name, job.submitted),
            ("b", "queued", job.submitted),
            ("e", "queued", job.first_slot or now),
        ]
        marks += [("n", f"first {terminal}", job.submitted + at) for terminal, at in job.first_chunk.items()]
        for phase, label, at in [*marks, ("e", name, now)]:
            self._write(ph=phase, tid=0, id=job.id, cat="request", name=label, ts=self._micros(at))

    def close(self) -> None:
        self._append("\n]}\n", last=True)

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


@contextlib.contextmanager
def tracing(executor: Executor, path: Path) -> Iterator[None]:
    with path.open("w", encoding="utf-8") as file:
        trace = Trace(file, list(executor.lanes))
        for lane in executor.lanes.values():
            lane.trace = trace
        try:
            yield
        finally:
            trace.close()
