"""/v1/audio/transcriptions."""

from typing import Any

from pydantic_core import to_json
from starlette.datastructures import UploadFile
from starlette.requests import Request

from msr_server._answer import EVENTS, JSON, Answer, Pieces, event
from msr_server._errors import ApiError
from msr_server._models import Model
from msr_server._run import Run
from msr_server._schema import TranscriptionForm
from msr_server._uploads import read_audio


async def read_form(request: Request) -> tuple[TranscriptionForm, bytes]:
    async with request.form(max_files=1, max_fields=100) as form:
        values: dict[str, Any] = dict(form)
        file = values.pop("file", None)
        if not isinstance(file, UploadFile):
            text = "'file' is required, as an upload in a multipart/form-data body"
            raise ApiError(text, param="file", code="missing_required_parameter")
        return TranscriptionForm.from_values(values), await file.read()


def answer_transcription(model: Model, form: TranscriptionForm, file: bytes) -> Answer:
    if form.language:
        model.need_field("language", "language")
    media_type = EVENTS if form.stream else JSON if form.response_format == "json" else "text/plain"
    if form.msr_details and media_type == "text/plain":
        raise ApiError("'msr_details' needs response_format 'json', or a stream", param="msr_details")
    return Answer(_transcribe(model, form, file), media_type, streamed=form.stream)


async def _transcribe(model: Model, form: TranscriptionForm, file: bytes) -> Pieces:
    audio = await read_audio(file, "file")
    pieces: list[str] = []
    async with Run(model, {"audio": audio, "language": form.language or None}, ["transcript"]) as run:
        async for chunks in run:
            pieces.append("".join(text for _, text in chunks))
            if form.stream:
                yield event({"type": "transcript.text.delta", "delta": pieces[-1]})
    text = "".join(pieces)
    details = {"msr": run.details()} if form.msr_details else {}
    if form.stream:
        yield event({"type": "transcript.text.done", "text": text, **details})
    elif form.response_format == "json":
        yield to_json({"text": text, "usage": {"type": "duration", "seconds": audio.duration}, **details})
    else:
        yield f"{text}\n".encode()
