"""An MCP server: on standard input and output, or over HTTP on the socket whose number is given."""

import os
import socket
import sys

from mcp.server import MCPServer

server = MCPServer("toy", log_level="CRITICAL")


@server.tool()
def about(variable: str = "") -> str:
    """Gives the server's process and one of its variables."""
    return f"{os.getpid()} {os.environ.get(variable)}"


@server.tool()
def broken() -> str:
    raise ValueError("no")


@server.tool()
def die() -> str:
    os._exit(1)


if sys.argv[1:]:
    import uvicorn

    app = server.streamable_http_app()

    async def guarded(scope, receive, send):
        if scope["type"] != "http" or (b"authorization", b"Bearer sesame") in scope["headers"]:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 401})
        return await send({"type": "http.response.body"})

    uvicorn.Server(uvicorn.Config(guarded, log_level="critical")).run(
        [socket.socket(fileno=int(sys.argv[1]))]
    )
else:
    server.run()
