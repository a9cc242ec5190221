"""One socket. It is read while it is written, so that a reply can be stopped at any time."""

import asyncio
import contextlib
import json
import time
from typing import Any

import attrs
from fastapi import WebSocket, WebSocketDisconnect

import msr_framework as msr
import msr_server
from msr_live._events import Closed, Event, ReplyEnded
from msr_live._messages import new_id
from msr_live._outbox import Verbatim
from msr_live._realtime.errors import SHUTTING_DOWN, BadEvent, refusal_event
from msr_live._realtime.receiving import Receiver

#: How long one event may take to be sent before the client is dropped.
SEND_SECONDS = 60.0
# For the last events of a talk that is closed: both together, or only the second when the server is overdue.
_CLOSING_SECONDS, _LAST_WORD_SECONDS = 9.0, 1.0
_PERIOD_SECONDS = 0.2
# WebSocket's codes.
_DONE, _RESTARTING = 1000, 1012
#: In one event's JSON. Fewer than a request may have, since an event is checked on the event loop.
_MAX_VALUES = 50_000


def as_text(event: dict[str, Any]) -> str:
    return json.dumps({"event_id": new_id("event")} | event, separators=(",", ":"))


class Connection:
    def __init__(self, socket: WebSocket, receiver: Receiver, shutdown: msr_server.Shutdown) -> None:
        self._socket, self._receiver, self._talk = socket, receiver, receiver.talk
        self._shutdown = shutdown
        #: Why the server hung up, if it did.
        self._stopping: msr.Refused | None = None
        self._sending = False

    async def run(self) -> None:
        """Until either side hangs up. The talk is closed however this ends."""
        self._talk.queue(as_text(self._receiver.session_event("session.created")))
        tasks = [asyncio.create_task(work) for work in (self._read(), self._write(), self._end())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            self._talk.hang_up()

    async def _read(self) -> None:
        while (message := await self._socket.receive())["type"] != "websocket.disconnect":
            given = None
            try:
                given = await _parse(message.get("text") or message.get("bytes") or "")
                answer = await self._receiver.receive(given)
            except msr.Refused as refusal:
                answer = refusal_event(refusal, given)
            if answer is not None:
                self._talk.queue(as_text(answer))
            # Messages that have arrived are read without a pause, which would hold up every other socket.
            await asyncio.sleep(0)

    async def _write(self) -> None:
        """One event at a time. The rest stays with the talk, which can still take back unsent sound."""
        with contextlib.suppress(WebSocketDisconnect, TimeoutError):
            async for event in self._talk:
                self._sending = True
                for text in self._texts(event):
                    async with asyncio.timeout(SEND_SECONDS):
                        await self._socket.send_text(text)
                self._sending = False
                # A long reply may wait whole, and is read without a pause too.
                await asyncio.sleep(0)
            await self._socket.close(_RESTARTING if self._stopping else _DONE)

    async def _end(self) -> None:
        """Returns once the talk is closed and its last events have had their time."""
        shutdown, talk = self._shutdown, self._talk
        while not talk.closed:
            await asyncio.sleep(_PERIOD_SECONDS)
            if shutdown.overdue.is_set() or (shutdown.begun.is_set() and talk.at_rest and not self._sending):
                self._stopping = msr.Refused("the server is shutting down", code=SHUTTING_DOWN)
                talk.hang_up()
        deadline = time.monotonic() + _CLOSING_SECONDS
        while time.monotonic() < deadline and not shutdown.overdue.is_set():
            await asyncio.sleep(_PERIOD_SECONDS)
        await asyncio.sleep(_LAST_WORD_SECONDS)

    def _texts(self, event: Event) -> list[str]:
        match event:
            case Verbatim(text):
                return [text]
            case Closed() if self._stopping:
                return [as_text(refusal_event(self._stopping))]
            case ReplyEnded(status="cancelled") if self._stopping:
                event = attrs.evolve(event, status="failed", error=str(self._stopping), code=SHUTTING_DOWN)
        return list(map(as_text, self._receiver.translator.translate(event)))


async def _parse(text: str | bytes) -> dict[str, Any]:
    given = await msr_server.read_json(text, max_values=_MAX_VALUES)
    if not isinstance(given, dict):
        raise BadEvent("an event must be a JSON object", code="invalid_json")
    return given
