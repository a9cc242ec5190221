"""The public class. It checks each call, takes the lock and hands over to the floor or the history."""

import contextlib
import reprlib
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import msr_framework as msr
from msr_live import _settings
from msr_live._events import Closed, Event
from msr_live._floor import Floor, Phase
from msr_live._messages import Message, invalid, new_id
from msr_live._replies import Replies
from msr_live._settings import Settings
from msr_live._state import State

#: The settings that one reply may have of its own.
_OF_A_REPLY = ("instructions", "tools", "sampling", "speech", "speak")
_WATCH_SECONDS = 0.25


class Conversation:
    """One person's talk with an engine. Read its events with `for` or `async for`.

    Any thread may call any method, and none waits for a model. A call that cannot be honoured raises
    `msr.Refused` with a `code`, and changes nothing. The keyword arguments are those of `Settings`.
    """

    def __init__(self, engine: msr.Engine, **settings: Any) -> None:
        self._state = State(engine, _settings.changed(_settings.defaults(engine), settings, engine))
        self._replies = Replies(self._state)
        self._floor = Floor(self._state, self._replies)
        self._active = time.monotonic()
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="msr-live watch", daemon=True).start()

    @property
    def settings(self) -> Settings:
        return self._state.settings

    @property
    def messages(self) -> tuple[Message, ...]:
        """The history, without the instructions."""
        with self._state.lock:
            reply = self._replies.current
            return tuple(
                reply.message if reply and reply.message_id == message.id else message
                for message in self._state.history.messages
            )

    @property
    def audio_seconds(self) -> float:
        """How much audio has been pushed. The times of speech are on this clock."""
        return self._state.audio_seconds

    @property
    def closed(self) -> bool:
        return self._state.outbox.closed

    def update(self, **settings: Any) -> None:
        """Replace the settings that are named. A reply in progress keeps those that it began with."""
        with self._open() as state:
            new = _settings.changed(state.settings, settings, state.engine)
            if not new.detect_turns:
                self._floor.stop_detecting()
            state.settings = new
            self._note_activity()

    def push_audio(self, audio: msr.Audio) -> None:
        """The microphone's next piece, of any length, rate and channel count."""
        with self._open() as state:
            _check_audio(audio)
            self._floor.hear(audio)
            if self._floor.phase is not Phase.QUIET or not state.settings.detect_turns:
                self._note_activity()

    def commit_audio(self, *, id: str | None = None) -> str:
        """End the turn here, and give its message's id. This starts no reply."""
        with self._open():
            if id is not None:
                self._check_unused(Message("user", id=id).id)
            return self._floor.commit(id)

    def clear_audio(self) -> None:
        """Forget the audio that is not yet part of a message."""
        with self._open():
            self._floor.clear()

    def send_text(self, text: str) -> str:
        """A typed turn: it interrupts as speech does, and is answered. Gives its message's id."""
        with self._open() as state:
            if not (message := Message("user", text)).text.strip():
                raise invalid("there is nothing to answer: the text is empty")
            _settings.check_can_reply(state.engine)
            self._floor.type(message)
            return message.id

    def send_tool_result(self, call_id: str, result: str) -> str:
        """Add a tool's result. The reply goes on once each call that was made with this one has its own."""
        with self._open() as state:
            _settings.check_can_reply(state.engine)
            message = self.add(Message("tool", result, tool_call_id=call_id))
            if state.history.has_all_results(call_id):
                self._floor.owe_a_reply()
            return message.id

    def add(self, message: Message, *, after: str | None = None, first: bool = False) -> Message:
        """Put a message at the end, `after` another or `first`. This starts no reply."""
        with self._open() as state:
            if not isinstance(message, Message):
                raise invalid(f"expected a Message, got {type(message).__name__}")
            self._check_unused(message.id)
            state.history.check(message)
            self._floor.add(message, state.history.place(after, first))
            return message

    def add_audio(
        self, audio: msr.Audio, *, id: str | None = None, after: str | None = None, first: bool = False
    ) -> Message:
        """As `add`, for a recording that is one user turn. `Transcribed` brings its words."""
        with self._open() as state:
            message = Message("user", id=new_id() if id is None else id)
            self._check_unused(message.id)
            _check_audio(audio)
            if audio.duration > (most := state.settings.max_turn_seconds):
                raise msr.Refused(f"a turn lasts at most {most:g} s (max_turn_seconds)", code="too_long")
            return self._floor.add_recording(message.id, audio, state.history.place(after, first))

    def get(self, message_id: str) -> Message:
        with self._state.lock:
            return self.messages[self._state.history.index(message_id)]

    def delete(self, message_id: str) -> None:
        """If a reply is still writing this message, it is cancelled."""
        with self._open() as state:
            state.history.index(message_id)
            self._floor.delete(message_id)

    def reply(self, *, messages: Sequence[Message] | None = None, keep: bool = True, **settings: Any) -> str:
        """Start a reply and give its id. The settings are for this reply alone.

        It answers `messages` in place of the history, if they are given. Without `keep` it stays out of the
        history, may run beside another reply, and is not interrupted.
        """
        with self._open() as state:
            _settings.check_can_reply(state.engine)
            _check_reply(messages, settings)
            own = _settings.changed(state.settings, settings, state.engine)
            return self._floor.reply(own, None if messages is None else list(messages), keep)

    def cancel(self, reply_id: str | None = None) -> None:
        """Stop a reply that is in progress: by default, the one that is being added to the talk."""
        with self._open():
            self._floor.cancel(reply_id)

    def interrupt(self) -> None:
        """Do what speech over a reply does. With nothing being written or played, it does nothing."""
        with self._open():
            self._floor.interrupt()

    def played(self, message_id: str, seconds: float) -> None:
        """Say how much of a reply's sound has been played, so that an interruption keeps only those words."""
        with self._state.lock:
            _check_seconds(seconds)
            self._note_activity()
            self._replies.note_played(message_id, seconds)

    def truncate(self, message_id: str, seconds: float) -> Message:
        """Keep the words in the first `seconds` of a spoken reply. A later time means all its sound."""
        with self._open() as state:
            _check_seconds(seconds)
            if state.history.get(message_id).id not in state.history.sounds:
                raise invalid("only a reply that was spoken can be truncated")
            return self._floor.truncate(message_id, seconds)

    def next_event(self, timeout: float | None = None) -> Event | None:
        """None if `timeout` seconds pass first, and after `Closed`."""
        return self._state.outbox.take(timeout)

    def close(self) -> None:
        """Cancel all work. The engine stays open, and the messages and unread events can still be read."""
        self._close(Closed("closed"))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if (event := self.next_event()) is None:
            raise StopIteration
        return event

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if (event := await self._state.outbox.take_async()) is None:
            raise StopAsyncIteration
        return event

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _note_activity(self) -> None:
        """For what gives no event: speech that goes on, and sound that is being played."""
        self._active = time.monotonic()

    def _watch(self) -> None:
        """For all that time alone brings about."""
        while not self._stopped.wait(_WATCH_SECONDS):
            with self._state.lock:
                self._floor.tick()
                if event := self._why_close():
                    self._close(event)

    def _why_close(self) -> Closed | None:
        outbox, settings = self._state.outbox, self._state.settings
        stalled, idle = outbox.stalled_seconds, time.monotonic() - max(self._active, outbox.last_used)
        if stalled is not None and stalled >= settings.unread_seconds:
            return Closed("not_read", f"no event was read for {settings.unread_seconds:g} s")
        if settings.idle_seconds is not None and idle >= settings.idle_seconds:
            return Closed("idle", f"nothing was said for {settings.idle_seconds:g} s")
        return outbox.overflow()

    def _close(self, event: Closed) -> None:
        with self._state.lock:
            if not self.closed:
                self._stopped.set()
                self._floor.close()
                if event.error:
                    self._replies.drop_unread_sound()
                self._state.outbox.put(event)

    @contextlib.contextmanager
    def _open(self) -> Iterator[State]:
        with self._state.lock:
            if event := self._state.outbox.overflow():
                self._close(event)
            if self.closed:
                raise msr.Refused("this conversation is closed", code="closed")
            yield self._state

    def _check_unused(self, message_id: str) -> None:
        history = self._state.history
        if (
            message_id == self._floor.promised_id
            or message_id in history
            or message_id in history.untranscribed
        ):
            raise msr.Refused(f"the id {reprlib.repr(message_id)} is in use", code="duplicate_id")


def _check_audio(given: object) -> None:
    if not isinstance(given, msr.Audio):
        raise invalid(f"expected an msr.Audio, got {type(given).__name__}")


def _check_seconds(given: object) -> None:
    if isinstance(given, bool) or not isinstance(given, int | float) or not given >= 0:
        raise invalid(f"seconds must be a number, 0 or more, not {reprlib.repr(given)}")


def _check_reply(messages: Sequence[Message] | None, settings: Iterable[str]) -> None:
    if wrong := [name for name in settings if name not in _OF_A_REPLY]:
        legal = ", ".join(_OF_A_REPLY)
        raise invalid(f"{reprlib.repr(wrong[0])} cannot be set for one reply; these can: {legal}")
    if messages is not None and not (
        isinstance(messages, Sequence) and all(isinstance(each, Message) for each in messages)
    ):
        raise invalid("messages must be a list of Message")
