"""Takes what the speaker plays out of what the microphone hears.

WebRTC's canceller leaves no echo, but it takes so much from a voice that speaks over the echo that the words
are misheard. Plain subtraction leaves some echo, and the whole voice. So that is used while both hear one.
"""

import numpy as np
from numpy.typing import NDArray
from pywebrtc_audio import EchoCanceller

import msr_framework as msr

Samples = NDArray[np.float32]

_RATE = 16000
# Two of WebRTC's steps. It would pad any other length with silence.
_STEP = _RATE // 50
_JITTER_SECONDS = 0.04
# In steps: how long an echo may take to come and to fade, and the gaps that a voice may have.
_ECHO, _GAP = 40, 15
# Shares of power. Subtraction is trusted once it leaves less than the first of the echo. What it leaves is a
# voice if that is over the second of the usual echo, and WebRTC lets the third of it through.
_LEARNT, _LOUD, _LET_THROUGH = 0.3, 0.1, 0.001


class _Subtraction:
    """Learns the room's response: a Kalman filter for each frequency, in a part for each step of delay."""

    def __init__(self) -> None:
        self._played = np.zeros((_ECHO, _STEP + 1), np.complex64)
        self._response = np.zeros_like(self._played)
        self._doubt = np.outer(0.3 * np.exp(-3 * np.arange(_ECHO) / _ECHO), np.ones(_STEP + 1))
        self._noise = np.zeros(_STEP + 1)
        self._last: Samples = np.zeros(_STEP, np.float32)

    @property
    def idle(self) -> bool:
        """Whether nothing that was played can still be heard."""
        return not self._played.any()

    def step(self, heard: Samples, played: Samples) -> Samples:
        self._played[1:] = self._played[:-1]
        self._played[0], self._last = np.fft.rfft(np.concatenate([self._last, played])), played
        if self.idle:
            return heard
        left = heard - np.fft.irfft((self._response * self._played).sum(0))[_STEP:]
        error, power = np.fft.rfft(np.pad(left, (_STEP, 0))), np.abs(self._played) ** 2
        self._noise = (self._noise + np.abs(error) ** 2) / 2
        gain = self._doubt / ((self._doubt * power).sum(0) + 2 * self._noise + 1e-8)
        change = np.fft.irfft(1.5 * gain * self._played.conj() * error)
        self._response += np.fft.rfft(change[:, :_STEP], 2 * _STEP)
        # Some doubt always returns, since people and things move.
        self._doubt = 0.9995 * (1 - gain * power / 2) * self._doubt + 0.0005 * np.abs(self._response) ** 2
        return left.astype(np.float32)


class Canceller:
    def __init__(self, speaker_latency: float) -> None:
        self._webrtc, self._subtraction = EchoCanceller(sample_rate=_RATE), _Subtraction()
        self._of_heard, self._of_played = msr.Resampler(_RATE), msr.Resampler(_RATE)
        self._heard: Samples = np.zeros(0, np.float32)
        self._played: Samples = np.zeros(0, np.float32)
        self._most_ahead = round((speaker_latency + _JITTER_SECONDS) * _RATE)
        # The usual power of the echo, and of what subtraction leaves of it.
        self._echo = self._left = 0.0
        # For how many more steps a voice is taken to be speaking over the echo.
        self._voice = 0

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
        steps = [self._step(near[at : at + _STEP], far[at : at + _STEP]) for at in range(0, count, _STEP)]
        return msr.Audio(np.concatenate([near[:0], *steps]), _RATE)

    def _step(self, heard: Samples, played: Samples) -> Samples:
        cancelled, subtracted = self._webrtc.process(heard, played), self._subtraction.step(heard, played)
        left = float(subtracted.var())
        self._voice = max(0, self._voice - 1)
        if self._subtraction.idle:
            return subtracted if self._voice else cancelled
        learnt = self._left < _LEARNT * self._echo
        loud = left > _LOUD * self._echo and cancelled.var() > _LET_THROUGH * left
        # After a change of volume, what is left is the echo again, and no voice.
        echo = heard - subtracted
        if learnt and loud and (subtracted @ echo) ** 2 <= (subtracted @ subtracted) * (echo @ echo) / 4:
            self._voice = _GAP
        if self._voice:
            return subtracted
        self._echo += (float(heard.var()) - self._echo) / 50
        self._left += (left - self._left) / 50
        return cancelled
