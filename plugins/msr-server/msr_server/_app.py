"""The application: what a request passes on its way to a route, and the routes that need no key."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection

import msr_framework as msr
from msr_server._errors import ApiError, as_api_error, quoted
from msr_server._extensions import Extensions
from msr_server._loading import check_otlp
from msr_server._requests.admission import Admission
from msr_server._requests.body import Body
from msr_server._requests.guard import Guard, KeyCheck
from msr_server._requests.models import Models
from msr_server._requests.origins import read_origins
from msr_server._routes import OWN
from msr_server._shutdown import Shutdown
from msr_server._watching.health import find_faults, find_losses
from msr_server._watching.metrics import Metrics
from msr_server._watching.record import Record, Recorder

_PAGE = Path(__file__).with_name("page")
_PAGE_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; "
    "media-src 'self' data: blob:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def build_app(
    engines: Mapping[str, msr.Engine],
    *,
    api_key: str | None,
    max_pending: int,
    request_memory: int,
    stuck_after: float,
    loopback: bool,
    replica: str | None,
    aliases: Mapping[str, str],
    allow_origins: Iterable[str],
    otlp: str | None,
    options: Mapping[str, Any],
    extensions: Extensions,
) -> FastAPI:
    errors = [
        ApiError,
        msr.Refused,
        msr.RequestFailed,
        HTTPException,
        RequestValidationError,
        ClientDisconnect,
    ]
    app = FastAPI(
        # The generated docs pages load scripts from other hosts.
        openapi_url=None,
        # FastAPI would otherwise report requests to any OpenTelemetry exporter in the process.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys(errors, _explain),
    )
    origins = read_origins(allow_origins, keyless=api_key is None)
    app.state.metrics = metrics = Metrics(replica)
    app.state.models = models = Models(engines, metrics, max_pending, aliases, stuck_after)
    app.state.shutdown = shutdown = Shutdown()
    admission = Admission(request_memory, models.at_usual_work)
    metrics.watch_rooms(admission.gauges())
    app.add_middleware(
        Guard,
        keyless=api_key is None,
        loopback=loopback,
        origins=origins,
        admission=admission,
        models=models,
        shutdown=shutdown,
    )
    app.add_middleware(Recorder, trace=None if otlp is None else _spans(otlp, replica))
    key_check = [] if api_key is None else [Depends(KeyCheck(api_key))]

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        current = {name: model.engine for name, model in models.all.items()}
        if faults := find_faults(current, stuck_after=stuck_after):
            return JSONResponse({"status": "failed", "errors": faults}, 503)
        if losses := find_losses(current):
            return JSONResponse({"status": "degraded", "errors": losses})
        return JSONResponse({"status": "ok"})

    @app.get("/metrics", dependencies=key_check)
    async def scrape() -> Response:
        return Response(generate_latest(metrics), media_type="text/plain; version=0.0.4; charset=utf-8")

    own, added = extensions.routers([kind() for kind in OWN], models, options, shutdown)
    app.include_router(own, dependencies=key_check)
    for file in _PAGE.iterdir():
        app.add_route("/" if file.suffix == ".html" else f"/page/{file.name}", _page_file(file))
    # Last, so that none can take the place of the server's own.
    for router in added:
        app.include_router(router, dependencies=key_check)
    return app


def _spans(url: str, replica: str | None) -> Callable[[Record], str]:
    check_otlp(url)
    from msr_server._watching.spans import Spans

    return Spans(url, replica)


def _page_file(file: Path) -> Callable[[Request], Awaitable[Response]]:
    content = file.read_bytes()

    async def send(_: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=_PAGE_TYPES[file.suffix])

    return send


async def _explain(request: HTTPConnection, error: Exception) -> Response:
    match error:
        case HTTPException():
            text = f"{request.scope.get('method', 'GET')} {quoted(request.scope['path'])}: {error.detail}"
            return ApiError(text, status=error.status_code, headers=error.headers).response()
        case RequestValidationError():
            # FastAPI's paths begin with the part of the request, such as `query`.
            problem = error.errors()[0]
            return Body.explain(problem | {"loc": problem["loc"][1:] or problem["loc"]}).response()
        case ClientDisconnect():
            Record.of(request.scope).left = True
            return ApiError("the client left before its request was whole").response()
    return as_api_error(error).response()
