"""Takes what the speaker plays out of what the microphone hears.

WebRTC's canceller leaves little echo, but it takes so much from a voice that speaks over the echo that the
words are misheard. Plain subtraction leaves some echo, and the whole voice. So that is used while both hear
one. WebRTC's lets bursts of echo through, most of all in a new room, so it is muted while subtraction can
account for all that is heard.
"""

from collections import deque

import numpy as np
from numpy.typing import NDArray
from pywebrtc_audio import EchoCanceller

import msr_framework as msr

Samples = NDArray[np.float32]

_RATE = 16000
# Two of WebRTC's steps. It would pad any other length with silence.
_STEP = _RATE // 50
_UNDER_1_KHZ = 1000 * 2 * _STEP // _RATE
_JITTER_SECONDS = 0.04
# In steps: how long an echo may take to come and to fade, the gaps that a voice may have, and its soft start.
_ECHO, _GAP, _ONSET = 40, 15, 10
# After each of these counts of steps with sound, all of them are gone through again.
_LESSONS = (15, 25, 35, 50, 75, 110)
# For so many of them the room is new.
_NEW = 200
# How strong the echo is thought to be at each delay, until that delay has had so many steps of sound.
_FIRST_DOUBT, _TRIED = 0.5 * np.exp(-3 * np.arange(_ECHO) / _ECHO), 12
# Shares of power. In a known room, subtraction is trusted if it leaves less than the first of the echo. What
# it leaves is a voice if that is over the second of the usual echo, and WebRTC lets the third of it through.
_LEARNT, _LOUD, _LET_THROUGH = 0.3, 0.1, 0.001
# So many times the usual echo is a voice, whatever WebRTC says: it mutes one while it looks for a faint echo.
_FAR_LOUDER = 50


class _Subtraction:
    """Learns the room's response: a Kalman filter for each frequency, in a part for each step of delay."""

    def __init__(self) -> None:
        self._response = np.zeros((_ECHO, _STEP + 1), np.complex64)
        self._start(_FIRST_DOUBT)
        self._first_steps: list[tuple[Samples, Samples]] = []
        #: The steps so far in which an echo could be heard.
        self.age = 0

    @property
    def idle(self) -> bool:
        """Whether nothing that was played can still be heard."""
        return not self._played.any()

    def step(self, heard: Samples, played: Samples) -> tuple[Samples, bool]:
        """What is left, and whether that is more than the echo which it may have missed."""
        found = self._learn(heard, played)
        if not self.idle:
            self.age += 1
            if self.age <= _LESSONS[-1]:
                self._first_steps.append((heard, played))
            if self.age in _LESSONS:
                self._learn_again()
        return found

    def _start(self, doubt: NDArray[np.floating]) -> None:
        self._doubt = np.outer(doubt, np.ones(_STEP + 1))
        self._played = np.zeros_like(self._response)
        self._noise = np.zeros(_STEP + 1)
        self._last: Samples = np.zeros(_STEP, np.float32)

    def _learn_again(self) -> None:
        """By now it shows at which delays the echo lies, and the same sound teaches far more about those."""
        of_heard, of_played = np.var(np.array(self._first_steps), (0, 2))
        strength = (np.abs(self._response) ** 2).mean(1) ** 0.7 + 1e-12
        doubt = (0.001 + 4 * strength / strength.sum()) * of_heard / (of_played + 1e-12)
        self._start(doubt + _FIRST_DOUBT * (np.arange(_ECHO) > self.age - _TRIED))
        for heard, played in self._first_steps:
            self._learn(heard, played)

    def _learn(self, heard: Samples, played: Samples) -> tuple[Samples, bool]:
        self._played[1:] = self._played[:-1]
        self._played[0], self._last = np.fft.rfft(np.concatenate([self._last, played])), played
        if self.idle:
            return heard, True
        left = heard - np.fft.irfft((self._response * self._played).sum(0))[_STEP:]
        error, power = np.fft.rfft(np.pad(left, (_STEP, 0))), np.abs(self._played) ** 2
        found, missed = np.abs(error) ** 2, (self._doubt * power).sum(0)
        self._noise = (self._noise + found) / 2
        gain = self._doubt / (missed + 2 * self._noise + 1e-8)
        change = np.fft.irfft(1.5 * gain * self._played.conj() * error)
        self._response += np.fft.rfft(change[:, :_STEP], 2 * _STEP)
        # Some doubt always returns, since people and things move.
        self._doubt = 0.9995 * (1 - gain * power / 2) * self._doubt + 0.0005 * np.abs(self._response) ** 2
        # Another voice shows between the echo's overtones. Higher up, so do distortion and drifting clocks.
        stands_out = (found * (found > 2 * missed))[:_UNDER_1_KHZ].sum() > found.sum() / 2
        return left.astype(np.float32), bool(stands_out or found.sum() > missed.sum())


class Canceller:
    def __init__(self, speaker_latency: float) -> None:
        self._webrtc, self._subtraction = EchoCanceller(sample_rate=_RATE), _Subtraction()
        self._of_heard, self._of_played = msr.Resampler(_RATE), msr.Resampler(_RATE)
        self._heard: Samples = np.zeros(0, np.float32)
        self._played: Samples = np.zeros(0, np.float32)
        self._most_ahead = round((speaker_latency + _JITTER_SECONDS) * _RATE)
        # The usual power of the echo and of what subtraction leaves of it, and the steps that they are from.
        self._echo = self._left = 0.0
        self._steps = 0
        # For how many more steps there is taken to be a voice over the echo, and any sound besides the echo.
        self._voice = self._sound = 0
        self._since_played = 0
        # Steps of echo wait, in case a voice began in them. Each as it would be given then, and otherwise.
        self._held: deque[tuple[Samples, Samples]] = deque()

    def push(self, heard: msr.Audio, played: msr.Audio) -> msr.Audio:
        """Each is all that its device has had since the last call. They need not be equally long."""
        near = np.concatenate([self._heard, self._of_heard.push(heard).samples.numpy()])
        far = np.concatenate([self._played, self._of_played.push(played).samples.numpy()])
        count = len(near) // _STEP * _STEP
        # Two devices start apart, and drift. Any delay of an echo is found, but only if the sound is given
        # before its echo, so what was played must not pile up here.
        if len(far) - len(near) > self._most_ahead:
            far = far[-(len(near) + _STEP // 2) :]
        far = np.pad(far, (max(0, count - len(far)), 0))
        self._heard, self._played = near[count:], far[count:]
        given = [near[:0]]
        for at in range(0, count, _STEP):
            self._held.append(self._step(near[at : at + _STEP], far[at : at + _STEP]))
            while len(self._held) > (0 if self._voice or self._subtraction.idle else _ONSET):
                with_a_voice, without = self._held.popleft()
                given.append(with_a_voice if self._voice else without)
        return msr.Audio(np.concatenate(given), _RATE)

    def _step(self, heard: Samples, played: Samples) -> tuple[Samples, Samples]:
        cancelled = self._webrtc.process(heard, played)
        subtracted, more_than_echo = self._subtraction.step(heard, played)
        self._voice = max(0, self._voice - 1)
        if self._subtraction.idle:
            return subtracted, cancelled
        self._sound = _GAP if more_than_echo else max(0, self._sound - 1)
        if more_than_echo and self._is_a_voice(heard, subtracted, cancelled):
            self._voice = _GAP
        if not self._voice:
            self._steps = min(self._steps + 1, 50)
            self._echo += (float(heard.var()) - self._echo) / self._steps
            self._left += (float(subtracted.var()) - self._left) / self._steps
        # A soft answer may begin while the last echo fades, and subtraction would not notice it.
        self._since_played = 0 if played.any() else self._since_played + 1
        passes = self._since_played > _GAP or (self._sound and self._subtraction.age >= _NEW)
        return subtracted, cancelled if passes else np.zeros_like(cancelled)

    def _is_a_voice(self, heard: Samples, subtracted: Samples, cancelled: Samples) -> bool:
        left, echo, age = subtracted.var(), heard - subtracted, self._subtraction.age
        # After a change of volume, what is left is the echo again, and no voice.
        if (subtracted @ echo) ** 2 > (subtracted @ subtracted) * (echo @ echo) / 4:
            return False
        if _ECHO <= age < _NEW and left > _FAR_LOUDER * self._echo:
            return True
        trusted = _LESSONS[0] < age < _NEW or self._left < _LEARNT * self._echo
        return bool(trusted and left > _LOUD * self._echo and cancelled.var() > _LET_THROUGH * left)
