"""Where to listen: short windows of the speech that the segments cover, none of them across a pause."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

import msr_framework as msr
import msr_vad
from msr_speakers._embedder import RATE, WINDOW, Floats

# In seconds.
#: Only this much of a recording is ever copied at once.
_LONGEST_PASSAGE = 30.0
#: A transcriber's times may miss a word's edge by this much.
_SLACK = 0.25
#: After a pause this long, it may be someone else.
_PAUSE = 0.2
_LONGEST_HOP = 1.0


class Window(NamedTuple):
    start: float
    end: float
    #: The speech that it stands for, which is less than its length where it overlaps others.
    seconds: float


def windows(audio: msr.Audio, segments: Iterable[Mapping[str, Any]]) -> Iterator[tuple[Window, Floats]]:
    """In order of start and of end, each with its samples."""
    rate = audio.sample_rate
    for start, end in _passages(segments, audio.duration):
        sound = msr.Audio(audio.samples[..., int(start * rate) : int(end * rate)], rate).mono(RATE)
        speech = msr_vad.find_speech(sound, silence_seconds=_PAUSE, margin_seconds=0.05)
        # The transcriber heard words here, so they are sung or whispered if the detector finds none.
        for span in speech or [(0, sound.duration)]:
            first, last = (int(time * RATE) for time in span)
            if last <= first:
                continue
            size = min(WINDOW, last - first)
            count = 1 + math.ceil((last - first - size) / RATE / _LONGEST_HOP)
            for at in np.linspace(first, last - size, count).astype(int).tolist():
                window = Window(start + at / RATE, start + (at + size) / RATE, (last - first) / RATE / count)
                yield window, sound.samples.detach().numpy()[at : at + size]


def _passages(segments: Iterable[Mapping[str, Any]], duration: float) -> Iterator[tuple[float, float]]:
    covered: list[list[float]] = []
    for start, end in sorted((segment["start"] - _SLACK, segment["end"] + _SLACK) for segment in segments):
        if covered and start <= covered[-1][1]:
            covered[-1][1] = max(covered[-1][1], min(end, duration))
        elif start < duration:
            covered.append([max(start, 0), min(end, duration)])
    for start, end in covered:
        count = math.ceil((end - start) / _LONGEST_PASSAGE)
        yield from itertools.pairwise(np.linspace(start, end, count + 1).tolist())
