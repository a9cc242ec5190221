"""Writes tool calls in a format, tells where they begin, and reads them."""

import json
import re
import secrets
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from msr_llm._chat.arguments import read_arguments, write_arguments
from msr_llm._chat.marks import ID, MARKER, NAME, Codes, loosely, split
from msr_llm._chat.values import Value
from msr_llm._model.replies import Arguments, CallFormat

#: Mistral's templates take no other ids than nine letters and digits.
ID_LENGTH = 9
ID_PATTERN = "[A-Za-z0-9_-]{1,40}"
#: For a template that knows no tools, or writes calls in no way that we can follow. It is SmolLM2's own.
GENERAL = CallFormat('<tool_call>[{"name": "', '", "arguments": ', '}, {"name": "', "}]</tool_call>")
_BRACE = re.compile(r'"(?:[^"\\]|\\.)*"|[{}]')


def openings(form: CallFormat) -> list[str]:
    return [form.opening, *form.other_openings]


def betweens(form: CallFormat) -> list[str]:
    return [form.between, *form.other_betweens]


def parts_of(form: CallFormat) -> list[str]:
    within = attrs.astuple(form.arguments) if form.arguments else ()
    return list(filter(None, [*openings(form), *betweens(form), form.separator, form.closing, *within]))


def marker_of(form: CallFormat) -> str | None:
    """What announces calls anywhere in a reply."""
    if form == GENERAL:
        # A small model is apt to go on with "response>", and make up the tool's result.
        return "<tool_"
    found = MARKER.match(form.opening.lstrip())
    return found[0] if found else None


def starts(form: CallFormat, name: str) -> dict[str, str]:
    """What tells a call from other text with no marker: each way to begin it, and the right one."""
    named = name + form.between.replace(NAME, name).partition(ID)[0].rstrip(": ")
    start = form.opening + named
    if (marker := marker_of(form)) is not None:
        # Some models leave out the tag around a call's own.
        inner = form.opening.lstrip().removeprefix(marker).strip()
        return {inner + named: start} if form.arguments and inner.startswith("<") else {}
    # Llama 3 also borrows from the form in which it is shown its tools, and from other families.
    ways = [start, start.replace('{"', '{"type": "function", "', 1)]
    return dict.fromkeys([*ways, *(way.replace('"parameters"', '"arguments"') for way in ways)], start)


def write_calls(form: CallFormat, calls: Sequence[Mapping[str, Any]]) -> str:
    def write(name: str, arguments: dict[str, Any]) -> str:
        if form.arguments is None:
            return name + form.between.replace(NAME, name) + json.dumps(arguments, ensure_ascii=False)
        return name + form.between.replace(NAME, name) + write_arguments(form.arguments, arguments)

    written = (write(call["function"]["name"], call["function"]["arguments"]) for call in calls)
    return form.opening + (form.separator or form.closing + form.opening).join(written) + form.closing


def read_calls(form: CallFormat, text: str, tools: Mapping[str, Value], codes: Codes) -> list[dict[str, Any]]:
    """OpenAI's `tool_calls`, from a coded text that the grammar has held to this format."""
    names = "|".join(map(re.escape, sorted(tools, key=len, reverse=True)))

    def any_of(parts: Sequence[str]) -> str:
        made_up = {ID: rf"\s*{ID_PATTERN}", NAME: r"\s*(?P=name)"}
        parts = sorted(map(codes.coded, parts), key=len, reverse=True)
        return "|".join("".join(made_up.get(it) or loosely(it) for it in split(p, made_up)) for p in parts)

    rest = rf"\s*(?P<name>{names})(?:{any_of(betweens(form))})" + r"\s*(?=\{)" * (form.arguments is None)
    first, later = (re.compile(f"(?:{any_of(it)}){rest}") for it in (openings(form), [form.separator or ""]))
    notation = form.arguments and _changed(form.arguments, codes.coded)
    calls, head = [], first.search(text)
    while head:
        if notation is None:
            end = _end_of_object(text, head.end())
            arguments = text[head.end() : end]
        else:
            arguments, end = read_arguments(notation, text, head.end(), tools[head["name"]])
        function = {"name": head["name"], "arguments": arguments}
        calls.append({"id": new_id(), "type": "function", "function": function})
        head = later.match(text, end) if form.separator else None
    return calls


def new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))


def _changed(notation: Arguments, change: Callable[[str], str]) -> Arguments:
    return attrs.evolve(notation, **{key: change(it) for key, it in attrs.asdict(notation).items() if it})


def _end_of_object(text: str, start: int) -> int:
    # Python's own reader gives up on deep JSON.
    depth = 0
    for sign in _BRACE.finditer(text, start):
        depth += (sign[0] == "{") - (sign[0] == "}")
        if not depth:
            break
    return sign.end()
