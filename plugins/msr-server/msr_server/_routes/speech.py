"""/v1/audio/speech."""

import base64
import contextlib
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

import msr_framework as msr
import msr_server
from msr_server import _limits
from msr_server._routes.encoder import FORMATS, Encoder
from msr_server.routing import (
    EVENTS,
    Answer,
    ApiError,
    Exchange,
    Model,
    ModelBody,
    Pieces,
    Run,
    event,
    usual_names,
)

_SPEECH = "/v1/audio/speech"
_STOCK_VOICES = {"alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"}
_STOCK_VOICES |= {"marin", "nova", "onyx", "sage", "shimmer", "verse"}


def _as_speaker(voice: Any) -> str | int:
    speaker = voice["id"] if isinstance(voice, dict) and voice.keys() == {"id"} else voice
    if isinstance(speaker, bool) or not isinstance(speaker, str | int):
        raise ValueError("a voice is a name or a number")
    return speaker


Voice = Annotated[str | int | None, BeforeValidator(_as_speaker)]


class SpeechBody(ModelBody):
    input: str = Field(min_length=1, max_length=_limits.SPEECH_CHARACTERS)
    voice: Voice = None
    instructions: str = Field("", max_length=_limits.SPEECH_CHARACTERS)
    speed: float | None = Field(None, ge=0.25, le=4)
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"
    stream: bool = True
    msr_details: bool = False


class Speech(msr_server.Extension):
    def add_routes(self, server: msr_server.Server) -> None:
        server.offer(_SPEECH, _speaks, "the field text and the terminal audio")
        server.post(_SPEECH, SpeechBody)(_answer)


def _speaks(engine: msr.Engine) -> bool:
    return "text" in usual_names(engine.fields) and "audio" in usual_names(engine.terminals)


def _answer(exchange: Exchange, body: SpeechBody) -> Answer:
    model = exchange.model
    options = voice_options(model, body.voice, "voice")
    if body.speed is not None and (body.speed != 1 or "speech" in model.fields):
        model.need_field("speech", "speed")
        options["speed"] = body.speed
    if body.instructions and model.voices.take_instructions:
        options["instructions"] = body.instructions
    if body.stream_format == "sse" and not body.stream:
        raise ApiError("stream_format 'sse' is a stream, so 'stream' cannot be false", param="stream")
    run = exchange.run({"text": body.input, "speech": options or None}, ["audio"])
    if body.stream_format == "sse":
        return Answer(_events(run, body), EVENTS, streamed=True)
    if body.msr_details:
        raise ApiError("'msr_details' needs stream_format 'sse'", param="msr_details")
    return Answer(_sound(run, body), FORMATS[body.response_format][-1], streamed=body.stream)


def voice_options(model: Model, voice: str | int | None, param: str) -> dict[str, Any]:
    if voice in model.voices.choices:
        return {"voice": voice}
    # OpenAI's own names, which clients must send, mean the topology's default.
    if voice is None or voice in _STOCK_VOICES or voice in model.voices.listed:
        return {}
    model.need_field("speech", param)
    # Only the stage knows its speakers. It refuses any other name, and says what the choices are.
    return {"speaker": voice}


async def _sound(run: Run, body: SpeechBody) -> Pieces:
    async with run:
        with Encoder(body.response_format, streamed=body.stream) as encoder:
            async for chunks in run:
                for _, audio in chunks:
                    yield await encoder.add(audio)
            yield await encoder.finish()


async def _events(run: Run, body: SpeechBody) -> Pieces:
    async with contextlib.aclosing(_sound(run, body)) as pieces:
        async for piece in pieces:
            if piece:
                yield event({"type": "speech.audio.delta", "audio": base64.b64encode(piece).decode()})
    yield event({"type": "speech.audio.done"} | await run.extras(body.msr_details))
