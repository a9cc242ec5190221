"""Counting what each request holds before it may hold it, so that no client can crowd out another."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import TypeVar

from starlette.types import Scope

from msr_server import _limits
from msr_server._errors import ApiError, no_room
from msr_server._watching.record import Record

T = TypeVar("T")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_IN_SCOPE = "msr.ticket"


class Room:
    """A number of bytes that all requests share. `what` names them for a client that finds no room."""

    def __init__(self, what: str, size: int, *, lets_one_exceed: bool, drops_slow: bool) -> None:
        self._what, self._size, self._drops_slow = what, size, drops_slow
        # A request that is within the limits on one must be served some time, however small the room.
        self._most_counted = size * 3 // 4 if lets_one_exceed else size
        self._held: dict[Ticket, int] = {}
        self._lock = threading.RLock()
        self.used = 0

    def add(self, ticket: "Ticket", count: int) -> None:
        """Raises a 429 if they do not fit. A negative count gives bytes back."""
        with self._lock:
            before = self._held.get(ticket, 0)
            after = max(0, before + count)
            more = min(after, self._most_counted) - min(before, self._most_counted)
            if count > 0 and after > _limits.FREE_BYTES:
                # It must leave as much as it takes, so that large requests never shut out small ones.
                self._make_room(more + min(after, self._size // 8), ticket)
            self._held[ticket] = after
            self.used += more

    def free(self, ticket: "Ticket") -> None:
        with self._lock:
            self.used -= min(self._held.pop(ticket, 0), self._most_counted)

    def _make_room(self, count: int, asker: "Ticket") -> None:
        while self.used + count > self._size:
            slow = [one for one in self._held if self._drops_slow and one is not asker and one.is_slow()]
            largest = max(slow, key=self._held.__getitem__, default=None)
            if largest is None or self._held[largest] <= _limits.FREE_BYTES:
                raise no_room(f"the server has no more room for {self._what}; try again later")
            self.free(largest)
            text = f"the transfer was slow, and the server needed the room for other {self._what}"
            largest.interrupt(ApiError(text, status=408, headers={"Connection": "close"}))


class Admission:
    """An application's rooms. `others_at_work` tells whether a model has a request that is not bulky."""

    def __init__(self, request_memory: int, others_at_work: Callable[[], bool]) -> None:
        if request_memory < 1:
            raise ValueError(f"request_memory is a positive number of MiB, not {request_memory!r}")
        quarter = (request_memory << 20) // 4
        self.bodies = Room("requests", quarter, lets_one_exceed=True, drops_slow=True)
        self.uploads = Room("uploads", _limits.DISK_BYTES, lets_one_exceed=True, drops_slow=True)
        self.media = Room("recordings and pictures", 2 * quarter, lets_one_exceed=True, drops_slow=False)
        self.answers = Room("unread answers", quarter, lets_one_exceed=False, drops_slow=True)
        self.others_at_work = others_at_work
        self._read_until = 0.0

    def gauges(self) -> dict[str, Callable[[], int]]:
        return {
            "bodies": lambda: self.bodies.used,
            "uploads": lambda: self.uploads.used,
            "media": lambda: self.media.used,
            "answers": lambda: self.answers.used,
        }

    async def pace(self, count: int) -> None:
        """Large bodies share one rate while others wait for answers, since reading takes the event loop."""
        if self.others_at_work():
            now = time.monotonic()
            self._read_until = max(self._read_until, now) + count / (CORES * _limits.PACED_BYTES_PER_CORE)
            await asyncio.sleep(self._read_until - now)


class Ticket:
    """One HTTP request's share. Its input stays counted until its answer is made and no worker has it."""

    def __init__(self, admission: Admission, scope: Scope) -> None:
        scope[_IN_SCOPE] = self
        self.admission, self.record = admission, Record.of(scope)
        #: Whether its body is a form whose files wait on disk. That is set before the body is read.
        self.on_disk = False
        #: Whether its body or its media are large, so that its work gives way to that of others.
        self.bulky = False
        #: Whether nobody waits for work on its input any more.
        self.answered = False
        #: Ends the request early, with an error for its client. Whoever is serving it sets this.
        self.interrupt: Callable[[ApiError], None] = _too_late
        #: What is closed with the input, on whichever thread has that last.
        self.input = contextlib.ExitStack()
        for room in (admission.bodies, admission.uploads, admission.media):
            self.input.callback(room.free, self)
        self._keepers, self._lock = 1, threading.Lock()
        self._waits, self._moved, self._moved_at = False, 0, time.monotonic()

    @staticmethod
    def of(scope: Scope) -> "Ticket":
        ticket: Ticket = scope[_IN_SCOPE]
        return ticket

    def keep(self) -> None:
        with self._lock:
            self._keepers += 1

    def let_go(self) -> None:
        with self._lock:
            self._keepers -= 1
            if not self._keepers:
                self.input.close()

    def answer_made(self) -> None:
        if not self.answered:
            self.answered = True
            self.let_go()

    def close(self) -> None:
        self.answer_made()
        self.admission.answers.free(self)
        self.interrupt = _too_late

    async def work(self, threads: Executor, function: Callable[[], T]) -> T:
        """Runs a function that uses the input. One that is queued still has it, though its client leaves."""
        future = threads.submit(function)
        self.keep()
        future.add_done_callback(lambda _: self.let_go())
        # asyncio would log an exception that nobody waits for any more.
        (awaited := asyncio.wrap_future(future)).add_done_callback(lambda done: done.exception())
        return await asyncio.shield(awaited)

    @contextlib.contextmanager
    def waiting_for_client(self) -> Iterator[None]:
        self._waits = True
        try:
            yield
        finally:
            self._waits = False

    def moved(self, count: int) -> None:
        """Notes bytes that the client sent or took. A trickle does not count as progress."""
        self._moved += count
        if self._moved >= _limits.PIECE_BYTES:
            self._moved, self._moved_at = 0, time.monotonic()

    def is_slow(self) -> bool:
        return self._waits and time.monotonic() - self._moved_at > _limits.SLOW_SECONDS


def _too_late(_: ApiError) -> None:
    pass
