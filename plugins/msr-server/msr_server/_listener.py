"""uvicorn, as `msr serve` runs it."""

import asyncio
import socket

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from msr_server import _limits


class Listener(uvicorn.Server):
    def __init__(self, app: FastAPI) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            lifespan="off",
            ws="websockets-sansio",
            # Sound hardly shrinks, and trying would take a core from the models.
            ws_per_message_deflate=False,
            server_header=False,
            timeout_graceful_shutdown=int(_limits.LAST_WORD_SECONDS),
        )
        super().__init__(config)
        self._shutdown = app.state.shutdown

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn's own would cut every socket at once, and late requests with a traceback each."""
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            if isinstance(connection, HttpToolsProtocol):
                connection.shutdown()
        draining = asyncio.create_task(self._shutdown.drain())
        # A second Ctrl-C sets `force_exit`.
        while not (draining.done() or self.force_exit):
            await asyncio.wait([draining], timeout=0.1)
        await super().shutdown(sockets)
