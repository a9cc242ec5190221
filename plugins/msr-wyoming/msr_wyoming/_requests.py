"""A transcription and a synthesis, each from its first event to the last of its answer."""

import asyncio
import contextlib
import logging
import reprlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

import numpy as np
from wyoming.asr import Transcript
from wyoming.audio import AudioChunk, AudioChunkConverter, AudioStart, AudioStop
from wyoming.event import Event
from wyoming.tts import SynthesizeStopped

import msr_framework as msr
from msr_wyoming._client import Client, invalid, optional, required
from msr_wyoming._offers import Offers

RECORDING_SECONDS = 300
RECORDING_BYTES = 32 << 20
SPEECH_CHARACTERS = 20_000
_FORMAT = {"rate": range(1000, 384_001), "width": range(1, 5), "channels": range(1, 9)}
#: The voice pauses when a slow client has left this many of its chunks unsent.
_UNSENT_CHUNKS = 4
_EVENT_SAMPLES = 2048
#: `audio-start` must state a rate, even if the voice gave no sound to take it from.
_SILENT_RATE = 16_000

_log = logging.getLogger("msr_wyoming")


async def transcribe(client: Client, offers: Offers, first: Event) -> None:
    """`first` is a `transcribe`, or the start of the audio for a client that has no wishes."""
    wishes = first.data if first.type == "transcribe" else {}
    engine, language = offers.model(optional(wishes, "name", str)), optional(wishes, "language", str)
    fields: dict[str, Any] = {}
    if engine.fields.get("language") != "text":
        offers.check_language(language)
    elif language:
        fields["language"] = language
    hints = [
        hint for key in ("transcript_names", "transcript_terms") for hint in optional(wishes, key, list) or []
    ]
    if not all(isinstance(hint, str) for hint in hints):
        raise invalid("'transcript_names' and 'transcript_terms' must be lists of texts")
    fields["audio"] = await _recording(client, await client.next() if first.type == "transcribe" else first)
    text = "" if fields["audio"] is None else await _words(engine, fields, hints)
    await client.send(Transcript(text.strip(), language=language))


async def _words(engine: msr.Engine, fields: Mapping[str, Any], hints: list[str]) -> str:
    if hints:
        try:
            return await _words(engine, {**fields, "transcription": {"keywords": hints}}, [])
        except msr.Refused as refusal:
            # The protocol gives a client no way to ask whether a model takes hints.
            _log.warning("transcribing without the names and terms, since %r", str(refusal))
    async with _running(engine, fields, "transcript", msr.StreamChannel()) as pieces:
        return "".join([piece async for piece in pieces])


async def _recording(client: Client, event: Event) -> msr.Audio | None:
    """None if it has no samples."""
    if event.type == "audio-start":
        event = await client.next()
    pcm, shape = bytearray(), None
    while event.type == "audio-chunk":
        rate, width, channels = now = _format_of(event)
        if shape not in (None, now):
            raise invalid(f"a recording's rate, width and channels changed from {shape} to {now}")
        shape = now
        pcm += event.payload or b""
        if len(pcm) > min(RECORDING_SECONDS * rate * width * channels, RECORDING_BYTES):
            limit = f"{RECORDING_SECONDS} s or {RECORDING_BYTES >> 20} MiB"
            raise msr.Refused(f"the recording is over the limit of {limit}", code="too_large")
        event = await client.next()
    if event.type != "audio-stop":
        raise invalid(f"expected audio-chunk or audio-stop, not {event.type}")
    if not pcm:
        return None
    if len(pcm) % (width * channels):
        raise invalid(f"the recording's {len(pcm):,} bytes are not whole frames of {width * channels}")
    whole = AudioChunkConverter(width=2).convert(AudioChunk(rate, width, channels, bytes(pcm)))
    samples = np.frombuffer(whole.audio, "<i2").reshape(-1, channels).T.astype(np.float32, order="C")
    samples /= 32768
    return msr.Audio(samples[0] if channels == 1 else samples, rate)


def _format_of(chunk: Event) -> tuple[int, ...]:
    for key, legal in _FORMAT.items():
        if (value := required(chunk.data, key, int)) not in legal:
            raise invalid(
                f"audio's '{key}' must be from {legal[0]} to {legal[-1]}, not {reprlib.repr(value)}"
            )
    return tuple(chunk.data[key] for key in _FORMAT)


async def speak_whole(client: Client, offers: Offers, event: Event) -> None:
    engine, fields = _voice_for(offers, event)
    _check_length(len(text := required(event.data, "text", str)))
    await _speak(client, engine, fields | {"text": text})


async def speak_streamed(client: Client, offers: Offers, start: Event) -> None:
    engine, fields = _voice_for(offers, start)
    text = msr.StreamChannel()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_pass_text(client, text))
        await _speak(client, engine, fields | {"text": text})
    await client.send(SynthesizeStopped())


async def _pass_text(client: Client, text: msr.StreamChannel) -> None:
    length, whole = 0, ""
    while (event := await client.next()).type != "synthesize-stop":
        if event.type not in ("synthesize-chunk", "synthesize"):
            raise invalid(f"expected synthesize-chunk or synthesize-stop, not {event.type}")
        piece = required(event.data, "text", str)
        if event.type == "synthesize":
            # It repeats the chunks, for servers that take no stream.
            whole = piece
        elif piece:
            _check_length(length := length + len(piece))
            text.push(piece)
    if not length:
        _check_length(len(whole))
        text.push(whole)
    text.close()


def _voice_for(offers: Offers, event: Event) -> tuple[msr.Engine, dict[str, Any]]:
    if (form := optional(event.data, "text_format", str)) not in (None, "text"):
        raise msr.Refused(f"only plain text is spoken, not {reprlib.repr(form)}", code="unsupported_format")
    wishes = optional(event.data, "voice", dict) or {}
    voice = offers.voice(name := optional(wishes, "name", str))
    if not name:
        offers.check_language(optional(wishes, "language", str))
    speech = dict(voice.speech)
    if speaker := optional(wishes, "speaker", str):
        speech["speaker"] = speaker
    return voice.engine, {"speech": speech} if speech else {}


def _check_length(characters: int) -> None:
    if characters > SPEECH_CHARACTERS:
        raise msr.Refused(f"the text is over the limit of {SPEECH_CHARACTERS:,} characters", code="too_large")


async def _speak(client: Client, engine: msr.Engine, fields: Mapping[str, Any]) -> None:
    rate = None
    async with _running(engine, fields, "audio", msr.StreamChannel(_UNSENT_CHUNKS)) as sounds:
        async for sound in sounds:
            if rate is None:
                await client.send(AudioStart(rate := sound.sample_rate, 2, 1))
            scaled = np.nan_to_num(sound.mono(rate).samples.numpy(force=True)).clip(-1, 1) * 32767
            pcm = scaled.round().astype("<i2")
            for at in range(0, len(pcm), _EVENT_SAMPLES):
                await client.send(AudioChunk(rate, 2, 1, pcm[at : at + _EVENT_SAMPLES].tobytes()))
    if rate is None:
        await client.send(AudioStart(_SILENT_RATE, 2, 1))
    await client.send(AudioStop())


@contextlib.asynccontextmanager
async def _running(
    engine: msr.Engine, fields: Mapping[str, Any], terminal: str, sink: msr.StreamChannel
) -> AsyncIterator[msr.StreamChannel]:
    """A request that ends with the block, and whose failure is raised."""
    payload = {f"request:{name}": value for name, value in fields.items()}
    request = engine.submit(payload, msr.Sinks(**{terminal: sink}))
    try:
        # The response tells more of a failure than the sink does.
        with contextlib.suppress(msr.RequestFailed):
            yield sink
        response = await request
    finally:
        request.cancel()
    if response.refused:
        raise msr.Refused(response.error, code=response.code)
    if not response.ok:
        raise msr.RequestFailed(response.error, code="request_failed")
