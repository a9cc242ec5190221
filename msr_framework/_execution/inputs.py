"""One input of a seat: the consumer's end of an edge."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

from .._kinds import Kind
from .devices import Parcel
from .phase import Phase

if TYPE_CHECKING:
    from .seat import Seat

#: A producer pauses for a busy consumer that has this many unread chunks.
BACKLOG = 64

_UNSET = object()


class SeatInput:
    """What has arrived on one input."""

    __slots__ = ("_arrived", "_closed", "_kind", "_producer", "_seat", "_seen", "_streaming", "_value")

    def __init__(self, seat: Seat, kind: Kind, streaming: bool, producer: Seat | None) -> None:
        self._seat = seat
        self._kind = kind
        self._streaming = streaming
        self._producer = producer
        self._arrived: deque[Any] = deque()
        self._closed = False
        #: A whole input's chunks once read, kept for `value`.
        self._seen: list[Any] = []
        self._value: Any = _UNSET

    def read(self) -> list[Any]:
        """The chunks that have arrived since the last read."""
        seat, arrived = self._seat, self._arrived
        if seat._phase is Phase.ADMITTING:
            return [chunk.chunk if type(chunk) is Parcel else chunk for chunk in arrived]
        if not arrived:
            return []
        chunks = [self._opened(arrived.popleft()) for _ in range(len(arrived))]
        if not self._streaming:
            self._seen += chunks
        if self._closed:
            seat._changed = True
        self._unpause_producer()
        return chunks

    @property
    def ended(self) -> bool:
        """Whether the producer has completed and all has been read. In `admit`: whether all is there."""
        if self._seat._phase is Phase.ADMITTING:
            return self._closed
        # `_closed` first: a chunk may arrive between the two looks, but never after the close.
        return self._closed and (not self._arrived or self._value is not _UNSET)

    @property
    def value(self) -> Any:
        """A whole input, joined along time. With no chunk it is "" for text, else None."""
        if self._seat._phase is Phase.ADMITTING:
            return self._kind.join(self.read())
        if self._streaming:
            raise TypeError(
                "a streaming input has no value: use read(), or declare it without streaming=True"
            )
        if self._value is not _UNSET:
            return self._value
        complete = self._closed
        value = self._kind.join([*self._seen, *map(self._opened, list(self._arrived))])
        if complete:
            self._value = value
        return value

    def _opened(self, chunk: Any) -> Any:
        return self._seat._lane.placement.unpack(chunk) if type(chunk) is Parcel else chunk

    def _put(self, chunk: Any) -> None:
        seat = self._seat
        if seat._phase is not Phase.FINISHED:
            self._arrived.append(chunk)
            if self._streaming:
                seat._wake()

    def _close(self) -> None:
        self._closed = True
        self._seat._wake()

    def _lets_prepare(self) -> bool:
        return self._closed or (self._streaming and bool(self._arrived))

    def _full(self) -> bool:
        return len(self._arrived) >= BACKLOG and self._seat._phase in Phase.BUSY

    def _unpause_producer(self) -> None:
        producer = self._producer
        if producer is not None and producer._phase is Phase.PAUSED:
            producer._poke()

    def _discard(self) -> None:
        self._unpause_producer()
        self._producer, self._value = None, _UNSET
        self._arrived.clear()
        self._seen.clear()
