"""A chat completion's events as chunks and diagnostics."""

import json
import uuid
from collections.abc import Mapping
from typing import Any

import attrs

import msr_framework as msr
from msr_openai._schemas import check_fit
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
    extra_content: dict[str, Any] = attrs.Factory(dict)


class Reply:
    def __init__(self, body: Mapping[str, Any], *, separate: bool) -> None:
        self._schema: dict[str, Any] | None = None
        if wanted := body.get("response_format"):
            self._schema = wanted["json_schema"]["schema"] if "json_schema" in wanted else {"type": "object"}
        # A <think> section would make the text something other than the JSON that was asked for.
        self._thinking = Separate() if separate or wanted else Inline()
        begun = body["messages"][-1]["content"] if "continue_final_message" in body else ""
        self._text = [begun if isinstance(begun, str) else ""]
        self._functions = {tool["function"]["name"]: tool["function"] for tool in body.get("tools", ())}
        self._most_calls = None if body.get("parallel_tool_calls", True) else 1
        self._must_call = body.get("tool_choice", "auto") not in ("auto", "none")
        self._calls: list[_ToolCall] = []
        self._refusal = self._finish_reason = ""
        self._stop_reason: str | None = None
        self._usage: msr.Usage | None = None
        self._parts = self._calls_left_out = 0
        #: The name under which the server gave its reasoning, if it gave any.
        self.reasoning_field: str | None = None

    def add(self, event: object) -> list[Chunk]:
        if usage := member(event, "usage", dict):
            self._usage = _read_usage(usage)
        choice: object = next(iter(member(event, "choices", list)), {})
        self._finish_reason = member(choice, "finish_reason", str) or self._finish_reason
        delta = member(choice, "delta", dict) or member(choice, "message", dict)
        text, calls = member(delta, "content", str), member(delta, "tool_calls", list)
        field = "reasoning_content" if member(delta, "reasoning_content", str) else "reasoning"
        if thought := member(delta, field, str):
            self.reasoning_field = field
        self._refusal += member(delta, "refusal", str)
        self._parts += bool(text or thought or calls)
        for call in calls:
            self._add_to_calls(call)
        return self._noted(self._thinking.add(thought, text))

    def end(self) -> list[Chunk]:
        """It may take seconds, for a hard schema."""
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
        calls, self._calls_left_out = calls[: self._most_calls], len(calls) - len(calls[: self._most_calls])
        for call in calls:
            self._check_call(**call["function"])
        rest = self._noted(self._thinking.end())
        if self._schema is not None and not (calls or cut):
            check_fit("".join(self._text), self._schema, "a reply")
        self._stop_reason = "length" if cut else "tool_calls" if calls else "stop"
        return rest + ([("tool_calls", calls)] if calls else [])

    def report(self) -> dict[str, Any]:
        # Readers of the diagnostics need numbers, also from a reply that ended before the server's count.
        usage = msr.Usage(completion_tokens=self._parts) if self._usage is None else self._usage
        remarks = {"tokens_estimated": self._usage is None, "calls_left_out": self._calls_left_out}
        return {
            **attrs.evolve(usage, stop_reason=self._stop_reason),
            **{k: v for k, v in remarks.items() if v},
        }

    def _noted(self, chunks: list[Chunk]) -> list[Chunk]:
        self._text += [text for port, text in chunks if port == "text"]
        return chunks

    def _check_call(self, name: str, arguments: str) -> None:
        if (function := self._functions.get(name)) is None:
            raise BadAnswer(
                f"called the tool '{name}', which the request's tools and tool_choice do not allow"
            )
        if function.get("strict") and function.get("parameters"):
            check_fit(arguments, function["parameters"], f"a call of '{name}'")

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
        call.extra_content |= member(delta, "extra_content", dict)


def _read_usage(usage: dict[str, Any]) -> msr.Usage:
    def count(table: dict[str, Any], key: str) -> int | None:
        return None if table.get(key) is None else max(0, int(member(table, key, int)))

    return msr.Usage(
        prompt_tokens=count(usage, "prompt_tokens") or 0,
        completion_tokens=count(usage, "completion_tokens") or 0,
        cached_tokens=count(member(usage, "prompt_tokens_details", dict), "cached_tokens"),
        reasoning_tokens=count(member(usage, "completion_tokens_details", dict), "reasoning_tokens"),
    )


def _finished(call: _ToolCall, cut: bool) -> dict[str, Any] | None:
    """None for a call that the token limit cut off."""
    arguments = "".join(call.arguments) or ("" if cut else "{}")
    try:
        is_whole = bool(call.name) and isinstance(json.loads(arguments), dict)
    except ValueError:
        is_whole = False
    if is_whole:
        function = {"name": call.name, "arguments": arguments}
        whole = {"id": call.id or f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
        return whole | ({"extra_content": call.extra_content} if call.extra_content else {})
    if cut:
        return None
    raise BadAnswer(
        f"sent a tool call that lacks a name or a JSON object of arguments: {call.name}({arguments})"
    )
