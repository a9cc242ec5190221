"""From the listener's turns to user messages with their words."""

from concurrent.futures import ThreadPoolExecutor

import attrs

import msr_framework as msr
from msr_live._events import SpeechStarted, SpeechStopped, Transcribed, TranscriptionFailed
from msr_live._listener import Began, Ended, Listener, Resumed
from msr_live._messages import Message, new_id
from msr_live._replies import Replies
from msr_live._requests import Transcription
from msr_live._state import State

# For sound that comes faster than it can be transcribed.
MAX_WAITING_SECONDS = 900
MAX_WAITING_TURNS = 500


class Turns:
    def __init__(self, state: State, replies: Replies) -> None:
        self._state, self._replies = state, replies
        self.listener = Listener()
        # One at a time, so that transcripts come in order and one talk cannot take every slot.
        self._worker = ThreadPoolExecutor(1, "msr-live transcript")
        #: The id that the turn in progress will have.
        self.next_id = new_id()
        #: Begun in a pause, before the turn is known to be over.
        self._early: Transcription | None = None
        #: Those of turns that are over, and whether each is to be answered.
        self._waiting: dict[Transcription, bool] = {}

    def push(self, audio: msr.Audio) -> None:
        state, began = self._state, False
        self._check_backlog()
        for change in self.listener.push(audio, state.settings):
            state.speaking = self.listener.speaking
            match change:
                case Began(at):
                    began = True
                    state.outbox.put(SpeechStarted(self.next_id, at))
                    if state.settings.interrupt:
                        self._interrupt()
                case Resumed():
                    self._drop_early()
                case Ended():
                    state.outbox.put(SpeechStopped(self.next_id, change.at, change.reason))
                    self._end_turn(change, answer=state.settings.auto_reply)
        # Only now, since a piece may hold a pause and its end, or whole turns.
        if self.listener.pausing and self._early is None and state.settings.work_ahead:
            self._early = self._transcribe(self.next_id, self.listener.so_far(), guess=True)
        elif began and state.speaking and state.settings.auto_reply:
            self._replies.warm()

    def commit(self, message_id: str | None, *, answer: bool = False) -> str:
        self._check_backlog()
        ended = self.listener.commit()
        if self._state.speaking:
            self._state.outbox.put(SpeechStopped(self.next_id, ended.at, "commit"))
        self._state.speaking, self.next_id = False, message_id or self.next_id
        return self._end_turn(ended, answer=answer)

    def clear(self) -> None:
        self.listener.clear()
        self._drop_early()
        if self._state.speaking:
            self._state.outbox.put(SpeechStopped(self.next_id, self.listener.seconds, "clear"))
        self._state.speaking, self.next_id = False, new_id()
        self._replies.start_if_owed()

    def add(self, message_id: str, audio: msr.Audio, index: int | None) -> Message:
        """A recording that is a turn by itself."""
        self._check_backlog()
        return self._await(self._transcribe(message_id, audio), index, answer=False)

    def leave_unanswered(self) -> None:
        """The application has asked for the reply to the waiting turns itself."""
        self._waiting = dict.fromkeys(self._waiting, False)

    def drop_stale_guess(self) -> None:
        if self._early is not None:
            self._early.drop_if_stale()

    def close(self) -> None:
        self._drop_early()
        for transcription in self._waiting:
            transcription.cancel()
        self._waiting.clear()
        self._worker.shutdown(wait=False, cancel_futures=True)

    def _interrupt(self) -> None:
        state, reply = self._state, self._replies.current
        self._replies.interrupt()
        if reply and reply.answers_the_talk and state.settings.auto_reply:
            # This may prove to be a cough, and a question of which no answer was heard is still open.
            begun = reply.message_id in state.history
            self._replies.owed |= not (begun and state.history.get(reply.message_id).text)

    def _check_backlog(self) -> None:
        seconds = sum(transcription.seconds for transcription in self._waiting)
        if seconds > MAX_WAITING_SECONDS or len(self._waiting) >= MAX_WAITING_TURNS:
            why = f"{len(self._waiting)} turns of {seconds:.0f} s wait to be transcribed; send this later"
            raise msr.Refused(why, retryable=True, code="busy")

    def _end_turn(self, ended: Ended, *, answer: bool) -> str:
        settings, early = self._state.settings, self._early
        options = (settings.language, settings.transcription)
        if not (
            early and ended.as_in_pause and early.options == options and not early.failure and early.confirm()
        ):
            self._drop_early()
            early = self._transcribe(self.next_id, ended.audio)
        self._early, self.next_id = None, new_id()
        return self._await(early, None, answer=answer).id

    def _await(self, transcription: Transcription, index: int | None, *, answer: bool) -> Message:
        message = attrs.evolve(transcription.message, text="")
        self._state.history.add(message, index)
        self._state.untranscribed.add(message.id)
        self._waiting[transcription] = answer
        if transcription.done:
            self._deliver(transcription)
        return message

    def _drop_early(self) -> None:
        if self._early is not None:
            self._early.cancel()
            self._replies.drop_early()
        self._early = None

    def _transcribe(self, message_id: str, audio: msr.Audio, *, guess: bool = False) -> Transcription:
        transcription = Transcription(
            self._state.engine, message_id, audio, self._state.settings, guess=guess
        )
        self._worker.submit(self._run, transcription)
        return transcription

    def _run(self, transcription: Transcription) -> None:
        text = transcription.run()
        with self._state.lock:
            try:
                transcription.message = attrs.evolve(transcription.message, text=text)
            except msr.Refused as refusal:
                transcription.failure = refusal
            transcription.done = True
            if transcription in self._waiting:
                self._deliver(transcription)
            elif transcription is self._early and transcription.message.text and not transcription.cancelled:
                self._replies.answer_early(transcription.message)

    def _deliver(self, transcription: Transcription) -> None:
        state, message, failure = self._state, transcription.message, transcription.failure
        answer = self._waiting.pop(transcription)
        state.untranscribed.discard(message.id)
        state.history.replace(message)
        if failure is not None:
            state.outbox.put(TranscriptionFailed(message.id, str(failure), failure.code))
        else:
            state.outbox.put(Transcribed(message))
        # A cough has no words, and gets no reply.
        self._replies.owed |= answer and bool(message.text) and message.id in state.history
        self._replies.start_if_owed()
        if self._early is None and not self._replies.current:
            # No reply has come for an answer that was held back, and it would keep its slots.
            self._replies.drop_early()
        state.changed.notify_all()
