"""The body of /v1/responses, and its input items as turns."""

from types import MappingProxyType
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field

from msr_server import _limits
from msr_server._routes.conversations.reply_schema import (
    MODES,
    Call,
    Effort,
    Function,
    Mode,
    Part,
    PlainFormat,
    RefusalPart,
    ReplyBody,
    Schema,
    ToolChoice,
)
from msr_server._routes.conversations.turns import Media, Turn
from msr_server.routing import ApiError, Body, Items, by_type

_MOST_METADATA = 1000

#: What a reply's items carry, and clients send back with them.
_ITEM_HINTS = ("id", "status", "phase", "caller")


class _TextPart(Part):
    hints = (*Part.hints, "annotations", "logprobs", "parsed")

    type: Literal["input_text", "output_text", "text"]
    text: str


class _ImagePart(Part):
    hints = (*Part.hints, "detail")

    type: Literal["input_image"]
    image_url: str


_Parts = Annotated[
    Items[Annotated[_TextPart | _ImagePart | RefusalPart, by_type(_TextPart, _ImagePart, RefusalPart)]],
    BeforeValidator(lambda text: [{"type": "input_text", "text": text}] if isinstance(text, str) else text),
]


class _Message(Body):
    hints = (*_ITEM_HINTS, "name")

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts


class _FunctionCall(Call):
    hints = (*Call.hints, *_ITEM_HINTS)

    type: Literal["function_call"]
    call_id: str
    extra_content: dict[str, Any] | None = None


class _FunctionOutput(Body):
    hints = (*_ITEM_HINTS, "name")

    type: Literal["function_call_output"]
    call_id: str
    output: _Parts


class _Thought(Body):
    type: Literal["reasoning_text", "text"] = "reasoning_text"
    text: str


class _Reasoning(Body):
    # A summary is not what the model wrote, and only OpenAI can decrypt the other.
    hints = (*_ITEM_HINTS, "summary", "encrypted_content")

    type: Literal["reasoning"]
    content: Items[_Thought] = Field([])


class _ReasoningOptions(Body):
    hints = ("summary", "generate_summary", "context", "mode", "experimental")
    effort: Effort = None


class _Reference(Body):
    hints = ("id",)
    type: Literal["item_reference"]


_Item = Annotated[
    _Message | _FunctionCall | _FunctionOutput | _Reasoning | _Reference,
    by_type(_Message, _FunctionCall, _FunctionOutput, _Reasoning, _Reference, default="message"),
]


class _Tool(Function):
    only_at = MappingProxyType({"allowed_callers": (["direct"],), "async": (False,)})
    hints = ("defer_loading", "output_schema")

    type: Literal["function"]


class _AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[_Tool]


class _SchemaFormat(Schema):
    type: Literal["json_schema"]

    def json_schema_asked(self) -> dict[str, Any]:
        return self.definition


class _Text(Body):
    hints = ("verbosity",)
    format: Annotated[PlainFormat | _SchemaFormat, by_type(PlainFormat, _SchemaFormat)] = PlainFormat(
        type="text"
    )


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _stores_nothing(param: str) -> ApiError:
    text = (
        f"the server stores nothing, so it cannot look up '{param}'; send the whole conversation as 'input'"
    )
    return ApiError(text, param=param, code="unsupported_parameter")


def _few_keys(given: Any) -> Any:
    """Counted first, since describing a fault in each of 100,000 values takes seconds."""
    if isinstance(given, dict) and len(given) > _MOST_METADATA:
        raise ValueError(f"it has more than the limit of {_MOST_METADATA:,} keys")
    return given


class ResponsesBody(ReplyBody):
    only_at = MappingProxyType({"background": (False,), "top_logprobs": (0,), "context_management": ([],)})
    # `max_tool_calls` limits only OpenAI's hosted tools.
    hints = (*ReplyBody.hints, "truncation", "stream_options", "max_tool_calls")

    input: Annotated[Items[_Item], Field(max_length=_limits.MESSAGES), BeforeValidator(_as_items)]
    instructions: str | None = None
    tools: Items[Annotated[_Tool, by_type(_Tool)]] = Field([], max_length=_limits.TOOLS)
    tool_choice: Annotated[
        Mode | _Tool | _AllowedTools | None, by_type(_Tool, _AllowedTools, words=MODES)
    ] = None
    text: _Text = _Text()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    max_output_tokens: int | None = Field(None, ge=1)
    include: Items[str] = Field([])
    metadata: Annotated[dict[str, str], BeforeValidator(_few_keys)] = Field({})

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_stored(cls, given: dict[str, Any]) -> dict[str, Any]:
        for param in ("previous_response_id", "conversation", "prompt"):
            if given.get(param) is not None:
                raise _stores_nothing(param)
        return given

    @pydantic.field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, include: list[str]) -> list[str]:
        # The other values add to items that no reply of ours has.
        if "message.output_text.logprobs" in include:
            raise ValueError("the server gives no log probabilities")
        return include

    def turns(self) -> list[Turn]:
        turns = [Turn("system", "instructions", [self.instructions])] if self.instructions else []
        for index, item in enumerate(self.input):
            where = f"input[{index}]"
            match item:
                case _Reasoning() if thought := "".join(part.text for part in item.content):
                    turn = _reply_so_far(turns, where, has_said_nothing=True)
                    turn.reasoning += thought
                case _Message(role="assistant"):
                    turn = _reply_so_far(turns, where, has_said_nothing=True)
                    turn.parts += _read_parts(item.content, f"{where}.content")
                case _Message():
                    turns.append(Turn(item.role, where, _read_parts(item.content, f"{where}.content")))
                case _FunctionCall():
                    _reply_so_far(turns, where).calls.append(item.with_id(item.call_id, item.extra_content))
                case _FunctionOutput():
                    parts = _read_parts(item.output, f"{where}.output")
                    turns.append(Turn("tool", where, parts, call_id=item.call_id))
                case _Reference():
                    raise _stores_nothing(where)
        if not turns:
            raise ApiError("'input' holds no message", param="input", code="invalid_value")
        return turns

    def choice(self) -> ToolChoice | None:
        match self.tool_choice:
            case _Tool(name=name):
                return ToolChoice("named", [name])
            case _AllowedTools(mode=mode, tools=tools):
                return ToolChoice(mode, [tool.name for tool in tools])
            case word:
                return None if word is None else ToolChoice(word)


def _reply_so_far(turns: list[Turn], where: str, *, has_said_nothing: bool = False) -> Turn:
    """A reply's reasoning, its text and its calls are items of their own, and were one turn."""
    last = turns[-1] if turns else None
    if last is None or last.role != "assistant" or (has_said_nothing and (last.parts or last.calls)):
        turns.append(Turn("assistant", where))
    return turns[-1]


def _read_parts(parts: list[_TextPart | _ImagePart | RefusalPart], where: str) -> list[str | Media]:
    read: list[str | Media] = []
    for index, part in enumerate(parts):
        match part:
            case _TextPart(text=text) | RefusalPart(refusal=text):
                read.append(text)
            case _ImagePart():
                read.append(Media(part.image_url, f"{where}[{index}].image_url"))
    return read
