"""Connections: each is read by one task and answered by another, so that a client's leaving is seen."""

import asyncio
import logging
import reprlib
import socket
from collections.abc import Callable, Iterable

from wyoming.error import Error
from wyoming.ping import Pong

import msr_framework as msr
from msr_wyoming._client import JSON_BYTES, Client, invalid, optional, required
from msr_wyoming._offers import PROGRAM, Offers
from msr_wyoming._requests import speak_streamed, speak_whole, transcribe

#: By the event that begins a request.
_REQUESTS = {
    "transcribe": transcribe,
    "audio-start": transcribe,
    "audio-chunk": transcribe,
    "synthesize": speak_whole,
    "synthesize-start": speak_streamed,
}
_WITHIN_REQUESTS = ("audio-stop", "synthesize-chunk", "synthesize-stop")

_log = logging.getLogger("msr_wyoming")


class Server:
    def __init__(self, offers: Offers, max_clients: int) -> None:
        self._offers, self._max_clients = offers, max_clients
        self._clients: set[Client] = set()
        self._connections: set[asyncio.Task[None]] = set()

    def run(self, listener: socket.socket, stop_on: Iterable[int], on_ready: Callable[[], None]) -> None:
        """Serves until one of the signals comes."""

        async def until_stopped() -> None:
            serving = asyncio.create_task(self.serve(listener))
            for number in stop_on:
                asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
            on_ready()
            await asyncio.wait([serving])
            if not serving.cancelled():
                serving.result()

        asyncio.run(until_stopped())

    async def serve(self, listener: socket.socket) -> None:
        """Serves until it is cancelled, and then cancels the clients' requests."""
        server = await asyncio.start_server(self._accept, sock=listener, limit=JSON_BYTES)
        try:
            # From Python 3.12, `serve_forever` would wait for the clients to leave.
            await asyncio.Future()
        finally:
            server.close()
            for connection in self._connections:
                connection.cancel()
            await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Without it, the rest of an event could wait for its header to be acknowledged.
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = asyncio.create_task(self._attend(Client(reader, writer)))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        connection.add_done_callback(lambda _: writer.transport.abort())

    async def _attend(self, client: Client) -> None:
        """An error ends the connection, since a client that does not read errors would wait for ever."""
        if len(self._clients) >= self._max_clients:
            text = f"the server has {self._max_clients} connections, which is its --max-clients"
            await client.part(_error_for(client, msr.Refused(text, code="busy")))
            return
        self._clients.add(client)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._read(client))
                tasks.create_task(self._answer(client))
        except ExceptionGroup as causes:
            await client.part(_error_for(client, causes))
        finally:
            self._clients.remove(client)

    async def _read(self, client: Client) -> None:
        warned = False
        while True:
            event = await client.read()
            if event.type in _REQUESTS or event.type in _WITHIN_REQUESTS:
                await client.waiting.put(event)
            elif event.type == "describe":
                await client.send(self._offers.info)
            elif event.type == "ping":
                await client.send(Pong(optional(event.data, "text", str)))
            elif event.type == "select-program":
                if (name := required(event.data, "name", str)) != PROGRAM:
                    raise invalid(f"there is no program {reprlib.repr(name)}; the only one is {PROGRAM}")
            elif not warned:
                # The protocol asks servers to drop what they do not know.
                _log.warning("%s: dropping unknown events, like %s", client.address, reprlib.repr(event.type))
                warned = True

    async def _answer(self, client: Client) -> None:
        while True:
            event = await client.next()
            if event.type not in _REQUESTS:
                raise invalid(f"{event.type} came with no request begun")
            await _REQUESTS[event.type](client, self._offers, event)


def _error_for(client: Client, cause: Exception) -> Error | None:
    """Logs why a connection ends. None if the client has left."""
    while isinstance(cause, ExceptionGroup):
        cause = cause.exceptions[0]
    if isinstance(cause, EOFError | OSError):
        return None
    if isinstance(cause, msr.Refused | msr.RequestFailed):
        # Quoted, since a stage's message may hold the client's text.
        _log.warning("%s: %r", client.address, str(cause))
        return Error(str(cause), cause.code or "refused")
    _log.error("%s: the server failed", client.address, exc_info=cause)
    return Error(f"the server failed with {type(cause).__name__}; its log has the cause", "server_error")
