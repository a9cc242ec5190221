"""What terminals give, as JSON: media as data URLs, and all else as `msr run --json` prints it."""

import asyncio
import base64
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image
from pydantic_core import to_json

import msr_framework as msr

MEDIA = ("audio", "video", "image", "images")
#: Tensors of this size take a few milliseconds to write as JSON.
_PIECE_BYTES = 64 << 10


def dumps(value: Any) -> bytes:
    """JSON of whatever a stage may give. A number that JSON lacks is null."""
    return to_json(value, inf_nan_mode="null", bytes_mode="base64", fallback=_plain)


async def dumps_off_the_loop(value: Any) -> bytes:
    """A few thousand vectors take seconds, for which no other client may wait."""
    return await asyncio.to_thread(dumps, value) if _tensor_bytes(value) > _PIECE_BYTES else dumps(value)


def _tensor_bytes(value: Any) -> int:
    """Roughly: a list is judged by its first item."""
    if isinstance(value, dict):
        return sum(map(_tensor_bytes, value.values()))
    if isinstance(value, list):
        return len(value) * _tensor_bytes(value[0]) if value else 0
    return int(getattr(value, "nbytes", 0))


def _items(tensor: Any) -> Iterator[Any]:
    """A piece at a time, since other threads run only between the pieces, and each number takes 32 bytes."""
    if step := _PIECE_BYTES * len(tensor) // tensor.nbytes:
        for start in range(0, len(tensor), step):
            yield from tensor[start : start + step].tolist()
    else:
        yield from tensor


def with_data_urls(kind: str, value: Any) -> Any:
    """A chunk or a whole value. Encoding takes long, so this is for a thread."""
    if value is None or kind not in MEDIA:
        return value
    if isinstance(value, list):
        return [with_data_urls(kind, item) for item in value]
    if kind in ("audio", "video"):
        return _plain(value)
    Image.fromarray(value.numpy()).save(file := io.BytesIO(), "PNG", compress_level=1)
    return _data_url("image/png", file.getvalue())


def _plain(value: Any) -> Any:
    # Not at the top, since `msr serve --help` imports every extension, and so this.
    import numpy as np
    import torch

    if isinstance(value, torch.Tensor | np.ndarray) and value.ndim and value.nbytes > _PIECE_BYTES:
        return _items(value)
    if not isinstance(value, msr.Audio | msr.Video):
        return msr.plain_value(value)
    media_type = "audio/wav" if isinstance(value, msr.Audio) else "video/mp4"
    with tempfile.TemporaryDirectory(prefix="msr-") as folder:
        value.save(file := Path(folder, media_type.replace("/", ".")))
        return _data_url(media_type, file.read_bytes())


def _data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
