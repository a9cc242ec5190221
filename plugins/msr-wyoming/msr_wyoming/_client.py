"""One client's socket, as events in and out, with a bound on each one's size and wait."""

import asyncio
import contextlib
import json
import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

from wyoming.error import Error
from wyoming.event import Event, Eventable, async_write_event

import msr_framework as msr

JSON_BYTES = 256 << 10
PAYLOAD_BYTES = 4 << 20
#: A language model that writes the text may be calling its tools meanwhile.
PATIENCE_SECONDS = 120.0
_PARTING_SECONDS = 5.0
_READ_AHEAD = 4
_TYPE_NAMES = {str: "text", int: "a whole number", list: "a list", dict: "an object"}

_T = TypeVar("_T")


def invalid(text: str) -> msr.Refused:
    return msr.Refused(text, code="invalid_event")


def optional(data: Mapping[str, Any], key: str, kind: type[_T]) -> _T | None:
    """The package's own `from_event` passes on whatever the JSON held."""
    return None if data.get(key) is None else required(data, key, kind)


def required(data: Mapping[str, Any], key: str, kind: type[_T]) -> _T:
    if isinstance(value := data.get(key), kind) and not isinstance(value, bool):
        return value
    found = f"not {reprlib.repr(value)}" if key in data else "and is missing"
    raise invalid(f"an event's '{key}' must be {_TYPE_NAMES[kind]}, {found}")


class Client:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.address = (writer.get_extra_info("peername") or ["a client"])[0]
        #: Events that were read while an earlier request is answered.
        self.waiting = asyncio.Queue[Event](_READ_AHEAD)

    async def read(self) -> Event:
        """Raises EOFError at the end. The package's reader takes any size, and bad JSON for the end."""
        try:
            header = _object(await self._reader.readuntil())
        except asyncio.LimitOverrunError:
            raise msr.Refused(f"an event's header is over {JSON_BYTES:,} bytes", code="too_large") from None
        kind, data = required(header, "type", str), optional(header, "data", dict) or {}
        data_bytes = _length(header, "data_length", JSON_BYTES)
        payload_bytes = _length(header, "payload_length", PAYLOAD_BYTES)
        if data_bytes:
            data |= _object(await self._reader.readexactly(data_bytes))
        return Event(kind, data, await self._reader.readexactly(payload_bytes))

    async def next(self) -> Event:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                return await self.waiting.get()
        except TimeoutError:
            raise msr.Refused(f"the client sent nothing for {PATIENCE_SECONDS:g} s", code="timeout") from None

    async def send(self, message: Eventable) -> None:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                await async_write_event(message.event(), self._writer)
        except TimeoutError:
            raise msr.Refused(f"the client read nothing for {PATIENCE_SECONDS:g} s", code="timeout") from None

    async def part(self, error: Error | None) -> None:
        """Closing with input unread would reset the connection, and the client could lose the error."""
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_PARTING_SECONDS):
                if error is not None:
                    await async_write_event(error.event(), self._writer)
                self._writer.write_eof()
                while await self._reader.read(1 << 16):
                    pass
                self._writer.close()
                await self._writer.wait_closed()


def _object(encoded: bytes) -> dict[str, Any]:
    try:
        value = json.loads(encoded)
        # JSON can spell half of a surrogate pair, which no stage and no answer could encode.
        json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise invalid(f"a Wyoming event is a JSON object in UTF-8, not {reprlib.repr(encoded)}")
    return value


def _length(header: Mapping[str, Any], key: str, most: int) -> int:
    length = optional(header, key, int) or 0
    if not 0 <= length <= most:
        text = f"an event's '{key}' must be from 0 to {most:,}, not {reprlib.repr(length)}"
        raise msr.Refused(text, code="too_large") if length > 0 else invalid(text)
    return length
