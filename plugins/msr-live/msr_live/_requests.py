"""The two requests that a talk makes of its engine: for a transcript, and for an answer."""

import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import msr_framework as msr
from msr_live._history import oldest_turns
from msr_live._messages import Message, size
from msr_live._prompt import reply_payload
from msr_live._settings import Settings

TOO_LONG = "context_length_exceeded"
_BUSY_SECONDS = 5.0
# A guess is stale this long after its pause should have ended the turn: the sound has stopped coming.
_STALE_SECONDS = 5.0
# Unread chunks at which the engine pauses. An answer that is held back is simply not read, so the model
# writes just enough for the voice's first piece, and then leaves the cores to the voice.
_CAPACITIES = {"text": 32, "audio": 2, "tool_calls": None, "reasoning": 32, "steps": None}


class _Call:
    """A request that any thread may cancel or confirm, also before it is submitted."""

    def __init__(self, engine: msr.Engine, settings: Settings, guess: bool) -> None:
        self._engine = engine
        self._cancelled = threading.Event()
        self._guess, self._guess_refused = guess, False
        self._stale_at = time.monotonic() + settings.silence_seconds + _STALE_SECONDS
        self._submitting = threading.Lock()
        self.request: msr.Request | None = None

    @property
    def cancelled(self) -> bool:
        return self._cancelled.is_set()

    def cancel(self) -> None:
        self._cancelled.set()
        if self.request is not None:
            self.request.cancel()

    def confirm(self) -> bool:
        """Make a guess real. False if it was refused, gave way or went stale, and so must be done anew."""
        with self._submitting:
            self._guess = False
            return not (self._guess_refused or self.cancelled) and (
                not self.request or self.request.confirm()
            )

    def drop_if_stale(self) -> None:
        if self._guess and time.monotonic() >= self._stale_at:
            self.cancel()

    def _submit(self, payload: Mapping[str, Any], sinks: msr.Sinks) -> msr.Request:
        deadline = time.monotonic() + _BUSY_SECONDS
        while not self.cancelled:
            try:
                with self._submitting:
                    self._guess_refused = self._guess
                    self.request = request = self._engine.submit(payload, sinks, guess=self._guess)
                    self._guess_refused = False
            except msr.Refused as refusal:
                if self._guess_refused or not refusal.retryable:
                    raise
                if time.monotonic() >= deadline:
                    raise msr.Refused(str(refusal), retryable=True, code="busy") from refusal
                self._cancelled.wait(0.02)
            else:
                if self.cancelled:
                    request.cancel()
                return request
        raise msr.Refused("it was cancelled")


class Transcription(_Call):
    def __init__(
        self, engine: msr.Engine, message_id: str, audio: msr.Audio, settings: Settings, *, guess: bool
    ) -> None:
        super().__init__(engine, settings, guess)
        self.message = Message("user", id=message_id, audio_seconds=audio.duration)
        self.seconds = audio.duration
        self.options = (settings.language, settings.transcription)
        self._payload = {
            "request:audio": audio,
            "request:language": settings.language or None,
            "request:transcription": settings.transcription or None,
        }
        self.done = False
        self.failure: msr.Refused | None = None

    def run(self) -> str:
        """Blocks. After a failure it gives no text."""
        try:
            response = self._submit(
                self._payload, msr.Sinks(transcript=(text := msr.StreamChannel()))
            ).result()
            if not response.ok:
                raise msr.Refused(response.error, code=response.code)
            if text.reason is msr.FinishReason.CANCELLED:
                raise msr.Refused("the engine was closed")
            return "".join(text).strip()
        except msr.Refused as refusal:
            # Its traceback would keep the sound until a garbage collection.
            self.failure = msr.Refused(str(refusal), code=refusal.code)
            return ""


class Answer(_Call):
    """It leaves out the oldest turns until the model takes the rest."""

    def __init__(
        self, engine: msr.Engine, messages: Sequence[Message], settings: Settings, *, guess: bool
    ) -> None:
        super().__init__(engine, settings, guess)
        self.asked, self.settings = list(messages), settings
        self.kept = list(messages)
        self.dropped: list[Message] = []
        self.was_too_long = False
        #: Whether the topology ran tools of its own. Their calls and results are then in `kept` too.
        self.ran_tools = False
        self.channels: dict[str, msr.StreamChannel] = {}

    def submit(self) -> msr.Request:
        wanted = {
            "text": True,
            "audio": self.settings.speak,
            "tool_calls": bool(self.settings.tools),
            "reasoning": self._engine.terminals.get("reasoning") == "text",
            "steps": self._engine.terminals.get("steps") == "messages",
        }
        while True:
            self.channels = {name: msr.StreamChannel(_CAPACITIES[name]) for name in wanted if wanted[name]}
            payload = reply_payload(self._engine, self.kept, self.settings)
            try:
                return self._submit(payload, msr.Sinks(**self.channels))
            except msr.Refused as refusal:
                if refusal.code != TOO_LONG or not self.shorten():
                    raise

    def shorten(self) -> bool:
        """By a third at once: each cut makes the model read all the rest again."""
        self.was_too_long = True
        self.leave_out(oldest := oldest_turns(self.kept, sum(map(size, self.kept)) / 3))
        return bool(oldest)

    def leave_out(self, oldest: Sequence[Message]) -> None:
        gone = {message.id for message in oldest}
        self.kept = [message for message in self.kept if message.id not in gone]
        self.dropped += oldest
