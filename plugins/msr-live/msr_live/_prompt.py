"""From a talk's messages to the payload that asks for a reply."""

from collections.abc import Sequence
from typing import Any

import msr_framework as msr
from msr_live._history import call_rounds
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
    calls = {
        m.tool_call.id: (m.tool_call, run[0]) for run in call_rounds(messages) for m in run if m.tool_call
    }
    chat: list[dict[str, Any]] = []
    # The turn that holds the latest calls, and the first message of their round.
    caller: dict[str, Any] = {}
    round_of_caller = None
    for message in messages:
        if message.tool_call_id is not None:
            if message.tool_call_id in calls:
                call, first = calls.pop(message.tool_call_id)
                if first is not round_of_caller or chat[-1]["role"] != "tool":
                    caller, round_of_caller = _add_caller(chat, first.reasoning), first
                caller["tool_calls"].append(_as_sent(call))
                chat.append({"role": "tool", "tool_call_id": call.id, "content": message.text})
        elif not message.text.strip():
            continue
        elif chat and chat[-1]["role"] == message.role:
            chat[-1]["content"] += "\n" + message.text
        else:
            chat.append({"role": message.role, "content": message.text})
    return chat


def _add_caller(chat: list[dict[str, Any]], reasoning: str) -> dict[str, Any]:
    if not chat or chat[-1]["role"] != "assistant":
        chat.append({"role": "assistant", "content": None})
    chat[-1] |= {"tool_calls": []} | ({"reasoning_content": reasoning} if reasoning else {})
    return chat[-1]


def _as_sent(call: ToolCall) -> dict[str, Any]:
    sent = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return sent | ({"extra_content": call.extra_content} if call.extra_content else {})
