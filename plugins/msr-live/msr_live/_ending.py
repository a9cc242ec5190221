"""Whether a turn sounds finished, where its wording leaves that open. It is fitted to English."""

import math
from typing import NamedTuple

import numpy as np

import msr_framework as msr

# For pitch, at 16 kHz: windows of 40 ms, every 10 ms, and the periods of 440 Hz down to 60 Hz.
_WINDOW, _HOP, _PERIODS = np.hanning(640), 160, np.arange(36, 268)
# Past this many words, a sentence is no likelier to go on.
_LONG = 12
# The weighted sum is in log odds. Over this much of it, patience grows from none to all.
_RISE = 3.5


class _Scale(NamedTuple):
    """From tests/benchmarks/manners_fit.py."""

    #: For the `signs`.
    weights: tuple[float, ...]
    #: The sum that four in five finished sentences stay under.
    ended: float


_VOICE_ALONE = _Scale((0.29, 0.64, -0.35), -1.93)
_WITH_TRANSCRIBER = _Scale((0.23, 0.59, -0.19, 2.72, 2.49, 0.86), -3.61)


def doubt(audio: msr.Audio, text: str, end_probability: float | None) -> float:
    """From 0 for a turn that has ended, to 1 for one that has broken off."""
    if (found := signs(audio, text, end_probability)) is None:
        return 0
    scale = _VOICE_ALONE if end_probability is None else _WITH_TRANSCRIBER
    return float(np.clip((np.dot(found, scale.weights) - scale.ended) / _RISE, 0, 1))


def signs(audio: msr.Audio, text: str, end_probability: float | None) -> tuple[float, ...] | None:
    """A sentence ends softer and slower than it ran, at another pitch, and the transcriber is sure of it.

    A transcriber is surer of any question mark than of a full stop, and least sure after a short answer.
    """
    voice = _last_word(audio)
    if voice is None or end_probability is None:
        return voice
    length = min(len(text.split()), _LONG)
    return *voice, math.log(max(1 - end_probability, 0.01)), text.endswith("?"), math.log(length)


def _last_word(audio: msr.Audio) -> tuple[float, float, float] | None:
    """How loud it is, how quick, and how far from the speaker's usual pitch. None if too little is voiced."""
    samples = audio.samples.numpy()[-3 * audio.sample_rate :]
    if len(samples) < len(_WINDOW):
        return None
    windows = np.lib.stride_tricks.sliding_window_view(samples, len(_WINDOW))[::_HOP]
    windows = np.vstack([_WINDOW, (windows - windows.mean(1, keepdims=True)) * _WINDOW])
    likeness = np.fft.irfft(np.abs(np.fft.rfft(windows, 1024)) ** 2)
    power = likeness[1:, 0] + 1e-12
    likeness = likeness[1:, _PERIODS] / power[:, None] / (likeness[0, _PERIODS] / likeness[0, 0])
    # Twice a period fits as well as the period, so the shorter is favoured.
    best = (likeness - 0.06 * np.log2(_PERIODS)).argmax(1)
    decibels = 10 * np.log10(power / np.percentile(power, 95))
    semitones = 12 * np.log2(_PERIODS[best])[(likeness.max(1) > 0.6) & (decibels > -25)]
    if len(semitones) < 20:
        return None
    decibels = decibels[: np.flatnonzero(decibels > -25)[-1] + 1]
    pitch = min(abs(np.median(semitones[-8:]) - np.median(semitones)), 6)
    return decibels[-11:].max(), np.abs(np.diff(decibels[-36:-3])).mean(), pitch
