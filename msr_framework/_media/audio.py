"""Sound, and its files."""

from __future__ import annotations

import itertools
import operator
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from .._errors import MediaError, choices
from .files import Source, reading, writing
from .tensors import as_tensor

if TYPE_CHECKING:
    import av
    import torch

MAX_SECONDS = 4 * 3600
#: 8 GiB of float32. Length alone does not bound memory, since a file chooses its rate and channels.
_MAX_SAMPLES = 1 << 31

#: Playlist formats are left out: they make FFmpeg open further files and URLs.
_DEMUXERS = "wav,w64,flac,mp3,ogg,matroska,webm,mov,mp4,m4a,aac,aiff,caf,au,amr,asf"

#: Suffix to container, codec and, where the codec takes only a few, the rate it is given.
_ENCODINGS = {
    ".wav": ("wav", "pcm_s16le", None),
    ".flac": ("flac", "flac", None),
    ".mp3": ("mp3", "libmp3lame", 44100),
    ".m4a": ("ipod", "aac", 44100),
    ".ogg": ("ogg", "libopus", 48000),
    ".opus": ("ogg", "libopus", 48000),
    ".webm": ("webm", "libopus", 48000),
}


def _as_samples(value: Any) -> torch.Tensor:
    samples = as_tensor(value)
    if not samples.is_floating_point():
        raise TypeError(f"audio samples are floats from -1 to 1, not {samples.dtype}")
    if not (samples.ndim == 1 or (samples.ndim == 2 and 1 <= len(samples) <= 64)):
        raise ValueError(f"audio samples are [n] or [channels, n], not {list(samples.shape)}")
    return samples.cpu().float()


def _as_rate(value: int) -> int:
    if operator.index(value) <= 0:
        raise ValueError(f"a sample rate is positive, not {value}")
    return int(value)


@attrs.frozen(eq=False)
class Audio:
    """float32 samples on the CPU, `[n]` or `[channels, n]`."""

    samples: torch.Tensor = attrs.field(converter=_as_samples)
    sample_rate: int = attrs.field(converter=_as_rate)

    @property
    def duration(self) -> float:
        """The length in seconds."""
        return self.samples.shape[-1] / self.sample_rate

    @classmethod
    def load(cls, source: Source, *, max_seconds: float = MAX_SECONDS) -> Audio:
        """Decode a path, bytes or a seekable binary file, keeping its rate and channels."""
        import av

        with reading(source, "audio") as file:
            try:
                with av.open(file, "r", options={"format_whitelist": _DEMUXERS}) as container:
                    return _decode(container, max_seconds)
            except av.FFmpegError as error:
                raise MediaError(
                    f"it is damaged, or not audio in a known format ({error.strerror})"
                ) from error

    def mono(self, sample_rate: int | None = None) -> Audio:
        """The mean of the channels, resampled if a rate is given."""
        mixed = Audio(self.samples if self.samples.ndim == 1 else self.samples.mean(0), self.sample_rate)
        if sample_rate is None or sample_rate == self.sample_rate:
            return mixed
        import av
        import numpy as np

        resampler = av.AudioResampler("flt", "mono", _as_rate(sample_rate))
        frames = itertools.chain(mixed._frames(), [None])
        parts = [out.to_ndarray()[0] for frame in frames for out in resampler.resample(frame)]
        return Audio(np.concatenate([np.zeros(0, np.float32), *parts]), sample_rate)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the format that the suffix names: .wav, .flac, .mp3, .m4a, .ogg, .opus or .webm."""
        import av

        container_name, codec, rate = audio_encoding(path)
        with writing(path) as file, av.open(file, "w", format=container_name) as container:
            stream: Any = container.add_stream(codec, rate=rate or self.sample_rate, layout=self._layout)
            container.start_encoding()
            for frame in itertools.chain(self._frames(), [None]):
                container.mux(stream.encode(frame))

    @property
    def _layout(self) -> str:
        return "mono" if self.samples.ndim == 1 else f"{len(self.samples)}c"

    def _frames(self) -> Iterator[av.AudioFrame]:
        import av

        planes = self.samples.detach().numpy()
        for start in range(0, planes.shape[-1], 1 << 16):
            interleaved = planes[..., start : start + (1 << 16)].T.reshape(1, -1).copy()
            frame = av.AudioFrame.from_ndarray(interleaved, format="flt", layout=self._layout)
            frame.sample_rate, frame.pts = self.sample_rate, start
            yield frame


def audio_encoding(path: str | os.PathLike[str]) -> tuple[str, str, int | None]:
    suffix = Path(path).suffix.lower()
    if suffix not in _ENCODINGS:
        raise MediaError(
            f"cannot write {path}: unknown audio suffix '{suffix}'; {choices(suffix, _ENCODINGS)}"
        )
    return _ENCODINGS[suffix]


def _decode(container: av.container.InputContainer, max_seconds: float) -> Audio:
    import av
    import numpy as np

    if not container.streams.audio:
        raise MediaError("it has no audio track")
    stream = container.streams.audio[0]
    too_long = MediaError(f"it is longer than the limit of {max_seconds:g} seconds")
    # The header's length can be an estimate, or absent, so the decoded samples are counted too.
    if (container.duration or 0) / av.time_base > 1.1 * max_seconds + 1:
        raise too_long
    resampler = av.AudioResampler("flt")
    parts: list[Any] = []
    count, rate, channels = 0, 0, 1
    for frame in container.decode(stream):
        if parts and (frame.sample_rate, frame.layout.nb_channels) != (rate, channels):
            raise MediaError("its sample rate or channel count changes midway")
        rate, channels = frame.sample_rate, frame.layout.nb_channels
        count += frame.samples
        if count > max_seconds * rate:
            raise too_long
        if count * channels > _MAX_SAMPLES:
            raise MediaError(f"it decodes to more than the limit of {_MAX_SAMPLES:,} samples")
        parts += [out.to_ndarray()[0] for out in resampler.resample(frame)]
    if not count:
        raise MediaError("it holds no samples")
    samples = np.concatenate(parts)
    return Audio(samples if channels == 1 else samples.reshape(-1, channels).T, rate)


def join_audio(chunks: Sequence[Audio]) -> Audio:
    import torch

    rates = sorted({chunk.sample_rate for chunk in chunks})
    if len(rates) > 1:
        raise ValueError(f"audio chunks of different sample rates cannot be joined: {rates}")
    return Audio(torch.cat([chunk.samples for chunk in chunks], dim=-1), rates[0])
