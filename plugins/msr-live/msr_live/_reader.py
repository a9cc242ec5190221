"""The three ways to read a conversation's events."""

from typing import Self

from msr_live._events import Event
from msr_live._outbox import Outbox


class EventReader:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    def next_event(self, timeout: float | None = None) -> Event | None:
        """None if `timeout` seconds pass first, and after `Closed`."""
        return self._outbox.take(timeout)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if (event := self.next_event()) is None:
            raise StopIteration
        return event

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if (event := await self._outbox.take_async()) is None:
            raise StopAsyncIteration
        return event
