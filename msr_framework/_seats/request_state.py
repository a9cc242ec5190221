"""What all the seats of one request share: whether it is ending and why, and its clock readings."""

from __future__ import annotations

import logging
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from .._errors import Refused
from .._outcomes import FinishReason

_log = logging.getLogger(__name__)


class Failure(NamedTuple):
    error: str
    stage_id: str | None
    refused: bool = False
    code: str | None = None


class RequestState:
    """Changed only through its methods, which any thread may call. None of them takes a lock."""

    def __init__(self, request_id: int) -> None:
        self.id = request_id
        self.started = False
        #: It was cancelled or has failed. Each lane then finishes its seats.
        self.ending = False
        self.submitted = perf_counter()
        self.first_slot: float | None = None
        self.first_chunk: dict[str, float] = {}
        self.progress: dict[str, tuple[float, float]] = {}
        #: Stage to the time of its calls that ran beside its lane.
        self.busy: dict[str, float] = {}
        self._failures: list[Failure] = []
        self._on_cancel: list[Callable[[], object]] = []
        self._over = False
        #: Whether it was a guess, and gave way to other work.
        self.gave_way = False
        # Holds an item while it is a guess. Of a confirmation and a drop, the one that pops it wins.
        self._guess: list[None] = []

    @property
    def is_guess(self) -> bool:
        return bool(self._guess)

    def mark_as_guess(self) -> None:
        self._guess.append(None)

    def end_guess(self) -> bool:
        """Gives whether it still was one."""
        try:
            self._guess.pop()
        except IndexError:
            return False
        return True

    def give_way(self) -> None:
        if self.end_guess():
            self.gave_way = True
            self.cancel()

    @property
    def reason(self) -> FinishReason:
        """How something of this request ends if it ends now."""
        if self._failures:
            return FinishReason.FAILED
        return FinishReason.CANCELLED if self.ending else FinishReason.COMPLETED

    @property
    def failure(self) -> Failure:
        """The first one, or one with an empty error."""
        return self._failures[0] if self._failures else Failure("", None)

    def on_cancel(self, callback: Callable[[], object]) -> None:
        self._on_cancel.append(callback)

    def restart_clock(self) -> None:
        self.submitted = perf_counter()

    def start(self) -> None:
        self.started = True

    def cancel(self) -> None:
        if not self._over:
            self.ending = True
            for callback in self._on_cancel:
                callback()

    def fail(self, error: str, stage_id: str | None = None) -> None:
        self._end_with(Failure(error, stage_id))

    def refuse(self, refusal: Refused, stage_id: str) -> None:
        self._end_with(Failure(str(refusal), stage_id, refused=True, code=refusal.code))

    def _end_with(self, failure: Failure) -> None:
        if not self._over:
            if self._failures:
                _log.debug("request %d, which had failed already: %s", self.id, failure.error)
            self._failures.append(failure)
            self.cancel()

    def end(self) -> None:
        """From here on, a cancel or a failure changes nothing."""
        self._over, self._on_cancel = True, []

    def note_first_slot(self) -> None:
        self.first_slot = self.first_slot or perf_counter()

    def note_first_chunk(self, terminal: str) -> None:
        self.first_chunk[terminal] = perf_counter() - self.submitted

    def add_busy(self, stage_id: str, seconds: float) -> None:
        self.busy[stage_id] = self.busy.get(stage_id, 0.0) + seconds

    def note_progress(self, stage_id: str, done: float, total: float) -> None:
        self.progress[stage_id] = (done, total)
