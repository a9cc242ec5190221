"""`msr serve`: an OpenAI-compatible server for MSR topologies. Importing this imports no web framework."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import msr_framework as msr
from msr_server import _limits
from msr_server._command import serve as _serve
from msr_server._loading import load_engines

if TYPE_CHECKING:
    from fastapi import FastAPI

__all__ = ["create_app", "load_engines"]


def create_app(
    engines: Mapping[str, msr.Engine],
    *,
    api_key: str | None = None,
    max_pending: int = _limits.MAX_PENDING,
    loopback: bool = True,
    replica: str | None = None,
) -> FastAPI:
    """The ASGI application that serves each engine as a model of that name. The caller closes the engines.

    With `loopback` and no key, it answers only under a loopback host name. `replica` labels its metrics.
    """
    from msr_server._app import build_app

    return build_app(engines, api_key=api_key, max_pending=max_pending, loopback=loopback, replica=replica)


@msr.hookimpl
def msr_commands() -> dict[str, Callable[[list[str]], int]]:
    return {"serve": _serve}
