"""One request's work at one stage: the seat that the stage holds, and all that lies behind it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._kinds import KindRules
from .._seats.abandon import Abandon, Callbacks
from .._seats.devices import Placement
from .._seats.inputs import SeatInput
from .._seats.outputs import Outputs
from .._seats.receivers import InputQueue
from .._seats.seat import Seat
from .._seats.status import SeatStatus


class Task:
    __slots__ = (
        "_held", "_inputs", "_on_abandon", "_on_finish", "outputs", "placement", "queues", "seat", "skipped",
        "status",
    )  # fmt: skip

    def __init__(
        self,
        status: SeatStatus,
        ports: Mapping[str, KindRules],
        placement: Placement,
        on_finish: Callable[[Task, Any], None],
    ) -> None:
        self.status, self.placement = status, placement
        self.skipped = self._held = False
        self.queues: dict[str, InputQueue] = {}
        self.outputs = Outputs(ports, status)
        self._inputs: dict[str, SeatInput] = {}
        self._on_abandon = Callbacks()
        self._on_finish = on_finish
        self.seat = Seat(status, self._inputs, self.outputs, Abandon(status.request, self._on_abandon))
        status.request.on_cancel(self._cancelled)

    def add_input(
        self, name: str, kind: KindRules, streaming: bool, producers: Sequence[SeatStatus]
    ) -> InputQueue:
        queue = self.queues[name] = InputQueue(self.status, producers, streaming)
        self._inputs[name] = SeatInput(queue, kind, self.status, self.placement)
        return queue

    def hold(self) -> None:
        """Keep it from a slot until `release` or `skip`, which any thread may call."""
        self._held = True

    def release(self) -> None:
        self._held = False
        self.status.waker.notify()

    def skip(self) -> None:
        self.skipped = True
        self.status.waker.notify()

    def inputs_closed(self) -> bool:
        for queue in self.queues.values():  # noqa: SIM110 - this runs for every chunk, and all() is slower
            if not queue.closed:
                return False
        return True

    def can_prepare(self) -> bool:
        if self._held:
            return False
        queues = [queue for queue in self.queues.values() if not queue.missing]
        begun = [queue.closed or bool(queue.chunks) for queue in queues if queue.streaming]
        return all(queue.closed for queue in queues if not queue.streaming) and (any(begun) or not begun)

    def drop_missing_inputs(self) -> None:
        for name, queue in self.queues.items():
            if queue.missing:
                del self._inputs[name]

    def resume_producers(self) -> None:
        for queue in self.queues.values():
            queue.resume_producer()

    def end_abandon_callbacks(self) -> None:
        """Before `finish`: later, the seat's slot may be another request's."""
        if self.status.request.ending:
            self._on_abandon.run()
        self._on_abandon.clear()

    def finish(self, diagnostics: Any) -> None:
        self.free()
        self._on_finish(self, diagnostics)

    def free(self) -> None:
        """Let go of what the seat holds."""
        self.seat.state = None
        self.status.waker.disconnect()
        for queue in self.queues.values():
            queue.discard()
        self._inputs.clear()

    def _cancelled(self) -> None:
        if self.status.request.started:
            self.status.waker.notify_again()
        self._on_abandon.run()
