"""Takes what the speaker plays out of what the microphone hears, with WebRTC's echo canceller."""

import numpy as np
from pywebrtc_audio import EchoCanceller

import msr_framework as msr

_RATE = 16000
# The canceller's own step. It would pad any other length with silence.
_STEP = _RATE // 100
_JITTER_SECONDS = 0.04


class Canceller:
    def __init__(self, speaker_latency: float) -> None:
        self._webrtc = EchoCanceller(sample_rate=_RATE)
        self._of_heard, self._of_played = msr.Resampler(_RATE), msr.Resampler(_RATE)
        self._heard = self._played = np.zeros(0, np.float32)
        self._most_ahead = round((speaker_latency + _JITTER_SECONDS) * _RATE)

    def push(self, heard: msr.Audio, played: msr.Audio) -> msr.Audio:
        """Each is all that its device has had since the last call. They need not be equally long."""
        near = np.concatenate([self._heard, self._of_heard.push(heard).samples.numpy()])
        far = np.concatenate([self._played, self._of_played.push(played).samples.numpy()])
        count = len(near) // _STEP * _STEP
        # Two devices start apart, and drift. The canceller finds any delay of an echo, but only if it is
        # given the sound before its echo, so what was played must not pile up here.
        if len(far) - count > self._most_ahead:
            far = far[-(count + _STEP) :]
        far = np.pad(far, (max(0, count - len(far)), 0))
        self._heard, self._played = near[count:], far[count:]
        return msr.Audio(self._webrtc.process(near[:count], far[:count]) if count else near[:0], _RATE)
