"""Opening media for reading, and writing it without ever leaving half a file."""

from __future__ import annotations

import contextlib
import io
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .._errors import MediaError

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO

MAX_FILE_BYTES = 2 << 30


@contextlib.contextmanager
def reading(source: Source, what: str) -> Iterator[BinaryIO]:
    """An open file, so that a decoder never takes a name for a URL. Errors inside name the source."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else f"the {what} data"
    try:
        with _opened(source) as file:
            start = file.tell()
            size = file.seek(0, os.SEEK_END) - start
            file.seek(start)
            if size == 0:
                raise MediaError("it is empty")
            if size > MAX_FILE_BYTES:
                raise MediaError(f"it has {size:,} bytes, and the limit is {MAX_FILE_BYTES >> 30} GiB")
            yield file
    except (MediaError, OSError) as error:
        raise MediaError(f"cannot read {name}: {_cause(error)}") from error


def _opened(source: Source) -> contextlib.AbstractContextManager[BinaryIO]:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if isinstance(source, str | os.PathLike):
        return Path(source).open("rb")
    return contextlib.nullcontext(source)


@contextlib.contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is whole."""
    import av

    target = Path(path)
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("w+b") as file:
            yield file
        draft.replace(target)
    except (ValueError, OSError, av.FFmpegError) as error:
        raise MediaError(f"cannot write {target}: {_cause(error)}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _cause(error: Exception) -> str:
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error)
