"""One run's call of a function: what passes between the lane and the thread or task that makes it."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .._errors import RequestFailed, describe
from .._reports import Diagnostics
from .._seats.request import running_future
from .._seats.run import Run
from .._seats.stopwatch import Stopwatch
from .._stages.callee import Calling, calling

_log = logging.getLogger(__name__)


class Call:
    """The function's side adds results and ends the call. The lane takes them, and abandons it.

    It holds no seat, since a function that is stuck may outlive its request by any time.
    """

    def __init__(self, run: Run, stopwatch: Stopwatch, most_ahead: int) -> None:
        self.run, self.stopwatch = run, stopwatch
        self.inputs: dict[str, Any] = {}
        self.streams: dict[str, Stream] = {}
        self.results: deque[Any] = deque()
        self.diagnostics = Diagnostics()
        self.done = False
        self.error: BaseException | None = None
        #: Where a generator waits while there is no room for its next chunk.
        self.pause = Wait(self)
        #: What stops a coroutine.
        self.cancel: Callable[[], object] | None = None
        self.wake_seat = run.wake
        self._most_ahead = most_ahead
        self._abandoned = False

    @property
    def abandoned(self) -> bool:
        return self._abandoned or self.run.fate.ending

    def __enter__(self) -> None:
        """Around the function: it is timed, and what it calls is called for this run."""
        calling.set(Calling(self.run, self.stopwatch))
        self.stopwatch.__enter__()

    def __exit__(self, *exception: object) -> None:
        self.stopwatch.__exit__()
        calling.set(None)

    def add(self, result: Any) -> Future[None] | None:
        """Hand over a chunk. If its seat would now pause, gives what to wait for before making the next."""
        self.results.append(result)
        # In this order: the lane removes a result only after it has emitted it.
        if len(self.results) >= min(self._most_ahead, self.run.room()):
            return self.pause.begin()
        self.wake_seat()
        return None

    def end(self, error: BaseException | None = None) -> None:
        if self.abandoned and isinstance(error, RequestFailed):
            # A stream raised it to stop the function. The lane may be in a step, and take it for a failure.
            error = None
        if self._abandoned and isinstance(error, Exception):
            text = "stage '%s' raised after its request had ended: %s"
            _log.warning(text, self.run.stage_id, describe(error), exc_info=error)
        self.error, self.inputs, self.cancel = None if self._abandoned else error, {}, None
        self.done = True
        self.wake_seat()

    def abandon(self) -> None:
        self._abandoned = True
        streams, self.inputs, self.streams, self.error = self.streams, {}, {}, None
        self.results.clear()
        if cancel := self.cancel:
            cancel()
        self.pause.end()
        for stream in streams.values():
            stream.discard()


class Wait:
    """A function's wait for its lane. A future serves threads and coroutines alike."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._future: Future[None] | None = None
        self._lock = threading.Lock()

    @property
    def begun(self) -> bool:
        return self._future is not None

    def begin(self) -> Future[None]:
        with self._lock:
            if (future := self._future) is None:
                future = self._future = running_future()
        if self._call.abandoned:
            self.end()
        self._call.wake_seat()
        return future

    def end(self) -> None:
        with self._lock:
            future, self._future = self._future, None
        if future is not None:
            future.set_result(None)


class Stream:
    """A streaming input, which the lane fills."""

    def __init__(self, call: Call) -> None:
        self.chunks: deque[Any] = deque()
        self.ended = False
        self.wait = Wait(call)
        self._call = call

    def fill(self, chunks: list[Any], ended: bool) -> None:
        self.chunks += chunks
        self.ended = ended

    def discard(self) -> None:
        self.chunks.clear()
        self.wait.end()

    def poll(self) -> list[Any] | Future[None]:
        """The next chunk in a list, an empty list at the end, or what to wait for."""
        ended = self.ended
        try:
            found = [self.chunks.popleft()]
        except IndexError:
            found = []
        if self._call.abandoned:
            raise RequestFailed(self._call.run.fate.failure.error or "the request was cancelled")
        return found if found or ended else self.wait.begin()


class SyncStream(Stream):
    def __iter__(self) -> SyncStream:
        return self

    def __next__(self) -> Any:
        while isinstance(found := self.poll(), Future):
            with self._call.stopwatch.stopped():
                found.result()
        if not found:
            raise StopIteration
        return found[0]


class AsyncStream(Stream):
    def __aiter__(self) -> AsyncStream:
        return self

    async def __anext__(self) -> Any:
        import asyncio

        while isinstance(found := self.poll(), Future):
            with self._call.stopwatch.stopped():
                await asyncio.wrap_future(found)
        if not found:
            raise StopAsyncIteration
        return found[0]
