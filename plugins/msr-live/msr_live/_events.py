"""What a conversation tells its application."""

from typing import Literal

import attrs

import msr_framework as msr
from msr_live._messages import Message, ToolCall

StopCause = Literal["silence", "limit", "commit", "clear"]
ReplyStatus = Literal["completed", "length", "interrupted", "cancelled", "failed"]
CloseCause = Literal["closed", "idle", "not_read"]


@attrs.frozen
class Event:
    """The base of all events. More kinds may be added, so pass over those that you do not know."""


@attrs.frozen
class SpeechStarted(Event):
    #: The id that the turn's message will have.
    message_id: str
    #: Seconds into all the audio pushed, counted in samples.
    at: float


@attrs.frozen
class SpeechStopped(Event):
    message_id: str
    #: Where the last word ended, without the silence after it.
    at: float
    reason: StopCause


@attrs.frozen
class MessageAdded(Event):
    """A spoken turn and a reply are added with no text, which comes later."""

    message: Message
    #: The message before it, or None for the first.
    previous_id: str | None
    #: The reply that is writing it, if any.
    reply_id: str | None = None


@attrs.frozen
class Transcribed(Event):
    message: Message


@attrs.frozen
class TranscriptionFailed(Event):
    message_id: str
    error: str
    code: str | None


@attrs.frozen
class MessageTruncated(Event):
    """An assistant message now has only the words that were heard."""

    message: Message
    #: Whether `truncate` asked for it, as against an interruption.
    requested: bool


@attrs.frozen
class MessageDeleted(Event):
    message_id: str
    #: Whether `delete` asked for it, as against the talk outgrowing the model's context or a limit.
    requested: bool


@attrs.frozen
class ReplyStarted(Event):
    reply_id: str
    #: Whether it will be spoken.
    speak: bool


@attrs.frozen
class ReplyText(Event):
    reply_id: str
    message_id: str
    text: str


@attrs.frozen
class ReplyReasoning(Event):
    """What the model thinks before it answers. It is not spoken."""

    reply_id: str
    text: str


@attrs.frozen
class ReplyAudio(Event):
    """At the voice's own sample rate."""

    reply_id: str
    message_id: str
    audio: msr.Audio


@attrs.frozen
class ToolCalled(Event):
    reply_id: str
    message_id: str
    call: ToolCall


@attrs.frozen
class ToolRan(Event):
    """The topology has run a tool of its own. The application has nothing to do."""

    reply_id: str
    call: ToolCall
    result: str


@attrs.frozen
class Usage:
    prompt_tokens: int
    completion_tokens: int
    #: Those of the prompt that came from a cache.
    cached_tokens: int = 0


@attrs.frozen
class ReplyEnded(Event):
    """The last event of every reply. Its sound may still be playing."""

    reply_id: str
    status: ReplyStatus
    #: What it made: its words, if any, then a message for each tool call.
    messages: tuple[Message, ...]
    #: None if the reply was stopped, or the model does not count.
    usage: Usage | None = None
    error: str = ""
    code: str | None = None
    #: The engine's response, unless the reply was stopped or never accepted.
    response: msr.Response | None = attrs.field(default=None, repr=False)


@attrs.frozen
class Interrupted(Event):
    """Stop playing, and drop the sound that waits to be played."""


@attrs.frozen
class Closed(Event):
    """The last event of all."""

    reason: CloseCause
    #: A sentence for a person, unless the application closed the talk itself.
    error: str = ""
