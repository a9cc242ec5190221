"""Stopping: open requests get a grace period, and then a moment to tell their clients."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from msr_server import _limits


class Shutdown:
    """Use it on the application's event loop."""

    def __init__(self) -> None:
        #: Set when the server is told to stop. It takes no more requests, and open ones should end.
        self.begun = asyncio.Event()
        #: Set when the grace period has run out. What is still open has 2 s to tell its client why it ends.
        self.overdue = asyncio.Event()
        self._holds: list[Callable[[], None] | None] = []
        self._changed = asyncio.Event()

    @contextlib.contextmanager
    def hold(self, when_overdue: Callable[[], None] | None = None) -> Iterator[None]:
        """Keeps a stopping server waiting, within those times. Every HTTP request has such a hold."""
        self._holds.append(when_overdue)
        try:
            yield
        finally:
            self._holds.remove(when_overdue)
            self._changed.set()

    async def drain(self) -> None:
        """Begin to stop, and return once nothing holds the server, or its time is up."""
        self.begun.set()
        await self._wait(_limits.DRAIN_SECONDS, lambda: not self._holds or self.overdue.is_set())
        self.end_grace()
        await self._wait(_limits.LAST_WORD_SECONDS, lambda: not self._holds)

    def end_grace(self) -> None:
        if not self.overdue.is_set():
            self.overdue.set()
            self._changed.set()
            for callback in filter(None, list(self._holds)):
                callback()

    async def _wait(self, seconds: float, done: Callable[[], bool]) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not done():
                    self._changed.clear()
                    await self._changed.wait()
