"""How a model writes tool calls. Its own template is asked to write some, and the answer is taken apart."""

import json
import os
import re
import secrets
import string
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from msr_llm._chat.messages import Turn

#: Mistral's templates take no other ids than nine letters and digits.
ID_LENGTH = 9
_MARKER = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_PIECE = re.compile(rf'{_MARKER.pattern}|"\w+"|[\w<|>]+|\S')
_BRACE = re.compile(r'"(?:[^"\\]|\\.)*"|[{}]')
_NAME, _ARGUMENTS, _ID = "probe_name", {"probe_key": "probe_value"}, "probe0id0"
_CALL = re.compile(_NAME + r'(?P<between>.*?)\{"probe_key": ?"probe_value"\}', re.DOTALL)
# Templates write back the id that we give a call, which the model need not make up.
_WRITTEN_ID = re.compile(rf', ?"id": ?"{_ID}"|"id": ?"{_ID}", ?|\[CALL_ID\]{_ID}')


@attrs.frozen
class CallFormat:
    """Calls are written as `opening NAME between ARGUMENTS (separator NAME between ARGUMENTS)* closing`."""

    opening: str
    between: str
    separator: str | None
    """None if a reply can hold only one call."""
    closing: str

    @property
    def marker(self) -> str | None:
        """What announces calls anywhere in a reply. Without one, see `starts`."""
        if self == GENERAL:
            # A small model is apt to go on with "response>", and make up the tool's result.
            return "<tool_"
        found = _MARKER.match(self.opening)
        return found[0] if found else None

    def starts(self, name: str) -> dict[str, str]:
        """With no marker, what tells a call from other JSON: each way to begin it, and the right one."""
        start = self.opening + name + self.between.rstrip(": ")
        # Llama 3 also borrows from the form in which it is shown its tools, and from other families.
        ways = [start, start.replace('{"', '{"type": "function", "', 1)]
        return dict.fromkeys([*ways, *(way.replace('"parameters"', '"arguments"') for way in ways)], start)

    def write(self, calls: Sequence[dict[str, Any]]) -> str:
        functions = (call["function"] for call in calls)
        written = (
            it["name"] + self.between + json.dumps(it["arguments"], ensure_ascii=False) for it in functions
        )
        return self.opening + (self.separator or "").join(written) + self.closing

    def read(self, text: str) -> list[dict[str, Any]]:
        """OpenAI's `tool_calls`, from a text that the grammar has held to this format."""
        parts = self.opening, self.between, self.separator or ""
        opening, between, separator = (r"\s*".join(map(re.escape, pieces(part))) for part in parts)
        first, later = (re.compile(rf"\s*{it}\s*(\S+?)\s*{between}\s*(?=\{{)") for it in (opening, separator))
        calls, head = [], first.match(text)
        while head:
            end = _end_of_object(text, head.end())
            function = {"name": head[1], "arguments": text[head.end() : end]}
            calls.append({"id": new_id(), "type": "function", "function": function})
            head = later.match(text, end)
        return calls


#: For a template that knows no tools, or writes arguments in something other than JSON. It is SmolLM2's own.
GENERAL = CallFormat('<tool_call>[{"name": "', '", "arguments": ', '}, {"name": "', "}]</tool_call>")


def pieces(part: str) -> list[str]:
    """The markers, words and signs of a part of a format. White space between them is free."""
    return _PIECE.findall(part)


def _end_of_object(text: str, start: int) -> int:
    # Python's own reader gives up on deep JSON.
    depth = 0
    for sign in _BRACE.finditer(text, start):
        depth += (sign[0] == "{") - (sign[0] == "}")
        if not depth:
            break
    return sign.end()


def new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))


def own_format(render: Callable[..., str]) -> CallFormat | None:
    """The format of a template that shows the model its tools and writes calls with arguments in JSON."""
    schema = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
    tools = [
        {"type": "function", "function": {"name": _NAME, "description": "A tool.", "parameters": schema}}
    ]
    call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}

    def reply(**message: Any) -> str:
        turns: list[Turn] = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "", **message},
        ]
        try:
            return render(turns, tools=tools, add_generation_prompt=False)
        except ValueError:
            return ""

    head, _, tail = reply(content="§").rpartition("§")

    def parts(count: int) -> list[str]:
        text = _WRITTEN_ID.sub("", reply(tool_calls=[call] * count))
        text = text[len(os.path.commonprefix([head, text])) :]  # noqa: RUF071 - these are no paths
        return _CALL.split(text.removesuffix(tail).strip()) if text.endswith(tail) else []

    one, two = parts(1), parts(2)
    if _NAME not in head or len(one) != 3 or not one[0]:
        return None
    return CallFormat(one[0], one[1], two[2] if len(two) == 5 else None, one[2])
