"""Checks a request's OpenAI-style messages, and gives them in the form that chat templates read."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import msr_framework as msr

TEXT_ROLES = ("system", "developer", "user", "assistant")
#: A message's `name` cannot make an answer wrong, and templates drop the reasoning of earlier turns.
_UNUSED = ("name", "reasoning", "reasoning_content")

Message = dict[str, str]
#: A message whose content is a string, or a list of strings with None for each image.
Turn = dict[str, Any]


def too_long(what: str, max_seq: int) -> msr.Refused:
    text = f"{what}, which leaves no room to reply in max_seq ({max_seq})"
    return msr.Refused(text, code="context_length_exceeded")


def read_messages(messages: Sequence[Any] | None, max_seq: int) -> list[Message]:
    """OpenAI-style messages with each content as one string. Raises ValueError for what is not text."""
    return read_turns(messages, max_seq, text_only=True)


def read_turns(messages: Sequence[Any] | None, max_seq: int, *, text_only: bool = False) -> list[Turn]:
    """The same, with tool calls, their results and the places of images."""
    if messages and len(messages) > max_seq:
        raise too_long(f"there are {len(messages)} messages", max_seq)
    turns: list[Turn] = []
    called: dict[str, str] = {}
    for index, message in enumerate(messages or ()):
        turn = _read_turn(message, f"messages[{index}]", text_only)
        called |= {call["id"]: call["function"]["name"] for call in turn.get("tool_calls", ())}
        if turn["role"] == "tool":
            if (call_id := message.get("tool_call_id")) not in list(called):
                raise ValueError(
                    f"messages[{index}] has the role 'tool', but no earlier message has a call whose id is "
                    f"its tool_call_id, {reprlib.repr(call_id)}"
                )
            turn |= {"tool_call_id": call_id, "name": called[call_id]}
        turns.append(turn)
    return turns


def images_in(turn: Turn) -> int:
    return 0 if isinstance(turn["content"], str) else turn["content"].count(None)


def _read_turn(message: object, where: str, text_only: bool) -> Turn:
    if not isinstance(message, Mapping):
        raise ValueError(f"{where} must be a mapping with a role and content, not {type(message).__name__}")
    role, content = message.get("role"), message.get("content")
    roles = TEXT_ROLES if text_only else (*TEXT_ROLES, "tool")
    if role not in roles:
        raise ValueError(f"{where} has the role {reprlib.repr(role)}; the choices are {', '.join(roles)}")
    keys = ["role", "content"]
    if not text_only and role in ("assistant", "tool"):
        keys.append("tool_calls" if role == "assistant" else "tool_call_id")
    # Clients send back whole replies, whose unused fields are null or empty.
    if extra := [key for key, value in message.items() if key not in (*keys, *_UNUSED) and value]:
        raise ValueError(f"{where} has {reprlib.repr(extra[0])}; here the keys are {', '.join(keys)}")
    turn: Turn = {"role": "system" if role == "developer" else role}
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise ValueError(f"{where}.tool_calls must be a list, not {type(calls).__name__}")
        turn["tool_calls"] = [_read_call(call, f"{where}.tool_calls[{n}]") for n, call in enumerate(calls)]
        content = content or ""
    return turn | {"content": _read_content(content, f"{where}.content", role == "user" and not text_only)}


def _read_content(content: object, where: str, takes_images: bool) -> str | list[str | None]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise ValueError(f"{where} must be a string or a list of text parts, not {type(content).__name__}")
    runs: list[list[str] | None] = []
    for index, part in enumerate(content):
        if takes_images and part == {"type": "image"}:
            runs.append(None)
        elif runs and (run := runs[-1]) is not None:
            run.append(_read_text(part, f"{where}[{index}]", takes_images))
        else:
            runs.append([_read_text(part, f"{where}[{index}]", takes_images)])
    parts = [None if run is None else "\n".join(run) for run in runs]
    return parts if None in parts else "".join(filter(None, parts))


def _read_text(part: object, where: str, takes_images: bool) -> str:
    if isinstance(part, Mapping) and part.get("type") != "text":
        hint = ', and {"type": "image"} alone for the next of the field images' if takes_images else ""
        raise ValueError(f"{where} has the type {reprlib.repr(part.get('type'))}; 'text' is supported{hint}")
    if not isinstance(part, Mapping) or not isinstance(text := part.get("text"), str):
        raise ValueError(f'{where} must look like {{"type": "text", "text": "..."}}')
    return text


def _read_call(call: object, where: str) -> dict[str, Any]:
    match call:
        case {"id": str(call_id), "function": {"name": str(name), "arguments": str() | Mapping() as given}}:
            try:
                arguments = json.loads(given or "{}") if isinstance(given, str) else dict(given)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{where}.function.arguments is not JSON: {error}") from None
            return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    raise ValueError(
        f'{where} must look like {{"id": ..., "function": {{"name": ..., "arguments": "{{}}"}}}}'
    )
