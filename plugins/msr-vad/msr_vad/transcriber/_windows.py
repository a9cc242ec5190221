"""Cuts a recording into windows at its pauses, and tells which of them could hold speech."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

import msr_framework as msr
from msr_vad.transcriber._levels import levelled
from msr_vad.transcriber._spectrum import (
    FRAMES_PER_SECOND,
    HOP,
    RATE,
    WINDOW_FRAMES,
    WINDOW_SECONDS,
    mel_power,
)
from msr_vad.transcriber._speech import Span, find_speech, passages, speaks_throughout

_SHORTEST_WORD = 10
_RISE_DB = 4.0
#: Less than this of what the detector took for music cannot be shown to hold words.
_SHORTEST_SONG = 200
#: A word or a segment that seems to begin or end with more silence than this, in frames, is shortened.
_LONG_SILENCE = 50
_KEPT_SILENCE = 20


@attrs.define(eq=False)
class Window:
    """A stretch of sound, and its words once they are known."""

    start: float
    #: Mono, at `RATE`, with quiet speech raised.
    samples: Tensor
    power: Tensor
    #: Where in it there is speech, if the detector has heard all of it.
    speech: list[Span] | None = None
    #: The detector found no speech in its sound. It has words only if the model clearly hears some.
    not_speech: bool = False
    text: str | None = None
    segments: list[dict[str, Any]] = attrs.Factory(list)
    language: str | None = None
    spaced: bool = True
    #: How likely the model found the text's last token, with nothing after it.
    end_probability: float | None = None

    @property
    def frames(self) -> int:
        return self.power.shape[1]

    @property
    def seconds(self) -> float:
        return self.frames / FRAMES_PER_SECOND

    def times(self, frames: Span, limit: float) -> dict[str, Any]:
        """The `start` and `end` of a segment or a word, in the recording's seconds and not past `limit`."""
        latest = math.floor(100 * limit + 1e-6) / 100
        start, end = (min(round(self.start + frame / FRAMES_PER_SECOND, 2), latest) for frame in frames)
        return {"start": start, "end": end}

    def part(self, first: int, last: int) -> "Window":
        """Its text is settled as empty if it cannot hold speech."""
        samples, power = self.samples[first * HOP : last * HOP], self.power[:, first:last]
        window = Window(self.start + first / FRAMES_PER_SECOND, samples, power)
        speech = [(start - first, end - first) for start, end in self._speech_in(first, last)]
        window.speech = speech if speech and self.speech is not None else None
        if not _fluctuates(window.power):
            window.text = ""
        elif self.not_speech or (self.speech is not None and not speech):
            window.not_speech = True
            window.text = "" if window.frames < _SHORTEST_SONG else None
        return window

    def split(self, frame: int) -> list["Window"]:
        return [self.part(0, frame), self.part(frame, self.frames)]

    def without_pauses(self) -> list["Window"]:
        """For one that was cut without the detector: the parts that it would have set apart."""
        if speaks_throughout(self.samples):
            return [self]
        self.speech = find_speech(self.samples)
        return self.parts(passages(self.speech, self.frames), self.frames)

    def parts(self, spans: list[Span], end: int) -> list["Window"]:
        """The spans and what lies between them, up to the frame `end`."""
        edges = sorted({0, end, *(edge for span in spans for edge in span if edge < end)})
        return list(itertools.starmap(self.part, itertools.pairwise(edges)))

    def halves(self) -> list["Window"]:
        return self.split(self.pause(self.frames // 3, 2 * self.frames // 3))

    def pause(self, first: int, last: int) -> int:
        """The frame to cut at: deep in a pause, a long one before a short one, and late if all are alike."""
        return first + int((self._loudness[first:last] - 0.005 * torch.arange(last - first)).argmin())

    def phrases(self, first: int, last: int, shortest: int) -> list[Span]:
        """A stretch, cut at its pauses into spans of at least `shortest` frames."""
        if last - first < 2.4 * shortest:
            return [(first, last)]
        cut = self.pause(first + shortest, last - shortest)
        return self.phrases(first, cut, shortest) + self.phrases(cut, last, shortest)

    def speech_after(self, frame: int) -> int:
        """In frames."""
        return sum(end - start for start, end in self._speech_in(frame, self.frames))

    def without_silence(self, first: int, last: int) -> Span:
        """The model counts a pause as part of the segment beside it, with a little of the speech beyond."""
        speech = self._speech_in(first, last)
        if speech := [(a, b) for a, b in speech if b - a > _KEPT_SILENCE or first < a < b < last] or speech:
            first = speech[0][0] - _KEPT_SILENCE if speech[0][0] - first > _LONG_SILENCE else first
            last = speech[-1][1] + _KEPT_SILENCE if last - speech[-1][1] > _LONG_SILENCE else last
        return first, last

    def word_in(self, first: int, last: int, opens: bool, closes: bool) -> Span:
        """A word that seems to hold a pause lies on one side of it. It may open or close a clause."""
        edges = [first, *itertools.chain(*self._speech_in(first, last)), last]
        start, end = max(zip(edges[::2], edges[1::2], strict=True), key=lambda pause: pause[1] - pause[0])
        if end - start <= _LONG_SILENCE:
            return first, last
        # The detector misses a soft word, so the clause has a say too.
        if start - first + closes * _KEPT_SILENCE > last - end + opens * _KEPT_SILENCE:
            return self.without_silence(first, start + _KEPT_SILENCE)
        return self.without_silence(end - _KEPT_SILENCE, last)

    def _speech_in(self, first: int, last: int) -> list[Span]:
        spans = [(0, self.frames)] if self.speech is None else self.speech
        return [(max(start, first), min(end, last)) for start, end in spans if start < last and end > first]

    @functools.cached_property
    def _loudness(self) -> Tensor:
        loudness = self.power[2:].sum(0, keepdim=True)
        decibels = 10 * (loudness + loudness.max() * 1e-6 + 1e-20).log10()
        return (_smooth(decibels, 15) + _smooth(decibels, 61))[0]


def cut_windows(audio: msr.Audio, bands: int, *, vad: bool, timed: bool = False) -> Iterator[Window]:
    """Each is resampled only when it is asked for, so that hours of audio cause no long step."""
    rate, start, length = audio.sample_rate, 0, audio.samples.shape[-1]
    while start < length:
        end = start + WINDOW_SECONDS * rate
        samples = msr.Audio(audio.samples[..., start:end], rate).mono(RATE).samples[: WINDOW_SECONDS * RATE]
        samples = levelled(samples)
        whole = Window(start / rate, samples, mel_power(samples, bands))
        if not whole.power.sum().isfinite():
            raise ValueError(f"the audio holds NaN or infinite samples in the 30 s from {start / rate:.0f} s")
        if vad and (timed or not speaks_throughout(samples)):
            whole.speech = find_speech(samples) if _fluctuates(whole.power) else []
        spoken = [(0, whole.frames)] if whole.speech is None else passages(whole.speech, whole.frames)
        cut = whole.frames
        if end < length:
            cut = _end_of(whole, spoken)
            end = start + cut * rate // FRAMES_PER_SECOND
        yield from whole.parts(spoken, cut)
        start = end


def _end_of(whole: Window, spoken: list[Span]) -> int:
    """The frame from which the next 30 s are taken."""
    if not spoken or spoken[-1][1] < whole.frames:
        # A word may be beginning in the last moment, too briefly to be noticed; and the music may be a song.
        last = WINDOW_FRAMES - FRAMES_PER_SECOND
        first = max(last - _SHORTEST_SONG * 2, spoken[-1][1] if spoken else 0)
        return whole.pause(first, last) if first < last else last
    # A passage that runs past the end is better heard from its start.
    return spoken[-1][0] or whole.pause(WINDOW_FRAMES // 2, WINDOW_FRAMES - 30)


def _smooth(values: Tensor, frames: int) -> Tensor:
    return F.avg_pool1d(values, frames, 1, frames // 2, count_include_pad=False)[:, : values.shape[1]]


def _fluctuates(power: Tensor) -> bool:
    """False for silence, hiss and hum at any level, for which a model may make words up.

    Speech, however quiet, comes in syllables: in some part of the spectrum the level rises and falls.
    """
    # The frames at either end overlap the edge of the recording, which is itself a rise or a fall.
    inner = power[:, 2:-4]
    if inner.shape[1] < _SHORTEST_WORD:
        return False
    bands = F.adaptive_avg_pool1d(inner.T, 5).T
    levels = 10 * (F.avg_pool1d(bands, _SHORTEST_WORD, 2) + 1e-10).log10()
    return bool((levels.amax(1) - levels.quantile(0.1, dim=1)).max() > _RISE_DB)
