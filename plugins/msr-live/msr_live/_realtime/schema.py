"""What clients may send, read by the same rules as the server's bodies."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from msr_live._realtime.errors import BadEvent
from msr_server.routing import ApiError, Body

#: The socket's names for the server's codes.
_CODES = {"unsupported_parameter": "unknown_parameter", "array_above_max_length": "invalid_value"}


class Fields(Body):
    @classmethod
    def read(cls, given: Any, *within: str | int) -> Self:
        """`within` is the path to `given` in the client's event."""
        try:
            return cls.from_values(given, *within)
        except ApiError as error:
            code = error.code or "invalid_value"
            raise BadEvent(str(error), error.param, _CODES.get(code, code)) from None


def _voice_name(voice: Any) -> Any:
    return voice.get("id") if isinstance(voice, dict) else voice


def _token_limit(limit: Any) -> Any:
    if limit != "inf" and not (type(limit) is int and limit >= 1):
        raise ValueError("it must be a whole number from 1, or 'inf'")
    return limit


def _tool_choice(choice: Any) -> Any:
    if isinstance(choice, dict) and choice.get("type") == "function" and isinstance(choice.get("name"), str):
        return {"type": "function", "name": choice["name"]}
    if choice not in ("auto", "none", "required"):
        raise ValueError("it must be auto, none, required, or an object with the type function and a name")
    return choice


def _drops_old_turns(truncation: Any) -> Any:
    if truncation == "disabled":
        raise ValueError("the oldest turns always go when the model's context is full")
    return "auto"


class Format(Fields):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = None

    @pydantic.model_validator(mode="after")
    def _check_rate(self) -> Self:
        if self.rate not in (None, rate := 24_000 if self.type == "audio/pcm" else 8_000):
            raise ValueError(f"the rate of {self.type} is {rate}")
        return self

    @pydantic.model_serializer
    def _as_sent(self) -> dict[str, Any]:
        return {"type": self.type} | ({"rate": 24_000} if self.type == "audio/pcm" else {})


class Transcription(Fields):
    hints = ("delay",)

    model: str | None = None
    language: str | None = None
    languages: list[str] | None = None
    prompt: str | None = None
    keywords: list[str] | None = None


class TurnDetection(Fields):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(default=400, ge=0, le=10_000)
    silence_duration_ms: int = Field(default=500, ge=0, le=60_000)
    create_response: bool = True
    interrupt_response: bool = True


class Input(Fields):
    hints = ("noise_reduction",)
    nullable = ("transcription", "turn_detection")

    format: Format = Format()
    transcription: Transcription | None = Transcription()
    turn_detection: TurnDetection | None = TurnDetection()


class Output(Fields):
    format: Format = Format()
    voice: Annotated[str, BeforeValidator(_voice_name)] = "alloy"
    speed: float = Field(default=1.0, ge=0.25, le=4)


class Audio(Fields):
    input: Input = Input()
    output: Output = Output()


class Tool(Fields):
    hints = ("strict",)

    type: Literal["function"] = "function"
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Reasoning(Fields):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None


class Session(Fields):
    hints = ("id", "object", "expires_at", "tracing")

    type: Literal["realtime", "transcription"] = "realtime"
    model: str | None = None
    instructions: str = ""
    #: None is sound if the topology has a voice.
    output_modalities: list[Literal["text", "audio"]] | None = Field(None, min_length=1)
    audio: Audio = Audio()
    tools: list[Tool] = Field([])
    tool_choice: Annotated[str | dict[str, str], BeforeValidator(_tool_choice)] = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Annotated[int | str, BeforeValidator(_token_limit)] = "inf"
    reasoning: Reasoning | None = None
    truncation: Annotated[str, BeforeValidator(_drops_old_turns)] = "auto"
    #: All that it can ask for is log probabilities.
    include: list[str] = Field([], max_length=0)


class Response(Fields):
    """What a response has beside the settings that it shares with a session."""

    conversation: Literal["auto", "none"] = "auto"
    input: list[dict[str, Any]] | None = None
    metadata: dict[str, str] | None = None


class Event(Fields):
    """One that has nothing but its type."""

    type: str
    event_id: str | None = None


class SessionUpdate(Event):
    session: dict[str, Any]


class Append(Event):
    audio: str


class ItemCreate(Event):
    item: dict[str, Any]
    previous_item_id: str | None = None


class OfItem(Event):
    item_id: str


class ItemTruncate(OfItem):
    content_index: Literal[0] = 0
    audio_end_ms: float = Field(ge=0)


class ResponseCreate(Event):
    response: dict[str, Any] = Field({})


class ResponseCancel(Event):
    response_id: str | None = None


class Reference(Fields):
    type: Literal["item_reference"]
    id: str
