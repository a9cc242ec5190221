"""What is noted of each request: its id, and a line in the log when it has ended. Never its content."""

import contextvars
import logging
import re
import time
import uuid
from collections.abc import Callable

import attrs
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import msr_framework as msr
from msr_server._watching.logs import log_fields

ID_HEADER = "x-request-id"
_IN_SCOPE = "msr.record"
#: A client's own id goes into a header and the log.
_ID = re.compile(r"[!-~]{1,200}")
_STARTS = ("http.response.start", "websocket.accept", "websocket.http.response.start")

_log = logging.getLogger("msr_server.requests")
_current = contextvars.ContextVar["Record"]("record")


def note_model(name: str) -> None:
    """The model of the request or socket that is being served, if there is one."""
    if (record := _current.get(None)) is not None:
        record.model = name


@attrs.define
class StageRecord:
    """A stage's part in all that one request has run. `start` and `end` are by the wall clock."""

    start: float
    end: float
    wait: float = 0.0
    work: float = 0.0
    held: float = 0.0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    failed: bool = False


class Record:
    """It ends with the last of its answer and its runs, so the tokens of one that was cancelled count too."""

    def __init__(self, scope: Scope, on_end: Callable[["Record"], None]) -> None:
        scope[_IN_SCOPE] = self
        self.headers = Headers(scope=scope)
        given = self.headers.get(ID_HEADER, "")
        self.id = given if _ID.fullmatch(given) else uuid.uuid4().hex
        self.method: str = scope.get("method", "GET")
        self.path: str = scope["path"][:200]
        #: The pattern of the route that took it, if one did.
        self.route: str | None = None
        self.model: str | None = None
        self.status: int | None = None
        #: The status of an error that came when the answer had begun.
        self.late_status: int | None = None
        #: Whether the whole answer was sent; and whether the client is known to have left before that.
        self.answered = self.left = False
        self.start, self.seconds = time.time(), 0.0
        self.stages: dict[str, StageRecord] = {}
        self._keepers, self._on_end = 1, on_end

    @staticmethod
    def of(scope: Scope) -> "Record":
        record: Record = scope[_IN_SCOPE]
        return record

    @property
    def outcome(self) -> str:
        status = 0 if self.left else self.late_status or self.status or 0
        if status >= 400:
            return "failed" if status >= 500 else "full" if status == 429 else "refused"
        return "completed" if self.answered and not self.left else "cancelled"

    def add(self, response: msr.Response, submitted: float) -> None:
        for stage_id, times in response.timings.stages.items():
            start, end = submitted + times.start, submitted + times.end
            stage = self.stages.setdefault(stage_id, StageRecord(start, end))
            stage.start, stage.end = min(stage.start, start), max(stage.end, end)
            stage.wait += times.wait
            stage.work += times.work
            stage.held += times.held
            stage.failed |= stage_id == response.failed_stage
            if (usage := response.usage.get(stage_id)) is not None:
                stage.prompt_tokens += usage.prompt_tokens
                stage.completion_tokens += usage.completion_tokens

    def keep(self) -> None:
        self._keepers += 1

    def let_go(self) -> None:
        self._keepers -= 1
        if not self._keepers:
            self._on_end(self)


class Recorder:
    """The outermost middleware. `trace` makes a record's spans, and gives their trace's id."""

    def __init__(self, app: ASGIApp, trace: Callable[[Record], str] | None) -> None:
        self._app, self._trace = app, trace

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        record, began = Record(scope, self._ended), time.perf_counter()

        async def send_on(message: Message) -> None:
            if message["type"] in _STARTS:
                record.status = message.get("status", 101)
                record.answered = record.status == 101
                headers = [*(message.get("headers") or ()), (ID_HEADER.encode(), record.id.encode())]
                message = {**message, "headers": headers}
            elif message["type"] == "http.response.body":
                record.answered = not message.get("more_body")
            await send(message)

        token = _current.set(record)
        try:
            await self._app(scope, receive, send_on)
        except Exception:
            record.late_status = 500
            raise
        finally:
            _current.reset(token)
            record.seconds = time.perf_counter() - began
            record.route = getattr(scope.get("route"), "path_format", None)
            record.let_go()

    def _ended(self, record: Record) -> None:
        # Probes, scrapes and the page's files would drown the rest.
        is_routine = record.status == 200 and record.method != "POST" and not record.path.startswith("/v1/")
        trace = {"trace_id": self._trace(record)} if self._trace and not is_routine else {}
        if _log.isEnabledFor(level := logging.DEBUG if is_routine else logging.INFO):
            fields = {
                "id": record.id,
                "method": record.method,
                "route": record.route or record.path,
                "status": record.status,
                "model": record.model,
                "outcome": record.outcome,
                "seconds": round(record.seconds, 4),
                "prompt_tokens": sum(stage.prompt_tokens for stage in record.stages.values()),
                "completion_tokens": sum(stage.completion_tokens for stage in record.stages.values()),
            }
            log_fields(_log, level, "request", fields | trace)
