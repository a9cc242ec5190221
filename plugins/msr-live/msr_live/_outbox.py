"""The events that wait for the application, and how much may wait."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable

from msr_live._events import Closed, Event, MessageAdded, MessageTruncated, ReplyAudio, ReplyText, Transcribed
from msr_live._messages import size

# Replies pause at the first. Only the application's own calls can pass it and reach the second.
PAUSE_BYTES = 4 << 20
MAX_BYTES = 64 << 20


def _bytes(event: Event) -> int:
    match event:
        case ReplyAudio():
            return 500 + event.audio.samples.nbytes
        case ReplyText():
            return 500 + len(event.text)
        case MessageAdded() | MessageTruncated() | Transcribed():
            return 500 + size(event.message)
    return 500


class Outbox:
    def __init__(self) -> None:
        self._events: deque[Event] = deque()
        self._changed = threading.Condition()
        self._tasks: set[asyncio.Future[None]] = set()
        self._full_since: float | None = None
        self.bytes = 0
        self.closed = False
        #: When the last event was put, by `time.monotonic`.
        self.last_put = time.monotonic()

    @property
    def stalled_seconds(self) -> float | None:
        """How long it has been full with nothing read, or None if there is room."""
        since = self._full_since
        return None if since is None else time.monotonic() - since

    def put(self, event: Event) -> None:
        with self._changed:
            if self.closed:
                return
            self._events.append(event)
            self.closed, self.last_put = isinstance(event, Closed), time.monotonic()
            self.bytes += _bytes(event)
            if self.bytes >= PAUSE_BYTES and self._full_since is None:
                self._full_since = self.last_put
            self._changed.notify_all()
            while self._tasks:
                woken = self._tasks.pop()
                # The reader's loop may have closed.
                with contextlib.suppress(RuntimeError):
                    woken.get_loop().call_soon_threadsafe(_resolve, woken)

    def unread_audio(self) -> dict[str, float]:
        """Seconds, by message."""
        seconds: dict[str, float] = {}
        with self._changed:
            for event in self._events:
                if isinstance(event, ReplyAudio):
                    seconds[event.message_id] = seconds.get(event.message_id, 0) + event.audio.duration
        return seconds

    def withdraw_audio(self, message_id: str) -> float:
        """Take back a message's unread sound, and give its seconds."""
        with self._changed:
            kept: deque[Event] = deque()
            seconds = 0.0
            for event in self._events:
                if isinstance(event, ReplyAudio) and event.message_id == message_id:
                    seconds += event.audio.duration
                    self._release(event)
                else:
                    kept.append(event)
            self._events = kept
            self._changed.notify_all()
            return seconds

    def wait_for_room(self, give_up: Callable[[], bool]) -> None:
        """`give_up` is asked again at each event."""
        with self._changed:
            self._changed.wait_for(lambda: self.bytes < PAUSE_BYTES or self.closed or give_up())

    def take(self, timeout: float | None) -> Event | None:
        """None if the time is up, or all is read and no more will come."""
        with self._changed:
            self._changed.wait_for(lambda: self._events or self.closed, timeout)
            if not self._events:
                return None
            self._release(event := self._events.popleft())
            return event

    async def take_async(self) -> Event | None:
        while True:
            with self._changed:
                if (event := self.take(0)) is not None or self.closed:
                    return event
                self._tasks.add(woken := asyncio.get_running_loop().create_future())
            try:
                await woken
            finally:
                with self._changed:
                    self._tasks.discard(woken)

    def _release(self, event: Event) -> None:
        self.bytes -= _bytes(event)
        if self._full_since is not None:
            self._full_since = time.monotonic() if self.bytes >= PAUSE_BYTES else None
            self._changed.notify_all()


def _resolve(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)
