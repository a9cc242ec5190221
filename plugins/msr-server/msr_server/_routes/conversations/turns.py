"""From a conversation's turns to a topology's fields."""

import base64
import contextlib
from typing import Any

import attrs

from msr_server import _limits
from msr_server.routing import ApiError, Exchange, Model

_AUDIO_ID = "audio_msr_"


def audio_id(transcript: str) -> str:
    """A spoken reply's id holds its words, so that any replica can read it in a later turn."""
    return _AUDIO_ID + base64.urlsafe_b64encode(transcript.encode()).decode()


def spoken_words(reply_id: str, param: str) -> str:
    if reply_id.startswith(_AUDIO_ID):
        with contextlib.suppress(ValueError):
            return base64.b64decode(reply_id.removeprefix(_AUDIO_ID), b"-_", validate=True).decode()
    raise ApiError(f"'{param}' is not an id from this server; send the reply's text as content", param=param)


@attrs.frozen
class Media:
    data: str
    param: str


@attrs.define
class Turn:
    role: str
    #: Its place in the body, for errors.
    param: str
    #: Texts and pictures, in their order.
    parts: list[str | Media] = attrs.Factory(list)
    recordings: list[Media] = attrs.Factory(list)
    calls: list[dict[str, Any]] = attrs.Factory(list)
    #: The call that a tool's turn answers.
    call_id: str | None = None
    reasoning: str = ""

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def pictures(self) -> list[Media]:
        return [part for part in self.parts if isinstance(part, Media)]


async def conversation_fields(
    exchange: Exchange, turns: list[Turn], param: str, language: str | None = None
) -> dict[str, Any]:
    """`param` is the body's name for the conversation."""
    model = exchange.model
    last, pictures = turns[-1], [picture for turn in turns for picture in turn.pictures]
    _check_roles(model, turns)
    _check_pictures(model, pictures, param)
    _check_recordings(model, turns, param)
    in_place = "images" in model.fields
    # The fields `audio` and `image` join the turn that a topology makes from `prompt`, after the messages.
    apart = bool(last.recordings or (pictures and not in_place)) or "messages" not in model.fields
    earlier = turns[:-1] if apart else turns
    if apart and last.role != "user":
        raise ApiError("for this request, the last message must be the user's", param=param)
    if earlier and "messages" not in model.fields:
        raise ApiError(f"the model '{model.name}' takes one message and no history", param=param)
    fields: dict[str, Any] = {}
    if apart and last.text:
        model.need_field("prompt", f"{last.param}.content")
        fields["prompt"] = last.text
    media = ["audio"] * any(turn.recordings for turn in turns) + ["image", "images"] * bool(pictures)
    exchange.reserve(media)
    if pictures:
        images = await exchange.read_images([(picture.data, picture.param) for picture in pictures])
        fields |= {"images": images} if in_place else {"image": images[0]}
    if last.recordings:
        fields["audio"] = await exchange.read_audio(last.recordings[0].data, last.recordings[0].param)
    for turn in earlier:
        for recording in turn.recordings:
            turn.parts.insert(0, await _transcribe(exchange, recording, language))
    if earlier:
        fields["messages"] = [_as_message(turn, mark_pictures=in_place) for turn in earlier]
    return fields


def _as_message(turn: Turn, *, mark_pictures: bool) -> dict[str, Any]:
    message: dict[str, Any] = {"role": turn.role, "content": turn.text}
    if mark_pictures and turn.pictures:
        message["content"] = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in turn.parts
        ]
    if turn.reasoning:
        message["reasoning_content"] = turn.reasoning
    if turn.calls:
        message |= {"content": turn.text or None, "tool_calls": turn.calls}
    if turn.call_id is not None:
        message["tool_call_id"] = turn.call_id
    return message


def _check_roles(model: Model, turns: list[Turn]) -> None:
    for turn in turns:
        if turn.recordings and turn.role != "user":
            raise ApiError("only the user's messages can hold audio", param=turn.recordings[0].param)
        if turn.pictures and turn.role not in ("user", "tool"):
            text = "only the user's messages and tools' results can hold images"
            raise ApiError(text, param=turn.pictures[0].param)
        if turn.pictures and turn.role == "tool":
            model.need_field("images", turn.pictures[0].param)
        if turn.calls or turn.role == "tool":
            model.need_field("tools", turn.param)


def _check_pictures(model: Model, pictures: list[Media], param: str) -> None:
    if pictures and "images" not in model.fields:
        model.need_field("image", pictures[0].param)
        if len(pictures) > 1:
            text = f"the model '{model.name}' takes one image, not {len(pictures)}: it has no images input"
            raise ApiError(text, param=pictures[1].param)
    if len(pictures) > _limits.IMAGES:
        raise ApiError(f"a conversation can hold {_limits.IMAGES} images, not {len(pictures)}", param=param)


def _check_recordings(model: Model, turns: list[Turn], param: str) -> None:
    recordings = [recording for turn in turns for recording in turn.recordings]
    if recordings:
        model.need_field("audio", recordings[0].param)
    if len(recordings) > _limits.RECORDINGS:
        text = f"a conversation can hold {_limits.RECORDINGS} recordings, not {len(recordings)}"
        raise ApiError(text, param=param)
    for turn in turns:
        if len(turn.recordings) > 1:
            raise ApiError("a message can hold one recording", param=turn.recordings[1].param)
        if turn.recordings and turn is not turns[-1] and "transcript" not in model.terminals:
            text = f"the model '{model.name}' hears only the last message; send earlier turns as text"
            raise ApiError(text, param=turn.recordings[0].param)


async def _transcribe(exchange: Exchange, recording: Media, language: str | None) -> str:
    exchange.reserve(["audio"])
    audio = await exchange.read_audio(recording.data, recording.param)
    reply = await exchange.generate({"audio": audio, "language": language}, ["transcript"])
    exchange.release(audio)
    return str(reply.transcript).strip()
