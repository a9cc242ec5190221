"""One run, as its stage sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from types import MappingProxyType
from typing import Any

from .._outcomes import Step
from .devices import Transfer
from .run import InputQueue, Phase, Run

_UNSET = object()


class Pending:
    """Work that a seat can wait for."""

    _outcome: Future[Any]


class Seat:
    """One run of a stage. `state` is the stage's own; it is None at first and dropped afterwards."""

    # With slots, `seat.stat = ...` is an error and not a silent second state.
    __slots__ = ("__weakref__", "_run", "inputs", "state")

    def __init__(self, run: Run) -> None:
        self._run = run
        self.state: Any = None
        for name, queue in run.queues.items():
            run.inputs[name] = SeatInput(queue)
        #: By name. An optional input that was skipped is absent.
        self.inputs: Mapping[str, SeatInput] = MappingProxyType(run.inputs)

    @property
    def request_id(self) -> int:
        """All the runs of a request have its id."""
        return self._run.request.id

    @property
    def slot(self) -> int | None:
        """The seat's row, below `ctx.max_batch`, from `prepare` to `diagnostics`."""
        return self._run.slot

    @property
    def prepared(self) -> bool:
        """Whether `prepare` has succeeded."""
        return self._run.prepared

    @property
    def abandon(self) -> Abandon:
        return Abandon(self._run)

    def emit(self, port: str, chunk: Any) -> None:
        """Send a chunk on. It never blocks. Nobody may write to the chunk afterwards."""
        if not (run := self._run).in_call:
            raise RuntimeError(
                "emit is allowed only inside the runtime's call for this seat, and not in admit"
            )
        run.emit(port, chunk)

    def wants(self, port: str) -> bool:
        """Whether anyone still listens to a port."""
        return self._run.wants(port)

    def leads_to(self, kind: str) -> bool:
        """Whether its output may reach the caller as that kind. With `audio`, a text will be spoken."""
        return kind in self._run.feeds

    def fail(self, why: str) -> Step:
        """Fail this request alone: `return seat.fail("why")`."""
        self._run.fail(str(why) or "no reason given")
        return Step.FAILED

    def refuse(self, why: str, *, code: str | None = None) -> Step:
        """As `fail`, but the input is at fault. For `step_cohort`, which cannot raise for one seat."""
        self._run.refuse(str(why) or "no reason given", code)
        return Step.FAILED

    def wait(self, future: Future[Any] | Pending | None = None) -> Step:
        """Sleep until `wake`, a change of an input or the request's end: `return seat.wait()`.

        The end of a future or of an engine's `Request` wakes it too, as does news of a run that it called.
        """
        future = future._outcome if isinstance(future, Pending) else future
        if not isinstance(future, Future | None):
            wanted = "a concurrent.futures.Future, an msr.Request or nothing"
            raise TypeError(f"wait takes {wanted}, not {type(future).__name__}")
        self._run.expect(future)
        return Step.BLOCKED

    def wake(self) -> None:
        """End a `wait`, from any thread. During a step, it ends the wait that the step returns."""
        self._run.come_back()

    def progress(self, done: float, total: float) -> None:
        """Say how far long work has come, for `Request.progress` and the command's progress bar."""
        # An `each` counts its items instead.
        if self._run.item is None:
            self._run.request.progress[self._run.stage_id] = (done, total)


class SeatInput:
    """What has arrived on one input."""

    __slots__ = ("_queue", "_run", "_seen", "_value")

    def __init__(self, queue: InputQueue) -> None:
        self._queue, self._run = queue, queue.consumer
        #: A whole input's chunks once read, kept for `value`.
        self._seen: list[Any] = []
        self._value: Any = _UNSET

    def read(self) -> list[Any]:
        """The chunks that have arrived since the last read."""
        queue = self._queue
        if self._run.phase is Phase.ADMITTING:
            return [chunk.chunk if type(chunk) is Transfer else chunk for chunk in queue.chunks]
        if not queue.chunks:
            return []
        chunks = self._on_this_lane(queue.take())
        if not queue.streaming:
            self._seen += chunks
        return chunks

    @property
    def ended(self) -> bool:
        """Whether the producer has completed and all has been read. In `admit`: whether all is there."""
        queue = self._queue
        if self._run.phase is Phase.ADMITTING:
            return queue.closed
        # `closed` first: a chunk may arrive between the two looks, but never after the close.
        return queue.closed and (not queue.chunks or self._value is not _UNSET)

    @property
    def value(self) -> Any:
        """A whole input, joined along time. With no chunk it is "" for text, else None."""
        queue = self._queue
        if self._run.phase is Phase.ADMITTING:
            return queue.kind.join(self.read())
        if queue.streaming:
            raise TypeError(
                "a streaming input has no value: use read(), or declare it without streaming=True"
            )
        if self._value is not _UNSET:
            return self._value
        complete = queue.closed
        value = queue.kind.join([*self._seen, *self._on_this_lane(list(queue.chunks))])
        if complete:
            self._value = value
        return value

    def _on_this_lane(self, chunks: list[Any]) -> list[Any]:
        return self._run.host.placement.received(chunks) if self._queue.kind.travels else chunks


class Abandon:
    """`requested` turns true when the run is cancelled or fails, as it does when its request does."""

    __slots__ = ("_run",)

    def __init__(self, run: Run) -> None:
        self._run = run

    @property
    def requested(self) -> bool:
        return self._run.fate.ending

    def on_request(self, wake: Callable[[], object]) -> None:
        """Call `wake` once, on some thread, if the request ends before this seat's `finish`."""
        self._run.on_abandon.append(wake)
        if self.requested:
            self._run.tell_of_abandon()
