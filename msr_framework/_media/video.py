"""Moving pictures, and their files."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from .._errors import MediaError, choices
from .files import writing
from .tensors import as_pixels

if TYPE_CHECKING:
    import torch

_CONTAINERS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska"}


def _as_frames(value: Any) -> torch.Tensor:
    return as_pixels(value, ("t", "h", "w"))


def _as_fps(value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"a frame rate is positive, not {value}")
    return value


@attrs.frozen(eq=False)
class Video:
    """uint8 RGB frames on the CPU, `[t, h, w, 3]`."""

    frames: torch.Tensor = attrs.field(converter=_as_frames)
    fps: float = attrs.field(converter=_as_fps)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write H.264, as browsers play it, in the container that the suffix names: .mp4, .mov or .mkv."""
        import av

        container_name = video_container(path)
        count, height, width, _ = self.frames.shape
        with writing(path) as file:
            if not count:
                raise MediaError("the video has no frames")
            if height % 2 or width % 2:
                raise MediaError(f"H.264 needs an even width and height, not {width} x {height}")
            with av.open(file, "w", format=container_name) as container:
                rate = Fraction(self.fps).limit_denominator(1001)
                stream = container.add_stream("libx264", rate=rate, options={"crf": "18"})
                codec = stream.codec_context
                codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
                for frame in self.frames:
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.contiguous().numpy())))
                container.mux(stream.encode(None))


def video_container(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in _CONTAINERS:
        raise MediaError(
            f"cannot write {path}: unknown video suffix '{suffix}'; {choices(suffix, _CONTAINERS)}"
        )
    return _CONTAINERS[suffix]


def join_video(chunks: Sequence[Video]) -> Video:
    import torch

    rates = sorted({chunk.fps for chunk in chunks})
    if len(rates) > 1:
        raise ValueError(f"video chunks of different frame rates cannot be joined: {rates}")
    return Video(torch.cat([chunk.frames for chunk in chunks]), rates[0])
