"""Tells speech from music and noise. Times are in frames of the spectrogram."""

import numpy as np
import torch
from torch import Tensor

import msr_framework as msr
import msr_vad
from msr_vad.transcriber._spectrum import FRAMES_PER_SECOND, RATE

Span = tuple[int, int]


_THRESHOLD = 0.5
_SHORTEST_SECONDS = 0.15
#: A shorter pause is left for the model to hear.
_LONG_PAUSE = 3 * FRAMES_PER_SECOND
#: The detector notices a soft first or last syllable late, or not at all.
_MARGIN = FRAMES_PER_SECOND // 2
# In samples.
_LOOK_EVERY = 3 * RATE
_LOOK_FOR = 3 * RATE // 2
_PIECE = 8 * msr_vad.Detector.FRAME


def find_speech(samples: Tensor) -> list[Span]:
    found = msr_vad.find_speech(
        msr.Audio(samples, RATE),
        threshold=_THRESHOLD,
        silence_seconds=0.25,
        shortest_seconds=_SHORTEST_SECONDS,
        margin_seconds=0,
    )
    return [(round(start * FRAMES_PER_SECOND), round(end * FRAMES_PER_SECOND)) for start, end in found]


def speaks_throughout(samples: Tensor) -> bool:
    """Whether a short look every few seconds finds speech each time. It costs a fraction of `find_speech`."""
    starts = range(0, max(1, len(samples) - _LOOK_FOR), _LOOK_EVERY)
    return all(_speaks(samples[start : start + _LOOK_FOR]) for start in starts)


def _speaks(samples: Tensor) -> bool:
    detector, frames = msr_vad.Detector(), 0
    for piece in samples.split(_PIECE):
        frames += int(np.count_nonzero(detector.push(msr.Audio(piece, RATE)) >= _THRESHOLD))
        if frames * detector.FRAME >= _SHORTEST_SECONDS * RATE:
            return True
    return False


def warm_up() -> None:
    """Loads the detector, which the first request should not wait for."""
    _speaks(torch.zeros(RATE))


def passages(speech: list[Span], frames: int) -> list[Span]:
    """What is left of `frames` without its long pauses."""
    found: list[Span] = []
    for start, end in speech:
        start = 0 if start < _LONG_PAUSE else start - _MARGIN
        if found and start - found[-1][1] < _LONG_PAUSE - 2 * _MARGIN:
            start = found.pop()[0]
        found.append((start, frames if frames - end < _LONG_PAUSE else end + _MARGIN))
    return found
