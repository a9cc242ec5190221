"""Media that a request carries. Only its own bytes are read: never a URL, never a path."""

import base64
import contextlib
import ctypes
import io
import platform
import string
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, TypeVar

import msr_framework as msr
from msr_server import _limits
from msr_server._errors import ApiError
from msr_server._requests.admission import CORES, Ticket

T = TypeVar("T")
#: Is told, before and while media are decoded, how many bytes they will take. It may pause, or raise.
Progress = Callable[[int], None]

_PIECE_CHARACTERS = 1 << 20
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_WHITESPACE = string.whitespace.encode()
#: A bulky file is decoded in slices. While others wait for answers, it rests between them, and so takes a
#: sixteenth of the cores, or half of one at most. A model's threads move in step: to delay one delays all.
_SLICE_SECONDS = 0.005
_REST_RATIO = max(1, 16 / CORES - 1)

# The first measure all media and decode the small. Most of the second wait for their turn.
_decoders, _bulk_decoders = ThreadPoolExecutor(4, "msr-decode"), ThreadPoolExecutor(32, "msr-decode-bulk")


async def read_audio(ticket: Ticket, data: BinaryIO | str, param: str) -> msr.Audio:
    def unpacked(text: str) -> BinaryIO:
        return io.BytesIO((_from_data_url if text[:5].lower() == "data:" else _from_base64)(text, param))

    file = await ticket.work(_decoders, lambda: unpacked(data)) if isinstance(data, str) else data

    def decode(progress: Progress) -> msr.Audio:
        file.seek(0)
        with _blaming(param):
            audio = msr.Audio.load(
                file, max_seconds=_limits.AUDIO_SECONDS, shrink_to=_limits.AUDIO_RATE, progress=progress
            )
        # A header that overstates may have promised a recording that is shrunk.
        progress(audio.samples.nbytes)
        return audio

    return await _Decoding(ticket).run(decode)


async def read_images(ticket: Ticket, sources: Sequence[tuple[BinaryIO | str, str]]) -> list[Any]:
    files, pixels = await ticket.work(_decoders, lambda: _measure(sources))

    def decode(progress: Progress) -> list[Any]:
        images = []
        for file, param in files:
            progress(3 * pixels)
            file.seek(0)
            with _blaming(param):
                images.append(msr.load_image(file))
        return images

    return await _Decoding(ticket).run(decode)


def _measure(sources: Sequence[tuple[BinaryIO | str, str]]) -> tuple[list[tuple[BinaryIO, str]], int]:
    files, pixels = [], 0
    for source, param in sources:
        file = io.BytesIO(_from_data_url(source, param)) if isinstance(source, str) else source
        files.append((file, param))
        # A small file can hold a huge picture, so the limit on the body does not bound these.
        with _blaming(param):
            pixels += msr.count_pixels(file)
        if pixels > _limits.PIXELS:
            text = f"a request's images can hold {_limits.PIXELS:,} pixels in all; send smaller ones"
            raise ApiError(text, param=param)
    return files, pixels


class _Bulky(Exception):
    pass


class _Decoding:
    """Takes room for media before they are decoded, and moves bulky ones out of the way of the rest."""

    def __init__(self, ticket: Ticket) -> None:
        self._ticket, self._size, self._asked_at = ticket, 0, time.monotonic()
        self._turn_began: float | None = None

    async def run(self, decode: Callable[[Progress], T]) -> T:
        with contextlib.suppress(_Bulky):
            return await self._ticket.work(_decoders, lambda: decode(self._if_small))
        self._ticket.bulky = True
        return await self._ticket.work(_bulk_decoders, lambda: self._in_turns(decode))

    def _count(self, size: int) -> None:
        if self._ticket.answered:
            raise ApiError("nobody waits for the request any more")
        if size > self._size:
            self._ticket.admission.media.add(self._ticket, size - self._size)
            self._size = size

    def _if_small(self, size: int) -> None:
        self._count(size)
        if size > _limits.BULKY_MEDIA_BYTES:
            raise _Bulky

    def _in_turns(self, decode: Callable[[Progress], T]) -> T:
        try:
            return decode(self._in_turn)
        finally:
            if self._turn_began is not None:
                return_free_memory()
            self._end_turn()

    def _in_turn(self, size: int) -> None:
        self._count(size)
        if self._turn_began is None or time.thread_time() - self._turn_began > _SLICE_SECONDS:
            with _turns.changed:
                self._end_turn()
                _turns.take((self._size, self._asked_at))
            _turns.rest(lambda: not self._ticket.answered and self._ticket.admission.others_at_work())
            self._turn_began = time.thread_time()
            self._count(size)

    def _end_turn(self) -> None:
        if self._turn_began is not None:
            _turns.give(time.thread_time() - self._turn_began)
            self._turn_began = None


def return_free_memory() -> None:
    """glibc keeps what a thread has freed for that thread: 800 MB after one large picture."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


class _Turns:
    """Lets a few threads decode at once, the smallest files first, and of those the earliest."""

    def __init__(self, count: int) -> None:
        self.changed = threading.Condition()
        self._free, self._rest_until = count, 0.0
        self._waiting: list[tuple[int, float]] = []

    def take(self, rank: tuple[int, float]) -> None:
        with self.changed:
            self._waiting.append(rank)
            self.changed.wait_for(lambda: self._free and min(self._waiting) == rank)
            self._waiting.remove(rank)
            self._free -= 1
            self.changed.notify_all()

    def give(self, worked: float) -> None:
        with self.changed:
            self._free += 1
            self._rest_until = time.monotonic() + _REST_RATIO * worked
            self.changed.notify_all()

    def rest(self, wanted: Callable[[], bool]) -> None:
        while (left := self._rest_until - time.monotonic()) > 0 and wanted():
            time.sleep(min(left, 0.05))


_turns = _Turns(min(4, max(1, CORES // 4)))


@contextlib.contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except msr.MediaError as error:
        raise ApiError(f"'{param}': {error}", param=param, code="invalid_value") from error


def _from_data_url(url: str, param: str) -> bytes:
    header, _, data = url.partition(",")
    if header[:5].lower() != "data:" or header[-7:].lower() != ";base64":
        text = f"'{param}' must be a data URL (data:TYPE;base64,...): the server fetches nothing"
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
