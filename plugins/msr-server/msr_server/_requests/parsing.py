"""Reading a client's JSON without holding up other clients.

The parser keeps Python's global lock until it is done, so a thread alone does not help: ten million empty
lists would stop the event loop for seconds. The text is therefore measured first, a piece at a time.
"""

import asyncio
import codecs
import contextvars
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

import msr_framework as msr
from msr_server import _limits

if TYPE_CHECKING:
    from starlette.requests import Request

T = TypeVar("T")

#: Less than this is read in about the time that it takes to hand it to a thread.
_SMALL_BYTES = 8 << 10
_PIECE_BYTES = 256 << 10
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)

# Large texts have a thread of their own, so that no other waits behind them.
_parsers, _bulk_parser = ThreadPoolExecutor(2, "msr-parse"), ThreadPoolExecutor(1, "msr-parse-bulk")


async def read_body(request: "Request") -> bytes:
    """Unlike `request.body()`, which would keep the bytes for as long as the answer takes."""
    return b"".join([piece async for piece in request.stream()])


async def read_json(text: bytes | str, *, max_values: int = _limits.JSON_VALUES) -> Any:
    """A client's JSON, parsed without stopping the event loop.

    Raises `msr.Refused`, with the code `invalid_json`, or `request_too_large` past the server's limits.
    """
    return await off_the_loop(len(text), lambda: parse(text, max_values))


async def off_the_loop(size: int, work: Callable[[], T]) -> T:
    if size < _SMALL_BYTES:
        return work()
    threads = _bulk_parser if size > _limits.BULKY_BODY_BYTES else _parsers
    # The context says which models the request sees.
    return await asyncio.get_running_loop().run_in_executor(threads, contextvars.copy_context().run, work)


def parse(text: bytes | str, max_values: int) -> Any:
    from pydantic_core import from_json

    try:
        data = text.encode() if isinstance(text, str) else text.removeprefix(codecs.BOM_UTF8)
        if not (excess := _excess(data, max_values)):
            return from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise msr.Refused(f"the request is not valid JSON: {error}", code="invalid_json") from None
    raise msr.Refused(f"the request's JSON {excess}", code="request_too_large")


def _excess(data: bytes, max_values: int) -> str | None:
    """The limit that the text passes, if any. Whether it is valid is left to the parser."""
    pieces = range(0, len(data), _PIECE_BYTES)
    if sum(data.count(b"\\", start, start + _PIECE_BYTES) for start in pieces) > _limits.JSON_BACKSLASHES:
        return f"has more than the limit of {_limits.JSON_BACKSLASHES:,} backslashes"
    commas_and_openings = depth = quotes = 0
    for bare, quotes_in_piece in _without_strings(data):
        commas_and_openings += sum(map(bare.count, (b",", b"[", b"{")))
        quotes += quotes_in_piece
        # A key and its value have four quotes.
        if max(commas_and_openings, quotes // 4) > max_values:
            return f"has more than the limit of {max_values:,} values"
        # The time to read an integer grows with the square of its length.
        if b"0" * (_limits.JSON_DIGITS + 1) in bare.translate(_DIGITS_AS_ZEROS):
            return f"has a number longer than the limit of {_limits.JSON_DIGITS} digits"
        for bracket in bare.translate(None, _NOT_BRACKETS):
            depth += 1 if bracket in b"[{" else -1
            if depth > _limits.JSON_DEPTH:
                return f"is nested deeper than the limit of {_limits.JSON_DEPTH} levels"
            if depth < 0:
                return None
    return None


def _without_strings(data: bytes) -> Iterator[tuple[bytes, int]]:
    """For each piece of the text, what lies outside strings, and the number of quotes."""
    inside, escape = 0, b""
    for start in range(0, len(data), _PIECE_BYTES):
        piece = escape + data[start : start + _PIECE_BYTES]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        yield b"".join(parts[inside::2]), len(parts) - 1
        inside = (inside + len(parts) - 1) % 2
