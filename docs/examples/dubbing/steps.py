"""Speaks each segment of a recording, and lays it on a track at the time when it was said."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np

import msr_framework as msr

#: When it starts, and its sound.
Line = Annotated[tuple[float, msr.Audio], msr.Kind("line")]


@msr.stage(pure=True)
def speak(
    segments: Annotated[list, msr.Kind("segments")], *, voice: msr.Callee, top_speed: float = 1.6
) -> Iterator[Line]:
    for segment in segments:
        seconds = max(segment["end"] - segment["start"], 0.1)
        sound = voice(text=segment["text"]).result().audio
        if sound is not None and sound.duration > seconds:
            speed = min(sound.duration / seconds, top_speed)
            sound = voice(text=segment["text"], speech={"speed": speed}).result().audio
        if sound is not None:
            yield segment["start"], sound


@msr.stage(pure=True)
def track(lines: Iterator[Line], original: msr.Audio, *, rate: int = 22050) -> msr.Audio:
    """As long as the original, or as its last line. A line that is still too long overlaps the next."""
    samples = np.zeros(round(original.duration * rate), np.float32)
    for start, sound in lines:
        first, clip = round(start * rate), sound.mono(rate).samples.numpy()
        if (lacking := first + len(clip) - len(samples)) > 0:
            samples = np.pad(samples, (0, lacking))
        samples[first : first + len(clip)] += clip
    return msr.Audio(samples.clip(-1, 1), rate)
