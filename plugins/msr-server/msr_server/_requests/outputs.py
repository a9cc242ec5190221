"""What terminals give, as JSON: media as data URLs, and all else as `msr run --json` prints it."""

import base64
import io
import tempfile
from pathlib import Path
from typing import Any

from PIL import Image
from pydantic_core import to_json

import msr_framework as msr

MEDIA = ("audio", "video", "image", "images")


def dumps(value: Any) -> bytes:
    """JSON of whatever a stage may give. A number that JSON lacks is null."""
    return to_json(value, inf_nan_mode="null", bytes_mode="base64", fallback=_plain)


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
    if not isinstance(value, msr.Audio | msr.Video):
        return msr.plain_value(value)
    media_type = "audio/wav" if isinstance(value, msr.Audio) else "video/mp4"
    with tempfile.TemporaryDirectory(prefix="msr-") as folder:
        value.save(file := Path(folder, media_type.replace("/", ".")))
        return _data_url(media_type, file.read_bytes())


def _data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
