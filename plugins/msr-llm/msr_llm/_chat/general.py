"""Tools for a model whose template has none: they, their calls and their results go into plain messages."""

import json
from collections.abc import Sequence
from typing import Any

from msr_llm._chat.formats import GENERAL
from msr_llm._chat.tools import Tool
from msr_llm._messages import Turn

_ASSISTANT = "You are a helpful assistant."
_OFFER = """Answer general questions yourself, in plain words.

You also have these tools:
{tools}

Only if the user asks for what a tool does, reply with a call in this format:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]</tool_call>

The first two questions below are made-up examples. Never mention them."""
_RESULT = "<tool_response>{content}</tool_response>"
# A model that may make no call would copy the tags, and its reply would end there.
_PLAIN_CALL = "I will use {name} with {arguments}."
_PLAIN_RESULT = "The result is: {content}"
# Told only in words, a small model calls a tool for every question, and calls it again after its result.
_EXAMPLES = (
    ("user", "What is 6 times 7, and what is a prime number?"),
    ("assistant", "6 times 7 is 42. A prime number is a number above 1 that only 1 and itself divide."),
    ("user", "Is my front door locked?"),
    ("assistant", '<tool_call>[{"name": "door_state", "arguments": {"door": "front"}}]</tool_call>'),
    ("user", _RESULT.format(content='{"locked": true, "since": "9:15"}')),
    ("assistant", "Yes, your front door has been locked since 9:15."),
)


def as_plain_messages(turns: Sequence[Turn], tools: Sequence[Tool], has_system_role: bool) -> list[Turn]:
    plain: list[Turn] = []
    for turn, earlier in zip(turns, [None, *turns], strict=False):
        role, content = turn["role"], turn["content"]
        if "tool_calls" in turn:
            content = _joined(content, (GENERAL.write if tools else _in_words)(turn["tool_calls"]))
        if role == "tool":
            role, content = "user", (_RESULT if tools else _PLAIN_RESULT).format(**turn)
        # Many templates insist that the user and the assistant take turns.
        if role == "user" and earlier is not None and earlier["role"] == "tool":
            content = _joined(plain.pop()["content"], content)
        plain.append({"role": role, "content": content})
    return _with_offer(plain, tools, has_system_role) if tools else plain


def _in_words(calls: Sequence[dict[str, Any]]) -> str:
    return " ".join(
        _PLAIN_CALL.format(name=it["name"], arguments=json.dumps(it["arguments"], ensure_ascii=False))
        for it in (call["function"] for call in calls)
    )


def _with_offer(turns: list[Turn], tools: Sequence[Tool], has_system_role: bool) -> list[Turn]:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    offer = _OFFER.format(tools=listed)
    examples: list[Turn] = [{"role": role, "content": content} for role, content in _EXAMPLES]
    if turns[0]["role"] == "system":
        return [{"role": "system", "content": _joined(turns[0]["content"], offer)}, *examples, *turns[1:]]
    if has_system_role:
        return [{"role": "system", "content": f"{_ASSISTANT} {offer}"}, *examples, *turns]
    examples[0]["content"] = _joined(offer, examples[0]["content"])
    return [*examples, *turns]


def _joined(first: str, second: str | list[str | None]) -> str | list[str | None]:
    if isinstance(second, str):
        return "\n\n".join(filter(None, (first, second)))
    return [first + "\n\n", *second]
