"""Cuts a stream of sound into turns. Time is counted in samples, so the size of a piece does not matter."""

from collections import deque
from collections.abc import Iterator

import attrs
import numpy as np
from numpy.typing import NDArray

import msr_framework as msr
from msr_live._events import StopCause
from msr_live._frames import FRAME, RATE, Frame, Frames
from msr_live._messages import invalid
from msr_live._settings import Settings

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


@attrs.frozen
class Began:
    at: float


@attrs.frozen
class Resumed:
    """The speaker went on after a pause."""


@attrs.frozen
class Ended:
    at: float
    reason: StopCause
    audio: msr.Audio
    #: Whether `audio` is what `so_far` gave during the last pause.
    as_in_pause: bool


class Listener:
    def __init__(self) -> None:
        self._frames = Frames()
        self._resampler = msr.Resampler(RATE)
        self._rate: int | None = None
        # The sound that may still become part of a turn. Positions are samples since the talk began.
        self._pieces: deque[NDArray[np.float32]] = deque()
        self._first = self._end = self._judged = 0
        # Where the last turn ended, and where the sound of the one in progress begins.
        self._floor = self._start = 0
        # Where its speech last ended, and where its sound would be cut if no more came.
        self._speech_end = self._cut = 0
        # Before a turn: the samples of speech in a row, and those of them since a note was last held.
        self._onset = self._gliding = 0
        # The power of the turn's loudest frame, of this pause's quietest, and of the room.
        self._loudest = self._quietest = 0.0
        self._room = 1.0
        self.speaking = False

    @property
    def seconds(self) -> float:
        return self._end / RATE

    @property
    def pausing(self) -> bool:
        return self.speaking and self._judged >= self._cut

    def so_far(self) -> msr.Audio:
        """The turn, if this pause proves to be its end."""
        return self._sound(self._start, self._cut)

    def push(self, audio: msr.Audio, settings: Settings) -> Iterator[Began | Resumed | Ended]:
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
            for frame in self._take(piece):
                self._judged += FRAME
                if settings.detect_turns and (change := self._judge(frame, settings)):
                    yield change
            if settings.detect_turns and not self.speaking:
                self._forget(self._judged - self._onset - round(settings.lead_seconds * RATE))

    def commit(self) -> Ended:
        """End the turn here, with all the sound that is held."""
        self._judged += FRAME * len(self._take(self._resampler.flush()))
        start = self._start if self.speaking else max(self._first, self._floor)
        if start >= self._end:
            raise msr.Refused("there is no audio to commit", code="no_audio")
        ended = Ended(self.seconds, "commit", self._sound(start, self._end), as_in_pause=False)
        self._close_turn(self._end)
        return ended

    def clear(self) -> None:
        self._judged += FRAME * len(self._take(self._resampler.flush()))
        self._close_turn(self._end)

    def _resampled(self, audio: msr.Audio) -> Iterator[msr.Audio]:
        """Some seconds at a time, so that hours of sound are never copied whole."""
        if self._rate not in (None, audio.sample_rate):
            yield self._resampler.flush()
        self._rate = rate = audio.sample_rate
        for first in range(0, audio.samples.shape[-1], 10 * rate):
            yield self._resampler.push(msr.Audio(audio.samples[..., first : first + 10 * rate], rate))

    def _take(self, audio: msr.Audio) -> list[Frame]:
        if len(audio.samples):
            # A copy, since a sound card's buffer is used again.
            self._pieces.append(audio.samples.detach().numpy().copy())
            self._end += len(audio.samples)
        return self._frames.push(audio)

    def _judge(self, frame: Frame, settings: Settings) -> Began | Resumed | Ended | None:
        now = self._judged
        self._room = min(frame.power, 1.02 * self._room + 1e-12)
        going_on = self._onset or (self.speaking and self._speech_end == now - FRAME)
        voiced = frame.probability >= settings.threshold * (_GOES_ON if going_on else 1)
        if not self.speaking:
            self._onset = min(self._onset + FRAME, _REACH_BACK) if voiced else 0
            self._gliding = self._gliding + FRAME if voiced and not frame.held else 0
            return self._begin(now - self._onset, frame, settings) if self._gliding >= _ONSET else None
        quiet = now - self._speech_end
        self._loudest = max(self._loudest, frame.power)
        self._quietest = frame.power if voiced else min(self._quietest, frame.power)
        audible = frame.power > max(10 * self._room, self._loudest / 1000)
        if audible and now == self._cut and quiet < _PAUSE + _LATE:
            self._cut += FRAME
        rising = audible and frame.power > 30 * self._quietest
        if not voiced and now >= self._cut and quiet >= settings.silence_seconds * RATE + _LATE * rising:
            ended = Ended(self._speech_end / RATE, "silence", self.so_far(), as_in_pause=True)
            self._close_turn(self._cut)
            return ended
        if now - self._start >= settings.max_turn_seconds * RATE:
            ended = Ended(now / RATE, "limit", self._sound(self._start, now), as_in_pause=False)
            self._close_turn(now)
            return ended
        resumed = voiced and now > self._cut
        if voiced:
            self._speech_end, self._cut = now, now + _PAUSE
        return Resumed() if resumed else None

    def _begin(self, at: int, frame: Frame, settings: Settings) -> Began:
        self._start = max(at - round(settings.lead_seconds * RATE), self._floor, self._first)
        self.speaking, self._speech_end, self._onset, self._gliding = True, self._judged, 0, 0
        self._cut, self._loudest, self._quietest = self._judged + _PAUSE, frame.power, frame.power
        return Began(at / RATE)

    def _close_turn(self, at: int) -> None:
        self.speaking, self._floor, self._onset, self._gliding = False, at, 0, 0
        self._forget(at)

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
