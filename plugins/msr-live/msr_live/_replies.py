"""Starts, stops and cuts replies, and does the work ahead of them. The floor says when."""

import contextlib
import functools
import reprlib
from collections.abc import Callable, Sequence
from typing import Literal

import attrs

import msr_framework as msr
from msr_live._context import AFTER_A_REPLY, BEFORE_A_REPLY, Context
from msr_live._events import Interrupted, MessageTruncated, ReplyEnded, ReplyStatus
from msr_live._messages import Message
from msr_live._reply import Reply
from msr_live._requests import TOO_LONG, Answer
from msr_live._settings import Settings
from msr_live._state import State

MAX_ASIDE = 4


class Replies:
    def __init__(self, state: State) -> None:
        self._state = state
        self._context = Context(state.engine)
        self.running: dict[str, Reply] = {}
        # Whether the application says what it has played. If not, sound that was read counts as heard.
        self._told_of_playing = False
        # Started in a pause, and read only if the turn ends as it then stood.
        self._early: Answer | None = None
        self._warming: Answer | None = None

    @property
    def current(self) -> Reply | None:
        """The reply that is being added to the talk."""
        return next((reply for reply in self.running.values() if reply.keep), None)

    def writing(self, message_id: str) -> Reply | None:
        return next((reply for reply in self.running.values() if reply.message_id == message_id), None)

    def under_way(self, now: float) -> Literal["telling", "asking"] | None:
        """What the person is hearing, or seeing written, at that time of the microphone's."""
        reply, unread = self.current, self._state.outbox.unread_audio()
        if reply and reply.message.audio_seconds is None and (text := reply.message.text.rstrip()):
            return "asking" if text.endswith("?") else "telling"
        for message_id, sound in self._state.history.sounds.items():
            position = min(sound.position(now), sound.seconds - unread.get(message_id, 0))
            if sound.seconds and not (sound.stopped or sound.reaches_the_end(position)):
                return "asking" if sound.asks_at(position) else "telling"
        return None

    def start(
        self,
        settings: Settings,
        then: Callable[[], None],
        messages: Sequence[Message] | None = None,
        *,
        keep: bool = True,
        go_on: bool = False,
    ) -> str:
        """`then` is called if it ends by itself. With `go_on` it takes up a reply that was cut off."""
        if keep and self.current:
            raise msr.Refused(
                "a reply is in progress: cancel it, or wait for its end", code="reply_in_progress"
            )
        if not keep and sum(not reply.keep for reply in self.running.values()) >= MAX_ASIDE:
            why = f"at most {MAX_ASIDE} replies may run outside the talk"
            raise msr.Refused(why, retryable=True, code="reply_in_progress")
        ended = functools.partial(self._ended, then)
        reply = Reply(
            self._state, settings, messages, keep=keep, go_on=go_on, answer_for=self._answer, on_end=ended
        )
        self.running[reply.id] = reply
        reply.start()
        return reply.id

    def cancel(self, reply_id: str | None) -> None:
        reply = self.current if reply_id is None else self.running.get(reply_id)
        if reply is None:
            which = "" if reply_id is None else f" with the id {reprlib.repr(reply_id)}"
            raise msr.Refused(f"no reply{which} is in progress", code="no_reply")
        self.stop(reply, "cancelled")

    def stop(self, reply: Reply, status: ReplyStatus) -> None:
        sound = self._state.history.sounds.get(reply.message_id)
        reply.stop(status, sound.played if sound and self._told_of_playing else None)

    def note_played(self, message_id: str, seconds: float) -> None:
        self._told_of_playing = True
        # The player may lag behind a deletion, or the end of the talk.
        if sound := self._state.history.sounds.get(message_id):
            sound.note_played(seconds, self._state.audio_seconds)

    def interrupt(self) -> None:
        """Stop the reply that is being written, and cut those that are being played."""
        reply, unread = self.current, self._state.outbox.unread_audio()
        playing: dict[str, float] = {}
        for message_id, sound in self._state.history.sounds.items():
            played = sound.played if self._told_of_playing else sound.seconds - unread.get(message_id, 0)
            if sound.whole and not (sound.stopped or sound.reaches_the_end(played)):
                playing[message_id] = max(played, 0.0)
        if reply or playing:
            self._state.outbox.put(Interrupted())
        for message_id, played in playing.items():
            self.truncate(message_id, played, requested=False)
        if reply:
            self.stop(reply, "interrupted")

    def truncate(self, message_id: str, seconds: float, *, requested: bool) -> Message:
        state = self._state
        if reply := self.writing(message_id):
            reply.stop("cancelled", seconds)
        sound = state.history.sounds[message_id]
        state.outbox.withdraw_audio(message_id)
        sound.stop()
        seconds = min(seconds, sound.seconds)
        message = attrs.evolve(
            state.history.get(message_id), text=sound.heard(seconds), audio_seconds=seconds
        )
        state.history.replace(message)
        state.outbox.put(MessageTruncated(message, requested))
        return message

    def warm(self) -> None:
        """Have the model read the talk so far, so that only the next turn is left to read when it comes."""
        settings = self._state.settings
        if self._context.has_cache and settings.work_ahead and not self.current:
            self._stop_warming()
            # A spoken reply does not think unless asked, and some templates say so at the prompt's start.
            effort = {"reasoning_effort": "none"} if settings.speak else {}
            one_token = {**effort, **settings.sampling, "max_tokens": 1, "min_tokens": 0}
            settings = attrs.evolve(settings, speak=False, sampling=one_token)
            self._warming = self._guess([*self._state.history.messages, Message("user", ".")], settings)

    def answer_early(self, turn: Message) -> None:
        state = self._state
        if state.settings.auto_reply and not (self.current or state.history.untranscribed):
            self.drop_early()
            self._stop_warming()
            self._early = self._guess([*state.history.messages, turn], state.settings)

    def drop_early(self) -> None:
        if self._early is not None:
            self._early.cancel()
        self._early = None

    def drop_unread_sound(self) -> None:
        """That of the replies that have ended. The history keeps the words of the sound that was read."""
        for message_id, seconds in self._state.outbox.unread_audio().items():
            if sound := self._state.history.sounds.get(message_id):
                self.truncate(message_id, max(0.0, sound.seconds - seconds), requested=False)
            else:
                self._state.outbox.withdraw_audio(message_id)

    def close(self) -> None:
        self.drop_early()
        self._stop_warming()
        for reply in list(self.running.values()):
            self.stop(reply, "cancelled")

    def _new_answer(self, messages: Sequence[Message], settings: Settings, *, guess: bool) -> Answer:
        answer = Answer(self._state.engine, messages, settings, guess=guess)
        answer.leave_out(self._context.to_drop(messages, settings, BEFORE_A_REPLY))
        return answer

    def _guess(self, messages: Sequence[Message], settings: Settings) -> Answer | None:
        """None if a stage is not pure. Any other refusal is met again, and reported, by the real request."""
        with contextlib.suppress(msr.Refused):
            answer = self._new_answer(messages, settings, guess=True)
            answer.submit()
            return answer
        return None

    def _stop_warming(self) -> None:
        if self._warming is not None:
            self._warming.cancel()
        self._warming = None

    def _answer(self, messages: Sequence[Message], settings: Settings) -> Answer:
        self._stop_warming()
        early = self._early
        if (
            early is not None
            and (early.asked, early.settings) == (list(messages), settings)
            and early.confirm()
        ):
            self._early = None
            return early
        self.drop_early()
        return self._new_answer(messages, settings, guess=False)

    def _ended(self, then: Callable[[], None], reply: Reply, event: ReplyEnded) -> None:
        del self.running[reply.id]
        if reply.keep and reply.answer is None:
            # It was stopped before it took over the answer that was held for it.
            self.drop_early()
        dropped = self._make_room(reply.answer, event) if reply.answer and reply.answers_the_talk else False
        self._state.outbox.put(event)
        if event.status not in ("interrupted", "cancelled"):
            then()
            if dropped:
                self.warm()

    def _make_room(self, answer: Answer, event: ReplyEnded) -> bool:
        history = self._state.history
        if event.code == TOO_LONG:
            # The last turn does not fit even alone. It goes, and the talk before it stays.
            history.drop(message for message in answer.kept if message.role != "system")
            return False
        if event.status == "failed" or not event.messages:
            return False
        history.drop(answer.dropped)
        if event.response is None or (usage := event.response.usage_of("text")) is None:
            return False
        # The tokens of several rounds are summed, and so say nothing of the talk's size.
        if not answer.ran_tools:
            self._context.learn(answer, event.messages, usage)
        oldest = self._context.to_drop(history.messages, self._state.settings, AFTER_A_REPLY)
        history.drop(oldest)
        return bool(oldest)
