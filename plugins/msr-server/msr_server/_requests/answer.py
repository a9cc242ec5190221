"""Making an answer at the model's pace, and sending it at the client's for as long as that listens."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Any, Self

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from msr_server import _limits
from msr_server._errors import ApiError, as_api_error
from msr_server._requests.admission import Ticket
from msr_server._requests.outputs import dumps, dumps_off_the_loop

JSON, EVENTS = "application/json", "text/event-stream"
Pieces = AsyncGenerator[bytes, None]

_log = logging.getLogger(__name__)


def event(data: Mapping[str, Any]) -> bytes:
    return b"data: %b\n\n" % dumps(data)


def _error_event(error: ApiError) -> bytes:
    return event(error.body())


class Answer(Response):
    """Runs a generator of the body, and closes it as soon as the client leaves or stops reading.

    The status goes out with the first piece, so that an `ApiError` before it still gets its own. After that,
    a stream of events ends with what `report` makes of the error.
    """

    _ticket: Ticket

    def __init__(
        self,
        pieces: Pieces,
        media_type: str,
        *,
        streamed: bool,
        report: Callable[[ApiError], bytes] = _error_event,
    ) -> None:
        self.status_code, self.media_type, self.background = 200, media_type, None
        # The second asks a proxy such as nginx to pass each piece on at once.
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})
        self._pieces, self._streamed, self._report = pieces, streamed, report
        self._unsent: deque[bytes] = deque()
        self._changed = asyncio.Event()
        #: Whether the status is 200, whatever comes next.
        self._begun = False
        self._made = False
        self._error: ApiError | None = None

    @classmethod
    def json(cls, make: Callable[[], Awaitable[Any]]) -> Self:
        """A whole answer, of the value that `make` gives."""

        async def pieces() -> Pieces:
            yield await dumps_off_the_loop(await make())

        return cls(pieces(), JSON, streamed=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._ticket = ticket = Ticket.of(scope)
        maker = asyncio.create_task(self._make())
        maker.add_done_callback(self._end)
        writer, listener = (
            asyncio.create_task(self._write(scope, receive, send)),
            asyncio.create_task(_left(receive)),
        )

        def interrupt(error: ApiError) -> None:
            if maker.cancel():
                self._error = error
            if ticket.is_slow():
                writer.cancel()

        ticket.interrupt = interrupt
        try:
            await asyncio.wait([writer, listener], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (maker, writer, listener):
                task.cancel()
            await asyncio.wait([maker, writer])
            self._unsent.clear()
        if not writer.cancelled():
            writer.result()

    async def _make(self) -> None:
        try:
            async with contextlib.aclosing(self._pieces) as pieces:
                async for piece in pieces:
                    self._ticket.admission.answers.add(self._ticket, len(piece))
                    self._queue(piece)
        except Exception as error:
            self._error = as_api_error(error)

    def _queue(self, piece: bytes) -> None:
        # In parts, since what is handed to a connection is no longer counted.
        for start in range(0, len(piece), _limits.PIECE_BYTES):
            self._unsent.append(piece[start : start + _limits.PIECE_BYTES])
        if self._streamed and piece:
            self._begun = True
            self._changed.set()

    def _end(self, _: object) -> None:
        self._made = True
        self._changed.set()
        self._ticket.answer_made()
        if self._error:
            self._ticket.record.late_status = self._error.status
        if self._error and self._begun and self.media_type == EVENTS:
            self._queue(self._report(self._error))
            self._error = None
        # It may hold the request's input, which is no longer counted.
        self._report = _error_event

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._changed.wait()
        if self._error and not self._begun:
            await self._error.response()(scope, receive, send)
            return
        if not self._streamed:
            self.headers["Content-Length"] = str(sum(map(len, self._unsent)))
        try:
            await self._send(send, type="http.response.start", status=200, headers=self.raw_headers)
            while self._unsent or not self._made:
                if not self._unsent:
                    self._changed.clear()
                    await self._changed.wait()
                    continue
                await self._send(send, type="http.response.body", body=self._unsent[0], more_body=True)
                self._ticket.moved(count := len(self._unsent.popleft()))
                self._ticket.admission.answers.add(self._ticket, -count)
            # A sound file cannot carry an error, so its body is left unfinished, which clients report.
            if not self._error:
                await self._send(send, type="http.response.body", body=b"", more_body=False)
        except TimeoutError:
            _log.warning("dropping a client that has read nothing for %g s", _limits.STALL_SECONDS)

    async def _send(self, send: Send, **message: Any) -> None:
        with self._ticket.waiting_for_client():
            async with asyncio.timeout(_limits.STALL_SECONDS):
                await send(message)


async def _left(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
