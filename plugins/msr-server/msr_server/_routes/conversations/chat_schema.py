"""The body of /v1/chat/completions, and its messages as turns."""

from types import MappingProxyType
from typing import Annotated, Any, Literal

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
from msr_server._routes.conversations.turns import Media, Turn, spoken_words
from msr_server._routes.speech import Voice
from msr_server.routing import ApiError, Body, Items, by_type


class _TextPart(Part):
    type: Literal["text"]
    text: str


class _InputAudio(Body):
    data: str
    # The bytes say what they are, so any format that the runtime reads will do.
    format: str = ""


class _AudioPart(Part):
    type: Literal["input_audio"]
    input_audio: _InputAudio


class _ImageUrl(Body):
    hints = ("detail",)
    url: str


class _ImagePart(Part):
    type: Literal["image_url"]
    image_url: Annotated[
        _ImageUrl, BeforeValidator(lambda url: {"url": url} if isinstance(url, str) else url)
    ]


class _EarlierAudio(Body):
    hints = ("data", "expires_at", "transcript")
    id: str


class _ToolCall(Body):
    hints = ("index", "provider_specific_fields")

    type: Literal["function"] = "function"
    id: str
    function: Call
    extra_content: dict[str, Any] | None = None


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_AnyPart = Annotated[
    _TextPart | _AudioPart | _ImagePart | RefusalPart, by_type(_TextPart, _AudioPart, _ImagePart, RefusalPart)
]


class _Message(Body):
    # Clients send a reply back whole, with whatever they have added to it.
    only_at = MappingProxyType({"images": ([],)})
    hints = (
        "name",
        "id",
        "annotations",
        "parsed",
        "thinking_blocks",
        "provider_specific_fields",
        "cache_control",
    )

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[_AnyPart] | None, BeforeValidator(_as_parts)] = None
    refusal: str = ""
    reasoning_content: str = ""
    # Other servers' name for it, under which some clients keep an object of their own.
    reasoning: Any = None
    audio: _EarlierAudio | None = None
    tool_calls: Items[_ToolCall] = Field([])
    tool_call_id: str = ""

    def turn(self, where: str) -> Turn:
        self._check(where)
        calls = [call.function.with_id(call.id, call.extra_content) for call in self.tool_calls]
        turn = Turn(self.role, where, calls=calls, call_id=self.tool_call_id or None)
        if self.role == "assistant":
            turn.reasoning = self.reasoning_content or (
                self.reasoning if isinstance(self.reasoning, str) else ""
            )
        for index, part in enumerate(self.content or ()):
            match part:
                case _TextPart(text=text) | RefusalPart(refusal=text):
                    turn.parts.append(text)
                case _AudioPart():
                    turn.recordings.append(
                        Media(part.input_audio.data, f"{where}.content[{index}].input_audio")
                    )
                case _ImagePart():
                    turn.parts.append(Media(part.image_url.url, f"{where}.content[{index}].image_url"))
        if self.audio is not None and not turn.text:
            turn.parts = [*turn.pictures, spoken_words(self.audio.id, f"{where}.audio.id")]
        if self.refusal:
            turn.parts.append(self.refusal)
        return turn

    def _check(self, where: str) -> None:
        owners = {
            "audio": "assistant",
            "refusal": "assistant",
            "reasoning_content": "assistant",
            "tool_calls": "assistant",
            "tool_call_id": "tool",
        }
        for key, owner in owners.items():
            if getattr(self, key) and self.role != owner:
                raise ApiError(f"only the {owner}'s messages can have '{key}'", param=f"{where}.{key}")
        # A reply may have been empty, and so may a tool's result.
        needed = {"assistant": None, "tool": "tool_call_id"}.get(self.role, "content")
        if needed and not getattr(self, needed):
            param = f"{where}.{needed}"
            raise ApiError(f"'{param}' is required", param=param, code="missing_required_parameter")


class _Tool(Body):
    hints = ("cache_control",)

    type: Literal["function"]
    function: Function


class _NamedTool(Body):
    type: Literal["function"]
    function: Function


class _Allowed(Body):
    mode: Literal["auto", "required"]
    tools: Items[_NamedTool]


class _AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class _SchemaFormat(Body):
    type: Literal["json_schema"]
    json_schema: Schema

    def json_schema_asked(self) -> dict[str, Any]:
        return self.json_schema.definition


class _AudioOutput(Body):
    format: Literal["wav", "mp3", "flac", "opus", "aac", "pcm16"]
    voice: Voice = None


class _StreamOptions(Body):
    hints = ("include_obfuscation",)
    include_usage: bool = False


class ChatBody(ReplyBody):
    only_at = MappingProxyType(
        {
            "n": (1,),
            "logit_bias": ({},),
            "logprobs": (False,),
            "top_logprobs": (0,),
            "functions": ([],),
            "function_call": ("none", "auto"),
        }
    )
    hints = (*ReplyBody.hints, "metadata", "prediction", "verbosity")

    messages: Items[_Message] = Field(min_length=1, max_length=_limits.MESSAGES)
    tools: Items[Annotated[_Tool, by_type(_Tool)]] = Field([], max_length=_limits.TOOLS)
    tool_choice: Annotated[
        Mode | _NamedTool | _AllowedTools | None, by_type(_NamedTool, _AllowedTools, words=MODES)
    ] = None
    response_format: Annotated[PlainFormat | _SchemaFormat, by_type(PlainFormat, _SchemaFormat)] = (
        PlainFormat(type="text")
    )
    modalities: Items[Literal["text", "audio"]] = Field(["text"], min_length=1)
    audio: _AudioOutput | None = None
    stream_options: _StreamOptions | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    reasoning_effort: Effort = None
    # Not OpenAI's.
    language: str | None = None

    def turns(self) -> list[Turn]:
        return [message.turn(f"messages[{index}]") for index, message in enumerate(self.messages)]

    def choice(self) -> ToolChoice | None:
        match self.tool_choice:
            case _NamedTool(function=function):
                return ToolChoice("named", [function.name])
            case _AllowedTools(allowed_tools=allowed):
                return ToolChoice(allowed.mode, [tool.function.name for tool in allowed.tools])
            case mode:
                return None if mode is None else ToolChoice(mode)
