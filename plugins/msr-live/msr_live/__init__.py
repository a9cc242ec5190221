"""Live conversation with an MSR engine. Importing this imports no model and no sound library."""

from collections.abc import Callable

import msr_framework as msr
from msr_live._cli.chat import chat as _chat
from msr_live._cli.talk import talk as _talk
from msr_live._conversation import Conversation
from msr_live._events import (
    Closed,
    Event,
    Interrupted,
    MessageAdded,
    MessageDeleted,
    MessageTruncated,
    ReplyAudio,
    ReplyEnded,
    ReplyReasoning,
    ReplyStarted,
    ReplyText,
    SpeechStarted,
    SpeechStopped,
    ToolCalled,
    ToolRan,
    Transcribed,
    TranscriptionFailed,
    Usage,
)
from msr_live._messages import Message, ToolCall
from msr_live._settings import Settings

__all__ = [
    "Closed",
    "Conversation",
    "Event",
    "Interrupted",
    "Message",
    "MessageAdded",
    "MessageDeleted",
    "MessageTruncated",
    "ReplyAudio",
    "ReplyEnded",
    "ReplyReasoning",
    "ReplyStarted",
    "ReplyText",
    "Settings",
    "SpeechStarted",
    "SpeechStopped",
    "ToolCall",
    "ToolCalled",
    "ToolRan",
    "Transcribed",
    "TranscriptionFailed",
    "Usage",
]


@msr.hookimpl
def msr_commands() -> dict[str, Callable[[list[str]], int]]:
    return {"chat": _chat, "talk": _talk}
