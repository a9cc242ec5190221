"""The executor's record of a seat."""

from __future__ import annotations

from typing import Final

from .._errors import Refused
from .request_state import RequestState
from .waker import Waker


class Phase:
    """Plain constants: looking up an enum's member costs as much as a call, and steps look up many."""

    ADMITTING: Final = "admitting"
    #: Its inputs do not let it prepare yet.
    EARLY: Final = "early"
    #: It waits for a slot.
    QUEUED: Final = "queued"
    READY: Final = "ready"
    #: It could step, but a sink or a consumer is full.
    PAUSED: Final = "paused"
    #: It returned BLOCKED.
    ASLEEP: Final = "asleep"
    #: It returned `seat.wait()`.
    WAITING: Final = "waiting"
    FINISHED: Final = "finished"

    #: A consumer in one of these can make its producer pause. Pausing for any other could deadlock.
    BUSY: Final = (READY, PAUSED, WAITING)


class SeatStatus:
    """The stage's `Scheduler` alone writes these fields, but for `failure`, which `fail` sets."""

    __slots__ = (
        "busy", "failure", "feeds", "in_call", "inputs_closed", "phase", "prepared", "request", "slot",
        "stage_id", "waker",
    )  # fmt: skip

    def __init__(self, request: RequestState, stage_id: str, waker: Waker) -> None:
        self.request, self.stage_id, self.waker = request, stage_id, waker
        self.phase: str = Phase.ADMITTING
        self.slot: int | None = None
        self.prepared = False
        self.in_call = False
        #: Whether the lane has seen every input closed.
        self.inputs_closed = False
        self.busy = 0.0
        self.failure = ""
        #: The kinds of the request's terminals that its output may lead to.
        self.feeds: tuple[str, ...] = ()

    def fail(self, why: str, call: str = "") -> None:
        if self.failure or (self.phase is Phase.FINISHED and not self.in_call):
            return
        self.failure = why
        # In `admit` it is a refusal, and the request has not begun.
        if self.phase is not Phase.ADMITTING:
            self.request.fail(failure_message(self.stage_id, why, call), self.stage_id)

    def refuse(self, why: str, code: str | None) -> None:
        if self.phase is Phase.ADMITTING:
            raise Refused(why, code=code)
        if not self.failure and (self.phase is not Phase.FINISHED or self.in_call):
            self.failure = why
            self.request.refuse(refusal_by(self.stage_id, why, code), self.stage_id)

    def end_admission(self) -> str:
        """Gives what the stage refused the request with, if it did."""
        refusal, self.failure, self.phase = self.failure, "", Phase.EARLY
        return refusal


def refusal_by(stage_id: str, why: str, code: str | None = None) -> Refused:
    return Refused(f"stage '{stage_id}' refused the request: {why}", code=code)


def failure_message(stage_id: str, why: str, call: str) -> str:
    return f"stage '{stage_id}' failed{call and f' in {call}'}: {why}"
