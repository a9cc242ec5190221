"""One reply, as the events from `response.created` to `response.done`."""

from collections.abc import Iterator
from typing import Any

import attrs

from msr_live import _events as events
from msr_live._messages import Message
from msr_live._realtime.errors import error_type
from msr_live._realtime.formats import Encoder
from msr_live._realtime.items import as_item
from msr_live._realtime.schema import Session

Events = Iterator[dict[str, Any]]

#: A reply's status as the protocol's, with the reason.
_ENDS = {
    "completed": ("completed", None),
    "length": ("incomplete", "max_output_tokens"),
    "interrupted": ("cancelled", "turn_detected"),
    "cancelled": ("cancelled", "client_cancelled"),
    "failed": ("failed", None),
}


@attrs.frozen
class Asked:
    """What a response was started with."""

    session: Session
    #: None for a response outside the conversation.
    conversation_id: str | None
    metadata: dict[str, str] | None = None


class ResponseEvents:
    def __init__(self, started: events.ReplyStarted, asked: Asked) -> None:
        self._id, self._speak, self._asked = started.reply_id, started.speak, asked
        self._encoder = Encoder(asked.session.audio.output.format.type)
        self._words = "response.output_audio_transcript" if started.speak else "response.output_text"
        #: The items that are done.
        self._output: list[dict[str, Any]] = []
        #: The message that is being written.
        self._open: Message | None = None
        #: The item before the newest one in the conversation.
        self.previous_id: str | None = None

    def created(self) -> Events:
        yield {"type": "response.created", "response": self._describe("in_progress")}

    def begin(self, message_id: str) -> Events:
        if self._open is None:
            self._open = Message("assistant", id=message_id, audio_seconds=0.0 if self._speak else None)
            yield from self._item_added(as_item(self._open, "in_progress") | {"content": []})
            yield self._of_part("response.content_part.added", part=self._part(""))

    def text(self, event: events.ReplyText) -> Events:
        yield from self.begin(event.message_id)
        assert self._open is not None
        self._open = attrs.evolve(self._open, text=self._open.text + event.text)
        yield self._of_part(f"{self._words}.delta", delta=event.text)

    def audio(self, event: events.ReplyAudio) -> Events:
        yield from self.begin(event.message_id)
        yield from self._sound(self._encoder.push(event.audio))

    def end_message(self, status: str = "completed", *, flush: bool = True) -> Events:
        if (message := self._open) is None:
            return
        if self._speak:
            yield from self._sound(self._encoder.flush() if flush else [])
            yield self._of_part("response.output_audio.done")
        yield self._of_part(f"{self._words}.done", **{"transcript" if self._speak else "text": message.text})
        yield self._of_part("response.content_part.done", part=self._part(message.text))
        yield from self._item_done(as_item(message, status))
        self._open = None

    def call(self, event: events.ToolCalled) -> Events:
        yield from self.end_message()
        call = event.call
        item = as_item(Message("assistant", id=event.message_id, tool_call=call))
        yield from self._item_added(item | {"status": "in_progress", "arguments": ""})
        where = {**self._place(), "item_id": event.message_id, "call_id": call.id}
        kind = "response.function_call_arguments"
        yield {"type": f"{kind}.delta", **where, "delta": call.arguments}
        yield {"type": f"{kind}.done", **where, "name": call.name, "arguments": call.arguments}
        yield from self._item_done(item)

    def ended(self, event: events.ReplyEnded) -> Events:
        status, reason = _ENDS[event.status]
        if self._open is not None:
            # After a stop it has only the words whose sound was sent.
            self._open = event.messages[0]
            whole = status == "completed"
            yield from self.end_message("completed" if whole else "incomplete", flush=status != "cancelled")
        response = self._describe(status)
        if status == "failed":
            error = {"type": error_type(event.code), "code": event.code, "message": event.error}
            response["status_details"] = {"type": status, "error": error}
        elif reason:
            response["status_details"] = {"type": status, "reason": reason}
        yield {"type": "response.done", "response": response | {"usage": _usage(event.usage)}}

    def _describe(self, status: str) -> dict[str, Any]:
        session = self._asked.session
        return {
            "id": self._id,
            "object": "realtime.response",
            "status": status,
            "status_details": None,
            "output": list(self._output),
            "conversation_id": self._asked.conversation_id,
            "output_modalities": ["audio" if self._speak else "text"],
            "max_output_tokens": session.max_output_tokens,
            "audio": {"output": session.audio.output.model_dump(exclude={"speed"})},
            "usage": None,
            "metadata": self._asked.metadata,
        }

    def _item_added(self, item: dict[str, Any]) -> Events:
        yield {"type": "response.output_item.added", **self._place(), "item": item}
        if self._asked.conversation_id:
            yield {"type": "conversation.item.added", "previous_item_id": self.previous_id, "item": item}

    def _item_done(self, item: dict[str, Any]) -> Events:
        if self._asked.conversation_id:
            yield {"type": "conversation.item.done", "previous_item_id": self.previous_id, "item": item}
        yield {"type": "response.output_item.done", **self._place(), "item": item}
        self._output.append(item)

    def _sound(self, pieces: list[str]) -> Events:
        for piece in pieces:
            yield self._of_part("response.output_audio.delta", delta=piece)

    def _part(self, words: str) -> dict[str, str]:
        return {"type": "audio", "transcript": words} if self._speak else {"type": "text", "text": words}

    def _place(self) -> dict[str, Any]:
        return {"response_id": self._id, "output_index": len(self._output)}

    def _of_part(self, kind: str, **fields: Any) -> dict[str, Any]:
        assert self._open is not None
        return {"type": kind, **self._place(), "item_id": self._open.id, "content_index": 0, **fields}


def _usage(usage: events.Usage | None) -> dict[str, Any]:
    """Clients need numbers, so a reply that was not counted has zeros. The model sees only text."""
    read, written, cached = attrs.astuple(usage or events.Usage(0, 0))
    return {
        "total_tokens": read + written,
        "input_tokens": read,
        "output_tokens": written,
        "input_token_details": {"text_tokens": read, "audio_tokens": 0, "cached_tokens": cached},
        "output_token_details": {"text_tokens": written, "audio_tokens": 0},
    }
