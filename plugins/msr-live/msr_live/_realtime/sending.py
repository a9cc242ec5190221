"""A conversation's events as the protocol's."""

from typing import Any

import msr_framework as msr
from msr_live import _events as events
from msr_live._messages import new_id
from msr_live._realtime.errors import refusal_event
from msr_live._realtime.items import as_item
from msr_live._realtime.response import Asked, Events, ResponseEvents
from msr_live._realtime.schema import Session, TurnDetection

_TRANSCRIPTION = "conversation.item.input_audio_transcription"


class Translator:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.conversation_id = new_id("conv")
        #: Notes of the client's requests, each until the event that it leads to has come.
        self.asked: dict[str, Asked] = {}
        self.created: set[str] = set()
        #: The spoken turns that have no words yet.
        self.untranscribed: set[str] = set()
        self._responses: dict[str, ResponseEvents] = {}

    def translate(self, event: events.Event) -> Events:
        match event:
            case events.SpeechStarted() | events.SpeechStopped():
                yield self._speech(event)
            case events.MessageAdded():
                yield from self._added(event)
            case events.Transcribed() | events.TranscriptionFailed():
                yield from self._transcript(event)
            case events.ReplyStarted(reply_id):
                asked = self.asked.pop(reply_id, None) or Asked(self.session, self.conversation_id)
                self._responses[reply_id] = ResponseEvents(event, asked)
                yield from self._responses[reply_id].created()
            case events.ReplyText(reply_id):
                yield from self._responses[reply_id].text(event)
            case events.ReplyAudio(reply_id):
                yield from self._responses[reply_id].audio(event)
            case events.ToolCalled(reply_id):
                yield from self._responses[reply_id].call(event)
            case events.ReplyEnded(reply_id):
                yield from self._responses.pop(reply_id).ended(event)
            case events.MessageTruncated(message):
                where = {"item_id": message.id, "content_index": 0}
                end = round(1000 * (message.audio_seconds or 0))
                yield {"type": "conversation.item.truncated", **where, "audio_end_ms": end}
            case events.MessageDeleted(message_id):
                # Also when it went to make room, so that a client's copy of the talk stays true.
                yield {"type": "conversation.item.deleted", "item_id": message_id}
            case events.Closed(reason, error) if error:
                yield refusal_event(msr.Refused(f"the session has ended: {error}", code=reason))

    def _speech(self, event: events.SpeechStarted | events.SpeechStopped) -> dict[str, Any]:
        """The protocol's times take in the padding before the speech, and the silence after it."""
        turns = self.session.audio.input.turn_detection or TurnDetection()
        at = round(1000 * event.at)
        if isinstance(event, events.SpeechStarted):
            kind, time = "started", {"audio_start_ms": max(0, at - turns.prefix_padding_ms)}
        else:
            silence = turns.silence_duration_ms if event.reason == "silence" else 0
            kind, time = "stopped", {"audio_end_ms": at + silence}
        return {"type": f"input_audio_buffer.speech_{kind}", "item_id": event.message_id, **time}

    def _added(self, event: events.MessageAdded) -> Events:
        message, after = event.message, {"previous_item_id": event.previous_id}
        if event.reply_id is not None:
            response = self._responses[event.reply_id]
            yield from response.end_message()
            response.previous_id = event.previous_id
            if message.tool_call is None:
                yield from response.begin(message.id)
            return
        if message.audio_seconds is not None:
            self.untranscribed.add(message.id)
        # Calls that the topology ran are items of no response, since a client would run those again.
        if message.role == "user" and message.id not in self.created:
            yield {"type": "input_audio_buffer.committed", "item_id": message.id, **after}
        self.created.discard(message.id)
        for kind in ("added", "done"):
            yield {"type": f"conversation.item.{kind}", "item": as_item(message), **after}

    def _transcript(self, event: events.Transcribed | events.TranscriptionFailed) -> Events:
        item_id = event.message_id if isinstance(event, events.TranscriptionFailed) else event.message.id
        self.untranscribed.discard(item_id)
        where = {"item_id": item_id, "content_index": 0}
        if isinstance(event, events.TranscriptionFailed):
            # Sent even if no transcripts were asked for, since the turn then gets no reply.
            error = {"type": "transcription_error", "code": event.code, "message": event.error}
            yield {"type": f"{_TRANSCRIPTION}.failed", **where, "error": error}
        elif self.session.audio.input.transcription is not None:
            if words := event.message.text:
                yield {"type": f"{_TRANSCRIPTION}.delta", **where, "delta": words}
            usage = {"type": "duration", "seconds": event.message.audio_seconds}
            yield {"type": f"{_TRANSCRIPTION}.completed", **where, "transcript": words, "usage": usage}
