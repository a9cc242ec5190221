"""Channels: how chunks leave a request, and how an application streams into one."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from .._errors import MediaError, RequestFailed, forked
from .._media.audio import audio_encoding, join_audio
from .._media.video import join_video, video_container
from .._outcomes import FinishReason

if TYPE_CHECKING:
    import asyncio

_NOT_YET, _END = object(), object()


def _nothing() -> None:
    pass


class StreamChannel:
    """One request's stream of chunks, of any kind. Read it with `for` or `async for`.

    As a sink with a `capacity`, it pauses its producer while that many chunks are unread.
    As a payload value, it carries what the application gives to `push`, until `close`.
    """

    _kind: ClassVar[str | None] = None

    def __init__(self, capacity: int | None = None) -> None:
        if capacity is not None and (type(capacity) is not int or capacity < 1):
            raise ValueError(f"a channel's capacity is a positive integer or None, not {capacity!r}")
        self._capacity = capacity
        self._chunks: deque[Any] = deque()
        # Re-entrant, since `cancel` may run in a signal handler that interrupts a read.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._sleepers = 0
        self._tasks: list[asyncio.Future[None]] = []
        self._reason: FinishReason | None = None
        self._error = ""
        self._cancelled = False
        self._closed_by_writer = False
        # Set when a request takes the channel.
        self._role: str | None = None
        self._pid: int | None = None
        self._limit: int | None = None
        self._cancel_request: Callable[[], None] = _nothing
        self._notify: Callable[[], None] = _nothing

    @property
    def capacity(self) -> int | None:
        return self._capacity

    @property
    def reason(self) -> FinishReason | None:
        """How the channel ended, or None while it is open."""
        return self._reason

    def push(self, chunk: Any) -> None:
        """Add a chunk to a payload channel. It never blocks; once the request has ended, it is dropped."""
        self._check_writable()
        if self._closed_by_writer:
            raise RuntimeError("cannot push to a channel after close()")
        self._put(chunk)
        self._notify()

    def close(self) -> None:
        """End a payload channel."""
        self._check_writable()
        self._closed_by_writer = True
        self._end(FinishReason.COMPLETED)
        self._notify()

    def cancel(self) -> None:
        """Drop the unread chunks and cancel the request."""
        with self._lock:
            self._cancelled = True
            self._chunks.clear()
            if self._role is None:
                self._end(FinishReason.CANCELLED)
        self._cancel_request()

    def __iter__(self) -> StreamChannel:
        return self

    def __next__(self) -> Any:
        self._check_process()
        with self._lock:
            while (chunk := self._take()) is _NOT_YET:
                self._sleep()
        if chunk is _END:
            raise StopIteration
        return chunk

    def __aiter__(self) -> StreamChannel:
        return self

    async def __anext__(self) -> Any:
        import asyncio

        self._check_process()
        while True:
            with self._lock:
                if (chunk := self._take()) is _END:
                    raise StopAsyncIteration
                if chunk is not _NOT_YET:
                    return chunk
                self._tasks.append(woken := asyncio.get_running_loop().create_future())
            try:
                await woken
            except asyncio.CancelledError:
                self.cancel()
                raise

    def _check_process(self) -> None:
        if self._reason is None and self._pid is not None and self._pid != os.getpid():
            raise RuntimeError(forked("channel's request"))

    def _check_writable(self) -> None:
        if self._role == "sink":
            raise RuntimeError(
                "this channel is a sink: the runtime writes and closes it; a reader may cancel()"
            )

    def _take(self) -> Any:
        if self._chunks:
            chunk = self._chunks.popleft()
            if len(self._chunks) + 1 == self._limit:
                self._notify()
            return chunk
        if self._reason is FinishReason.FAILED:
            raise RequestFailed(self._error)
        return _NOT_YET if self._reason is None else _END

    def _sleep(self) -> None:
        self._sleepers += 1
        try:
            self._changed.wait()
        finally:
            self._sleepers -= 1

    def _claim(
        self, role: str, cancel: Callable[[], None], notify: Callable[[], None], *, bounded: bool = False
    ) -> None:
        """Serve a request. `notify` tells it of a pushed chunk, or of room in a sink."""
        self._role, self._cancel_request, self._notify = role, cancel, notify
        self._pid = os.getpid()
        self._limit = self._capacity if bounded else None

    def _take_all(self) -> list[Any]:
        return [self._chunks.popleft() for _ in range(len(self._chunks))]

    def _put(self, chunk: Any) -> None:
        with self._lock:
            if self._reason is None and not self._cancelled:
                self._chunks.append(chunk)
                if self._sleepers or self._tasks:
                    self._wake()

    def _end(self, reason: FinishReason, error: str = "") -> None:
        with self._lock:
            if self._reason is None:
                self._error, self._reason = error, reason
                self._wake()

    def _wake(self) -> None:
        self._changed.notify_all()
        while self._tasks:
            woken = self._tasks.pop()
            # A reader's loop may have closed; that is no fault of the request.
            with contextlib.suppress(RuntimeError):
                woken.get_loop().call_soon_threadsafe(_resolve, woken)

    def _release(self) -> None:
        """A channel that the application keeps must not keep the request alive."""
        self._cancel_request = self._notify = _nothing


def _resolve(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)


class _RecordingChannel(StreamChannel):
    """Keeps the chunks that were read, so that a stream can be played and then saved whole."""

    def __init__(self, capacity: int | None = None) -> None:
        super().__init__(capacity)
        self._read: list[Any] = []

    def _take(self) -> Any:
        if self._chunks:
            self._read.append(self._chunks[0])
        return super()._take()

    def _recording(self, path: str | os.PathLike[str]) -> list[Any]:
        self._check_process()
        with self._lock:
            if self._role is None and self._reason is None:
                raise RuntimeError("this channel belongs to no request, so it would never end")
            self._limit = None
            self._notify()
            while self._reason is None:
                self._sleep()
            chunks = [*self._read, *self._chunks]
        if self._reason is FinishReason.FAILED:
            raise RequestFailed(self._error)
        if not chunks:
            raise MediaError(f"cannot write {path}: the request gave no {self._kind}")
        return chunks


class AudioStreamChannel(_RecordingChannel):
    """A channel of `Audio` that can be saved."""

    _kind = "audio"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Wait for the end, then write all the audio, read or not, as `Audio.save` does."""
        audio_encoding(path)
        join_audio(self._recording(path)).save(path)


class VideoStreamChannel(_RecordingChannel):
    """A channel of `Video` that can be saved."""

    _kind = "video"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Wait for the end, then write all the frames, read or not, as `Video.save` does."""
        video_container(path)
        join_video(self._recording(path)).save(path)
