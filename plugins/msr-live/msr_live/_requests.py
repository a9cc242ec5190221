"""The two requests that a talk makes of its engine: for a transcript, and for an answer."""

import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msr_framework as msr
from msr_live._history import call_rounds, oldest_turns
from msr_live._messages import Message, ToolCall, size
from msr_live._settings import Settings

_T = TypeVar("_T")

TOO_LONG = "context_length_exceeded"
_BUSY_SECONDS = 5.0
# Unread chunks at which the engine pauses. An answer that is held back is simply not read, so the model
# writes just enough for the voice's first piece, and then leaves the cores to the voice.
_CAPACITIES = {"text": 32, "audio": 2, "tool_calls": None, "reasoning": 32, "steps": None}


class _Call:
    """A request that any thread may cancel or confirm, also before it is submitted."""

    def __init__(self, engine: msr.Engine, guess: bool) -> None:
        self._engine = engine
        self._cancelled = threading.Event()
        self._guess, self._guess_refused = guess, False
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
        """Make a guess real. False if it was refused or gave way, and so must be done anew."""
        with self._submitting:
            self._guess = False
            return not (self._guess_refused or self.cancelled) and (
                not self.request or self.request.confirm()
            )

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
        self,
        engine: msr.Engine,
        audio: msr.Audio,
        settings: Settings,
        *,
        guess: bool,
        after: "Transcription | None" = None,
    ) -> None:
        """`after` has the words of the sound's beginning, which is then not heard again."""
        super().__init__(engine, guess)
        self.was_guess = guess
        self.seconds = audio.duration
        self.options = (settings.language, settings.transcription)
        self._before: str = after.text if after else ""
        if after:
            audio = msr.Audio(audio.samples[round(after.seconds * audio.sample_rate) :], audio.sample_rate)
        self._payload = {
            "request:audio": audio,
            "request:language": settings.language or None,
            "request:transcription": settings.transcription or None,
        }
        self.text: str = ""
        #: If the transcriber says: what it heard, and how sure it was that the text ends as it does.
        self.language: str | None = None
        self.end_probability: float | None = None
        self.failure: msr.Refused | None = None
        self.done = False

    def run(self) -> None:
        """Blocks."""
        try:
            response = self._submit(
                self._payload, msr.Sinks(transcript=(text := msr.StreamChannel()))
            ).result()
            if not response.ok:
                raise msr.Refused(response.error, code=response.code)
            if text.reason is msr.FinishReason.CANCELLED:
                raise msr.Refused("the engine was closed")
            # A message refuses what the history cannot hold.
            self.text = Message("user", f"{self._before} {''.join(text).strip()}".strip()).text
            self.language = _reported(response, "language", str)
            self.end_probability = _reported(response, "end_probability", float)
        except msr.Refused as refusal:
            # Its traceback would keep the sound until a garbage collection.
            self.failure = msr.Refused(str(refusal), code=refusal.code)
        self.done = True


def _reported(response: msr.Response, key: str, kind: type[_T]) -> _T | None:
    """From the diagnostics of the stages that the transcript came through."""
    reports = (response.stage_diagnostics.get(stage, {}) for stage in response.writers.get("transcript", ()))
    return next((value for report in reports if isinstance(value := report.get(key), kind)), None)


class Answer(_Call):
    """It leaves out the oldest turns until the model takes the rest."""

    def __init__(
        self, engine: msr.Engine, messages: Sequence[Message], settings: Settings, *, guess: bool
    ) -> None:
        super().__init__(engine, guess)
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
            payload = _payload(self._engine, self.kept, self.settings)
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


def _payload(engine: msr.Engine, messages: Sequence[Message], settings: Settings) -> dict[str, Any]:
    chat = _chat([Message("system", settings.instructions), *messages])
    fields = {"tools": list(settings.tools), "sampling": settings.sampling}
    if settings.speak:
        fields["speech"] = settings.speech
    payload: dict[str, Any] = {f"request:{name}": value for name, value in fields.items() if value}
    # A guard, a router or a search looks for the question in `prompt`.
    if chat and chat[-1]["role"] == "user" and "prompt" in engine.fields:
        payload["request:prompt"] = chat.pop()["content"]
    return payload | {"request:messages": chat}


def _chat(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """In the form that strict templates and endpoints want: roles take turns, and a result follows its call.

    A call with no result yet is left out, and so is a message with no words.
    """
    calls = {
        m.tool_call.id: (m.tool_call, run[0]) for run in call_rounds(messages) for m in run if m.tool_call
    }
    chat: list[dict[str, Any]] = []
    # The turn that holds the latest calls, and the first message of their round.
    caller: dict[str, Any] = {}
    round_of_caller = None
    for message in messages:
        if message.tool_call_id is not None:
            if message.tool_call_id in calls:
                call, first = calls.pop(message.tool_call_id)
                if first is not round_of_caller or chat[-1]["role"] != "tool":
                    caller, round_of_caller = _add_caller(chat, first.reasoning), first
                caller["tool_calls"].append(_as_sent(call))
                chat.append({"role": "tool", "tool_call_id": call.id, "content": message.text})
        elif not message.text.strip():
            continue
        elif chat and chat[-1]["role"] == message.role:
            chat[-1]["content"] += "\n" + message.text
        else:
            chat.append({"role": message.role, "content": message.text})
    return chat


def _add_caller(chat: list[dict[str, Any]], reasoning: str) -> dict[str, Any]:
    if not chat or chat[-1]["role"] != "assistant":
        chat.append({"role": "assistant", "content": None})
    chat[-1] |= {"tool_calls": []} | ({"reasoning_content": reasoning} if reasoning else {})
    return chat[-1]


def _as_sent(call: ToolCall) -> dict[str, Any]:
    sent = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return sent | ({"extra_content": call.extra_content} if call.extra_content else {})
