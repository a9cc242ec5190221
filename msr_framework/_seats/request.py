"""What all the runs of one request share, and what its caller is given at the end."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from time import perf_counter
from typing import Any, NamedTuple

import attrs

from .._errors import Refused, RequestFailed
from .._outcomes import FinishReason
from .._reports import Usage
from .timings import Clock, Timings

_log = logging.getLogger(__name__)


class Failure(NamedTuple):
    error: str
    stage_id: str | None
    refused: bool = False
    code: str | None = None


_NO_FAILURE = Failure("", None)


class Fate:
    """Whether a request is ending, and why. A called run has one of its own, so that it can end alone.

    Any thread may call its methods, even in a signal handler: none of them takes a lock.
    """

    def __init__(self, caller: Fate | None = None, item: int | None = None) -> None:
        #: It was cancelled or has failed. Each lane then finishes its runs.
        self.ending = False
        self._caller, self._item = caller, item
        self._failures: list[Failure] = []
        self._on_cancel: list[Callable[[], object]] = []
        self._over = False

    @property
    def reason(self) -> FinishReason:
        """How something that shares this fate ends if it ends now."""
        if self._failures:
            return FinishReason.FAILED
        if not self.ending:
            return FinishReason.COMPLETED
        return self._caller.reason if self._caller and self._caller.ending else FinishReason.CANCELLED

    @property
    def failure(self) -> Failure:
        """The first one, or one with an empty error."""
        return self._failures[0] if self._failures else _NO_FAILURE

    def on_cancel(self, callback: Callable[[], object]) -> None:
        self._on_cancel.append(callback)

    def cancel(self) -> None:
        if not self._over:
            self.ending = True
            for callback in self._on_cancel:
                callback()

    def fail(self, error: str, stage_id: str | None = None) -> None:
        self.end_with(Failure(error, stage_id))

    def refuse(self, refusal: Refused, stage_id: str) -> None:
        self.end_with(Failure(str(refusal), stage_id, refused=True, code=refusal.code))

    def end_with(self, failure: Failure) -> None:
        if self._over:
            return
        if self._failures:
            _log.debug("after its request had failed already: %s", failure.error)
        self._failures.append(failure)
        # Nobody can catch the failure of an item's run.
        if self._caller is not None and self._item is not None:
            self._caller.end_with(failure._replace(error=f"{failure.error} (item {self._item + 1})"))
        self.cancel()

    def end(self) -> None:
        """From here on, a cancel or a failure changes nothing."""
        self._over, self._on_cancel = True, []


class RequestState(Fate):
    """A request's fate, with its clock readings and whether it is a guess."""

    def __init__(self, request_id: int) -> None:
        super().__init__()
        self.id = request_id
        self.started = False
        self.submitted = perf_counter()
        self.clock = Clock(self.submitted)
        self.first_slot: float | None = None
        self.first_chunk: dict[str, float] = {}
        self.progress: dict[str, tuple[float, float]] = {}
        #: Whether it began as a guess and is not confirmed; and whether it then gave way to other work.
        self.unconfirmed = self.gave_way = False
        # Holds an item while it is a guess. Of a confirmation and a drop, the one that pops it wins.
        self._guess: list[None] = []
        self._await_confirmation: list[Callable[[], None]] = []

    @property
    def is_guess(self) -> bool:
        return bool(self._guess)

    def mark_as_guess(self) -> None:
        self.unconfirmed = True
        self._guess.append(None)
        self.on_cancel(self._answer_waiters)

    def confirm(self) -> bool:
        """Gives whether it still was a guess."""
        if was_guess := self._end_guess():
            self.unconfirmed = False
            self._answer_waiters()
        return was_guess

    def give_way(self) -> None:
        if self._end_guess():
            self.gave_way = True
            self.cancel()

    def when_confirmed(self, fate: Fate) -> Future[None]:
        """For the run with that fate. Once that is cancelled, a later confirmation must not let it go on."""
        waiter = running_future()

        def answer() -> None:
            with contextlib.suppress(InvalidStateError):
                if fate.ending or self.ending or self.unconfirmed:
                    waiter.set_exception(RequestFailed(self.failure.error or "the request was cancelled"))
                else:
                    waiter.set_result(None)

        if self.unconfirmed:
            self._await_confirmation.append(answer)
            fate.on_cancel(answer)
        if fate.ending or self.ending or self._over or not self.unconfirmed:
            answer()
        return waiter

    def end(self) -> None:
        super().end()
        self._answer_waiters()

    def _end_guess(self) -> bool:
        try:
            self._guess.pop()
        except IndexError:
            return False
        return True

    def _answer_waiters(self) -> None:
        while True:
            try:
                answer = self._await_confirmation.pop()
            except IndexError:
                return
            answer()


def running_future() -> Future[Any]:
    """One that a coroutine which gives up on the wait does not cancel."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


@attrs.frozen(kw_only=True)
class Response:
    """The outcome of one request."""

    request_id: int
    #: No stage failed. A cancelled request is ok.
    ok: bool
    #: Empty when ok.
    error: str
    #: The stage that `error` blames, if any: a timeout or a lost lane blames none.
    failed_stage: str | None
    #: Whether `error` is a stage's refusal of its input, which came too late for `submit` to raise it.
    refused: bool
    #: That refusal's `Refused.code`.
    code: str | None
    #: The stages of the route that were skipped, in the route's order.
    skipped: tuple[str, ...]
    terminal_reasons: Mapping[str, FinishReason]
    stage_diagnostics: Mapping[str, Mapping[str, Any]]
    #: Of every stage that counts tokens.
    usage: Mapping[str, Usage]
    #: Terminal to the stages whose output led to it, nearest first. A stage that only decided is not one.
    writers: Mapping[str, tuple[str, ...]]
    timings: Timings

    def usage_of(self, terminal: str) -> Usage | None:
        """That of the stage that wrote a terminal's output: the nearest that counts tokens, if any does."""
        return next((self.usage[s] for s in self.writers.get(terminal, ()) if s in self.usage), None)


class Reply:
    """What `generate` or a call gives: each output as an attribute or an item, joined, and `response`."""

    def __init__(self, outputs: Mapping[str, Any], response: Response) -> None:
        self._outputs = outputs
        self.response = response

    def __getitem__(self, terminal: str) -> Any:
        return self._outputs[terminal]

    def __getattr__(self, terminal: str) -> Any:
        outputs = vars(self).get("_outputs", {})
        if terminal not in outputs:
            raise AttributeError(f"'{terminal}' is not among this reply's outputs: {', '.join(outputs)}")
        return outputs[terminal]

    def __repr__(self) -> str:
        return f"Reply({', '.join(f'{name}={value!r}' for name, value in self._outputs.items())})"
