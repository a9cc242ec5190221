"""The application: every route, and how errors leave it."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection

import msr_framework as msr
from msr_server._admission import Admission, Ticket
from msr_server._chat import answer_chat
from msr_server._chat_schema import ChatBody
from msr_server._errors import ApiError, our_fault, quoted
from msr_server._extensions import Extensions
from msr_server._guard import Guard, KeyCheck
from msr_server._health import find_faults
from msr_server._json import off_the_loop
from msr_server._metrics import Metrics
from msr_server._models import CHAT, RESPONSES, SPEECH, TRANSCRIPTIONS, TRANSLATIONS, Model, Models
from msr_server._origins import read_origins
from msr_server._responses import answer_responses
from msr_server._responses_schema import ResponsesBody
from msr_server._schema import SpeechBody
from msr_server._shutdown import Shutdown
from msr_server._speech import answer_speech
from msr_server._transcription import answer_transcription, read_form

B = TypeVar("B", ChatBody, ResponsesBody, SpeechBody)

_PAGE = Path(__file__).with_name("page")
_PAGE_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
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
    options: Mapping[str, Any],
    extensions: Extensions,
) -> FastAPI:
    errors = [ApiError, msr.Refused, HTTPException, ClientDisconnect, Exception]
    app = FastAPI(
        # The generated docs pages load scripts from other hosts.
        openapi_url=None,
        # FastAPI would otherwise report requests to any OpenTelemetry exporter in the process.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys(errors, _explain),
    )
    origins = read_origins(allow_origins, keyless=api_key is None)
    metrics = Metrics(engines, replica)
    models = Models(engines, metrics, max_pending, aliases)
    metrics.watch(admission := Admission(request_memory, models.at_usual_work))
    app.state.shutdown = shutdown = Shutdown()
    app.add_middleware(
        Guard,
        keyless=api_key is None,
        loopback=loopback,
        origins=origins,
        admission=admission,
        shutdown=shutdown,
    )
    key_check = [] if api_key is None else [Depends(KeyCheck(api_key))]
    app.include_router(_openai_routes(models), dependencies=key_check)
    app.include_router(_operator_routes(engines, metrics, stuck_after, key_check))
    for file in _PAGE.iterdir():
        app.add_route("/" if file.suffix == ".html" else f"/page/{file.name}", _page_file(file))
    # Last, so that none can take the place of the server's own.
    for router in extensions.routers(models, options, shutdown):
        app.include_router(router, dependencies=key_check)
    return app


def _openai_routes(models: Models) -> APIRouter:
    router = APIRouter()

    async def answer(
        request: Request, route: str, kind: type[B], begin: Callable[[Model, Ticket, B], Response]
    ) -> Response:
        # Not `request.body()`, which would keep the bytes for as long as the answer takes.
        data = b"".join([piece async for piece in request.stream()])

        def read() -> Response:
            body = kind.from_json(data)
            return begin(models.serving(route, body.model), Ticket.of(request.scope), body)

        return await off_the_loop(len(data), read)

    @router.post(CHAT)
    async def chat(request: Request) -> Response:
        return await answer(request, CHAT, ChatBody, answer_chat)

    @router.post(RESPONSES)
    async def responses(request: Request) -> Response:
        return await answer(request, RESPONSES, ResponsesBody, answer_responses)

    @router.post(SPEECH)
    async def speech(request: Request) -> Response:
        return await answer(request, SPEECH, SpeechBody, answer_speech)

    async def hear(request: Request, route: str, task: str | None) -> Response:
        form, file = await read_form(request, ticket := Ticket.of(request.scope))
        return answer_transcription(models.serving(route, form.model), ticket, form, file, task)

    @router.post(TRANSCRIPTIONS)
    async def transcription(request: Request) -> Response:
        return await hear(request, TRANSCRIPTIONS, None)

    @router.post(TRANSLATIONS)
    async def translation(request: Request) -> Response:
        return await hear(request, TRANSLATIONS, "translate")

    @router.get("/v1/models")
    async def all_models() -> Response:
        return JSONResponse({"object": "list", "data": [model.describe() for model in models.all.values()]})

    @router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        return JSONResponse(models.named(name).describe())

    return router


def _operator_routes(
    engines: Mapping[str, msr.Engine], metrics: Metrics, stuck_after: float, key_check: list[Any]
) -> APIRouter:
    router = APIRouter()

    @router.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if errors := find_faults(engines, stuck_after=stuck_after):
            return JSONResponse({"status": "failed", "errors": errors}, 503)
        return JSONResponse({"status": "ok"})

    @router.get("/metrics", dependencies=key_check)
    async def scrape() -> Response:
        return Response(generate_latest(metrics), media_type="text/plain; version=0.0.4; charset=utf-8")

    return router


def _page_file(file: Path) -> Callable[[Request], Awaitable[Response]]:
    content = file.read_bytes()

    async def send(_: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=_PAGE_TYPES[file.suffix])

    return send


async def _explain(request: HTTPConnection, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.bare().response()
        case msr.Refused():
            status = 429 if error.retryable else 404 if error.code == "model_not_found" else 400
            headers = {"Retry-After": "1"} if error.retryable else None
            return ApiError(str(error), status=status, code=error.code, headers=headers).response()
        case HTTPException():
            text = f"{request.scope.get('method', 'GET')} {quoted(request.scope['path'])}: {error.detail}"
            return ApiError(text, status=error.status_code, headers=error.headers).response()
        case ClientDisconnect():
            return ApiError("the client left before its request was whole").response()
    return our_fault().response()
