"""uvicorn, as `msr serve` runs it: with bounds on connections, and a stop that gives requests their grace."""

import asyncio
import logging
import socket
import sys
import time
from typing import Any, ClassVar

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from msr_server import _limits
from msr_server._errors import ApiError

#: Requests that a client may send ahead on one connection.
_MOST_PIPELINED = 64
#: The most that macOS gives.
_FILES = 10_240


class _Connection(HttpToolsProtocol):
    """uvicorn's own waits for headers for ever, and takes them at any size."""

    most_waiting: ClassVar[int]
    #: Since when it has waited for a request's headers, and how much of them has come.
    _due_since: float | None = None
    _head_bytes = 0
    #: When the client last sent or took anything.
    heard = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._due_since = self.heard = time.monotonic()
        super().connection_made(transport)
        if len(self.connections) > self.most_waiting:
            waiting = [one for one in self.connections if isinstance(one, _Connection) and one.waits()]
            if len(waiting) > self.most_waiting:
                min(waiting, key=lambda one: one.heard).transport.abort()

    def data_received(self, data: bytes) -> None:
        self.heard = time.monotonic()
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > _limits.HEAD_BYTES and self.transport.get_protocol() is self:
            self._refuse(431, f"the headers are larger than the limit of {_limits.HEAD_BYTES >> 10} KiB")
        elif len(self.pipeline) > _MOST_PIPELINED:
            self.transport.abort()

    def on_headers_complete(self) -> None:
        self._due_since, self._head_bytes = None, 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if self._due_since is not None:
            # It was refused early, and many clients read no answer until they have sent the rest.
            self._due_since = self.heard
        super().on_body(body)

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self._due_since = time.monotonic()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self.heard = time.monotonic()
        super().resume_writing()

    def waits(self) -> bool:
        """Whether it is the client's turn: to send a request or the rest of one, or to read."""
        if self.transport.is_closing():
            return self.transport.get_write_buffer_size() > 0
        return self._due_since is not None or self.cycle.more_body or self.flow.write_paused

    def close_if_late(self, now: float) -> None:
        if self._due_since is not None and now - self._due_since > _limits.HEAD_SECONDS:
            if self._head_bytes:
                self._refuse(408, f"the request's headers did not arrive within {_limits.HEAD_SECONDS:g} s")
            self.transport.close()

    def _refuse(self, status: int, text: str) -> None:
        if self._due_since is not None and not self.transport.is_closing():
            answer = ApiError(text, status=status, headers={"Connection": "close"}).response()
            headers = b"".join(b"%b: %b\r\n" % header for header in answer.raw_headers)
            self.transport.write(b"HTTP/1.1 %d \r\n%b\r\n%b" % (status, headers, bytes(answer.body)))
        self.transport.close()


class Listener(uvicorn.Server):
    def __init__(self, app: FastAPI) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            # It would show the query, which may hold a request's content.
            access_log=False,
            lifespan="off",
            http=_Connection,
            ws="websockets-sansio",
            # Sound hardly shrinks, and trying would take a core from the models.
            ws_per_message_deflate=False,
            server_header=False,
            timeout_graceful_shutdown=_limits.LAST_WORD_SECONDS,
        )
        super().__init__(config)
        self._shutdown = app.state.shutdown
        self._closing_since: dict[Any, float] = {}
        logging.getLogger("uvicorn.error").addFilter(_is_news)
        # An upload has a file beside its socket, and the rest of the process needs some too.
        _Connection.most_waiting = min(_limits.WAITING_CONNECTIONS, _allow_more_files() // 4)

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:
            self._sweep(time.monotonic())
        return await super().on_tick(counter)

    def _sweep(self, now: float) -> None:
        earlier, self._closing_since = self._closing_since, {}
        for connection in self._connections():
            if connection.transport.is_closing():
                # It would wait for ever for its client to take the last bytes.
                self._closing_since[connection] = since = earlier.get(connection, now)
                if now - since > _limits.STALL_SECONDS:
                    connection.transport.abort()
            elif isinstance(connection, _Connection):
                connection.close_if_late(now)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn's own would cut every socket at once, and late requests with a traceback each."""
        for server in self.servers:
            server.close()
        for connection in self._connections():
            if isinstance(connection, _Connection):
                connection.shutdown()
        draining = asyncio.create_task(self._shutdown.drain())
        while not draining.done():
            if self.force_exit:  # A second Ctrl-C.
                self._shutdown.end_grace()
            await asyncio.wait([draining], timeout=0.1)
        for connection in self._connections():
            if not connection.transport.is_closing():
                connection.shutdown()
        # What has been sent may still be on its way to a client that reads.
        deadline = time.monotonic() + _limits.LAST_WORD_SECONDS
        while self.server_state.connections and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        for connection in self._connections():
            connection.transport.abort()
        await super().shutdown(sockets)

    def _connections(self) -> list[Any]:
        return list(self.server_state.connections)


def _is_news(record: logging.LogRecord) -> bool:
    """ASGI has no other way to hang up on a client than to leave its answer unfinished."""
    return record.msg != "ASGI callable returned without completing response."


def _allow_more_files() -> int:
    """Many systems start a process with room for 1,024, and let it ask for more. Gives the number allowed."""
    if sys.platform == "win32":
        return _FILES
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _FILES if hard == resource.RLIM_INFINITY else min(hard, _FILES)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return max(soft, wanted)
