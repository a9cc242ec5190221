"""The stage: one synthesis a step, for the request that needs it most."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import msr_framework as msr
from msr_text._spoken import spoken_form
from msr_text.voice._options import Choice, check_voice, choice_of
from msr_text.voice._runs import phoneme_runs

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# A piece's audio is held until it is whole; this is about ten minutes of it.
_LONGEST_PIECE = 10_000
_SILENCE_SECONDS = 0.05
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
    speaker: Speaker
    pieces: deque[str] = field(default_factory=deque)
    # The piece in progress: its text, what is left of it, and what has been synthesised.
    piece: str = ""
    runs: deque[list[str]] = field(default_factory=deque)
    sounds: "list[NDArray[np.float32]]" = field(default_factory=list)
    has_audio: bool = False
    warned: bool = False
    # When a listener who plays each sound as it comes has none left; before the first, when the wait began.
    dry_at: float = field(default_factory=time.monotonic)

    @property
    def has_work(self) -> bool:
        return bool(self.pieces or self.runs)

    @property
    def next_size(self) -> int:
        """Phonemes to synthesise next. Letters stand in for those not yet known."""
        return len(self.runs[0] if self.runs else self.pieces[0])


def _check_length(piece: str) -> None:
    if len(piece) > _LONGEST_PIECE:
        raise ValueError(
            f"a piece of {len(piece):,} characters is over the limit of {_LONGEST_PIECE:,}; "
            "put a text.sentences stage before this one"
        )


def _runs(piece: str, speaker: Speaker) -> list[list[str]]:
    return phoneme_runs(spoken_form(piece, speaker.language), speaker.phonemize)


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
        for run in _runs("1, 2, 3.", speaker):
            speaker.say(run)

    def admit(self, seat: msr.Seat) -> None:
        self._speaker_of(seat)
        for piece in seat.inputs["text"].read():
            _check_length(piece)

    def prepare(self, seat: msr.Seat) -> None:
        seat.state = _Speech(self._speaker_of(seat))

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

    def _speaker_of(self, seat: msr.Seat) -> Speaker:
        speech = seat.inputs["speech"].value if "speech" in seat.inputs else None
        return self.speaker(choice_of(speech or {}, self.ctx.config, self.voices))

    def _stand_by(self, seat: msr.Seat) -> msr.Step:
        if seat.state.has_work:
            return msr.Step.MORE
        return msr.Step.DONE if seat.inputs["text"].ended else msr.Step.BLOCKED

    def _serve(self, seat: msr.Seat) -> msr.Step:
        try:
            samples = self._advance(seat.state)
        except Exception as error:  # Whatever one request's text does to the model is that request's alone.
            return seat.fail(str(error))
        if samples is not None:
            seat.emit("audio", msr.Audio(samples, seat.state.speaker.sample_rate, text=seat.state.piece))
        # Pieces that came while these were spoken are still unread, and would not wake a blocked seat.
        return msr.Step.MORE if seat.state.has_work or not seat.inputs["text"].ended else msr.Step.DONE

    def _advance(self, speech: _Speech) -> "NDArray[np.float32] | None":
        """Synthesise at most one run, and give the piece's audio if that completes it."""
        import numpy as np

        rate = speech.speaker.sample_rate
        if not speech.runs:
            piece = speech.piece = speech.pieces.popleft()
            _check_length(piece)
            speech.runs.extend(_runs(piece, speech.speaker))
            if not speech.runs:
                if not any(map(str.isalnum, piece)):
                    return None
                if not speech.warned:
                    speech.warned = True
                    _log.warning("a voice for %s has no sound for some of the text", speech.speaker.language)
                # Letters that this voice cannot sound still get their chunk, so pieces and chunks pair up.
                return np.zeros(int(rate * _SILENCE_SECONDS), np.float32)
        run, start = speech.runs.popleft(), time.monotonic()
        sound = speech.speaker.say(run)
        self._pace = (self._pace + (time.monotonic() - start) / len(run)) / 2
        speech.sounds.append(sound)
        speech.has_audio = True
        speech.dry_at = max(speech.dry_at, time.monotonic()) + len(sound) / rate
        if speech.runs:
            return None
        sounds, speech.sounds = speech.sounds, []
        return np.concatenate(sounds)
