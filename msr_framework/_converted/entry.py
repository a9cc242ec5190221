"""One file of the cache: a checked header in JSON, then data that can be mapped."""

import json
import mmap
import os
import struct
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import attrs

# The mark of this layout, the header's length and its checksum.
_OPENING = struct.Struct("<8sII")
_MARK = b"msr\0v1\0\0"
# A multiple of the size of a page on every system.
_ALIGNMENT = 2**16
_SAMPLES, _SAMPLE_BYTES = 256, 2**16


class Damaged(ValueError):
    pass


@attrs.frozen(kw_only=True)
class Header:
    source: str
    form: str
    version: str
    stamps: dict[str, list[int]]
    notes: Any
    size: int
    checksum: int
    #: The file is given this time of last change, so any later write to it shows.
    written: int

    @property
    def outdated(self) -> bool:
        return stamps_of(map(Path, self.stamps)) != self.stamps


def stamps_of(files: Iterable[Path]) -> dict[str, list[int]]:
    """What tells whether files have changed, without reading them."""
    found = {str(file): file.stat() for file in files if os.path.isfile(file)}
    return {name: [status.st_size, status.st_mtime_ns] for name, status in found.items()}


def write(path: Path, data: memoryview, **fields: Any) -> None:
    # In the past, and even, since some file systems keep times in steps of two seconds.
    written = int(time.time()) // 2 * 2 - 2
    checksum = _checksum(len(data), lambda at: data[at : at + _SAMPLE_BYTES])
    header = Header(size=len(data), checksum=checksum, written=written, **fields)
    text = json.dumps(attrs.asdict(header, recurse=False)).encode()
    with path.open("xb") as file:
        file.write(_OPENING.pack(_MARK, len(text), zlib.crc32(text)) + text)
        if data:
            file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.utime(path, (written, written))
    # Running models have it mapped. It may be removed or replaced, but must not be written to.
    path.chmod(path.stat().st_mode & 0o444)


def read_header(file: BinaryIO) -> Header:
    mark, length, checksum = _OPENING.unpack(file.read(_OPENING.size).ljust(_OPENING.size))
    status = os.fstat(file.fileno())
    if mark != _MARK or length > status.st_size or zlib.crc32(text := file.read(length)) != checksum:
        raise Damaged
    header = Header(**json.loads(text))
    if status.st_mtime != header.written:
        raise Damaged
    return header


def map_data(file: BinaryIO, header: Header) -> memoryview:
    """What follows the header that was just read."""
    if not header.size:
        return memoryview(b"")
    start = file.tell() + -file.tell() % _ALIGNMENT
    if os.fstat(file.fileno()).st_size != start + header.size:
        raise Damaged
    # Not through the mapping, where the pages around each sample would stay in the process.
    if (
        _checksum(header.size, lambda at: os.pread(file.fileno(), _SAMPLE_BYTES, start + at))
        != header.checksum
    ):
        raise Damaged
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))[start:]


def _checksum(size: int, sample: Callable[[int], bytes | memoryview]) -> int:
    """Of all of small data, and of evenly spread samples of large, which would take seconds to read."""
    checksum = zlib.crc32(sample(max(0, size - _SAMPLE_BYTES)))
    for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
        checksum = zlib.crc32(sample(start), checksum)
    return checksum
