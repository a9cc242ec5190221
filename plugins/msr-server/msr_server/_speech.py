"""/v1/audio/speech."""

import base64
import contextlib
from typing import Any

from msr_server._admission import Ticket
from msr_server._answer import EVENTS, Answer, Pieces, event
from msr_server._encoder import FORMATS, Encoder
from msr_server._errors import ApiError
from msr_server._models import Model
from msr_server._run import Run
from msr_server._schema import SpeechBody

_STOCK_VOICES = {"alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"}
_STOCK_VOICES |= {"marin", "nova", "onyx", "sage", "shimmer", "verse"}


def answer_speech(model: Model, ticket: Ticket, body: SpeechBody) -> Answer:
    options = voice_options(model, body.voice, "voice")
    if body.speed is not None and (body.speed != 1 or "speech" in model.fields):
        model.need_field("speech", "speed")
        options["speed"] = body.speed
    if body.instructions and model.voices.take_instructions:
        options["instructions"] = body.instructions
    if body.stream_format == "sse" and not body.stream:
        raise ApiError("stream_format 'sse' is a stream, so 'stream' cannot be false", param="stream")
    run = Run(model, ticket, {"text": body.input, "speech": options or None}, ["audio"])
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
    yield event({"type": "speech.audio.done"} | ({"msr": run.details()} if body.msr_details else {}))
