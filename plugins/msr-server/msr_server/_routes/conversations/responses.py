"""/v1/responses. A whole answer is the last event's response, so both forms come from the same events."""

import contextlib
import itertools
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import msr_framework as msr
import msr_server
from msr_server._routes.conversations.reply import (
    check_continuation,
    check_length,
    offer,
    reply_options,
    reply_terminals,
)
from msr_server._routes.conversations.responses_output import Event, Output
from msr_server._routes.conversations.responses_schema import ResponsesBody
from msr_server._routes.conversations.turns import conversation_fields
from msr_server.routing import EVENTS, JSON, Answer, ApiError, Exchange, Pieces, Run, dumps, event

_RESPONSES = "/v1/responses"


class Responses(msr_server.Extension):
    def add_routes(self, server: msr_server.Server) -> None:
        offer(server, _RESPONSES, ("messages", "prompt", "image", "images"))
        server.post(_RESPONSES, ResponsesBody)(_answer)


def _answer(exchange: Exchange, body: ResponsesBody) -> Answer:
    response = _Response(exchange, body)
    if body.stream:
        return Answer(response.stream(), EVENTS, streamed=True, report=response.failure)
    return Answer(response.whole(), JSON, streamed=False)


class _Response:
    def __init__(self, exchange: Exchange, body: ResponsesBody) -> None:
        model = exchange.model
        self._exchange, self._body, self._turns = exchange, body, body.turns()
        check_continuation(body, self._turns)
        own = {
            "max_output_tokens": body.max_output_tokens,
            "text.format": body.text.format.json_schema_asked(),
            "reasoning_effort": body.reasoning.effort,
        }
        self._options = reply_options(model, body, body.tools, body.choice(), own)
        check_length(self._turns, self._options, "input")
        self._output = Output()
        self._numbers = itertools.count()
        self._head = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            **_settings(body),
        }

    async def whole(self) -> Pieces:
        async for events in self._events():
            last = events
        yield dumps(last[-1]["response"])

    async def stream(self) -> Pieces:
        async with contextlib.aclosing(self._events()) as batches:
            async for events in batches:
                yield self._encode(events)

    async def _events(self) -> AsyncGenerator[list[Event], None]:
        exchange, outputs = self._exchange, self._body.msr_outputs
        fields = await conversation_fields(exchange, self._turns, "input") | self._options
        terminals, calls = reply_terminals(exchange.model, self._options), []
        async with exchange.run(fields, terminals, outputs=outputs, prompt_param="input") as run:
            begun = self._snapshot("in_progress", **({"msr": run.route()} if self._body.msr_details else {}))
            yield [{"type": f"response.{step}", "response": begun} for step in ("created", "in_progress")]
            async for chunks in run:
                events: list[Event] = []
                for terminal, chunk in chunks:
                    if terminal == "tool_calls":
                        calls += chunk
                    else:
                        events += self._output.write(terminal, chunk)
                yield events
        yield list(self._ending(run, calls, await run.extras(self._body.msr_details)))

    def _ending(self, run: Run, calls: list[dict[str, Any]], extras: dict[str, Any]) -> Iterator[Event]:
        usage = run.response.usage_of("text")
        reason = usage.stop_reason if usage else None
        status = "incomplete" if reason in ("length", "loop") else "completed"
        yield from self._output.finish(calls, status)
        end: dict[str, Any] = {"usage": _usage(usage) if usage else None}
        if status == "incomplete":
            end["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            end["completed_at"] = int(time.time())
        if reason == "loop":
            end["stop_reason"] = "loop"
        yield {"type": f"response.{status}", "response": self._snapshot(status, **end, **extras)}

    def failure(self, error: ApiError) -> bytes:
        # The specification has the cause at the top of the event, and the `openai` client raises for `error`.
        cause = {"code": error.code, "message": str(error), "param": error.param, **error.body()}
        summary = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        events = [
            *self._output.close("incomplete"),
            {"type": "error", **cause},
            {"type": "response.failed", "response": self._snapshot("failed", error=summary)},
        ]
        return self._encode(events)

    def _snapshot(self, status: str, **values: Any) -> dict[str, Any]:
        unset = {"error": None, "incomplete_details": None, "usage": None}
        return {**self._head, "status": status, "output": list(self._output.items), **unset, **values}

    def _encode(self, events: list[Event]) -> bytes:
        return b"".join(
            b"event: %b\n%b"
            % (data["type"].encode(), event({**data, "sequence_number": next(self._numbers)}))
            for data in events
        )


def _settings(body: ResponsesBody) -> dict[str, Any]:
    """What a response repeats of its request."""
    plain = {"instructions", "max_output_tokens", "metadata", "temperature", "top_p", "tools"}
    return {
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        **body.model_dump(include=plain),
        **body.model_dump(
            include={"tool_choice", "parallel_tool_calls", "text"}, by_alias=True, exclude_none=True
        ),
        "previous_response_id": None,
        "store": False,
        "truncation": "disabled",
    }


def _usage(usage: msr.Usage) -> dict[str, Any]:
    read, written = usage.prompt_tokens, usage.completion_tokens
    return {
        "input_tokens": read,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens or 0, "cache_write_tokens": 0},
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
        "total_tokens": read + written,
    }
