"""Sending an answer for as long as its client listens."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from msr_server import _limits
from msr_server._errors import ApiError

JSON, EVENTS = "application/json", "text/event-stream"
Pieces = AsyncGenerator[bytes, None]

_log = logging.getLogger(__name__)


def event(data: Mapping[str, Any]) -> bytes:
    return b"data: %b\n\n" % to_json(data)


class Answer(Response):
    """Runs a generator of the body, and closes it as soon as the client leaves or stops reading.

    The status goes out with the first piece, so that an `ApiError` before it still gets its own.
    """

    def __init__(self, pieces: Pieces, media_type: str, *, streamed: bool) -> None:
        self.status_code, self.media_type, self.background = 200, media_type, None
        # The second asks a proxy such as nginx to pass each piece on at once.
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})
        self._pieces, self._streamed = pieces, streamed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer, listener = asyncio.create_task(self._write(send)), asyncio.create_task(_left(receive))
        try:
            await asyncio.wait([writer, listener], return_when=asyncio.FIRST_COMPLETED)
        finally:
            writer.cancel()
            listener.cancel()
            await asyncio.wait([writer])
        if not writer.cancelled():
            writer.result()

    async def _write(self, send: Send) -> None:
        async with contextlib.aclosing(self._pieces) as pieces:
            if self._streamed:
                body = await anext(pieces, b"")
            else:
                body = b"".join([piece async for piece in pieces])
                self.headers["Content-Length"] = str(len(body))
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            try:
                await self._write_body(send, body)
            except TimeoutError:
                _log.warning("dropping a client that has read nothing for %g s", _limits.STALL_SECONDS)

    async def _write_body(self, send: Send, first: bytes) -> None:
        last = b""
        await _send_piece(send, first)
        try:
            async for piece in self._pieces:
                await _send_piece(send, piece)
        except ApiError as error:
            if self.media_type != EVENTS:
                # A sound file cannot carry an error, so the body is left unfinished, which clients report.
                return
            last = event(error.body())
        await _send_piece(send, last, more=False)


async def _send_piece(send: Send, piece: bytes, more: bool = True) -> None:
    if piece or not more:
        async with asyncio.timeout(_limits.STALL_SECONDS):
            await send({"type": "http.response.body", "body": piece, "more_body": more})


async def _left(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
