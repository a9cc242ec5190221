"""Brings quiet speech up to a level at which a model writes it down."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from msr_vad.transcriber._spectrum import RATE
from msr_vad.transcriber._speech import Span, find_speech

_QUIET_PEAK = 0.01
_LOUD_PEAK = 4.0
#: Levels are in decibels, for blocks of this many samples. The lengths below are in blocks.
_BLOCK = RATE // 20
_SILENT_DB = -100.0
#: A stretch is quiet if it stays this far under the loudest sound around, and is brought to the second.
_FAR_UNDER_DB = 18.0
_JUST_UNDER_DB = 3.0
_SYLLABLE_DB = 8.0
_SHORTEST = 16
#: In frames. The detector takes a loud breath for a moment's speech.
_SHORTEST_SPEECH = 30
#: What the start or the echo of a loud word takes.
_EDGE = 3

Levels = NDArray[np.float64]


def levelled(samples: Tensor) -> Tensor:
    """Whisper takes a voice that is much quieter than another for background talk, and leaves it out."""
    samples = _audible(samples)
    blocks = samples.numpy()[: len(samples) // _BLOCK * _BLOCK].reshape(-1, _BLOCK)
    if len(blocks) < _SHORTEST or not np.isfinite(blocks).all():
        return samples
    levels = 10 * np.log10(blocks.var(1).astype(np.float64) + 10 ** (_SILENT_DB / 10))
    gains = np.zeros_like(levels)
    for start, end in _quiet_stretches(levels, 0, len(levels)):
        gain = levels.max() - _JUST_UNDER_DB - levels[start:end].max()
        # Only speech is raised. A model may make words up for loud noise.
        speech = find_speech(samples[start * _BLOCK : end * _BLOCK] * 10 ** (gain / 20))
        if any(last - first >= _SHORTEST_SPEECH for first, last in speech):
            gains[start:end] = gain
    if not gains.any():
        return samples
    curve = np.interp(np.arange(len(samples)) / _BLOCK - 0.5, np.arange(len(gains)), 10 ** (gains / 20))
    return samples * torch.from_numpy(curve).float()


def _audible(samples: Tensor) -> Tensor:
    """A very quiet recording sinks under a model's floor, and PCM counts are off its scale."""
    peak = float(samples.abs().max()) if len(samples) else 0.0
    return samples * (0.5 / peak) if 1e-6 < peak < _QUIET_PEAK or peak > _LOUD_PEAK else samples


def _quiet_stretches(levels: Levels, first: int, last: int) -> Iterator[Span]:
    """Those that rise and fall. Each comes before the still quieter ones within it."""
    loud = np.flatnonzero(levels[first:last] > levels[first:last].max() - _FAR_UNDER_DB) + first
    for before, after in itertools.pairwise([first - _EDGE - 1, *loud.tolist(), last + _EDGE]):
        start, end = before + 1 + _EDGE, after - _EDGE
        if end - start >= _SHORTEST and np.ptp(levels[start:end]) >= _SYLLABLE_DB:
            yield start, end
            yield from _quiet_stretches(levels, start, end)
