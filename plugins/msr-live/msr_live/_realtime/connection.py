"""One socket. It is read while it is written, so that a reply can be stopped at any time."""

import asyncio
import json
from typing import Any

from fastapi import WebSocket, WebSocketDisconnect

import msr_framework as msr
import msr_server
from msr_live._events import Closed, Event
from msr_live._messages import new_id
from msr_live._realtime.errors import BadEvent, refusal_event
from msr_live._realtime.receiving import Receiver

#: How long one event may take to be sent, and how much may wait behind it, before the client is dropped.
SEND_SECONDS = 60.0
MAX_WAITING_BYTES = 64 << 20
#: In one event's JSON. Fewer than a request may have, since an event is checked on the event loop.
_MAX_VALUES = 50_000


def as_text(event: dict[str, Any]) -> str:
    return json.dumps({"event_id": new_id("event")} | event, separators=(",", ":"))


class Connection:
    def __init__(self, socket: WebSocket, receiver: Receiver) -> None:
        self._socket, self._receiver, self._talk = socket, receiver, receiver.talk
        #: None ends it.
        self._waiting: asyncio.Queue[str | None] = asyncio.Queue()
        self._waiting_bytes = 0

    async def run(self) -> None:
        """Until either side hangs up. The talk is closed however this ends."""
        self._queue(self._receiver.session_event("session.created"))
        tasks = [asyncio.create_task(work) for work in (self._read(), self._forward(), self._write())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        except (WebSocketDisconnect, TimeoutError):
            pass
        finally:
            for task in tasks:
                task.cancel()
            self._talk.close()

    async def _read(self) -> None:
        while self._waiting_bytes < MAX_WAITING_BYTES:
            message = await self._socket.receive()
            if message["type"] == "websocket.disconnect":
                return
            given = None
            try:
                given = await _parse(message.get("text") or message.get("bytes") or "")
                answer = await self._receiver.receive(given)
            except msr.Refused as refusal:
                answer = refusal_event(refusal, given)
            if answer is not None:
                # What the client's earlier events led to comes first.
                while (event := self._talk.next_event(0)) is not None:
                    self._translate(event)
                self._queue(answer)
            # Messages that have arrived are read without a pause, which would hold up every other socket.
            await asyncio.sleep(0)

    async def _forward(self) -> None:
        async for event in self._talk:
            self._translate(event)
            # The rest stays with the talk, which pauses its reply, and can still take back unsent sound.
            await self._waiting.join()
        # `_write` ends the connection, once all is sent.
        await asyncio.Future()

    async def _write(self) -> None:
        while True:
            text = await self._waiting.get()
            async with asyncio.timeout(SEND_SECONDS):
                if text is None:
                    await self._socket.close()
                    return
                await self._socket.send_text(text)
            self._waiting_bytes -= len(text)
            self._waiting.task_done()

    def _translate(self, event: Event) -> None:
        for translated in self._receiver.translator.translate(event):
            self._queue(translated)
        if isinstance(event, Closed):
            self._waiting.put_nowait(None)

    def _queue(self, event: dict[str, Any]) -> None:
        self._waiting.put_nowait(text := as_text(event))
        self._waiting_bytes += len(text)


async def _parse(text: str | bytes) -> dict[str, Any]:
    given = await msr_server.read_json(text, max_values=_MAX_VALUES)
    if not isinstance(given, dict):
        raise BadEvent("an event must be a JSON object", code="invalid_json")
    return given
