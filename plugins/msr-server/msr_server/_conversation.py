"""From OpenAI's messages to a topology's fields: earlier turns as text, and at most one of each medium."""

import base64
import contextlib
from typing import Any

import attrs

from msr_server import _limits
from msr_server._errors import ApiError
from msr_server._models import Model
from msr_server._run import Run
from msr_server._schema import AudioPart, ChatBody, ImagePart, Message, TextPart
from msr_server._uploads import read_audio, read_image

_AUDIO_ID = "audio_msr_"


def audio_id(transcript: str) -> str:
    """A spoken reply's id holds its words, so that any replica can read it in a later turn."""
    return _AUDIO_ID + base64.urlsafe_b64encode(transcript.encode()).decode()


@attrs.frozen
class _Media:
    data: str
    param: str


@attrs.define
class _Turn:
    role: str
    texts: list[str] = attrs.Factory(list)
    recordings: list[_Media] = attrs.Factory(list)
    images: list[_Media] = attrs.Factory(list)

    @property
    def text(self) -> str:
        return "\n".join(self.texts)


async def conversation_fields(model: Model, body: ChatBody) -> dict[str, Any]:
    turns = [_read_turn(message, f"messages[{index}]") for index, message in enumerate(body.messages)]
    last, images = turns[-1], [image for turn in turns for image in turn.images]
    _check_media(model, turns, images)
    # Media join the turn that a topology makes from `prompt`, after the messages.
    apart = bool(images or last.recordings) or "messages" not in model.fields
    earlier = turns[:-1] if apart else turns
    if apart and last.role != "user":
        raise ApiError("for this request, the last message must be the user's", param="messages")
    if earlier and "messages" not in model.fields:
        raise ApiError(f"the model '{model.name}' takes one message and no history", param="messages")
    fields: dict[str, Any] = {}
    if apart and last.text:
        model.need_field("prompt", f"messages[{len(turns) - 1}].content")
        fields["prompt"] = last.text
    if images:
        fields["image"] = await read_image(images[0].data, images[0].param)
    if last.recordings:
        fields["audio"] = await read_audio(last.recordings[0].data, last.recordings[0].param)
    for turn in earlier:
        for recording in turn.recordings:
            turn.texts.insert(0, await _transcribe(model, recording, body.language))
    if earlier:
        fields["messages"] = [{"role": turn.role, "content": turn.text} for turn in earlier]
    return fields


def _read_turn(message: Message, where: str) -> _Turn:
    turn = _Turn(message.role)
    for index, part in enumerate(message.content or ()):
        match part:
            case TextPart():
                turn.texts.append(part.text)
            case AudioPart():
                turn.recordings.append(_Media(part.input_audio.data, f"{where}.content[{index}].input_audio"))
            case ImagePart():
                turn.images.append(_Media(part.image_url.url, f"{where}.content[{index}].image_url"))
    if (turn.recordings or turn.images) and turn.role != "user":
        raise ApiError("only the user's messages can hold audio or images", param=f"{where}.content")
    if message.audio is not None and turn.role != "assistant":
        raise ApiError("only the assistant's messages can have 'audio'", param=f"{where}.audio")
    if message.audio is not None and not turn.text:
        turn.texts = [_spoken_words(message.audio.id, f"{where}.audio.id")]
    elif not message.content:
        text = f"'{where}.content' is required"
        raise ApiError(text, param=f"{where}.content", code="missing_required_parameter")
    return turn


def _spoken_words(reply_id: str, param: str) -> str:
    if reply_id.startswith(_AUDIO_ID):
        with contextlib.suppress(ValueError):
            return base64.b64decode(reply_id.removeprefix(_AUDIO_ID), b"-_", validate=True).decode()
    raise ApiError(f"'{param}' is not an id from this server; send the reply's text as content", param=param)


def _check_media(model: Model, turns: list[_Turn], images: list[_Media]) -> None:
    recordings = [recording for turn in turns for recording in turn.recordings]
    for field, media in (("image", images), ("audio", recordings)):
        if media:
            model.need_field(field, media[0].param)
    if len(images) > 1:
        raise ApiError(f"a conversation can hold one image, not {len(images)}", param=images[1].param)
    if len(recordings) > _limits.RECORDINGS:
        text = f"a conversation can hold {_limits.RECORDINGS} recordings, not {len(recordings)}"
        raise ApiError(text, param="messages")
    for turn in turns:
        if len(turn.recordings) > 1:
            raise ApiError("a message can hold one recording", param=turn.recordings[1].param)
        if turn.recordings and turn is not turns[-1] and "transcript" not in model.terminals:
            text = f"the model '{model.name}' hears only the last message; send earlier turns as text"
            raise ApiError(text, param=turn.recordings[0].param)


async def _transcribe(model: Model, recording: _Media, language: str | None) -> str:
    audio = await read_audio(recording.data, recording.param)
    async with Run(model, {"audio": audio, "language": language}, ["transcript"]) as run:
        return "".join([text async for chunks in run for _, text in chunks]).strip()
