"""The stage: one synthesis a step, for the request that needs it most."""

import logging
import reprlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msr_framework as msr
from msr_text.voice._options import Choice, check_voice, choice_of
from msr_text.voice._runs import AFTER_SENTENCE, Run, script_of

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# A piece's audio is held until it is whole; this is about ten minutes of it.
_LONGEST_PIECE = 10_000
# As a share of a sound's peak.
_QUIET = 0.01
_UNSAID_SECONDS = 0.05
_MOST_UNSAID = 1000
# How much later than foreseen a synthesis may end, on cores that other lanes use too.
_MARGIN_SECONDS = 0.3

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Speaker:
    """One voice, with one request's settings."""

    #: A tag such as "en-US", for `spoken_form`.
    language: str
    sample_rate: int
    #: Text to phonemes.
    phonemize: Callable[[str], Sequence[str]]
    #: At most 400 phonemes to mono samples.
    say: "Callable[[list[str]], NDArray[np.float32]]"


@dataclass
class _Speech:
    """One request's way from pieces to chunks."""

    speaker: Speaker
    speed: float
    pieces: deque[str] = field(default_factory=deque)
    # The piece in progress: its text, what is left of it, and what has been synthesised.
    piece: str = ""
    runs: deque[Run] = field(default_factory=deque)
    sounds: "list[NDArray[np.float32]]" = field(default_factory=list)
    soundless: deque[str] = field(default_factory=deque)
    has_audio: bool = False
    unsaid: list[str] = field(default_factory=list)
    # What the text so far asks for before the next words, and the seconds of quiet since the last.
    pause: float = 0.0
    quiet: float = 0.0
    # When a listener who plays each sound as it comes has none left; before the first, when the wait began.
    dry_at: float = field(default_factory=time.monotonic)

    @property
    def has_work(self) -> bool:
        return bool(self.pieces or self.runs)

    @property
    def next_size(self) -> int:
        """Phonemes to synthesise next. Letters stand in for those not yet known."""
        return len(self.runs[0].phonemes if self.runs else self.pieces[0])

    def begin_piece(self) -> None:
        self.piece = self.pieces.popleft()
        _check_length(self.piece)
        runs, self.pause, unsaid = script_of(
            self.piece, self.speaker.language, self.speaker.phonemize, self.pause
        )
        self.runs += runs
        self.unsaid += unsaid[: _MOST_UNSAID - len(self.unsaid)]

    def add_words(self, sound: "NDArray[np.float32]", pause: float) -> None:
        if self.has_audio:
            self._fill_up_to(min(pause, AFTER_SENTENCE))
            # However long the model's own pause is, a paragraph's is longer.
            self._add_silence((pause - AFTER_SENTENCE) / self.speed)
        self._add(sound)
        self.has_audio = True
        # Some models end with a pause of their own.
        level = abs(sound[::-1])
        self.quiet = (
            int((level > _QUIET * level.max()).argmax()) / self.speaker.sample_rate if len(sound) else 0
        )

    def end_piece(self) -> Iterator[msr.Audio]:
        import numpy as np

        rate = self.speaker.sample_rate
        if not self.sounds and any(map(str.isalnum, self.piece)):
            self.soundless.append(self.piece)
        # These still get their chunks, so pieces and chunks pair up; but not if the request may be refused.
        while self.has_audio and self.soundless:
            silence = np.zeros(int(rate * _UNSAID_SECONDS), np.float32)
            yield msr.Audio(silence, rate, text=self.soundless.popleft())
        if self.sounds:
            if self.pause and (self.piece[-1].isspace() or self.piece[-1] in "。！？"):
                # More is likely to follow, and a pause that is sent now hides the wait for it.
                self._fill_up_to(AFTER_SENTENCE)
            sounds, self.sounds = self.sounds, []
            yield msr.Audio(np.concatenate(sounds), rate, text=self.piece)

    def _fill_up_to(self, pause: float) -> None:
        self._add_silence(pause / self.speed - self.quiet)

    def _add_silence(self, seconds: float) -> None:
        import numpy as np

        if seconds > 0:
            self._add(np.zeros(round(seconds * self.speaker.sample_rate), np.float32))
            self.quiet += seconds

    def _add(self, sound: "NDArray[np.float32]") -> None:
        self.sounds.append(sound)
        self.dry_at = max(self.dry_at, time.monotonic()) + len(sound) / self.speaker.sample_rate


def _check_length(piece: str) -> None:
    if len(piece) > _LONGEST_PIECE:
        raise ValueError(
            f"a piece of {len(piece):,} characters is over the limit of {_LONGEST_PIECE:,}; "
            "put a text.sentences stage before this one"
        )


class VoiceStage(msr.IStage):
    """Speaks the streaming input `text` on the port `audio`, as the optional input `speech` asks.

    A subclass loads its voices, passes their names to `__init__`, and defines `speaker`.
    """

    def __init__(self, ctx: msr.StageContext, voices: Iterable[str]) -> None:
        """The first of `voices` is the default, unless the config names another."""
        super().__init__(ctx)
        names = list(voices)
        default = names[0] if ctx.config.voice is None else ctx.config.voice
        check_voice(default, names)
        #: The names that `speech.voice` may have, the default first. The server lists them.
        self.voices = tuple(dict.fromkeys([default, *names]))
        # Seconds a phoneme, lately.
        self._pace = 0.0

    def speaker(self, choice: Choice) -> Speaker:
        """Raise ValueError to refuse the request. This is called on any thread, and must be quick."""
        raise NotImplementedError

    def preallocate(self) -> None:
        # A config that names a speaker the voice lacks fails the load, not every request. And the first
        # sentence compiles the spoken forms, reads eSpeak's dictionary and grows the model's memory.
        speaker = self.speaker(choice_of({}, self.ctx.config, self.voices))
        for run in script_of("1, 2, 3.", speaker.language, speaker.phonemize, 0).runs:
            speaker.say(run.phonemes)

    def admit(self, seat: msr.Seat) -> None:
        self.speaker(self._choice_of(seat))
        for piece in seat.inputs["text"].read():
            _check_length(piece)

    def prepare(self, seat: msr.Seat) -> None:
        choice = self._choice_of(seat)
        seat.state = _Speech(self.speaker(choice), choice.speed)

    def step_cohort(self, seats: Sequence[msr.Seat]) -> list[msr.Step]:
        for seat in seats:
            # Reading only when idle lets the runtime pause a producer that is far ahead.
            if not seat.state.has_work:
                seat.state.pieces.extend(seat.inputs["text"].read())
        chosen = self._most_urgent([seat.state for seat in seats if seat.state.has_work])
        return [self._serve(seat) if seat.state is chosen else self._stand_by(seat) for seat in seats]

    def _most_urgent(self, waiting: list[_Speech]) -> _Speech | None:
        """A request with no audio yet, unless serving it would put a gap into one that is playing."""
        queue = sorted(waiting, key=lambda speech: (speech.has_audio, speech.dry_at))
        playing = [speech for speech in queue if speech.has_audio]
        if len(playing) < len(queue):
            done_at = time.monotonic() + self._pace * queue[0].next_size
            for speech in playing:
                done_at += self._pace * speech.next_size
                if done_at + _MARGIN_SECONDS > speech.dry_at:
                    return playing[0]
        return queue[0] if queue else None

    def _choice_of(self, seat: msr.Seat) -> Choice:
        speech = seat.inputs["speech"].value if "speech" in seat.inputs else None
        return choice_of(speech or {}, self.ctx.config, self.voices)

    def _stand_by(self, seat: msr.Seat) -> msr.Step:
        if seat.state.has_work:
            return msr.Step.MORE
        return msr.Step.DONE if seat.inputs["text"].ended else msr.Step.BLOCKED

    def _serve(self, seat: msr.Seat) -> msr.Step:
        speech: _Speech = seat.state
        try:
            chunks = self._advance(speech)
        except Exception as error:  # Whatever one request's text does to the model is that request's alone.
            return seat.fail(str(error))
        for chunk in chunks:
            seat.emit("audio", chunk)
        # Pieces that came while these were spoken are still unread, and would not wake a blocked seat.
        return msr.Step.MORE if speech.has_work or not seat.inputs["text"].ended else msr.Step.DONE

    def _advance(self, speech: _Speech) -> list[msr.Audio]:
        """Synthesise at most one run, and give the chunks that this completes."""
        if not speech.runs:
            speech.begin_piece()
        if speech.runs:
            run, start = speech.runs.popleft(), time.monotonic()
            sound = speech.speaker.say(run.phonemes)
            self._pace = (self._pace + (time.monotonic() - start) / len(run.phonemes)) / 2
            speech.add_words(sound, run.pause_before)
        return [] if speech.runs else list(speech.end_piece())

    def finish(self, seat: msr.Seat, reason: msr.FinishReason) -> None:
        speech: _Speech | None = seat.state
        if speech is None or not speech.unsaid:
            return
        voice = f"a voice for {speech.speaker.language}"
        if not speech.has_audio and reason is msr.FinishReason.COMPLETED:
            example = reprlib.repr(speech.unsaid[0])
            raise msr.Refused(
                f"{voice} cannot say any of the text, since it has no sounds for the script of {example}; "
                "choose a voice for the text's language",
                code="invalid_value",
            )
        _log.warning("%s has no sound for some of the text; the diagnostics list it as `unsaid`", voice)

    def diagnostics(self, seat: msr.Seat) -> Mapping[str, Any]:
        return {"unsaid": seat.state.unsaid} if seat.state and seat.state.unsaid else {}
