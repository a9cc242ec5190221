"""From an audio file to samples."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator
from typing import Any, BinaryIO

import av
import numpy as np
from av.stream import Disposition

from .._errors import MediaError

_log = logging.getLogger(__name__)

#: 8 GiB of float32. Length alone does not bound memory, since a file chooses its rate and channels.
_MAX_SAMPLES = 1 << 31
#: Playlist formats are left out: they make FFmpeg open further files and URLs.
_DEMUXERS = "wav,w64,flac,mp3,ogg,matroska,webm,mov,mp4,m4a,aac,aiff,caf,au,amr,asf,avi,mpegts,mpeg"
#: Broadcasts, and the formats made like them. Their sound may begin in the middle of a frame, or drop out.
_STREAMS = ("avi", "mpegts", "mpeg")
#: A video's sound that comes later than this is missing a stretch. Less is rounding in its timestamps.
_GAP_SECONDS = 0.1
#: In a broadcast, a longer step is the clock being reset, and players do not wait for it.
_CLOCK_RESET_SECONDS = 10
#: Before 19, PyAV refuses a file whose tags are not UTF-8 unless it is told not to.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}


def decode(file: BinaryIO, max_seconds: float) -> tuple[np.ndarray, int]:
    try:
        with av.open(file, "r", options={"format_whitelist": _DEMUXERS}, **_LENIENT_TAGS) as container:
            return _samples(container, max_seconds)
    except av.FFmpegError as error:
        raise MediaError(f"it is damaged, or not audio in a known format ({error.strerror})") from error


def _samples(container: av.container.InputContainer, max_seconds: float) -> tuple[np.ndarray, int]:
    if not container.streams.audio:
        raise MediaError("it has no audio track")
    too_long = MediaError(f"it is longer than the limit of {max_seconds:g} seconds")
    # The header's length can be an estimate, or absent, so the decoded samples are counted too.
    declared = (container.duration or 0) / av.time_base
    if declared > 1.1 * max_seconds + 1 and not _clock_may_reset(container):
        raise too_long
    track = _Track(container)
    frames = track.frames()
    if any(Disposition.attached_pic not in stream.disposition for stream in container.streams.video):
        frames = _in_step(frames, container)
    parts, count = [], 0
    for frame in _uniform(frames):
        rate, channels = frame.sample_rate, frame.layout.nb_channels
        count += frame.samples
        if count > max_seconds * rate:
            raise too_long
        if count * channels > _MAX_SAMPLES:
            raise MediaError(f"it decodes to more than the limit of {_MAX_SAMPLES:,} samples")
        parts.append(frame.to_ndarray()[0])
    if not count:
        raise MediaError("it holds no samples")
    seconds = count / rate
    if seconds < 0.95 * declared - 0.25:
        _log.warning(
            "the audio may be cut short: its header says %.1f s, and it has %.1f s", declared, seconds
        )
    elif track.broke_off:
        _log.warning("the audio may be cut short: after %.1f s, the rest cannot be decoded", seconds)
    samples = np.concatenate(parts)
    return samples if channels == 1 else samples.reshape(-1, channels).T, rate


class _Track:
    """The audio track that a player would choose."""

    def __init__(self, container: av.container.InputContainer) -> None:
        self._container = container
        self._stream = max(container.streams.audio, key=lambda one: Disposition.default in one.disposition)
        #: Whether the file ends in something that cannot be decoded, as one that was cut off does.
        self.broke_off = False

    def frames(self) -> Iterator[av.AudioFrame]:
        name = self._container.format.name
        good = skipped = 0
        #: Those since the last packet that could be decoded.
        errors: list[av.FFmpegError] = []
        for packet in self._container.demux(self._stream):
            try:
                yield from packet.decode()
            except av.FFmpegError as error:
                errors.append(error)
                continue
            if packet.size:
                # MP3 has no container, so tags and padding after or between its frames arrive as packets.
                if errors and name not in ("mp3", *_STREAMS):
                    raise errors[0]
                good, skipped, errors = good + 1, skipped + len(errors), []
        if errors and not good:
            raise errors[0]
        if name == "mp3":
            skipped, errors = skipped + len(errors), []
        if skipped > 2 + good // 50:
            raise MediaError(f"it is damaged: {skipped} of its {good + skipped} packets cannot be decoded")
        if skipped and name != "mp3":
            _log.warning("%d of the audio's %d packets cannot be decoded", skipped, good + skipped)
        self.broke_off = bool(errors)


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
        resampler = av.AudioResampler("flt", *target)
        for frame in itertools.chain(run, [None]):
            yield from resampler.resample(frame)
