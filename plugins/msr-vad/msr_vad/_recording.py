"""The stretches of speech in a whole recording."""

from collections.abc import Iterator

import msr_framework as msr
from msr_vad._detector import Detector

_FRAME_SECONDS = Detector.FRAME / Detector.RATE
# Speech that has begun goes on down to this share of the threshold, so that a soft syllable does not end it.
_GOES_ON = 0.7


def find_speech(
    audio: msr.Audio,
    *,
    threshold: float = 0.5,
    silence_seconds: float = 0.5,
    shortest_seconds: float = 0.1,
    margin_seconds: float = 0.2,
) -> list[tuple[float, float]]:
    """The start and end of each stretch of speech, in seconds, in order and never overlapping.

    A pause under `silence_seconds` ends no stretch. One under `shortest_seconds` is left out, and the others
    are widened by `margin_seconds` on both sides.
    """
    if not isinstance(audio, msr.Audio):
        raise TypeError(f"expected an msr.Audio, got {type(audio).__name__}")
    if not 0 < threshold < 1:
        raise ValueError(f"threshold must be between 0 and 1, not {threshold!r}")
    if not all(seconds >= 0 for seconds in (silence_seconds, shortest_seconds, margin_seconds)):
        raise ValueError("silence_seconds, shortest_seconds and margin_seconds must be 0 or more")
    found: list[tuple[float, float]] = []
    for start, end in _stretches(_probabilities(audio), threshold, silence_seconds):
        if end - start >= shortest_seconds:
            start, end = max(start - margin_seconds, 0.0), min(end + margin_seconds, audio.duration)
            if found and start <= found[-1][1]:
                start = found.pop()[0]
            found.append((start, end))
    return found


def _probabilities(audio: msr.Audio) -> Iterator[float]:
    """Half a minute at a time, so that hours of sound are never copied whole."""
    detector, step = Detector(), 30 * audio.sample_rate
    for first in range(0, audio.samples.shape[-1], step):
        yield from detector.push(msr.Audio(audio.samples[..., first : first + step], audio.sample_rate))
    yield from detector.flush()


def _stretches(
    probabilities: Iterator[float], threshold: float, silence_seconds: float
) -> Iterator[tuple[float, float]]:
    start, end = None, 0
    for frame, probability in enumerate(probabilities):
        if probability >= threshold * (_GOES_ON if start is not None and end == frame else 1):
            start, end = frame if start is None else start, frame + 1
        elif start is not None and (frame + 1 - end) * _FRAME_SECONDS >= silence_seconds:
            yield start * _FRAME_SECONDS, end * _FRAME_SECONDS
            start = None
    if start is not None:
        yield start * _FRAME_SECONDS, end * _FRAME_SECONDS
