"""The public class. It checks each call, takes the lock and hands over to the part that does the work."""

from __future__ import annotations

import contextlib
import reprlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import msr_framework as msr
from msr_live import _checks, _settings
from msr_live._events import Closed
from msr_live._messages import Message, invalid, new_id
from msr_live._reader import EventReader
from msr_live._replies import Replies
from msr_live._settings import Settings
from msr_live._state import State
from msr_live._watch import Watch

if TYPE_CHECKING:
    from msr_live._turns import Turns


class Conversation(EventReader):
    """One person's talk with an engine. Read its events with `for` or `async for`.

    Any thread may call any method, and none waits for a model. A call that cannot be honoured raises
    `msr.Refused` with a `code`, and changes nothing. The keyword arguments are those of `Settings`.
    """

    def __init__(self, engine: msr.Engine, **settings: Any) -> None:
        self._state = State(engine, _settings.changed(_settings.defaults(engine), settings, engine))
        super().__init__(self._state.outbox)
        self._replies = Replies(self._state)
        self._turns: Turns | None = None
        self._watch = Watch(self._state)
        self._watch.start(self._check_time)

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
        return self._turns.listener.seconds if self._turns else 0.0

    @property
    def closed(self) -> bool:
        return self._state.outbox.closed

    def update(self, **settings: Any) -> None:
        """Replace the settings that are named. A reply in progress keeps those that it began with."""
        with self._open() as state:
            new = _settings.changed(state.settings, settings, state.engine)
            if state.speaking and not new.detect_turns:
                self._listening().commit(None)
            state.settings = new
            self._watch.note_activity()

    def push_audio(self, audio: msr.Audio) -> None:
        """The microphone's next piece, of any length, rate and channel count."""
        with self._open() as state:
            _checks.audio(audio)
            self._listening().push(audio)
            if state.speaking or not state.settings.detect_turns:
                self._watch.note_activity()

    def commit_audio(self, *, id: str | None = None) -> str:
        """End the turn here, and give its message's id. This starts no reply."""
        with self._open():
            if id is not None:
                self._check_unused(Message("user", id=id).id)
            return self._listening().commit(id)

    def clear_audio(self) -> None:
        """Forget the audio that is not yet part of a message."""
        with self._open():
            self._listening().clear()

    def send_text(self, text: str) -> str:
        """A typed turn: it interrupts as speech does, and is answered. Gives its message's id."""
        with self._open() as state:
            if not (message := Message("user", text)).text.strip():
                raise invalid("there is nothing to answer: the text is empty")
            _settings.check_can_reply(state.engine)
            self._replies.owed = True
            if state.settings.interrupt:
                self._replies.interrupt()
            state.history.add(message)
            self._replies.start_if_owed()
            return message.id

    def send_tool_result(self, call_id: str, result: str) -> str:
        """Add a tool's result. The reply goes on once each call that was made with this one has its own."""
        with self._open() as state:
            _settings.check_can_reply(state.engine)
            message = self.add(Message("tool", result, tool_call_id=call_id))
            self._replies.owed |= state.history.has_all_results(call_id)
            self._replies.start_if_owed()
            return message.id

    def add(self, message: Message, *, after: str | None = None, first: bool = False) -> Message:
        """Put a message at the end, `after` another or `first`. This starts no reply."""
        with self._open() as state:
            _checks.message(message)
            self._check_unused(message.id)
            state.history.check(message)
            state.history.add(message, state.history.place(after, first))
            return message

    def add_audio(
        self, audio: msr.Audio, *, id: str | None = None, after: str | None = None, first: bool = False
    ) -> Message:
        """As `add`, for a recording that is one user turn. `Transcribed` brings its words."""
        with self._open() as state:
            message = Message("user", id=new_id() if id is None else id)
            self._check_unused(message.id)
            _checks.recording(audio, state.settings.max_turn_seconds)
            return self._listening().add(message.id, audio, state.history.place(after, first))

    def get(self, message_id: str) -> Message:
        with self._state.lock:
            return self.messages[self._state.history.index(message_id)]

    def delete(self, message_id: str) -> None:
        """If a reply is still writing this message, it is cancelled."""
        with self._open() as state:
            state.history.index(message_id)
            if reply := self._replies.writing(message_id):
                self._replies.stop(reply, "cancelled")
            state.history.delete(message_id, requested=True)
            self._replies.start_if_owed()

    def reply(self, *, messages: Sequence[Message] | None = None, keep: bool = True, **settings: Any) -> str:
        """Start a reply and give its id. The settings are for this reply alone.

        It answers `messages` in place of the history, if they are given. Without `keep` it stays out of the
        history, may run beside another reply, and is not interrupted.
        """
        with self._open() as state:
            _settings.check_can_reply(state.engine)
            _checks.reply(messages, settings)
            own = _settings.changed(state.settings, settings, state.engine)
            reply_id = self._replies.start(own, None if messages is None else list(messages), keep)
            if keep and self._turns:
                self._turns.leave_unanswered()
            return reply_id

    def cancel(self, reply_id: str | None = None) -> None:
        """Stop a reply that is in progress: by default, the one that is being added to the talk."""
        with self._open():
            self._replies.cancel(reply_id)
            self._replies.start_if_owed()

    def interrupt(self) -> None:
        """Do what speech over a reply does. With nothing being written or played, it does nothing."""
        with self._open():
            self._replies.interrupt()
            self._replies.start_if_owed()

    def played(self, message_id: str, seconds: float) -> None:
        """Say how much of a reply's sound has been played, so that an interruption keeps only those words."""
        with self._state.lock:
            _checks.seconds(seconds)
            self._watch.note_activity()
            self._replies.note_played(message_id, seconds)

    def truncate(self, message_id: str, seconds: float) -> Message:
        """Keep the words in the first `seconds` of a spoken reply. A later time means all its sound."""
        with self._open() as state:
            _checks.seconds(seconds)
            if state.history.get(message_id).id not in state.history.sounds:
                raise invalid("only a reply that was spoken can be truncated")
            message = self._replies.truncate(message_id, seconds, requested=True)
            self._replies.start_if_owed()
            return message

    def close(self) -> None:
        """Cancel all work. The engine stays open, and the messages and unread events can still be read."""
        self._close(Closed("closed"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_time(self) -> None:
        self._replies.drop_stale_guess()
        if self._turns:
            self._turns.drop_stale_guess()
        if event := self._watch.why_close():
            self._close(event)

    def _close(self, event: Closed) -> None:
        with self._state.lock:
            if not self.closed:
                self._watch.stop()
                if self._turns:
                    self._turns.close()
                self._replies.close()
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

    def _listening(self) -> Turns:
        if self._turns is None:
            _settings.check_can_listen(self._state.engine)
            # A typed talk loads no detector.
            from msr_live._turns import Turns

            self._turns = Turns(self._state, self._replies)
        return self._turns

    def _check_unused(self, message_id: str) -> None:
        promised = self._state.speaking and self._listening().next_id == message_id
        if promised or message_id in self._state.history or message_id in self._state.untranscribed:
            raise msr.Refused(f"the id {reprlib.repr(message_id)} is in use", code="duplicate_id")
