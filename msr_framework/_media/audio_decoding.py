"""From an audio file to samples."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Generator, Iterator
from typing import Any, BinaryIO, cast

import av
import numpy as np
from av.stream import Disposition

from .._errors import MediaError
from .converting import Converter

_log = logging.getLogger(__name__)

#: 8 GiB of float32. Length alone does not bound memory, since a file chooses its rate and channels.
_MAX_SAMPLES = 1 << 31
#: Wider than any recorder's range. Outside it, a resampler takes gigabytes or fails.
_LOWEST_RATE, _HIGHEST_RATE = 1_000, 1_000_000
_MAX_CHANNELS = 64
#: Some programs write 32-bit integers' values as floats. Far larger ones overflow when they are squared.
_LOUDEST = 2.0**32
_BLOCK_SAMPLES = 1 << 20
#: Playlist formats are left out: they make FFmpeg open further files and URLs.
_DEMUXERS = (
    "wav,w64,flac,mp3,ogg,matroska,webm,mov,mp4,m4a,aac,ac3,eac3,aiff,caf,au,amr,asf,avi,flv,mpegts,mpeg"
)
#: Broadcasts, and the formats made like them. Their sound may begin in the middle of a frame, or drop out.
_STREAMS = ("avi", "flv", "mpegts", "mpeg", "ac3", "eac3")
_HEADER_BYTES = 1 << 13
#: Some programs count the header twice.
_MISCOUNTED_BYTES = 64
#: A program that writes to a pipe cannot know the length, and puts about the largest that fits.
_UNKNOWN_BYTES = 0x7F00_0000
#: A video's sound that comes later than this is missing a stretch. Less is rounding in its timestamps.
_GAP_SECONDS = 0.1
#: In a broadcast, a longer step is the clock being reset, and players do not wait for it.
_CLOCK_RESET_SECONDS = 10
#: Before 19, PyAV refuses a file whose tags are not UTF-8 unless it is told not to.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}

#: Told of each length that the sound is seen to have at least: seconds, at a rate and a number of channels.
Seen = Callable[[float, int, int], None]


def decode(file: BinaryIO, max_seconds: float, seen: Seen) -> Generator[tuple[np.ndarray, int], None, None]:
    """Blocks of samples, `[n]` or `[channels, n]`, each with the rate. There is at least one."""
    start, missing = file.tell(), _missing_bytes(file)
    try:
        with _open(file) as container:
            _check_length(container, max_seconds, seen)
        file.seek(start)
        with _open(file) as container:
            yield from _blocks(container, max_seconds, missing, seen)
    except av.FFmpegError as error:
        raise MediaError(f"it is damaged, or not audio in a known format ({error.strerror})") from error


def _open(file: BinaryIO) -> av.container.InputContainer:
    opened = av.open(file, "r", options={"format_whitelist": _DEMUXERS}, **_LENIENT_TAGS)
    return cast(av.container.InputContainer, opened)


def _missing_bytes(file: BinaryIO) -> int:
    """How much a WAV or the like lacks, by its header. FFmpeg goes by the file's size, and does not tell."""
    start, head = file.tell(), file.read(_HEADER_BYTES)
    size = file.seek(0, os.SEEK_END) - start
    file.seek(start)
    match head[:4]:
        case b"RIFF" if head[8:12] == b"WAVE":
            stated = int.from_bytes(head[4:8], "little")
        case b"RF64" | b"BW64":
            stated = int.from_bytes(head[20:28], "little")
        case b"riff":
            stated = int.from_bytes(head[16:24], "little")
        case b"RIFX" | b"FORM":
            stated = int.from_bytes(head[4:8])
        case b".snd":
            stated = int.from_bytes(head[4:8]) + int.from_bytes(head[8:12])
        case b"caff" if (at := head.find(b"data\0")) > 0:
            stated = at + int.from_bytes(head[at + 4 : at + 12])
        case _:
            return 0
    return stated - size if size + _MISCOUNTED_BYTES < stated < _UNKNOWN_BYTES else 0


def _check_length(container: av.container.InputContainer, max_seconds: float, seen: Seen) -> None:
    """Refuses what can be seen to be too long without decoding it, which for hours of sound is slow."""
    if not container.streams.audio:
        raise MediaError("it has no audio track")
    stream = _Track(container).stream
    if stream.codec_context is None:
        raise MediaError("its audio track is in an unknown codec")
    if stream.rate:
        _check_shape(stream.rate, stream.channels)
    # The header's length can be absent, or an estimate.
    declared = 0 if _clock_may_reset(container) else (container.duration or 0) / av.time_base
    _check_size((declared - 1) / 1.1, stream.rate * stream.channels, max_seconds)
    seen(declared, stream.rate, stream.channels)
    if 0 < declared <= max_seconds or not stream.time_base:
        return
    # A second is allowed for an encoder's padding.
    seconds, tick, per_second = -1.0, float(stream.time_base), stream.rate * stream.channels
    if "webm" in container.format.name:
        # Browsers record it with no length, in tiny packets, which FFmpeg passes far faster than Python does.
        past = min(max_seconds + 1, 1e9)
        # The seek fails if nothing comes that late.
        with contextlib.suppress(av.FFmpegError):
            at = (stream.start_time or 0) + int(past / tick)
            container.seek(at, stream=stream, any_frame=True, backward=False)
            _check_size(past, per_second, max_seconds)
        return
    for packet in container.demux(stream):
        seconds += (packet.duration or 0) * tick
        _check_size(seconds, per_second, max_seconds)
        seen(seconds, stream.rate, stream.channels)


def _check_size(seconds: float, samples_per_second: int, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise MediaError(f"it is longer than the limit of {max_seconds:g} seconds")
    if seconds * samples_per_second > _MAX_SAMPLES:
        raise MediaError(f"it decodes to more than the limit of {_MAX_SAMPLES:,} samples")


def _check_shape(rate: int, channels: int) -> None:
    if not _LOWEST_RATE <= rate <= _HIGHEST_RATE:
        raise MediaError(
            f"its sample rate is {rate:,} Hz, and must be from {_LOWEST_RATE:,} to {_HIGHEST_RATE:,} Hz"
        )
    if channels > _MAX_CHANNELS:
        raise MediaError(f"it has {channels} channels, and the limit is {_MAX_CHANNELS}")


def _blocks(
    container: av.container.InputContainer, max_seconds: float, missing_bytes: int, seen: Seen
) -> Iterator[tuple[np.ndarray, int]]:
    track = _Track(container)
    frames = track.frames()
    if any(Disposition.attached_pic not in stream.disposition for stream in container.streams.video):
        frames = _in_step(frames, container)
    parts, count, given = [], 0, 0
    for frame in _uniform(frames):
        rate, channels = frame.sample_rate, frame.layout.nb_channels
        count += frame.samples
        _check_size(count / rate, rate * channels, max_seconds)
        seen(count / rate, rate, channels)
        parts.append(frame.to_ndarray()[0])
        if (count - given) * channels >= _BLOCK_SAMPLES:
            yield _block(parts, channels, given, rate), rate
            parts, given = [], count
    if not count:
        raise MediaError("it holds no samples")
    if parts:
        yield _block(parts, channels, given, rate), rate
    seconds, declared = count / rate, (container.duration or 0) / av.time_base
    if missing_bytes and track.stream.bit_rate:
        declared = seconds + 8 * missing_bytes / track.stream.bit_rate
    if missing_bytes or seconds < 0.95 * declared - 0.25:
        _log.warning(
            "the audio may be cut short: its header says %.1f s, and it has %.1f s", declared, seconds
        )
    elif track.broke_off:
        _log.warning("the audio may be cut short: after %.1f s, the rest cannot be decoded", seconds)


def _block(parts: list[np.ndarray], channels: int, first: int, rate: int) -> np.ndarray:
    samples = np.concatenate(parts)
    if not (usable := np.abs(samples) <= _LOUDEST).all():
        at = int(usable.argmin())
        what = "NaN (not a number)" if np.isnan(samples[at]) else f"{samples[at]:g}, far outside -1 to 1"
        raise MediaError(f"its sample at {(first + at // channels) / rate:.2f} s is {what}")
    return samples if channels == 1 else samples.reshape(-1, channels).T


class _Track:
    """The audio track that a player would choose."""

    def __init__(self, container: av.container.InputContainer) -> None:
        self._container = container
        self.stream = max(container.streams.audio, key=lambda one: Disposition.default in one.disposition)
        #: Whether the file ends in something that cannot be decoded, as one that was cut off does.
        self.broke_off = False

    def frames(self) -> Iterator[av.AudioFrame]:
        name = self._container.format.name
        good = skipped = size = size_before = 0
        #: Those since the last packet that could be decoded.
        errors: list[av.FFmpegError] = []
        for packet in self._container.demux(self.stream):
            try:
                frames = packet.decode()
            except av.FFmpegError as error:
                errors.append(error)
                continue
            for frame in frames:
                # A frame may have another rate than the header says.
                _check_shape(frame.sample_rate, frame.layout.nb_channels)
                yield frame
            if packet.size:
                # MP3 has no container, so tags and padding after or between its frames arrive as packets.
                if errors and name not in ("mp3", *_STREAMS):
                    raise errors[0]
                good, skipped, errors = good + 1, skipped + len(errors), []
                size_before, size = size, packet.size
        if errors and not good:
            raise errors[0]
        if name == "mp3":
            skipped, errors = skipped + len(errors), []
        if skipped > 2 + good // 50:
            raise MediaError(f"it is damaged: {skipped} of its {good + skipped} packets cannot be decoded")
        if skipped and name != "mp3":
            _log.warning("%d of the audio's %d packets cannot be decoded", skipped, good + skipped)
        # AC-3's decoder makes up for a part of a frame. Whole ones differ in size by 2 bytes at most.
        self.broke_off = bool(errors) or (name in ("ac3", "eac3") and size < size_before - 2)


def _clock_may_reset(container: av.container.InputContainer) -> bool:
    return container.format.name in ("mpegts", "mpeg")


def _in_step(frames: Iterator[av.AudioFrame], video: av.container.InputContainer) -> Iterator[av.AudioFrame]:
    """With silence where a video's sound starts late or drops out, so that its times are the picture's."""
    due = (video.start_time or 0) / av.time_base
    for frame in frames:
        gap = 0.0 if frame.time is None else frame.time - due
        if abs(gap) > _GAP_SECONDS:
            due += gap
            if not (gap > _CLOCK_RESET_SECONDS and _clock_may_reset(video)):
                yield from _silence(frame, round(gap * frame.sample_rate))
        due += frame.samples / frame.sample_rate
        yield frame


def _silence(like: av.AudioFrame, count: int) -> Iterator[av.AudioFrame]:
    """A second at a time, so that the limit on length ends a gap of years."""
    for first in range(0, count, like.sample_rate):
        frame = av.AudioFrame(like.format, like.layout, min(like.sample_rate, count - first))
        frame.sample_rate, frame.time_base = like.sample_rate, like.time_base
        zero = b"\x80" if like.format.name.startswith("u8") else b"\0"
        for plane in frame.planes:
            plane.update(zero * plane.buffer_size)
        yield frame


def _uniform(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Interleaved floats at the first frame's rate and layout, which joined recordings may not keep."""
    target = None
    for (layout, rate), run in itertools.groupby(frames, lambda frame: (frame.layout, frame.sample_rate)):
        target = target or (layout, rate)
        converter = Converter(*target)
        for frame in itertools.chain(run, [None]):
            yield from converter.convert(frame)
