"""The stage: one synthesis a step, for the request that needs it most."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from piper import SynthesisConfig

import msr_framework as msr
from msr_piper._options import with_speech
from msr_piper._voice import Samples, Voice, find_model

# A piece's audio is held until it is whole; this is about ten minutes of it.
_LONGEST_PIECE = 10_000
_SILENCE_SECONDS = 0.05
# How much later than foreseen a synthesis may end, on cores that other lanes use too.
_MARGIN_SECONDS = 0.3


@dataclass
class _Speech:
    settings: SynthesisConfig
    pieces: deque[str] = field(default_factory=deque)
    # The piece in progress: what is left of it, and what has been synthesised.
    runs: deque[list[str]] = field(default_factory=deque)
    sounds: list[Samples] = field(default_factory=list)
    has_audio: bool = False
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


class VoiceStage(msr.IStage):
    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        model = find_model(ctx.fetch("*.onnx", "*.onnx.json"))
        self._voice = ctx.shared.get(("piper.voice", model, ctx.threads), lambda: Voice(model, ctx.threads))
        # A config that names a speaker the voice lacks fails the load, not every request.
        self._voice.settings(ctx.config)
        # Seconds a phoneme, lately.
        self._pace = 0.0

    def admit(self, seat: msr.Seat) -> None:
        self._settings(seat)
        for piece in seat.inputs["text"].read():
            _check_length(piece)

    def prepare(self, seat: msr.Seat) -> None:
        seat.state = _Speech(self._settings(seat))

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

    def _settings(self, seat: msr.Seat) -> SynthesisConfig:
        speech = seat.inputs["speech"].value if "speech" in seat.inputs else None
        return self._voice.settings(with_speech(self.ctx.config, speech or {}))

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
            seat.emit("audio", msr.Audio(torch.from_numpy(samples), self._voice.sample_rate))
        # Pieces that came while these were spoken are still unread, and would not wake a blocked seat.
        return msr.Step.MORE if seat.state.has_work or not seat.inputs["text"].ended else msr.Step.DONE

    def _advance(self, speech: _Speech) -> Samples | None:
        """Synthesise at most one run, and give the piece's audio if that completes it."""
        rate = self._voice.sample_rate
        if not speech.runs:
            piece = speech.pieces.popleft()
            _check_length(piece)
            speech.runs.extend(self._voice.phoneme_runs(piece))
            if not speech.runs:
                # Letters that this voice cannot sound still get their chunk, so pieces and chunks pair up.
                has_words = any(map(str.isalnum, piece))
                return np.zeros(int(rate * _SILENCE_SECONDS), np.float32) if has_words else None
        run, start = speech.runs.popleft(), time.monotonic()
        sound = self._voice.say(run, speech.settings)
        self._pace = (self._pace + (time.monotonic() - start) / len(run)) / 2
        speech.sounds.append(sound)
        speech.has_audio = True
        speech.dry_at = max(speech.dry_at, time.monotonic()) + len(sound) / rate
        if speech.runs:
            return None
        sounds, speech.sounds = speech.sounds, []
        return np.concatenate(sounds)
