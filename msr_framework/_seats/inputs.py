"""One input of a seat, as the stage sees it."""

from __future__ import annotations

from typing import Any

from .._kinds import KindRules
from .devices import Placement, Transfer
from .receivers import InputQueue
from .status import Phase, SeatStatus

_UNSET = object()


class SeatInput:
    """What has arrived on one input."""

    __slots__ = ("_kind", "_placement", "_queue", "_seen", "_status", "_value")

    def __init__(self, queue: InputQueue, kind: KindRules, status: SeatStatus, placement: Placement) -> None:
        self._queue, self._kind, self._status, self._placement = queue, kind, status, placement
        #: A whole input's chunks once read, kept for `value`.
        self._seen: list[Any] = []
        self._value: Any = _UNSET

    def read(self) -> list[Any]:
        """The chunks that have arrived since the last read."""
        queue = self._queue
        if self._status.phase is Phase.ADMITTING:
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
        if self._status.phase is Phase.ADMITTING:
            return queue.closed
        # `closed` first: a chunk may arrive between the two looks, but never after the close.
        return queue.closed and (not queue.chunks or self._value is not _UNSET)

    @property
    def value(self) -> Any:
        """A whole input, joined along time. With no chunk it is "" for text, else None."""
        if self._status.phase is Phase.ADMITTING:
            return self._kind.join(self.read())
        if self._queue.streaming:
            raise TypeError(
                "a streaming input has no value: use read(), or declare it without streaming=True"
            )
        if self._value is not _UNSET:
            return self._value
        complete = self._queue.closed
        value = self._kind.join([*self._seen, *self._on_this_lane(list(self._queue.chunks))])
        if complete:
            self._value = value
        return value

    def _on_this_lane(self, chunks: list[Any]) -> list[Any]:
        if not self._kind.travels:
            return chunks
        return [self._placement.receive(chunk) if type(chunk) is Transfer else chunk for chunk in chunks]
