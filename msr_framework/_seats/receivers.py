"""Where a port's chunks go: into the queue of another seat's input, or to a caller's sink."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from .._outcomes import FinishReason
from .channels import StreamChannel
from .request_state import RequestState
from .status import Phase, SeatStatus

#: A producer pauses for a busy consumer that has this many unread chunks.
BACKLOG = 64
UNLIMITED = sys.maxsize


class Receiver(Protocol):
    def put(self, chunk: Any) -> None: ...

    def close(self, reason: FinishReason) -> None: ...

    def listens(self) -> bool: ...

    def room(self) -> int:
        """How many more chunks it takes before its producer pauses."""


class InputQueue:
    """The chunks that wait on one input of one seat. Its producer puts, and that seat's lane takes."""

    __slots__ = ("_consumer", "_producers", "chunks", "closed", "missing", "streaming")

    def __init__(self, consumer: SeatStatus, producers: Sequence[SeatStatus], streaming: bool) -> None:
        self.streaming = streaming
        self.chunks: deque[Any] = deque()
        self.closed = False
        #: Whether all its sources were skipped.
        self.missing = False
        self._consumer, self._producers = consumer, producers

    def put(self, chunk: Any) -> None:
        consumer = self._consumer
        if consumer.phase is not Phase.FINISHED:
            self.chunks.append(chunk)
            if self.streaming:
                consumer.waker.wake()

    def close(self, reason: FinishReason) -> None:
        # Only a producer that completed gives its consumer a clean end.
        if reason is FinishReason.COMPLETED:
            self.closed = True
            self._consumer.waker.wake()

    def listens(self) -> bool:
        return self._consumer.phase is not Phase.FINISHED

    def room(self) -> int:
        if self.streaming and self._consumer.phase in Phase.BUSY:
            return BACKLOG - len(self.chunks)
        return UNLIMITED

    def mark_missing(self) -> None:
        self.missing = self.closed = True

    def take(self) -> list[Any]:
        chunks = self.chunks
        taken = [chunks.popleft() for _ in range(len(chunks))]
        if self.closed:
            # The input has now ended, which a stage that looked before it read has yet to see.
            self._consumer.waker.note_change()
        self.resume_producer()
        return taken

    def resume_producer(self) -> None:
        for producer in self._producers:
            if producer.phase is Phase.PAUSED:
                producer.waker.notify()

    def discard(self) -> None:
        self.resume_producer()
        self.chunks.clear()


class Terminal:
    """One attached terminal of one request, with the caller's channel."""

    __slots__ = ("_name", "_producers", "_request", "channel")

    def __init__(
        self, name: str, channel: StreamChannel, request: RequestState, producers: Sequence[SeatStatus]
    ) -> None:
        self.channel = channel
        self._name, self._request, self._producers = name, request, producers

    def put(self, chunk: Any) -> None:
        if self._name not in self._request.first_chunk:
            self._request.note_first_chunk(self._name)
        self.channel._put(chunk)

    def close(self, reason: FinishReason) -> None:
        self.channel._end(reason, self._request.failure.error)

    def listens(self) -> bool:
        return not self.channel._cancelled

    def room(self) -> int:
        limit = self.channel._limit
        return UNLIMITED if limit is None else limit - len(self.channel._chunks)

    def resume_producer(self) -> None:
        for producer in self._producers:
            producer.waker.notify()
