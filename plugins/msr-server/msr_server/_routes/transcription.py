"""/v1/audio/transcriptions and /v1/audio/translations."""

import zlib
from types import MappingProxyType
from typing import Any, BinaryIO, Literal

import pydantic
from starlette.requests import Request
from starlette.responses import Response

import msr_framework as msr
import msr_server
from msr_server.routing import (
    EVENTS,
    JSON,
    Answer,
    ApiError,
    Exchange,
    ModelBody,
    Pieces,
    dumps,
    event,
    is_form,
    read_form,
    usual_names,
)

_GRANULARITIES = "timestamp_granularities[]"
_LISTS = (_GRANULARITIES, "keywords[]", "languages[]", "msr_outputs[]")
_TEXT_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


class TranscriptionForm(ModelBody):
    """The fields beside the file. A form's values are all strings."""

    model_config = pydantic.ConfigDict(strict=False)
    only_at = MappingProxyType({"chunking_strategy": ("auto",)})

    language: str = ""
    languages: list[str] = pydantic.Field([], alias="languages[]")
    prompt: str = ""
    keywords: list[str] = pydantic.Field([], alias="keywords[]")
    temperature: float = pydantic.Field(0, ge=0, le=1)
    response_format: Literal["json", "text", "verbose_json", "diarized_json", "srt", "vtt"] = "json"
    granularities: list[Literal["segment", "word"]] = pydantic.Field([], alias="timestamp_granularities[]")
    stream: bool = False
    msr_speakers: int | None = pydantic.Field(None, ge=1)
    msr_details: bool = False
    msr_outputs: list[str] = pydantic.Field([], alias="msr_outputs[]")

    @property
    def diarized(self) -> bool:
        return self.response_format == "diarized_json"

    @property
    def timestamps(self) -> str | None:
        if self.response_format in ("json", "text"):
            return None
        # The words' own times say where a segment is best split: into cues, or between speakers.
        to_split = self.response_format != "verbose_json" and not self.granularities
        return "word" if to_split or "word" in self.granularities else "segment"


class Transcription(msr_server.Extension):
    def add_routes(self, server: msr_server.Server) -> None:
        _add(server, "/v1/audio/transcriptions", "audio", None)
        _add(server, "/v1/audio/translations", "transcription", "translate")


def _add(server: msr_server.Server, route: str, field: str, task: str | None) -> None:
    def fits(engine: msr.Engine) -> bool:
        return field in usual_names(engine.fields) and "transcript" in usual_names(engine.terminals)

    server.offer(route, fits, f"the field {field} and the terminal transcript")

    @server.router.post(route)
    async def hear(request: Request) -> Response:
        form, file = await _read(request)
        who_spoke = form.diarized or form.msr_speakers is not None

        def suits(engine: msr.Engine) -> bool:
            return ("speakers" in usual_names(engine.fields)) == who_spoke

        return _answer(server.exchange(request, route, form.model, suits), form, file, task)


async def _read(request: Request) -> tuple[TranscriptionForm, BinaryIO]:
    parts = await read_form(request) if is_form(request.headers) else []
    values: dict[str, Any] = dict(parts)
    if isinstance(file := values.pop("file", ""), str):
        text = "'file' is required, as an upload in a multipart/form-data body"
        raise ApiError(text, param="file", code="missing_required_parameter")
    # A list's field is repeated, and not every client puts brackets after its name.
    for listed in _LISTS:
        values.pop(bare := listed.removesuffix("[]"), None)
        values[listed] = [value for name, value in parts if value and name in (listed, bare)]
    return TranscriptionForm.from_values(values), file


def _answer(exchange: Exchange, form: TranscriptionForm, file: BinaryIO, task: str | None) -> Answer:
    model = exchange.model
    media_type = EVENTS if form.stream else _TEXT_TYPES.get(form.response_format, JSON)
    for param in ("msr_details", "msr_outputs"):
        if getattr(form, param) and media_type not in (JSON, EVENTS):
            raise ApiError(f"'{param}' needs a JSON response_format, or a stream", param=param)
    model.need_terminals(form.msr_outputs, "msr_outputs")
    if form.granularities and (form.diarized or not form.timestamps):
        raise ApiError(f"'{_GRANULARITIES}' needs response_format 'verbose_json'", param=_GRANULARITIES)
    if form.timestamps and form.stream and not form.diarized:
        raise ApiError("a stream needs response_format 'json', 'text' or 'diarized_json'", param="stream")
    _check_speakers(exchange, form, task)
    if form.timestamps and "segments" not in model.terminals:
        text = f"the model '{model.name}' cannot give '{form.response_format}': it has no segments terminal"
        raise ApiError(text, param="response_format", code="unsupported_parameter")
    if form.language and form.languages:
        raise ApiError("send 'language' or 'languages', and not both", param="languages")
    for param in ("language", "languages", "prompt", "keywords", "temperature"):
        if getattr(form, param):
            model.need_field("language" if param == "language" else "transcription", param)
    if "word" in form.granularities:
        model.need_field("transcription", _GRANULARITIES)
    return Answer(_transcribe(exchange, form, file, task), media_type, streamed=form.stream)


def _check_speakers(exchange: Exchange, form: TranscriptionForm, task: str | None) -> None:
    """A model that tells speakers apart is known by the field that takes their number."""
    model = exchange.model
    if form.diarized and task:
        text = "a translation cannot be 'diarized_json'; in 'verbose_json' its segments have their speakers"
        raise ApiError(text, param="response_format", code="unsupported_parameter")
    if form.diarized and "speakers" not in model.fields:
        text = f"the model '{model.name}' cannot give 'diarized_json': it has no speakers input"
        raise ApiError(text, param="response_format", code="unsupported_parameter")
    if form.msr_speakers is not None:
        model.need_field("speakers", "msr_speakers")
        if not form.timestamps and not form.msr_outputs:
            text = f"'msr_speakers' needs a response_format that names speakers, not '{form.response_format}'"
            raise ApiError(text, param="msr_speakers")


async def _transcribe(
    exchange: Exchange, form: TranscriptionForm, file: BinaryIO, task: str | None
) -> Pieces:
    model = exchange.model
    exchange.reserve(["audio"])
    audio = await exchange.read_audio(file, "file")
    asked = {
        "task": task,
        "languages": form.languages,
        "prompt": form.prompt,
        "keywords": form.keywords,
        "temperature": form.temperature,
        "timestamps": form.timestamps,
    }
    options = {key: value for key, value in asked.items() if value and "transcription" in model.fields}
    fields = {
        "audio": audio,
        "language": form.language or None,
        "transcription": options or None,
        "speakers": form.msr_speakers,
    }
    pieces: list[str] = []
    segments: list[dict[str, Any]] = []
    terminals = ["transcript", "segments"] if form.timestamps else ["transcript"]
    async with exchange.run(fields, terminals, outputs=form.msr_outputs) as run:
        async for chunks in run:
            pieces.append("".join(chunk for terminal, chunk in chunks if terminal == "transcript"))
            new = [one for terminal, chunk in chunks if terminal == "segments" for one in chunk]
            if form.diarized:
                new = [_diarized(index, one) for index, one in enumerate(new, len(segments))]
            segments += new
            if form.stream:
                said = [{"type": "transcript.text.delta", "delta": pieces[-1]}] if pieces[-1] else []
                yield b"".join(map(event, [*said, *new]))
    text = "".join(pieces)
    details = await run.extras(form.msr_details)
    heard = _language(run.response)
    if form.languages:
        details["languages"] = [{"code": heard}] if heard else []
    body = {"text": text, "usage": {"type": "duration", "seconds": audio.duration}, **details}
    if form.stream:
        yield event({"type": "transcript.text.done", "text": text, **details})
    elif form.response_format == "json":
        yield dumps(body)
    elif form.diarized:
        yield dumps({"task": "transcribe", "duration": audio.duration, **body, "segments": segments})
    elif form.response_format == "verbose_json":
        language = "en" if task == "translate" else heard or form.language or "unknown"
        about = {"task": task or "transcribe", "language": language, "duration": audio.duration}
        yield dumps(about | body | _times(segments, form))
    elif form.response_format == "text":
        yield f"{text}\n".encode()
    else:
        yield msr.format_subtitles(segments, form.response_format).encode()


def _language(response: msr.Response) -> str | None:
    reports = response.stage_diagnostics
    named = (reports[stage].get("language") for stage in response.writers["transcript"] if stage in reports)
    return next((language for language in named if isinstance(language, str)), None)


def _times(segments: list[dict[str, Any]], form: TranscriptionForm) -> dict[str, Any]:
    words = [_span(word) for segment in segments for word in segment.get("words") or ()]
    listed = [_in_full(index, segment) for index, segment in enumerate(segments)]
    return {"segments": listed} | ({"words": words} if form.timestamps == "word" else {})


def _in_full(index: int, segment: dict[str, Any]) -> dict[str, Any]:
    """Clients filter on a decoder's own figures, so one that the stage does not give is left out."""
    data = segment["text"].encode()
    known = {"id": index, "seek": 0, "tokens": [], "compression_ratio": len(data) / len(zlib.compress(data))}
    return known | _span(segment)


def _diarized(index: int, segment: dict[str, Any]) -> dict[str, Any]:
    """The same in a stream and in a whole answer."""
    if segment.get("speaker") is None:
        raise ApiError("the model gave a segment with no speaker", status=500)
    timed = _span({key: segment[key] for key in ("start", "end", "text")})
    return {
        "type": "transcript.text.segment",
        "id": f"seg_{index}",
        **timed,
        "speaker": str(segment["speaker"]),
    }


def _span(timed: dict[str, Any]) -> dict[str, Any]:
    return {**timed, "start": float(timed["start"]), "end": float(timed["end"])}
