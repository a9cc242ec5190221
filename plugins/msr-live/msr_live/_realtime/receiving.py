"""A client's events as calls on its conversation."""

import asyncio
import reprlib
from collections.abc import Callable
from typing import Any

import msr_framework as msr
from msr_live._messages import Message, new_id
from msr_live._realtime import schema, session
from msr_live._realtime.errors import BadEvent
from msr_live._realtime.formats import Decoder
from msr_live._realtime.items import as_item, read_item
from msr_live._realtime.response import Asked
from msr_live._realtime.sending import Translator
from msr_live._realtime.talk import Talk
from msr_live._settings import can_reply
from msr_server.routing import param_path


class Receiver:
    """`check_model` raises `Refused` for a name that means another model than this talk's."""

    def __init__(
        self, engine: msr.Engine, voices: list[str], first: schema.Session, check_model: Callable[[str], None]
    ) -> None:
        self._engine, self._voices, self._check_model = engine, voices, check_model
        self._id = new_id("sess")
        self._decoder = Decoder(first.audio.input.format.type)
        self.translator = Translator(first)
        self.talk = Talk(engine, **session.settings(first, engine, voices))

    def session_event(self, kind: str) -> dict[str, Any]:
        return {
            "type": kind,
            "session": {"id": self._id} | session.describe(self.translator.session, self._engine),
        }

    async def receive(self, given: dict[str, Any]) -> dict[str, Any] | None:
        """Gives the answer, unless one of the conversation's own events is that. Raises `Refused`."""
        talk = self.talk
        match given.get("type"):
            case "input_audio_buffer.append":
                await asyncio.to_thread(self._append, schema.Append.read(given))
            case "input_audio_buffer.commit":
                schema.Event.read(given)
                talk.commit_audio()
            case "input_audio_buffer.clear":
                schema.Event.read(given)
                talk.clear_audio()
                self._decoder = Decoder(self._decoder.name)
                return {"type": "input_audio_buffer.cleared"}
            case "session.update":
                self._update(schema.SessionUpdate.read(given).session)
                return self.session_event("session.updated")
            case "conversation.item.create":
                self._create(schema.ItemCreate.read(given))
            case "conversation.item.retrieve":
                item = as_item(talk.get(schema.OfItem.read(given).item_id))
                return {"type": "conversation.item.retrieved", "item": item}
            case "conversation.item.truncate":
                cut = schema.ItemTruncate.read(given)
                talk.truncate(cut.item_id, cut.audio_end_ms / 1000)
            case "conversation.item.delete":
                talk.delete(schema.OfItem.read(given).item_id)
            case "response.create":
                self._respond(schema.ResponseCreate.read(given).response)
            case "response.cancel":
                talk.cancel(schema.ResponseCancel.read(given).response_id)
            case "output_audio_buffer.clear":
                why = "a socket has no output buffer: use response.cancel and conversation.item.truncate"
                raise BadEvent(why, "type", "unsupported")
            case None:
                raise BadEvent("'type' is required", "type", "missing_required_parameter")
            case kind:
                raise BadEvent(f"there is no client event of the type {reprlib.repr(kind)}", "type")
        return None

    def _append(self, event: schema.Append) -> None:
        self.talk.push_audio(self._decoder.decode(event.audio, "audio"))

    def _update(self, changes: dict[str, Any]) -> None:
        old = self.translator.session
        new = session.updated(old, changes, "session")
        heard = new.audio.input
        if name := new.model if new.type == "realtime" else heard.transcription and heard.transcription.model:
            self._check_model(name)
        if new.type != old.type == "transcription" and not can_reply(self._engine):
            raise BadEvent("this model only transcribes", "session.type", "unsupported")
        self.talk.update(**session.settings(new, self._engine, self._voices))
        self.translator.session = new.model_copy(update={"model": old.model})
        if heard.format.type != self._decoder.name:
            self._decoder = Decoder(heard.format.type)

    def _create(self, event: schema.ItemCreate) -> None:
        message, recording = read_item(event.item, "item")
        first = event.previous_item_id == "root"
        after = None if first else event.previous_item_id
        if recording is None:
            self.talk.add(message, after=after, first=first)
        else:
            audio = Decoder(self._decoder.name).decode(recording, "item.content[0].audio")
            self.talk.add_audio(audio, id=message.id, after=after, first=first)
        self.translator.created.add(message.id)

    def _respond(self, given: dict[str, Any]) -> None:
        if self.translator.session.type == "transcription":
            raise BadEvent("a transcription session has no responses", "type", "unsupported")
        own, response = session.for_response(self.translator.session, given)
        messages = (
            None if response.input is None else [self._input(*pair) for pair in enumerate(response.input)]
        )
        keep = response.conversation == "auto"
        settings = session.reply_settings(own, self._engine, self._voices, "response")
        reply_id = self.talk.reply(messages=messages, keep=keep, **settings)
        conversation_id = self.translator.conversation_id if keep else None
        self.translator.asked[reply_id] = Asked(own, conversation_id, response.metadata)

    def _input(self, index: int, given: dict[str, Any]) -> Message:
        within = ("response", "input", index)
        if given.get("type") == "item_reference":
            message = self.talk.get(schema.Reference.read(given, *within).id)
            unheard = message.id in self.translator.untranscribed and not message.text
        else:
            message, recording = read_item(given, *within)
            unheard = recording is not None
        if unheard:
            why = "a response's input cannot hold audio until it is an item with a transcript"
            raise BadEvent(why, param_path(*within), "unsupported")
        return message
