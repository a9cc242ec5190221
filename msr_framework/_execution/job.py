"""One request inside the executor: its seats, and how it ends."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from time import perf_counter
from typing import Any

from .._runner import FinishReason
from .._topology.routes import Route
from .channels import StreamChannel
from .response import Response, Timings
from .seat import Seat

_log = logging.getLogger(__name__)


class Job:
    def __init__(
        self, request_id: int, route: Route, sinks: dict[str, StreamChannel], on_end: Callable[[Job], None]
    ) -> None:
        self.id = request_id
        self.route = route
        self.sinks = sinks
        self.seats: list[Seat] = []
        #: Payload channels by field, each with the function that moves its chunks into the graph.
        self.feeds: dict[str, tuple[StreamChannel, Callable[[], None]]] = {}
        self.started = False
        #: Set without a lock, from any thread. Each lane then finishes its seats.
        self.ending = False
        self.submitted = perf_counter()
        self.first_slot: float | None = None
        self.first_chunk: dict[str, float] = {}
        self.progress: dict[str, tuple[float, float]] = {}
        self.outcome: Future[Response] = Future()
        self.outcome.set_running_or_notify_cancel()
        self._on_end = on_end
        #: The first is the request's error, with the stage to blame.
        self._failures: list[tuple[str, str | None]] = []
        self._diagnostics: dict[str, Any] = {}
        self._finished_seats = 0
        self._concluded = False
        self._final: Response | None = None
        # Lanes that finish seats at once meet here. Re-entrant for a `close()` in a signal handler.
        self._lock = threading.RLock()

    @property
    def reason(self) -> FinishReason:
        """How something of this request ends if it ends now."""
        if self._failures:
            return FinishReason.FAILED
        return FinishReason.CANCELLED if self.ending else FinishReason.COMPLETED

    @property
    def error(self) -> str:
        return self._failures[0][0] if self._failures else ""

    def start(self) -> None:
        self.started = True
        for _, pump in self.feeds.values():
            pump()

    def cancel(self) -> None:
        if self._concluded:
            return
        self.ending = True
        for seat in self.seats:
            if self.started:
                # Not `_poke`: a Ctrl-C between its flag and its put would lose this and every later one.
                seat._lane.inbox.put(seat)
            seat._abandon._run_wakes()

    def fail(self, error: str, stage_id: str | None = None) -> None:
        if not self._concluded:
            if self._failures:
                _log.debug("request %d, which had failed already: %s", self.id, error)
            self._failures.append((error, stage_id))
            self.cancel()

    def seat_finished(self, seat: Seat, diagnostics: Any) -> None:
        """Close the seat's ports and sinks. After the last seat, the request is over."""
        with self._lock:
            if diagnostics:
                self._diagnostics[seat._station.id] = diagnostics
            reason = self.reason
            for outlet in seat._outlets.values():
                # Only a producer that completed gives its consumers a clean end.
                for consumer in outlet.near + outlet.far if reason is FinishReason.COMPLETED else ():
                    consumer._close()
                for sink in outlet.sinks.values():
                    sink._end(reason, self.error)
            self._finished_seats += 1
            last = self._finished_seats == len(self.seats)
        if last:
            self.conclude()
        elif not self.ending and all(sink.reason for sink in self.sinks.values()):
            self.cancel()

    def conclude(self) -> None:
        """Close what is still open and give the response. If a Ctrl-C cuts this short, call it again."""
        with self._lock:
            if self.outcome.done():
                return
            self._concluded = True
            for channel in [*self.sinks.values(), *(channel for channel, _ in self.feeds.values())]:
                channel._end(self.reason, self.error)
                channel._release()
            response = self._final = self._final or self._response()
            self._on_end(self)
            # Breaking the cycles frees payloads and tensors now, and not at the collector's next pass.
            self.seats, self.feeds, self.sinks = [], {}, {}
            self.outcome.set_result(response)

    def _response(self) -> Response:
        now = perf_counter()
        error, failed_stage = self._failures[0] if self._failures else ("", None)
        timings = Timings(
            queued=(self.first_slot or now) - self.submitted,
            first_chunk=dict(self.first_chunk),
            total=now - self.submitted,
            busy={seat._station.id: seat._busy for seat in self.seats},
        )
        return Response(
            request_id=self.id,
            ok=not error,
            error=error,
            failed_stage=failed_stage,
            terminal_reasons={name: sink.reason or self.reason for name, sink in self.sinks.items()},
            stage_diagnostics={s: self._diagnostics[s] for s in self.route.stages if s in self._diagnostics},
            timings=timings,
        )
