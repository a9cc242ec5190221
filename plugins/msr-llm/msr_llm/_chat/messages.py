"""Checks a request's OpenAI-style messages, and gives them in the form that chat templates read."""

import itertools
import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import msr_framework as msr

#: Each role's keys, beside the role itself and a `name`, which cannot make an answer wrong.
_KEYS = {
    "system": ("content",),
    "developer": ("content",),
    "user": ("content",),
    "assistant": ("content", "tool_calls", "reasoning_content", "reasoning"),
    "tool": ("content", "tool_call_id"),
}

Message = dict[str, str]
#: A string, or a list of strings with None for each image.
Content = str | list[str | None]
#: A message whose content is a `Content`.
Turn = dict[str, Any]


def too_long(what: str, max_seq: int) -> msr.Refused:
    text = f"{what}, which leaves no room to reply in max_seq ({max_seq})"
    return msr.Refused(text, code="context_length_exceeded")


def read_turns(messages: Sequence[Any] | None, max_seq: int, *, text_only: bool = False) -> list[Turn]:
    """Raises ValueError for what OpenAI would refuse, and with `text_only` for the place of an image."""
    if messages and len(messages) > max_seq:
        raise too_long(f"there are {len(messages)} messages", max_seq)
    turns: list[Turn] = []
    called: dict[str, str] = {}
    for index, message in enumerate(messages or ()):
        turn = _read_turn(message, f"messages[{index}]", text_only)
        called |= {call["id"]: call["function"]["name"] for call in turn.get("tool_calls", ())}
        if turn["role"] == "tool":
            if not isinstance(call_id := message.get("tool_call_id"), str) or call_id not in called:
                raise ValueError(
                    f"messages[{index}] has the role 'tool', but no earlier message has a call whose id is "
                    f"its tool_call_id, {reprlib.repr(call_id)}"
                )
            turn |= {"tool_call_id": call_id, "name": called[call_id]}
        turns.append(turn)
    return turns


def images_in(turn: Turn) -> int:
    return 0 if isinstance(turn["content"], str) else turn["content"].count(None)


def system_messages(turns: Sequence[Turn]) -> int:
    """How many come first."""
    return next((at for at, turn in enumerate(turns) if turn["role"] != "system"), len(turns))


def joined(*contents: Content) -> Content:
    """With an empty line between them."""
    parts: list[str | None] = []
    for content in filter(None, contents):
        parts += ["\n\n"] * bool(parts) + ([content] if isinstance(content, str) else content)
    return _content(parts, "")


def _content(parts: Sequence[str | None], between: str) -> Content:
    made: list[str | None] = []
    for are_images, run in itertools.groupby(parts, lambda part: part is None):
        own = list(run)
        made += own if are_images else [between.join(part or "" for part in own)]
    return made if None in made else "".join(filter(None, made))


def _read_turn(message: object, where: str, text_only: bool) -> Turn:
    if not isinstance(message, Mapping):
        raise ValueError(f"{where} must be a mapping with a role and content, not {type(message).__name__}")
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in _KEYS:
        raise ValueError(f"{where} has the role {reprlib.repr(role)}; the choices are {', '.join(_KEYS)}")
    keys = ("role", "name", *_KEYS[role])
    # Clients send back whole replies, whose unused fields are null or empty.
    if extra := [key for key, value in message.items() if key not in keys and value]:
        raise ValueError(f"{where} has {reprlib.repr(extra[0])}; here the keys are {', '.join(keys)}")
    turn: Turn = {"role": "system" if role == "developer" else role}
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise ValueError(f"{where}.tool_calls must be a list, not {type(calls).__name__}")
        turn["tool_calls"] = [_read_call(call, f"{where}.tool_calls[{n}]") for n, call in enumerate(calls)]
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        if not isinstance(reasoning, str):
            raise ValueError(f"{where}.reasoning_content must be a string, not {type(reasoning).__name__}")
        turn["reasoning_content"] = reasoning
    takes_images = role in ("user", "tool") and not text_only
    return turn | {"content": _read_content(content, f"{where}.content", takes_images)}


def _read_content(content: object, where: str, takes_images: bool) -> Content:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise ValueError(f"{where} must be a string or a list of text parts, not {type(content).__name__}")
    parts = [
        None
        if takes_images and part == {"type": "image"}
        else _read_text(part, f"{where}[{n}]", takes_images)
        for n, part in enumerate(content)
    ]
    return _content(parts, "\n")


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
            function = {"name": name, "arguments": _read_arguments(given)}
            return {"id": call_id, "type": "function", "function": function}
    raise ValueError(
        f'{where} must look like {{"id": ..., "function": {{"name": ..., "arguments": "{{}}"}}}}'
    )


def _read_arguments(given: str | Mapping[str, Any]) -> dict[str, Any]:
    """Templates expect an object. Another model's call may hold any text, and OpenAI takes that back."""
    try:
        value = json.loads(given or "{}") if isinstance(given, str) else dict(given)
    except (ValueError, RecursionError):
        value = given
    return value if isinstance(value, dict) else {"arguments": value}
