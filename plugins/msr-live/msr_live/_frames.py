"""What is known of each 32 ms of sound."""

from typing import NamedTuple

import numpy as np

import msr_framework as msr
from msr_vad import Detector

RATE, FRAME = Detector.RATE, Detector.FRAME

# From 100 Hz to 4 kHz, where a note has its overtones.
_BINS = slice(3, 128)
_ALIKE = 0.9


class Frame(NamedTuple):
    probability: float
    #: Whether its overtones lie where the last frame's did. A note's do; a speaker's pitch and vowels glide.
    held: bool
    power: float


class Frames:
    def __init__(self) -> None:
        self._detector = Detector()
        self._rest = np.zeros(0, np.float32)
        self._last = np.zeros((1, _BINS.stop - _BINS.start - 1))

    def push(self, audio: msr.Audio) -> list[Frame]:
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
        return list(map(Frame, probabilities.tolist(), held.tolist(), frames.var(1).tolist()))
