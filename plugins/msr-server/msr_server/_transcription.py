"""/v1/audio/transcriptions and /v1/audio/translations."""

import zlib
from types import MappingProxyType
from typing import Any, BinaryIO, Literal

import pydantic
from pydantic_core import to_json
from python_multipart.exceptions import FormParserError
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

import msr_framework as msr
from msr_server import _limits
from msr_server._admission import Ticket
from msr_server._answer import EVENTS, JSON, Answer, Pieces, event
from msr_server._errors import ApiError
from msr_server._models import Model
from msr_server._run import Run
from msr_server._schema import Body
from msr_server._uploads import read_audio

_GRANULARITIES = "timestamp_granularities[]"
_LISTS = (_GRANULARITIES, "keywords[]", "languages[]")
_TEXT_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


class TranscriptionForm(Body):
    """The fields beside the file. A form's values are all strings."""

    model_config = pydantic.ConfigDict(strict=False)
    only_at = MappingProxyType({"chunking_strategy": ("auto",)})

    model: str
    language: str = ""
    languages: list[str] = pydantic.Field([], alias="languages[]")
    prompt: str = ""
    keywords: list[str] = pydantic.Field([], alias="keywords[]")
    temperature: float = pydantic.Field(0, ge=0, le=1)
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    granularities: list[Literal["segment", "word"]] = pydantic.Field([], alias="timestamp_granularities[]")
    stream: bool = False
    msr_details: bool = False

    @property
    def timestamps(self) -> str | None:
        if self.response_format in ("json", "text"):
            return None
        # The words' own times say where a long segment is best split into cues.
        for_cues = self.response_format != "verbose_json" and not self.granularities
        return "word" if for_cues or "word" in self.granularities else "segment"


class _FormParser(MultiPartParser):
    """Starlette's keeps a MiB of the file, and a MiB of each other field, in memory that nobody counts."""

    spool_max_size = _limits.FREE_BYTES

    def __init__(self, request: Request, ticket: Ticket) -> None:
        super().__init__(request.headers, request.stream(), max_files=1, max_fields=_limits.FORM_FIELDS)
        self._ticket, self._text_bytes = ticket, 0

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._current_part.file is None:
            self._text_bytes += end - start
            if self._text_bytes > _limits.CHARACTERS:
                raise MultiPartException(f"its fields hold more than {_limits.CHARACTERS:,} bytes")
            self._ticket.admission.bodies.add(self._ticket, end - start)
        super().on_part_data(data, start, end)


async def read_form(request: Request, ticket: Ticket) -> tuple[TranscriptionForm, BinaryIO]:
    """The file waits on disk, for as long as the ticket has its input."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise _no_file()
    try:
        form = await _FormParser(request, ticket).parse()
    except (MultiPartException, FormParserError) as error:
        raise ApiError(f"the multipart/form-data body cannot be read: {str(error)[:200]}") from error
    for _, value in form.multi_items():
        if isinstance(value, UploadFile):
            ticket.input.callback(value.file.close)
    values: dict[str, Any] = dict(form)
    file = values.pop("file", None)
    if not isinstance(file, UploadFile):
        raise _no_file()
    # A list's field is repeated, and not every client puts brackets after its name.
    for listed in _LISTS:
        names = [name for name in (listed, listed.removesuffix("[]")) if values.pop(name, None) is not None]
        values[listed] = [value for name in names for value in form.getlist(name) if value]
    return TranscriptionForm.from_values(values), file.file


def _no_file() -> ApiError:
    text = "'file' is required, as an upload in a multipart/form-data body"
    return ApiError(text, param="file", code="missing_required_parameter")


def answer_transcription(
    model: Model, ticket: Ticket, form: TranscriptionForm, file: BinaryIO, task: str | None
) -> Answer:
    media_type = EVENTS if form.stream else _TEXT_TYPES.get(form.response_format, JSON)
    if form.msr_details and media_type not in (JSON, EVENTS):
        raise ApiError("'msr_details' needs a JSON response_format, or a stream", param="msr_details")
    if form.granularities and not form.timestamps:
        raise ApiError(f"'{_GRANULARITIES}' needs response_format 'verbose_json'", param=_GRANULARITIES)
    if form.timestamps and form.stream:
        raise ApiError("a stream carries no times: it needs response_format 'json' or 'text'", param="stream")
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
    return Answer(_transcribe(model, ticket, form, file, task), media_type, streamed=form.stream)


async def _transcribe(
    model: Model, ticket: Ticket, form: TranscriptionForm, file: BinaryIO, task: str | None
) -> Pieces:
    model.reserve(ticket, ["audio"])
    audio = await read_audio(ticket, file, "file")
    asked = {
        "task": task,
        "languages": form.languages,
        "prompt": form.prompt,
        "keywords": form.keywords,
        "temperature": form.temperature,
        "timestamps": form.timestamps,
    }
    options = {key: value for key, value in asked.items() if value and "transcription" in model.fields}
    fields = {"audio": audio, "language": form.language or None, "transcription": options or None}
    pieces: list[str] = []
    segments: list[dict[str, Any]] = []
    terminals = ["transcript", "segments"] if form.timestamps else ["transcript"]
    async with Run(model, ticket, fields, terminals) as run:
        async for chunks in run:
            pieces.append("".join(chunk for terminal, chunk in chunks if terminal == "transcript"))
            segments += [one for terminal, chunk in chunks if terminal == "segments" for one in chunk]
            if form.stream:
                yield event({"type": "transcript.text.delta", "delta": pieces[-1]})
    text = "".join(pieces)
    details: dict[str, Any] = {"msr": run.details()} if form.msr_details else {}
    heard = _language(run.response)
    if form.languages:
        details["languages"] = [{"code": heard}] if heard else []
    body = {"text": text, "usage": {"type": "duration", "seconds": audio.duration}, **details}
    if form.stream:
        yield event({"type": "transcript.text.done", "text": text, **details})
    elif form.response_format == "json":
        yield to_json(body)
    elif form.response_format == "verbose_json":
        language = "en" if task == "translate" else heard or form.language or "unknown"
        about = {"task": task or "transcribe", "language": language, "duration": audio.duration}
        yield to_json(about | body | _times(segments, form), inf_nan_mode="null", fallback=_plain)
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


def _span(timed: dict[str, Any]) -> dict[str, Any]:
    return {**timed, "start": float(timed["start"]), "end": float(timed["end"])}


def _plain(value: Any) -> Any:
    """A stage's own keys may hold NumPy's or torch's numbers."""
    return value.tolist()
