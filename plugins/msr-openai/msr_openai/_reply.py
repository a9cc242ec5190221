"""A chat completion's events as chunks and diagnostics."""

import json
import uuid
from collections.abc import Mapping
from typing import Any

import attrs

from msr_openai._server import BadAnswer, member
from msr_openai._stage import Chunk
from msr_openai._thinking import Inline, Separate

#: Any other finish reason, such as content_filter or abort, means that the reply is not whole.
_ENDINGS = ("stop", "length", "tool_calls", "eos", "eos_token", "stop_sequence")


@attrs.define
class _ToolCall:
    index: int
    id: str
    name: str = ""
    arguments: list[str] = attrs.Factory(list)


class Reply:
    def __init__(self, body: Mapping[str, Any], *, separate: bool) -> None:
        self._thinking = Separate() if separate else Inline()
        # A <think> section would make the text something other than the JSON that was asked for.
        self._keeps_thoughts = separate or "response_format" not in body
        self._must_call = body.get("tool_choice", "auto") not in ("auto", "none")
        self._calls: list[_ToolCall] = []
        self._refusal = self._finish_reason = ""
        self._stop_reason: str | None = None
        self._usage: dict[str, int] = {}
        self._parts = 0

    def add(self, event: object) -> list[Chunk]:
        if usage := member(event, "usage", dict):
            self._usage = {key: member(usage, key, int) for key in ("prompt_tokens", "completion_tokens")}
        choice: object = next(iter(member(event, "choices", list)), {})
        self._finish_reason = member(choice, "finish_reason", str) or self._finish_reason
        delta = member(choice, "delta", dict) or member(choice, "message", dict)
        text, calls = member(delta, "content", str), member(delta, "tool_calls", list)
        thought = member(delta, "reasoning_content", str) or member(delta, "reasoning", str)
        self._refusal += member(delta, "refusal", str)
        self._parts += bool(text or thought or calls)
        for call in calls:
            self._add_to_calls(call)
        return self._thinking.add(thought if self._keeps_thoughts else "", text)

    def end(self) -> list[Chunk]:
        if not self._finish_reason:
            raise BadAnswer("ended its answer before the reply was complete: it gave no finish_reason")
        if self._refusal:
            raise BadAnswer(f"declined to answer: {self._refusal}")
        if self._finish_reason not in _ENDINGS:
            raise BadAnswer(f"cut the reply short, with the finish_reason '{self._finish_reason}'")
        cut = self._finish_reason == "length"
        calls = [call for call in (_finished(call, cut) for call in self._calls) if call]
        if self._must_call and not calls and not cut:
            raise BadAnswer("called no tool, though tool_choice demands a call")
        self._stop_reason = "length" if cut else "tool_calls" if calls else "stop"
        return self._thinking.end() + ([("tool_calls", calls)] if calls else [])

    def report(self) -> dict[str, Any]:
        # Readers of the diagnostics need numbers, also from a reply that ended before the server's count.
        estimate = {"prompt_tokens": 0, "completion_tokens": self._parts, "tokens_estimated": True}
        return {**(self._usage or estimate), "stop_reason": self._stop_reason}

    def _add_to_calls(self, delta: object) -> None:
        index, its_id = member(delta, "index", int), member(delta, "id", str)
        function = member(delta, "function", dict)
        name = member(function, "name", str)
        call = next((call for call in reversed(self._calls) if call.index == index), None)
        # Some servers give every call the index 0, or none. A new call then shows by its name and its own id.
        if call is None or (name and call.name and its_id and its_id != call.id):
            self._calls.append(call := _ToolCall(index, its_id))
        call.name = call.name or name
        call.arguments.append(member(function, "arguments", str))


def _finished(call: _ToolCall, cut: bool) -> dict[str, Any] | None:
    """None for a call that the token limit cut off."""
    arguments = "".join(call.arguments) or ("" if cut else "{}")
    try:
        is_whole = bool(call.name) and isinstance(json.loads(arguments), dict)
    except ValueError:
        is_whole = False
    if is_whole:
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id or f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
    if cut:
        return None
    raise BadAnswer(
        f"sent a tool call that lacks a name or a JSON object of arguments: {call.name}({arguments})"
    )
