"""The request bodies of OpenAI's API. A parameter is honoured, asks for nothing, or is refused."""

import codecs
from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field
from pydantic_core import from_json, to_json

from msr_server import _limits
from msr_server._errors import ApiError, quoted


class _Body(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid", frozen=True)

    #: Parameters that no topology can honour, each with the values that ask for nothing.
    only_at: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    #: Labels and cache hints, which cannot change an answer.
    labels: ClassVar[tuple[str, ...]] = ()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_no_ops(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            key: value
            for key, value in given.items()
            if value is not None and key not in cls.labels and value not in cls.only_at.get(key, ())
        }

    @classmethod
    def from_json(cls, body: bytes) -> Self:
        try:
            given = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"the body is not valid JSON: {error}") from error
        if not isinstance(given, dict):
            raise ApiError("the body must be a JSON object")
        return cls.from_values(given)

    @classmethod
    def from_values(cls, given: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            raise cls._explain(error.errors(include_url=False)[0]) from error

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> ApiError:
        param = _path(problem["loc"])[:200]
        if problem["type"] == "missing":
            return ApiError(f"'{param}' is required", param=param, code="missing_required_parameter")
        if problem["type"] != "extra_forbidden":
            text = f"'{param}' cannot be {quoted(problem['input'])}: {problem['msg'][:300]}"
            return ApiError(text, param=param, code="invalid_value")
        allowed = cls.only_at.get(param)
        advice = f"; leave it out, or at {to_json(allowed[0]).decode()}" if allowed else ""
        return ApiError(f"'{param}' is not supported{advice}", param=param, code="unsupported_parameter")


def _path(location: tuple[str | int, ...]) -> str:
    """As OpenAI writes it: messages[0].content[1].text."""
    steps = list(location)
    if steps[:1] == ["messages"] and steps[2:3] == ["content"]:
        # After a part's index, pydantic names the part's type.
        del steps[4:5]
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")


class _Part(_Body):
    labels = ("prompt_cache_breakpoint",)


class TextPart(_Part):
    type: Literal["text"]
    text: str


class _InputAudio(_Body):
    data: str
    # The bytes say what they are, so any format that the runtime reads will do.
    format: str = ""


class AudioPart(_Part):
    type: Literal["input_audio"]
    input_audio: _InputAudio


class _ImageUrl(_Body):
    url: str
    detail: Literal["auto"] = "auto"


class ImagePart(_Part):
    type: Literal["image_url"]
    image_url: _ImageUrl


class _EarlierAudio(_Body):
    labels = ("data", "expires_at", "transcript")
    id: str


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_list(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


def _as_speaker(voice: Any) -> str | int:
    speaker = voice["id"] if isinstance(voice, dict) and voice.keys() == {"id"} else voice
    if isinstance(speaker, bool) or not isinstance(speaker, str | int):
        raise ValueError("a voice is a name or a number")
    return speaker


_Parts = list[Annotated[TextPart | AudioPart | ImagePart, Field(discriminator="type")]]
_Voice = Annotated[str | int | None, BeforeValidator(_as_speaker)]


class Message(_Body):
    # Clients send a reply back whole.
    only_at = MappingProxyType({"tool_calls": ([],), "annotations": ([],), "name": ("",)})

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[_Parts | None, BeforeValidator(_as_parts)] = None
    audio: _EarlierAudio | None = None


class _AudioOutput(_Body):
    format: Literal["wav", "mp3", "flac", "opus", "aac", "pcm16"]
    voice: _Voice = None


class _StreamOptions(_Body):
    only_at = MappingProxyType({"include_obfuscation": (False,)})
    include_usage: bool = False


class ChatBody(_Body):
    only_at = MappingProxyType(
        {
            "n": (1,),
            "frequency_penalty": (0,),
            "presence_penalty": (0,),
            "logit_bias": ({},),
            "logprobs": (False,),
            "top_logprobs": (0,),
            "tools": ([],),
            "tool_choice": ("none", "auto"),
            "parallel_tool_calls": (True, False),
            "functions": ([],),
            "function_call": ("none", "auto"),
            "response_format": ({"type": "text"},),
            "reasoning_effort": ("none",),
            "verbosity": ("medium",),
            "service_tier": ("auto", "default"),
            "store": (False,),
        }
    )
    labels = (
        "user",
        "metadata",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
    )

    model: str
    messages: list[Message] = Field(min_length=1)
    modalities: list[Literal["text", "audio"]] = Field(["text"], min_length=1)
    audio: _AudioOutput | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: Annotated[list[str] | None, BeforeValidator(_as_list)] = None
    # The rest are ours.
    min_tokens: int | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    language: str | None = None
    msr_details: bool = False


class SpeechBody(_Body):
    only_at = MappingProxyType({"instructions": ("",)})

    model: str
    input: str = Field(min_length=1, max_length=_limits.SPEECH_CHARACTERS)
    voice: _Voice = None
    speed: float | None = Field(None, ge=0.25, le=4)
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"
    msr_details: bool = False


class TranscriptionForm(_Body):
    """The fields beside the file. A form's values are all strings."""

    model_config = pydantic.ConfigDict(strict=False)
    only_at = MappingProxyType({"prompt": ("",), "temperature": ("0", "0.0"), "chunking_strategy": ("auto",)})

    model: str
    language: str = ""
    response_format: Literal["json", "text"] = "json"
    stream: bool = False
    msr_details: bool = False
