"""Who has the floor: the one state machine of a talk. All that begins or ends a turn or a reply passes here.

    QUIET ──speech──▶ SPEECH ◀──speech / pause──▶ PAUSE ──silence──▶ WEIGHING ──unfinished──▶ PATIENCE
      ▲                  ▲                                              │                      │    │
      │                  └──────────────────────speech──────────────────│──────────────────────┘    │
      └─────────────────finished, or only a listener's word─────────────┴────────patience is out────┘

Speech that begins over a reply takes the same way, but is `untold` until it proves to be a turn.
While WEIGHING waits for the words, later sound waits too. So where a turn ends does not depend on how fast
sound comes, or words.
"""

from __future__ import annotations

import enum
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Literal

import attrs

import msr_framework as msr
from msr_live import _wording
from msr_live._events import SpeechStarted, SpeechStopped, StopCause, Transcribed, TranscriptionFailed
from msr_live._messages import Message, new_id
from msr_live._replies import Replies
from msr_live._requests import Transcription
from msr_live._settings import Settings, check_can_listen
from msr_live._state import State

if TYPE_CHECKING:
    from msr_live._listener import Cue, Listener

# For sound that comes faster than it can be transcribed.
MAX_WAITING_SECONDS = 900
MAX_WAITING_TURNS = 500
# By the clock: how long WEIGHING waits for words, and how late a microphone's next piece may be.
_WORDS_SECONDS = 5.0
_LATE_SECONDS = 2.0
# Speech over a reply is first transcribed when it is this long, and again when it has grown by the second.
_FIRST_LOOK_SECONDS, _NEXT_LOOK_SECONDS = 0.25, 0.09
# A first look this long needs no second. The sound comes in long pieces, and the next would be late.
_LONE_LOOK_SECONDS = 0.45
# It is a turn once it is this long, whatever it says; or the second, if it has said nothing so far.
_LONG_SECONDS, _LONGEST_SECONDS = 1.0, 2.0
# A pause of this length is not inside a word.
_WORD_GAP_SECONDS = 0.2
# A client's own detector may notice speech this much sooner than ours.
_SOONER_SECONDS = 0.5


class Phase(enum.Enum):
    QUIET = enum.auto()
    SPEECH = enum.auto()
    #: The turn is transcribed and answered ahead, in case this is its end.
    PAUSE = enum.auto()
    #: The pause is long enough to end the turn, if the words allow it.
    WEIGHING = enum.auto()
    #: They are unfinished, or sound so.
    PATIENCE = enum.auto()


@attrs.define
class _Turn:
    id: str = attrs.field(factory=new_id)
    #: It began over a reply, and the application has not been told of it.
    untold: bool = False
    #: The reply had just asked something, so that "okay" means something.
    answers: bool = False
    #: A reply was stopped for it.
    cut_a_reply: bool = False
    #: In PATIENCE: how long the pause may last.
    patience: float = 0.0
    #: Of all its sound, from this pause.
    words: Transcription | None = None
    #: From an earlier pause. They could not be had on a guess, so their sound is not transcribed again.
    kept: Transcription | None = None
    #: While it is untold: the look at its first words that is being taken, at so many seconds of speech,
    #: the same for the last one that was done, and the words of the one before that.
    look: Transcription | None = None
    look_seconds: float = 0.0
    seen: tuple[str, float] = ("", 0.0)
    seen_before: str = ""


@attrs.frozen
class _Ended:
    """A turn that is over, and waits for its words."""

    message: Message
    to_answer: bool = False
    #: If it proves to be no turn, the reply that it cut off should go on.
    cut_a_reply: bool = False
    answers: bool = False


class Floor:
    """The caller holds the state's lock. Each public method is one input, and ends in `_settle`."""

    def __init__(self, state: State, replies: Replies) -> None:
        self._state, self._replies = state, replies
        self.phase = Phase.QUIET
        self._turn = _Turn()
        #: The reply that should start as soon as nothing stands in its way.
        self._owed: Literal["answer", "go on"] | None = None
        self._ended: dict[Transcription, _Ended] = {}
        self._made_listener: Listener | None = None
        # One at a time, so that transcripts come in order and one talk cannot take every slot.
        self._worker = ThreadPoolExecutor(1, "msr-live transcript")
        # Those that the sound which is being judged came under.
        self._settings = state.settings
        # By the clock: when the phase began, and when the microphone counts as stopped.
        self._since = self._sound_due = 0.0
        # By the microphone: when the application last cut a reply short.
        self._cut_at = float("-inf")
        self._closed = False

    @property
    def promised_id(self) -> str | None:
        return None if self.phase is Phase.QUIET else self._turn.id

    @property
    def awaits_words(self) -> bool:
        return bool(self._ended) or self.phase is Phase.WEIGHING

    # The person's inputs.

    def hear(self, audio: msr.Audio) -> None:
        settings, listener = self._state.settings, self._listener
        self._check_backlog()
        was_quiet = self.phase is Phase.QUIET or self._turn.untold
        # A client that sends long pieces sends them seldom.
        pause = max(settings.silence_seconds, settings.patience_seconds, min(audio.duration, 5))
        self._sound_due = time.monotonic() + pause + _LATE_SECONDS
        for _ in listener.push(audio, settings):
            self._follow_sound()
        self._state.audio_seconds = listener.seconds
        self._settle()
        if was_quiet and self.phase is Phase.SPEECH and not self._turn.untold and settings.auto_reply:
            self._replies.warm()

    def commit(self, message_id: str | None) -> str:
        self._check_backlog()
        self._catch_up()
        if not self._listener.take_all():
            self._settle()
            raise msr.Refused("there is no audio to commit", code="no_audio")
        self._state.audio_seconds = self._listener.seconds
        self._drop_words()
        message_id = self._end("commit", message_id)
        self._settle()
        return message_id

    def stop_detecting(self) -> None:
        self._catch_up()
        if self.phase is not Phase.QUIET:
            self.commit(None)
        self._settle()

    def clear(self) -> None:
        self._catch_up()
        self._listener.take_all()
        self._state.audio_seconds = self._listener.seconds
        if self.phase is not Phase.QUIET and not self._turn.untold:
            self._state.outbox.put(SpeechStopped(self._turn.id, self._listener.seconds, "clear"))
        self._forget_turn()
        self._settle()

    def type(self, message: Message) -> None:
        self._catch_up(patient=False)
        if self._state.settings.interrupt:
            self._replies.interrupt()
        self._state.history.add(message)
        self.owe_a_reply()

    # The application's.

    def add(self, message: Message, index: int | None) -> None:
        self._catch_up()
        self._state.history.add(message, index)
        self._settle()

    def add_recording(self, message_id: str, audio: msr.Audio, index: int | None) -> Message:
        check_can_listen(self._state.engine)
        self._check_backlog()
        self._catch_up()
        message = Message("user", id=message_id, audio_seconds=audio.duration)
        self._await(self._transcribe(audio, self._state.settings), _Ended(message), index)
        self._settle()
        return message

    def owe_a_reply(self) -> None:
        self._owed = "answer"
        self._settle()

    def reply(self, settings: Settings, messages: Sequence[Message] | None, keep: bool) -> str:
        if keep and not self._replies.current:
            self._catch_up(patient=False)
        reply_id = self._replies.start(settings, self._settle, messages, keep=keep)
        if keep:
            # This is the reply to all that waits.
            self._owed = None
            self._ended = {words: _Ended(ended.message) for words, ended in self._ended.items()}
        self._settle()
        return reply_id

    def interrupt(self) -> None:
        self._replies.interrupt()
        self._settle()

    def cancel(self, reply_id: str | None) -> None:
        current = self._replies.current
        self._replies.cancel(reply_id)
        if current and current.ended and self._turn.untold:
            self._note_cut()
        self._settle()

    def truncate(self, message_id: str, seconds: float) -> Message:
        sound = self._state.history.sounds[message_id]
        is_last = message_id == next(reversed(self._state.history.sounds))
        message = self._replies.truncate(message_id, seconds, requested=True)
        if is_last and not sound.reaches_the_end(seconds + _SOONER_SECONDS):
            self._note_cut()
        self._settle()
        return message

    def delete(self, message_id: str) -> None:
        if reply := self._replies.writing(message_id):
            self._replies.stop(reply, "cancelled")
        self._state.history.delete(message_id, requested=True)
        self._settle()

    def close(self) -> None:
        self._closed = True
        self._drop_words()
        self._drop_look()
        for words in self._ended:
            words.cancel()
        self._ended.clear()
        self._worker.shutdown(wait=False, cancel_futures=True)
        self._replies.close()

    # The clock's and the transcriber's.

    def tick(self) -> None:
        if self._closed or self.phase is Phase.QUIET:
            return
        if self.phase is Phase.WEIGHING:
            if time.monotonic() >= self._since + _WORDS_SECONDS:
                self._end("silence")
        elif self._mic_has_stopped:
            self._enter(Phase.WEIGHING)
        self._settle()

    def _run(self, words: Transcription) -> None:
        words.run()
        with self._state.lock:
            self._settle()
            if words is (turn := self._turn).words and words.text and not turn.untold:
                message = Message("user", words.text, id=turn.id, audio_seconds=words.seconds)
                self._replies.answer_early(message)

    # The machine.

    def _settle(self) -> None:
        """Do all that the last input has made possible."""
        if self._closed:
            return
        self._follow_sound()
        if self._turn.untold:
            self._look()
        # Only now, since a piece of sound may hold a pause and its end, or whole turns.
        if self.phase is Phase.PAUSE and self._turn.words is None and self._settings.work_ahead:
            self._transcribe_turn(guess=True)
        while (words := next(iter(self._ended), None)) and words.done:
            self._deliver(words, self._ended.pop(words))
        if self._owed and self.phase is Phase.QUIET and not (self._ended or self._replies.current):
            self._replies.start(self._state.settings, self._settle, go_on=self._owed == "go on")
            self._owed = None
        if self.phase is Phase.QUIET and not (self._ended or self._replies.current):
            # No reply has come for an answer that was held back, and it would keep its slots.
            self._replies.drop_early()

    def _follow_sound(self) -> None:
        while self._made_listener is not None:
            if self.phase is Phase.WEIGHING and not self._weigh():
                return
            if (judged := self._listener.judge()) is None:
                return
            cue, self._settings = judged
            self._step(cue)

    def _step(self, cue: Cue) -> None:
        match self.phase, cue:
            case Phase.QUIET, "speech":
                self._begin()
            case Phase.QUIET, _:
                pass
            case _, "limit":
                self._drop_words()
                self._end("limit")
            case Phase.PAUSE | Phase.PATIENCE, "speech":
                self._drop_words()
                self._enter(Phase.SPEECH)
            case Phase.SPEECH, "pause":
                self._enter(Phase.PAUSE)
            case Phase.SPEECH | Phase.PAUSE, "silence" if self._has_patience or self._turn.untold:
                self._enter(Phase.WEIGHING)
            case Phase.SPEECH | Phase.PAUSE, "silence":
                self._end("silence")
            case Phase.PATIENCE, "silence" if self._listener.quiet_seconds >= self._turn.patience:
                self._end("silence")
        if self._turn.untold and self._is_an_interruption():
            self._tell()

    def _enter(self, phase: Phase) -> None:
        self.phase, self._since = phase, time.monotonic()

    def _begin(self) -> None:
        self._enter(Phase.SPEECH)
        at = self._listener.speech[0]
        reply = self._replies.under_way(at)
        just_cut = abs(at - self._cut_at) <= _SOONER_SECONDS
        self._turn = _Turn(untold=True, answers=reply == "asking", cut_a_reply=just_cut)
        if not (reply and self._settings.listener_words):
            self._tell()

    def _tell(self) -> None:
        """It is a turn."""
        turn, reply, history = self._turn, self._replies.current, self._state.history
        turn.untold = False
        self._drop_look()
        self._replies.drop_early()
        self._state.outbox.put(SpeechStarted(turn.id, self._listener.speech[0]))
        if not self._settings.interrupt:
            return
        turn.cut_a_reply |= bool(self._replies.under_way(self._listener.now + _SOONER_SECONDS))
        self._replies.interrupt()
        # This may prove to be a cough, and a question of which no answer was heard is still open.
        heard_some = reply and reply.message_id in history and history.get(reply.message_id).text
        if reply and reply.answers_the_talk and self._settings.auto_reply and not heard_some:
            self._owed = "answer"

    def _note_cut(self) -> None:
        """The application has stopped playing. If that was for speech, there is no sparing the reply now."""
        self._cut_at = self._state.audio_seconds
        if self.phase is not Phase.QUIET:
            self._turn.cut_a_reply = True
            if self._turn.untold:
                self._tell()

    def _weigh(self) -> bool:
        """False while the words are still to come."""
        turn = self._turn
        words = turn.words or self._transcribe_turn(guess=self._settings.work_ahead)
        if words.was_guess and words.failure:
            # It was refused, or gave way.
            words = self._transcribe_turn(guess=False)
        if not words.done:
            if words.request:
                words.confirm()
            return False
        if turn.untold and not words.failure and self._says_nothing(words.text, turn.answers):
            self._forget_turn()
        elif self._has_patience and (patience := self._patience_for(words)):
            turn.patience = patience
            if turn.untold:
                self._tell()
            self._enter(Phase.PATIENCE)
        else:
            self._end("silence")
        return True

    def _patience_for(self, words: Transcription) -> float | None:
        text, settings, recent = words.text, self._settings, self._state.history.messages[-8:]
        earlier = [m.text for m in recent if m.role == "user" and m.audio_seconds and m.text]
        language = words.language or settings.language
        if _wording.is_unfinished(text, language, earlier):
            return settings.patience_seconds
        # How a sentence's end sounds differs between languages, as its grammar does.
        if " " not in text or not _wording.is_english(text, language):
            return None
        # It imports numpy, and every `msr` command imports this file.
        from msr_live import _ending

        doubt = _ending.doubt(self._listener.so_far(), text, words.end_probability)
        patience = settings.silence_seconds + doubt * (settings.patience_seconds - settings.silence_seconds)
        return patience if doubt else None

    def _end(self, reason: StopCause, message_id: str | None = None) -> str:
        turn, listener, settings = self._turn, self._listener, self._settings
        if turn.untold:
            self._tell()
        if self.phase is not Phase.QUIET:
            at = {"commit": listener.seconds, "limit": listener.now}.get(reason, listener.speech[1])
            self._state.outbox.put(SpeechStopped(turn.id, at, reason))
        words, now = turn.words, self._state.settings
        if not (
            words
            and words.options == (now.language, now.transcription)
            and not (words.was_guess and (words.failure or not words.confirm()))
        ):
            self._drop_words()
            words = self._transcribe(listener.so_far(), now, after=turn.kept)
        message = Message("user", id=message_id or turn.id, audio_seconds=words.seconds)
        to_answer = settings.auto_reply and now.auto_reply and reason != "commit"
        self._await(words, _Ended(message, to_answer, turn.cut_a_reply, turn.answers), None)
        self._next_turn()
        return message.id

    def _forget_turn(self) -> None:
        self._drop_words()
        self._drop_look()
        self._next_turn()

    def _next_turn(self) -> None:
        self._listener.end_turn()
        self._turn = _Turn()
        self._enter(Phase.QUIET)

    def _catch_up(self, *, patient: bool = True) -> None:
        """The application's call comes after the sound that it has pushed, and cannot wait for words."""
        self._follow_sound()
        while self.phase is Phase.WEIGHING or (self.phase is Phase.PATIENCE and not patient):
            self._end("silence")
            self._follow_sound()

    @property
    def _mic_has_stopped(self) -> bool:
        return time.monotonic() >= self._sound_due and not self._listener.has_unjudged

    @property
    def _has_patience(self) -> bool:
        return self._settings.patience_seconds > self._settings.silence_seconds and not self._mic_has_stopped

    # Speech over a reply.

    def _look(self) -> None:
        """Transcribes it while it goes on, so that an interruption need not be over before it is heeded."""
        turn, (start, end) = self._turn, self._listener.speech
        if turn.look and turn.look.done and not turn.look.failure:
            stands_alone = not turn.seen[1] and turn.look_seconds >= _LONE_LOOK_SECONDS
            turn.seen_before = turn.look.text if stands_alone else turn.seen[0]
            turn.seen, turn.look = (turn.look.text, turn.look_seconds), None
        due = max(_FIRST_LOOK_SECONDS, turn.look_seconds + _NEXT_LOOK_SECONDS)
        if self._is_an_interruption():
            self._tell()
        elif (
            self.phase is Phase.SPEECH and self._settings.work_ahead and not turn.look and end - start >= due
        ):
            turn.look = self._transcribe(self._listener.so_far(), self._for_a_look(), guess=True)
            turn.look_seconds = end - start

    def _for_a_look(self) -> Settings:
        """Half a word does not show its language, and a transcriber in doubt takes many times as long."""
        settings, reply = self._settings, self._replies.current
        said = [*self._state.history.messages[-2:], *([reply.message] if reply else [])]
        english = _wording.is_english(" ".join(message.text for message in said), settings.language)
        free = "language" in self._state.engine.fields and "languages" not in settings.transcription
        return attrs.evolve(settings, language="en") if english and free else settings

    def _is_an_interruption(self) -> bool:
        turn, (start, end) = self._turn, self._listener.speech
        (text, seconds), earlier = turn.seen, turn.seen_before
        if turn.words and turn.words.done and not turn.words.failure:
            text, seconds, earlier = turn.words.text, end - start, text
            if self._listener.now - end >= _WORD_GAP_SECONDS:
                return not self._says_nothing(text, turn.answers)
        if _wording.surely_interrupts(text, earlier, self._settings.listener_words):
            return True
        so_far_nothing = seconds > 0 and self._says_nothing(text, turn.answers)
        return end - start >= (_LONGEST_SECONDS if so_far_nothing else _LONG_SECONDS)

    def _says_nothing(self, text: str, answers: bool) -> bool:
        return _wording.says_nothing(text, None if answers else self._settings.listener_words or None)

    def _drop_look(self) -> None:
        if self._turn.look is not None:
            self._turn.look.cancel()
        self._turn.look = None

    # Transcripts.

    def _transcribe(
        self, audio: msr.Audio, settings: Settings, *, guess: bool = False, after: Transcription | None = None
    ) -> Transcription:
        words = Transcription(self._state.engine, audio, settings, guess=guess, after=after)
        self._worker.submit(self._run, words)
        return words

    def _transcribe_turn(self, *, guess: bool) -> Transcription:
        turn = self._turn
        turn.words = self._transcribe(self._listener.so_far(), self._settings, guess=guess, after=turn.kept)
        return turn.words

    def _drop_words(self) -> None:
        turn = self._turn
        if (words := turn.words) is not None:
            turn.kept = words if words.text and not words.was_guess else turn.kept
            words.cancel()
            self._replies.drop_early()
        turn.words = None

    def _await(self, words: Transcription, ended: _Ended, index: int | None) -> None:
        self._state.history.add_spoken(ended.message, index)
        self._ended[words] = ended
        if words.done and len(self._ended) == 1:
            self._deliver(words, self._ended.pop(words))

    def _deliver(self, words: Transcription, ended: _Ended) -> None:
        state, message = self._state, attrs.evolve(ended.message, text=words.text)
        state.history.fill_in(message)
        if words.failure is not None:
            state.outbox.put(TranscriptionFailed(message.id, str(words.failure), words.failure.code))
        else:
            state.outbox.put(Transcribed(message))
        state.changed.notify_all()
        if not ended.to_answer or message.id not in state.history:
            return
        if ended.cut_a_reply and not words.failure and self._says_nothing(words.text, ended.answers):
            self._owed = self._owed or "go on"
        elif message.text:
            self._owed = "answer"

    def _check_backlog(self) -> None:
        seconds = sum(words.seconds for words in self._ended)
        if self.phase is Phase.WEIGHING:
            seconds += self._listener.seconds - self._listener.speech[0]
        if seconds > MAX_WAITING_SECONDS or len(self._ended) >= MAX_WAITING_TURNS:
            why = f"{seconds:.0f} s of sound wait to be transcribed; send this later"
            raise msr.Refused(why, retryable=True, code="busy")

    @property
    def _listener(self) -> Listener:
        if self._made_listener is None:
            check_can_listen(self._state.engine)
            # A typed talk loads no detector.
            from msr_live._listener import Listener

            self._made_listener = Listener()
        return self._made_listener
