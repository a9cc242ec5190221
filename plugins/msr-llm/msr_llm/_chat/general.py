"""Tools for a model whose template has none: they, their calls and their results go into plain messages."""

import json
from collections.abc import Sequence

from msr_llm._chat.formats import GENERAL
from msr_llm._chat.messages import Turn
from msr_llm._chat.tools import Tool

_OFFER = """You have access to the following tools:
<tools>{tools}</tools>

When a tool is needed, reply with the call alone, in this format:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]</tool_call>
When none is needed, answer in plain words."""
_RESULT = "<tool_response>{content}</tool_response>"
_AFTER_RESULTS = ""


def as_plain_messages(turns: Sequence[Turn], tools: Sequence[Tool], has_system_role: bool) -> list[Turn]:
    plain: list[Turn] = []
    for turn, earlier in zip(turns, [None, *turns], strict=False):
        role, content = turn["role"], turn["content"]
        if "tool_calls" in turn:
            content = _joined(content, GENERAL.write(turn["tool_calls"]))
        if role == "tool":
            role, content = "user", _RESULT.format(**turn)
        # Many templates insist that the user and the assistant take turns.
        if role == "user" and earlier is not None and earlier["role"] == "tool":
            content = _joined(plain.pop()["content"], content)
        plain.append({"role": role, "content": content})
    if turns[-1]["role"] == "tool":
        plain[-1]["content"] = _joined(plain[-1]["content"], _AFTER_RESULTS)
    if tools:
        offer = _OFFER.format(tools=json.dumps(tools, ensure_ascii=False))
        if plain[0]["role"] == "system":
            plain[0]["content"] = _joined(plain[0]["content"], offer)
        elif has_system_role:
            plain.insert(0, {"role": "system", "content": offer})
        else:
            plain[0]["content"] = _joined(offer, plain[0]["content"])
    return plain


def _joined(first: str, second: str | list[str | None]) -> str | list[str | None]:
    if isinstance(second, str):
        return "\n\n".join(filter(None, (first, second)))
    return [first + "\n\n", *second]
