"""Sound, and its files."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from .._errors import MediaError, choices
from .files import Source, reading, writing
from .mixing import Mixer
from .tensors import as_tensor

if TYPE_CHECKING:
    import av
    import torch

MAX_SECONDS = 4 * 3600
_SHRINK_PAST_BYTES = 128 << 20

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
    #: The words that it says, where a voice knows them. Sound that is made from this one has none.
    text: str | None = attrs.field(
        default=None, kw_only=True, validator=attrs.validators.optional(attrs.validators.instance_of(str))
    )

    @property
    def duration(self) -> float:
        """The length in seconds."""
        return self.samples.shape[-1] / self.sample_rate

    @classmethod
    def load(
        cls,
        source: Source,
        *,
        max_seconds: float = MAX_SECONDS,
        shrink_to: int | None = None,
        progress: Callable[[int], None] | None = None,
    ) -> Audio:
        """Decode a path, bytes or a seekable binary file, keeping its rate and channels.

        With `shrink_to`, a recording that would take over 128 MiB becomes mono, at no more than that rate.
        `progress` is called often, first before anything is decoded, with the bytes that the samples should
        take: by the header, or as far as they have been read if that is more. It may raise, to stop.
        """
        from .audio_decoding import decode

        longest = 0.0

        def seen(seconds: float, rate: int, channels: int) -> None:
            nonlocal longest
            if progress is not None:
                longest = max(longest, seconds)
                size = 4 * longest * rate * channels
                if shrink_to is not None and size > _SHRINK_PAST_BYTES:
                    size = 4 * longest * min(shrink_to, rate)
                progress(round(size))

        with reading(source, "audio") as file, contextlib.closing(decode(file, max_seconds, seen)) as decoded:
            blocks = itertools.starmap(cls, decoded)
            return join_audio(list(blocks) if shrink_to is None else _shrunk(blocks, _as_rate(shrink_to)))

    def mono(self, sample_rate: int | None = None) -> Audio:
        """The mean of the channels, resampled if a rate is given. Channels are kept from cancelling."""
        mixed = Audio(Mixer().mix(self.samples), self.sample_rate)
        if sample_rate is None or sample_rate == self.sample_rate:
            return mixed
        resampler = Resampler(sample_rate)
        return join_audio([resampler.push(mixed), resampler.flush()])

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

    def _frames(self, first: int = 0) -> Iterator[av.AudioFrame]:
        import av

        planes = self.samples.detach().numpy()
        for start in range(0, planes.shape[-1], 1 << 16):
            interleaved = planes[..., start : start + (1 << 16)].T.reshape(1, -1).copy()
            frame = av.AudioFrame.from_ndarray(interleaved, format="flt", layout=self._layout)
            frame.sample_rate, frame.pts = self.sample_rate, first + start
            yield frame


class Resampler:
    """A stream's chunks to mono at one rate. Joined, the results equal `Audio.mono(rate)` of the whole."""

    def __init__(self, rate: int) -> None:
        self._rate = _as_rate(rate)
        self._source_rate: int | None = None
        self._count = 0
        self._restart()

    def push(self, audio: Audio) -> Audio:
        """What this chunk completes. That may be no samples, since the last few depend on those to come."""
        if not isinstance(audio, Audio):
            raise TypeError(f"expected an msr.Audio, got {type(audio).__name__}")
        if self._source_rate not in (None, audio.sample_rate):
            change = f"from {self._source_rate} to {audio.sample_rate} Hz"
            raise ValueError(f"the stream's rate changed {change}; flush() ends one stream before the next")
        self._source_rate, first = audio.sample_rate, self._count
        mixed = Audio(self._mixer.mix(audio.samples), audio.sample_rate)
        self._count += len(mixed.samples)
        return mixed if audio.sample_rate == self._rate else self._convert(mixed._frames(first))

    def flush(self) -> Audio:
        """The rest of the stream. The next `push` begins another."""
        rest = self._convert([None])
        self._restart()
        return rest

    def _restart(self) -> None:
        from .converting import Converter

        self._converter = Converter("mono", self._rate)
        self._mixer = Mixer()
        self._source_rate, self._count = None, 0

    def _convert(self, frames: Iterable[av.AudioFrame | None]) -> Audio:
        import numpy as np

        parts = [out.to_ndarray()[0] for frame in frames for out in self._converter.convert(frame)]
        return Audio(np.concatenate([np.zeros(0, np.float32), *parts]), self._rate)


def _shrunk(blocks: Iterator[Audio], most_rate: int) -> list[Audio]:
    """A large recording is converted while it is decoded, so that it is never in memory at its own size."""
    kept, size = [], 0
    for block in blocks:
        kept.append(block)
        if (size := size + block.samples.nbytes) > _SHRINK_PAST_BYTES:
            resampler = Resampler(min(most_rate, block.sample_rate))
            kept = [resampler.push(earlier) for earlier in kept]
            return [*kept, *map(resampler.push, blocks), resampler.flush()]
    return kept


def audio_encoding(path: str | os.PathLike[str]) -> tuple[str, str, int | None]:
    suffix = Path(path).suffix.lower()
    if suffix not in _ENCODINGS:
        raise MediaError(
            f"cannot write {path}: unknown audio suffix '{suffix}'; {choices(suffix, _ENCODINGS)}"
        )
    return _ENCODINGS[suffix]


def join_audio(chunks: Sequence[Audio]) -> Audio:
    import numpy as np

    rates = sorted({chunk.sample_rate for chunk in chunks})
    if len(rates) > 1:
        raise ValueError(f"audio chunks of different sample rates cannot be joined: {rates}")
    # In NumPy for the same reason as the mixer. It would keep the order in memory of interleaved channels.
    parts = [chunk.samples.detach().numpy() for chunk in chunks]
    joined = np.empty((*parts[0].shape[:-1], sum(part.shape[-1] for part in parts)), np.float32)
    return Audio(np.concatenate(parts, axis=-1, out=joined), rates[0])
