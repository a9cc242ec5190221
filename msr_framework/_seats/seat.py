"""One request at one stage, as the stage sees it."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Future
from types import MappingProxyType
from typing import Any

from .._outcomes import Step
from .abandon import Abandon
from .inputs import SeatInput
from .outputs import Outputs
from .status import SeatStatus


class Pending:
    """Work that a seat can wait for."""

    _outcome: Future[Any]


class Seat:
    """One request at one stage. `state` is the stage's own; it is None at first and dropped afterwards."""

    # With slots, `seat.stat = ...` is an error and not a silent second state.
    __slots__ = ("__weakref__", "_abandon", "_outputs", "_status", "inputs", "state")

    def __init__(
        self, status: SeatStatus, inputs: dict[str, SeatInput], outputs: Outputs, abandon: Abandon
    ) -> None:
        self.state: Any = None
        #: By name. An optional input that was skipped is absent.
        self.inputs: Mapping[str, SeatInput] = MappingProxyType(inputs)
        self._status, self._outputs, self._abandon = status, outputs, abandon

    @property
    def request_id(self) -> int:
        return self._status.request.id

    @property
    def slot(self) -> int | None:
        """The seat's row, below `ctx.max_batch`, from `prepare` to `diagnostics`."""
        return self._status.slot

    @property
    def prepared(self) -> bool:
        """Whether `prepare` has succeeded."""
        return self._status.prepared

    @property
    def abandon(self) -> Abandon:
        return self._abandon

    def emit(self, port: str, chunk: Any) -> None:
        """Send a chunk on. It never blocks. Nobody may write to the chunk afterwards."""
        if not self._status.in_call:
            raise RuntimeError(
                "emit is allowed only inside the runtime's call for this seat, and not in admit"
            )
        self._outputs.emit(port, chunk)

    def wants(self, port: str) -> bool:
        """Whether anyone still listens to a port."""
        return self._outputs.wants(port)

    def leads_to(self, kind: str) -> bool:
        """Whether its output may reach the caller as that kind. With `audio`, a text will be spoken."""
        return kind in self._status.feeds

    def fail(self, why: str) -> Step:
        """Fail this request alone: `return seat.fail("why")`."""
        self._status.fail(str(why) or "no reason given")
        return Step.FAILED

    def refuse(self, why: str, *, code: str | None = None) -> Step:
        """As `fail`, but the input is at fault. For `step_cohort`, which cannot raise for one seat."""
        self._status.refuse(str(why) or "no reason given", code)
        return Step.FAILED

    def wait(self, future: Future[Any] | Pending | None = None) -> Step:
        """Sleep until `wake`, a change of an input or the request's end: `return seat.wait()`.

        The end of a future, or of an engine's `Request`, wakes it too.
        """
        future = future._outcome if isinstance(future, Pending) else future
        if not isinstance(future, Future | None):
            wanted = "a concurrent.futures.Future, an msr.Request or nothing"
            raise TypeError(f"wait takes {wanted}, not {type(future).__name__}")
        self._status.waker.expect(future)
        return Step.BLOCKED

    def wake(self) -> None:
        """End a `wait`, from any thread. During a step, it ends the wait that the step returns."""
        self._status.waker.wake()

    def progress(self, done: float, total: float) -> None:
        """Say how far long work has come, for `Request.progress` and the command's progress bar."""
        self._status.request.note_progress(self._status.stage_id, done, total)
