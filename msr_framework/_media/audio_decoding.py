"""From an audio file to samples."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator
from typing import Any, BinaryIO

import av
import numpy as np

from .._errors import MediaError

_log = logging.getLogger(__name__)

#: 8 GiB of float32. Length alone does not bound memory, since a file chooses its rate and channels.
_MAX_SAMPLES = 1 << 31
#: Playlist formats are left out: they make FFmpeg open further files and URLs.
_DEMUXERS = "wav,w64,flac,mp3,ogg,matroska,webm,mov,mp4,m4a,aac,aiff,caf,au,amr,asf"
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
    if declared > 1.1 * max_seconds + 1:
        raise too_long
    parts, count = [], 0
    for frame in _uniform(_frames(container)):
        rate, channels = frame.sample_rate, frame.layout.nb_channels
        count += frame.samples
        if count > max_seconds * rate:
            raise too_long
        if count * channels > _MAX_SAMPLES:
            raise MediaError(f"it decodes to more than the limit of {_MAX_SAMPLES:,} samples")
        parts.append(frame.to_ndarray()[0])
    if not count:
        raise MediaError("it holds no samples")
    if count / rate < 0.95 * declared - 0.25:
        _log.warning(
            "the audio may be cut short: its header says %.1f s, and it has %.1f s", declared, count / rate
        )
    samples = np.concatenate(parts)
    return samples if channels == 1 else samples.reshape(-1, channels).T, rate


def _frames(container: av.container.InputContainer) -> Iterator[av.AudioFrame]:
    packets = skipped = 0
    for packet in container.demux(container.streams.audio[0]):
        packets += 1
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            # MP3 has no container, so tags and padding after or between its frames arrive as packets.
            if container.format.name != "mp3":
                raise
            skipped += 1
    if skipped > 2 + packets // 50:
        raise MediaError(f"it is damaged: {skipped} of its {packets} packets cannot be decoded")


def _uniform(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Interleaved floats at the first frame's rate and layout, which joined recordings may not keep."""
    target = None
    for (layout, rate), run in itertools.groupby(frames, lambda frame: (frame.layout, frame.sample_rate)):
        target = target or (layout, rate)
        resampler = av.AudioResampler("flt", *target)
        for frame in itertools.chain(run, [None]):
            yield from resampler.resample(frame)
