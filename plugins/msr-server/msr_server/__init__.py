"""`msr serve`: a server for any MSR topology, with OpenAI's API.

These names and `routing` are the public API. Importing this imports no web framework.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import msr_framework as msr
from msr_server import _limits
from msr_server._command.serve import serve as _serve
from msr_server._extensions import Extension, Launch, Server
from msr_server._extensions import Extensions as _Extensions
from msr_server._loading import load_engines
from msr_server._requests.parsing import read_json
from msr_server._shutdown import Shutdown
from msr_server._watching.health import find_faults
from msr_server._watching.logs import start_logging

if TYPE_CHECKING:
    from fastapi import FastAPI

__all__ = [
    "Extension",
    "Launch",
    "Server",
    "Shutdown",
    "create_app",
    "find_faults",
    "load_engines",
    "read_json",
    "start_logging",
]


def create_app(
    engines: Mapping[str, msr.Engine],
    *,
    api_key: str | None = None,
    max_pending: int = _limits.MAX_PENDING,
    request_memory: int = _limits.REQUEST_MEMORY,
    stuck_after: float = _limits.STUCK_SECONDS,
    loopback: bool = True,
    replica: str | None = None,
    aliases: Mapping[str, str] | None = None,
    allow_origins: Iterable[str] = (),
    otlp: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> FastAPI:
    """The ASGI application that serves each engine as a model of that name. The caller closes the engines.

    With `loopback` and no key, it answers only under a loopback host name. `replica` labels its metrics.
    `aliases` gives models further names, and `options` holds values for the options that plugins add.
    `request_memory` is the MiB that all requests may hold in bodies, decoded media and unread answers.
    `/health` fails while a stage has been in one call for over `stuck_after` seconds, unless that is 0.
    It also becomes each engine's `stuck_after`.
    `otlp` is the address of an OpenTelemetry collector. `app.state.shutdown` is its `Shutdown`.
    """
    from msr_server._app import build_app

    return build_app(
        engines,
        api_key=api_key,
        max_pending=max_pending,
        request_memory=request_memory,
        stuck_after=stuck_after,
        loopback=loopback,
        replica=replica,
        aliases=aliases or {},
        allow_origins=allow_origins,
        otlp=otlp,
        options=options or {},
        extensions=_Extensions(),
    )


@msr.hookimpl
def msr_commands() -> dict[str, Callable[[list[str]], int]]:
    return {"serve": _serve}
