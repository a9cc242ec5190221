"""Cuts a recording into windows at its pauses, and tells which of them could hold speech."""

from collections.abc import Iterator

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

import msr_framework as msr
from msr_whisper._features import FRAMES_PER_SECOND, RATE, WINDOW_FRAMES, WINDOW_SECONDS, mel_power

_SHORTEST_WORD = 10
_RISE_DB = 4.0
_QUIET_PEAK = 0.01
_LOUD_PEAK = 4.0


@attrs.define(eq=False)
class Window:
    """A stretch of sound, and its words once they are known."""

    start: float
    power: Tensor
    text: str | None = None
    may_thin: bool = True

    @property
    def seconds(self) -> float:
        return self.power.shape[1] / FRAMES_PER_SECOND

    def halves(self) -> list["Window"]:
        frames = self.power.shape[1]
        cut = _pause(self.power, frames // 3, 2 * frames // 3)
        return [
            _window(self.start, self.power[:, :cut]),
            _window(self.start + cut / FRAMES_PER_SECOND, self.power[:, cut:]),
        ]


def cut_windows(audio: msr.Audio, bands: int) -> Iterator[Window]:
    """Each is resampled only when it is asked for, so that hours of audio cause no long step."""
    rate, start, length = audio.sample_rate, 0, audio.samples.shape[-1]
    while start < length:
        end = start + WINDOW_SECONDS * rate
        samples = msr.Audio(audio.samples[..., start:end], rate).mono(RATE).samples[: WINDOW_SECONDS * RATE]
        power = mel_power(_audible(samples), bands)
        if not power.sum().isfinite():
            raise ValueError(f"the audio holds NaN or infinite samples in the 30 s from {start / rate:.0f} s")
        if end < length:
            cut = _pause(power, WINDOW_FRAMES // 2, WINDOW_FRAMES - 30)
            power, end = power[:, :cut], start + cut * rate // FRAMES_PER_SECOND
        yield _window(start / rate, power)
        start = end


def _audible(samples: Tensor) -> Tensor:
    """Whisper's scale is fixed: a very quiet recording sinks under its floor, and PCM counts are off it."""
    peak = float(samples.abs().max()) if len(samples) else 0.0
    return samples * (0.5 / peak) if 1e-6 < peak < _QUIET_PEAK or peak > _LOUD_PEAK else samples


def _window(start: float, power: Tensor) -> Window:
    return Window(start, power, None if _fluctuates(power) else "")


def _smooth(values: Tensor, frames: int) -> Tensor:
    return F.avg_pool1d(values, frames, 1, frames // 2, count_include_pad=False)[:, : values.shape[1]]


def _pause(power: Tensor, first: int, last: int) -> int:
    """The frame to cut at: deep in a pause, a long one before a short one, and late if all are alike."""
    loudness = power[2:].sum(0, keepdim=True)
    decibels = 10 * (loudness + loudness.max() * 1e-6 + 1e-20).log10()
    score = (_smooth(decibels, 15) + _smooth(decibels, 61))[0, first:last]
    return first + int((score - 0.005 * torch.arange(last - first)).argmin())


def _fluctuates(power: Tensor) -> bool:
    """False for silence, hiss and hum at any level, for which Whisper would make words up.

    Speech, however quiet, comes in syllables: in some part of the spectrum the level rises and falls.
    """
    # The frames at either end overlap the edge of the recording, which is itself a rise or a fall.
    inner = power[:, 2:-4]
    if inner.shape[1] < _SHORTEST_WORD:
        return False
    bands = F.adaptive_avg_pool1d(inner.T, 5).T
    levels = 10 * (F.avg_pool1d(bands, _SHORTEST_WORD, 2) + 1e-10).log10()
    return bool((levels.amax(1) - levels.quantile(0.1, dim=1)).max() > _RISE_DB)
