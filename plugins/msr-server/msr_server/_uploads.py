"""Media that a request carries. Only its own bytes are read: never a URL, never a path."""

import asyncio
import base64
import contextlib
import io
import string
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import msr_framework as msr
from msr_server import _limits
from msr_server._errors import ApiError

_PIECE_CHARACTERS = 1 << 20
_WHITESPACE = string.whitespace.encode()

# Threads of their own, so that long recordings neither delay other requests nor all decode at once.
_decoders = ThreadPoolExecutor(4, "msr-decode")


async def read_audio(data: BinaryIO | str, param: str) -> msr.Audio:
    """From a file, or its base64."""

    def work() -> msr.Audio:
        with _blaming(param):
            file = _from_base64(data, param) if isinstance(data, str) else data
            return msr.Audio.load(file, max_seconds=_limits.AUDIO_SECONDS, shrink_to=_limits.AUDIO_RATE)

    return await asyncio.get_running_loop().run_in_executor(_decoders, work)


async def read_images(urls: list[tuple[str, str]]) -> list[Any]:
    """From data URLs, each with its parameter."""
    return await asyncio.get_running_loop().run_in_executor(_decoders, _images, urls) if urls else []


def _images(urls: list[tuple[str, str]]) -> list[Any]:
    files, pixels = [], 0
    for url, param in urls:
        files.append((file := _from_data_url(url, param), param))
        # A small file can hold a huge picture, so the limit on the body does not bound these.
        with _blaming(param):
            pixels += msr.count_pixels(file)
        if pixels > _limits.PIXELS:
            text = f"a conversation's images can hold {_limits.PIXELS:,} pixels in all; send smaller ones"
            raise ApiError(text, param=param)
    images = []
    for file, param in files:
        with _blaming(param):
            images.append(msr.load_image(file))
    return images


@contextlib.contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except msr.MediaError as error:
        raise ApiError(f"'{param}': {error}", param=param, code="invalid_value") from error


def _from_data_url(url: str, param: str) -> bytes:
    header, _, data = url.partition(",")
    if header[:5].lower() != "data:" or header[-7:].lower() != ";base64":
        text = f"'{param}' must be a data URL (data:image/png;base64,...): the server fetches nothing"
        raise ApiError(text, param=param, code="invalid_image_url")
    return _from_base64(data, param)


def _from_base64(text: str, param: str) -> bytes:
    """A piece at a time, since no other thread runs while one is decoded."""
    file, rest = io.BytesIO(), b""
    try:
        for start in range(0, len(text), _PIECE_CHARACTERS):
            # The base64 command breaks its output into lines.
            piece = rest + text[start : start + _PIECE_CHARACTERS].encode("ascii").translate(
                None, _WHITESPACE
            )
            whole = len(piece) - len(piece) % 4
            file.write(base64.b64decode(piece[:whole], validate=True))
            rest = piece[whole:]
        file.write(base64.b64decode(rest, validate=True))
    except ValueError as error:
        raise ApiError(
            f"'{param}' is not valid base64: {error}", param=param, code="invalid_value"
        ) from error
    return file.getvalue()
