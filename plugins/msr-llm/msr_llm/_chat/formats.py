"""How a model writes tool calls. Its own template is asked to write some, and the answer is taken apart."""

import json
import os
import re
import secrets
import string
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from msr_llm._messages import Turn

#: Mistral's templates take no other ids than nine letters and digits.
ID_LENGTH = 9
_MARKER = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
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
        """What announces calls anywhere in a reply. Without one, a reply is either a call or text."""
        if self == GENERAL:
            # A small model is apt to go on with "response>", and make up the tool's result.
            return "<tool_"
        found = _MARKER.match(self.opening)
        return found[0] if found else None

    @property
    def trigger(self) -> str:
        """The start of the opening that shows a call has begun."""
        # Llama 3 does not always begin its object with the same key.
        return self.marker or ('{"' if self.opening.startswith('{"') else self.opening.partition(":")[0])

    def write(self, calls: Sequence[dict[str, Any]]) -> str:
        functions = (call["function"] for call in calls)
        written = (
            it["name"] + self.between + json.dumps(it["arguments"], ensure_ascii=False) for it in functions
        )
        return self.opening + (self.separator or "").join(written) + self.closing

    def read(self, text: str) -> list[dict[str, Any]]:
        """OpenAI's `tool_calls`, from a text that the grammar has held to this format."""
        calls, start = [], text.index(self.opening) + len(self.opening)
        while (middle := text.find(self.between + "{", start)) >= 0:
            brace = middle + len(self.between)
            _, end = json.JSONDecoder(parse_int=str).raw_decode(text, brace)
            function = {"name": text[start:middle], "arguments": text[brace:end]}
            calls.append({"id": new_id(), "type": "function", "function": function})
            start = end + len(self.closing if self.separator is None else self.separator)
        return calls


#: For a template that knows no tools, or writes arguments in something other than JSON. It is SmolLM2's own.
GENERAL = CallFormat('<tool_call>[{"name": "', '", "arguments": ', '}, {"name": "', "}]</tool_call>")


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
