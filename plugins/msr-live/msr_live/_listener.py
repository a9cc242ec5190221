"""Says of each 32 ms of a stream whether it is speech or a pause, and keeps the sound of the turn.

Time is counted in samples, so the size of a piece does not matter. What to do about it is the floor's matter.
"""

from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

import msr_framework as msr
from msr_live._messages import invalid
from msr_live._settings import Settings
from msr_vad import Detector

RATE, FRAME = Detector.RATE, Detector.FRAME

# The model takes a click for speech for a frame or two, and some music for longer. So a turn begins only
# with this much speech in which no note is held, though it may reach back over a drawn-out first vowel.
_ONSET = 4 * FRAME
_REACH_BACK = 24 * FRAME
# The model may miss this much of an "s" or "f". A turn's end waits for one that opens a word, and the turn
# keeps one that closes its last word.
_LATE = 6 * FRAME
# After this much quiet, work on the turn begins. It is also the sound that a turn keeps after its last word.
_PAUSE = 2 * FRAME
# Speech that has begun goes on down to this share of the threshold, so that a soft syllable is no pause.
_GOES_ON = 0.7
# From 100 Hz to 4 kHz, where a note has its overtones.
_BINS = slice(3, 128)
_ALIKE = 0.9

#: A pause is `silence` from `silence_seconds` on.
Cue = Literal["nothing", "speech", "pause", "silence", "limit"]


class _Frame(NamedTuple):
    probability: float
    #: Whether its overtones lie where the last frame's did. A note's do; a speaker's pitch and vowels glide.
    held: bool
    power: float


class _Frames:
    def __init__(self) -> None:
        self._detector = Detector()
        self._rest = np.zeros(0, np.float32)
        self._last = np.zeros((1, _BINS.stop - _BINS.start - 1))

    def push(self, audio: msr.Audio) -> list[_Frame]:
        """The audio is mono, at `RATE`."""
        probabilities = self._detector.push(audio)
        samples = np.concatenate([self._rest, audio.samples.detach().numpy()])
        whole = len(probabilities) * FRAME
        frames, self._rest = samples[:whole].reshape(-1, FRAME).astype(np.float64), samples[whole:].copy()
        if not whole:
            return []
        # The difference between neighbouring bins keeps the peaks, and drops the slope that all sounds share.
        peaks = np.diff(np.sqrt(np.abs(np.fft.rfft(frames * np.hanning(FRAME))[:, _BINS])))
        peaks = np.concatenate([self._last, peaks / (np.linalg.norm(peaks, axis=1, keepdims=True) + 1e-9)])
        self._last = peaks[-1:].copy()
        held = (peaks[1:] * peaks[:-1]).sum(1) > _ALIKE
        return list(map(_Frame, probabilities.tolist(), held.tolist(), frames.var(1).tolist()))


class Listener:
    def __init__(self) -> None:
        self._frames = _Frames()
        self._resampler = msr.Resampler(RATE)
        self._rate: int | None = None
        # Each with the settings that it came under.
        self._unjudged: deque[tuple[_Frame, Settings]] = deque()
        # The sound that may still become part of a turn. Positions are samples since the talk began.
        self._pieces: deque[NDArray[np.float32]] = deque()
        self._first = self._end = self._judged = 0
        # Where the last turn ended, and where the sound of the one in progress begins, if there is one.
        self._floor = 0
        self._start: int | None = None
        # Where its speech began and last ended, and where its sound would be cut if no more came.
        self._speech_start = self._speech_end = self._cut = 0
        # Before a turn: the samples of speech in a row, and those of them since a note was last held.
        self._onset = self._gliding = 0
        # The power of the turn's loudest frame, of this pause's quietest, and of the room.
        self._loudest = self._quietest = 0.0
        self._room = 1.0
        #: How long this pause has lasted, less an allowance if a new sound is just starting.
        self.quiet_seconds = 0.0

    @property
    def seconds(self) -> float:
        """Of all that was pushed."""
        return self._end / RATE

    @property
    def now(self) -> float:
        """The end of the frame that was judged last."""
        return self._judged / RATE

    @property
    def has_unjudged(self) -> bool:
        return bool(self._unjudged)

    @property
    def speech(self) -> tuple[float, float]:
        """Where the turn's speech began, and where it last ended."""
        return self._speech_start / RATE, self._speech_end / RATE

    def push(self, audio: msr.Audio, settings: Settings) -> Iterator[None]:
        """Stops every few seconds of sound to have it judged, so that hours are never copied whole."""
        if not np.isfinite(audio.samples.detach().numpy()).all():
            raise invalid("the audio holds NaN or infinite samples")
        held = (self._end - max(self._first, self._floor)) / RATE
        if not settings.detect_turns and held + audio.duration > settings.max_turn_seconds:
            raise msr.Refused(
                f"a turn lasts at most {settings.max_turn_seconds:g} s (max_turn_seconds): commit it",
                code="too_long",
            )
        for piece in self._resampled(audio):
            # The detector hears everything, so that its frames stay in step if detection is turned on.
            self._unjudged.extend((frame, settings) for frame in self._take(piece))
            yield

    def judge(self) -> tuple[Cue, Settings] | None:
        """The next frame, or None if all are judged."""
        if not self._unjudged:
            return None
        frame, settings = self._unjudged.popleft()
        self._judged += FRAME
        if not settings.detect_turns:
            return "nothing", settings
        self._room = min(frame.power, 1.02 * self._room + 1e-12)
        if self._start is None:
            return self._before_a_turn(frame, settings), settings
        return self._in_a_turn(frame, settings, self._start), settings

    def so_far(self) -> msr.Audio:
        """The turn's sound, without the pause that it may be in. With no turn, all that is held."""
        if self._start is None:
            return self._sound(max(self._first, self._floor), self._end)
        return self._sound(self._start, min(self._cut, self._end))

    def take_all(self) -> bool:
        """Make all the sound that is held a part of `so_far`. False if there is none. All must be judged."""
        self._judged += FRAME * len(self._take(self._resampler.flush()))
        self._cut = self._end
        return self._start is not None or max(self._first, self._floor) < self._end

    def end_turn(self) -> None:
        """Let go of the sound of `so_far`."""
        self._floor = min(self._cut, self._end)
        self._start, self._onset, self._gliding = None, 0, 0
        self._forget(self._floor)

    def _before_a_turn(self, frame: _Frame, settings: Settings) -> Cue:
        now, lead = self._judged, round(settings.lead_seconds * RATE)
        voiced = frame.probability >= settings.threshold * (_GOES_ON if self._onset else 1)
        self._onset = min(self._onset + FRAME, _REACH_BACK) if voiced else 0
        self._gliding = self._gliding + FRAME if voiced and not frame.held else 0
        if self._gliding < _ONSET:
            self._forget(now - self._onset - lead)
            return "nothing"
        self._speech_start, self._speech_end, self._cut = now - self._onset, now, now + _PAUSE
        self._start = max(self._speech_start - lead, self._floor, self._first)
        self._loudest = self._quietest = frame.power
        return "speech"

    def _in_a_turn(self, frame: _Frame, settings: Settings, start: int) -> Cue:
        now = self._judged
        quiet = now - self._speech_end
        voiced = frame.probability >= settings.threshold * (_GOES_ON if quiet == FRAME else 1)
        self._loudest = max(self._loudest, frame.power)
        self._quietest = frame.power if voiced else min(self._quietest, frame.power)
        audible = frame.power > max(10 * self._room, self._loudest / 1000)
        if audible and now == self._cut and quiet < _PAUSE + _LATE:
            self._cut += FRAME
        if voiced:
            self._speech_end, self._cut = now, now + _PAUSE
        rising = audible and frame.power > 30 * self._quietest
        self.quiet_seconds = (quiet - _LATE * rising) / RATE
        if now >= self._cut and self.quiet_seconds >= settings.silence_seconds:
            return "silence"
        if now - start >= settings.max_turn_seconds * RATE:
            self._cut = now
            return "limit"
        return "pause" if now >= self._cut else "speech"

    def _resampled(self, audio: msr.Audio) -> Iterator[msr.Audio]:
        if self._rate not in (None, audio.sample_rate):
            yield self._resampler.flush()
        self._rate = rate = audio.sample_rate
        for first in range(0, audio.samples.shape[-1], 10 * rate):
            yield self._resampler.push(msr.Audio(audio.samples[..., first : first + 10 * rate], rate))

    def _take(self, audio: msr.Audio) -> list[_Frame]:
        if len(audio.samples):
            # A copy, since a sound card's buffer is used again.
            self._pieces.append(audio.samples.detach().numpy().copy())
            self._end += len(audio.samples)
        return self._frames.push(audio)

    def _forget(self, before: int) -> None:
        while self._pieces and self._first < before:
            piece = self._pieces.popleft()
            gone = min(len(piece), before - self._first)
            self._first += gone
            if gone < len(piece):
                self._pieces.appendleft(piece[gone:])

    def _sound(self, start: int, end: int) -> msr.Audio:
        if len(self._pieces) > 1:
            self._pieces = deque([np.concatenate(self._pieces)])
        return msr.Audio(self._pieces[0][start - self._first : end - self._first].copy(), RATE)
