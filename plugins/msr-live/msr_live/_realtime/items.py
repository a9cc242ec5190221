"""The protocol's items as a conversation's messages, and back."""

from typing import Any, Literal

from msr_live._messages import Message, ToolCall, new_id
from msr_live._realtime.errors import BadEvent
from msr_live._realtime.schema import Fields
from msr_server.routing import param_path


class _Item(Fields):
    hints = ("object", "status")

    id: str | None = None


class _Part(Fields):
    type: Literal["input_text", "output_text", "text", "input_audio", "output_audio", "audio"]
    text: str | None = None
    transcript: str | None = None
    audio: str | None = None


class _Message(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "user", "assistant"]
    content: list[_Part]


class _Call(_Item):
    type: Literal["function_call"]
    call_id: str | None = None
    name: str
    arguments: str


class _Result(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: str


def read_item(given: dict[str, Any], *within: str | int) -> tuple[Message, str | None]:
    """The message, and its recording in base64 if the words are still to be found in that."""
    match given.get("type"):
        case "function_call":
            call = _Call.read(given, *within)
            wish = ToolCall(call.call_id or new_id("call"), call.name, call.arguments or "{}")
            return Message("assistant", id=call.id or new_id(), tool_call=wish), None
        case "function_call_output":
            result = _Result.read(given, *within)
            return Message("tool", result.output, id=result.id or new_id(), tool_call_id=result.call_id), None
        case "message" | None:
            item = _Message.read(given, *within)
        case _:
            param = param_path(*within, "type")
            raise BadEvent(f"'{param}' must be message, function_call or function_call_output", param)
    for index, part in enumerate(item.content):
        # A spoken item that is sent back may have neither sound nor words.
        if part.type.endswith("text") and part.text is None:
            param = param_path(*within, "content", index, "text")
            raise BadEvent(f"'{param}' is required", param, "missing_required_parameter")
    words = [text for part in item.content if (text := part.text or part.transcript)]
    sounds = [part.audio for part in item.content if part.audio and not part.transcript]
    if sounds and (item.role != "user" or len(item.content) > 1):
        why = "audio without its transcript must be the only part of a user's message"
        raise BadEvent(why, param_path(*within, "content"))
    return Message(item.role, "\n".join(words), id=item.id or new_id()), next(iter(sounds), None)


def as_item(message: Message, status: str = "completed") -> dict[str, Any]:
    item = {"id": message.id, "object": "realtime.item", "status": status}
    if (call := message.tool_call) is not None:
        return item | {
            "type": "function_call",
            "call_id": call.id,
            "name": call.name,
            "arguments": call.arguments,
        }
    if message.tool_call_id is not None:
        return item | {
            "type": "function_call_output",
            "call_id": message.tool_call_id,
            "output": message.text,
        }
    side = "output" if message.role == "assistant" else "input"
    part: dict[str, str | None] = {"type": f"{side}_text", "text": message.text}
    if message.audio_seconds is not None:
        part = {"type": f"{side}_audio", "transcript": message.text or ("" if side == "output" else None)}
    return {**item, "type": "message", "role": message.role, "content": [part]}
