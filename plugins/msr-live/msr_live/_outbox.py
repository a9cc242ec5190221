"""The events that wait for the application, and how much may wait."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable

import attrs

from msr_live._events import (
    Closed,
    Event,
    MessageAdded,
    MessageTruncated,
    ReplyAudio,
    ReplyReasoning,
    ReplyText,
    ToolRan,
    Transcribed,
)
from msr_live._messages import size

# A reply never waits for its reader, since it would hold its slots meanwhile. So all of it may wait here.
# Each talk has the first to itself. What it holds beyond that counts against the second, which all share.
OWN_BYTES = 4 << 20
SHARED_BYTES = 512 << 20
# The most for one talk.
MAX_SOUND_BYTES = 128 << 20
MAX_OTHER_BYTES = 64 << 20

#: The open talks that hold more than their own bytes, and how much more.
_borrowed: dict["Outbox", int] = {}


@attrs.frozen
class Verbatim(Event):
    """A socket's answer to its client, which must keep its place among the talk's events."""

    text: str


def _bytes(event: Event) -> int:
    match event:
        case ReplyAudio():
            return 500 + event.audio.samples.nbytes
        case ReplyText() | ReplyReasoning() | Verbatim():
            return 500 + len(event.text)
        case MessageAdded() | MessageTruncated() | Transcribed():
            return 500 + size(event.message)
        case ToolRan():
            return 500 + len(event.result)
    return 500


class Outbox:
    def __init__(self) -> None:
        self._events: deque[Event] = deque()
        self._changed = threading.Condition()
        self._tasks: set[asyncio.Future[None]] = set()
        self._full_since: float | None = None
        #: Of all its events, and of those that are sound.
        self.bytes = self.sound_bytes = 0
        self.closed = False
        #: When an event was last put or read, by `time.monotonic`.
        self.last_used = time.monotonic()

    @property
    def stalled_seconds(self) -> float | None:
        """How long it has held more than its own bytes with nothing read, or None if it holds less."""
        since = self._full_since
        return None if since is None else time.monotonic() - since

    def put(self, event: Event) -> None:
        with self._changed:
            if self.closed:
                return
            self._events.append(event)
            self.closed = isinstance(event, Closed)
            self._count(event, 1)
            self._changed.notify_all()
            while self._tasks:
                woken = self._tasks.pop()
                # The reader's loop may have closed.
                with contextlib.suppress(RuntimeError):
                    woken.get_loop().call_soon_threadsafe(_resolve, woken)

    def overflow(self) -> Closed | None:
        """Why this talk must end for what it holds, if it must."""
        if self.bytes - self.sound_bytes > MAX_OTHER_BYTES:
            return Closed("not_read", f"{MAX_OTHER_BYTES >> 20} MB of events were left unread")
        borrowed = _borrowed.copy()
        if sum(borrowed.values()) > SHARED_BYTES and borrowed.get(self) == max(borrowed.values()):
            why = f"{SHARED_BYTES >> 20} MB of events were unread in all talks, and this one had the most"
            return Closed("not_read", why)
        return None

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
                    self._count(event, -1)
                else:
                    kept.append(event)
            self._events = kept
            return seconds

    def wait_for_room(self, give_up: Callable[[], bool]) -> None:
        """Only for the moment until the talk that holds the most is closed by its watch."""
        while self in _borrowed and sum(_borrowed.copy().values()) > SHARED_BYTES and not give_up():
            time.sleep(0.02)

    def take(self, timeout: float | None) -> Event | None:
        """None if the time is up, or all is read and no more will come."""
        with self._changed:
            self._changed.wait_for(lambda: self._events or self.closed, timeout)
            if not self._events:
                return None
            self._count(event := self._events.popleft(), -1)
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

    def _count(self, event: Event, sign: int) -> None:
        self.last_used, change = time.monotonic(), sign * _bytes(event)
        self.bytes += change
        self.sound_bytes += change if isinstance(event, ReplyAudio) else 0
        if self.bytes > OWN_BYTES and not self.closed:
            _borrowed[self] = self.bytes - OWN_BYTES
            if self._full_since is None or sign < 0:
                self._full_since = self.last_used
        else:
            _borrowed.pop(self, None)
            self._full_since = None


def _resolve(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)
