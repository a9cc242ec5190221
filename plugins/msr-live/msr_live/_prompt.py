"""From a talk's messages to the payload that asks for a reply."""

from collections.abc import Sequence
from typing import Any

import msr_framework as msr
from msr_live._messages import Message, ToolCall
from msr_live._settings import Settings


def reply_payload(engine: msr.Engine, messages: Sequence[Message], settings: Settings) -> dict[str, Any]:
    chat = _chat([Message("system", settings.instructions), *messages])
    fields = {"tools": list(settings.tools), "sampling": settings.sampling}
    if settings.speak:
        fields["speech"] = settings.speech
    payload: dict[str, Any] = {f"request:{name}": value for name, value in fields.items() if value}
    # A guard, a router or a search looks for the question in `prompt`.
    if chat and chat[-1]["role"] == "user" and "prompt" in engine.fields:
        payload["request:prompt"] = chat.pop()["content"]
    return payload | {"request:messages": chat}


def _chat(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """In the form that strict templates and endpoints want: roles take turns, and a result follows its call.

    A call with no result yet is left out, and so is a message with no words.
    """
    calls = {message.tool_call.id: message.tool_call for message in messages if message.tool_call}
    chat: list[dict[str, Any]] = []
    for message in messages:
        if message.tool_call_id is not None:
            if call := calls.pop(message.tool_call_id, None):
                _add_result(chat, call, message.text)
        elif not message.text.strip():
            continue
        elif chat and chat[-1]["role"] == message.role:
            chat[-1]["content"] += "\n" + message.text
        else:
            chat.append({"role": message.role, "content": message.text})
    return chat


def _add_result(chat: list[dict[str, Any]], call: ToolCall, result: str) -> None:
    caller = next((turn for turn in reversed(chat) if turn["role"] != "tool"), None)
    if caller is None or caller["role"] != "assistant":
        chat.append(caller := {"role": "assistant", "content": None})
    function = {"name": call.name, "arguments": call.arguments}
    caller.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    chat.append({"role": "tool", "tool_call_id": call.id, "content": result})
