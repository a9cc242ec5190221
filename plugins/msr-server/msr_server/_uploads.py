"""Media that a request carries. Only its own bytes are read: never a URL, never a path."""

import asyncio
import base64
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msr_framework as msr
from msr_server import _limits
from msr_server._errors import ApiError

T = TypeVar("T")

# Threads of their own, so that long recordings neither delay other requests nor all decode at once.
_decoders = ThreadPoolExecutor(4, "msr-decode")


async def read_audio(data: bytes | str, param: str) -> msr.Audio:
    """From a file's bytes, or their base64."""
    return await _decode(lambda file: msr.Audio.load(file, max_seconds=_limits.AUDIO_SECONDS), data, param)


async def read_image(url: str, param: str) -> Any:
    header, _, data = url.partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        text = f"'{param}' must be a data URL (data:image/png;base64,...): the server fetches nothing"
        raise ApiError(text, param=param, code="invalid_image_url")
    return await _decode(msr.load_image, data, param)


async def _decode(load: Callable[[bytes], T], data: bytes | str, param: str) -> T:
    def work() -> T:
        try:
            return load(data if isinstance(data, bytes) else _from_base64(data, param))
        except msr.MediaError as error:
            raise ApiError(f"'{param}': {error}", param=param, code="invalid_value") from error

    return await asyncio.get_running_loop().run_in_executor(_decoders, work)


def _from_base64(text: str, param: str) -> bytes:
    try:
        # The base64 command breaks its output into lines.
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise ApiError(
            f"'{param}' is not valid base64: {error}", param=param, code="invalid_value"
        ) from error
