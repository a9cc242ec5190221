"""Stopping: open requests get a grace period, and then a moment to tell their clients."""

import asyncio
import contextlib
from collections.abc import Iterator

from msr_server import _limits


class Shutdown:
    """Use it on the application's event loop."""

    def __init__(self) -> None:
        #: Set when the server is told to stop. It takes no more requests, and open ones should end.
        self.begun = asyncio.Event()
        #: Set when the grace period has run out. What is still open has 2 s to tell its client why it ends.
        self.overdue = asyncio.Event()
        self._holds = 0
        self._free = asyncio.Event()
        self._free.set()

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        """Keeps a stopping server waiting, within those times. Every HTTP request has such a hold."""
        self._holds += 1
        self._free.clear()
        try:
            yield
        finally:
            self._holds -= 1
            if not self._holds:
                self._free.set()

    async def drain(self) -> None:
        """Begin to stop, and return once nothing holds the server, or its time is up."""
        for event, seconds in (self.begun, _limits.DRAIN_SECONDS), (self.overdue, _limits.LAST_WORD_SECONDS):
            event.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._free.wait()
