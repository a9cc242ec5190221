"""`-` in place of a value or a file: standard input, and standard output."""

from __future__ import annotations

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .._media.files import MAX_FILE_BYTES
from .console import UsageError, note

DASH = "-"
_MAX_TEXT_BYTES = 16 << 20


class StandardInput:
    """It can be read for one option only."""

    def __init__(self) -> None:
        self._reader: str | None = None

    def read(self, reader: str, limit: int = MAX_FILE_BYTES) -> bytes:
        if self._reader is not None:
            raise UsageError(
                f"both {self._reader} and {reader} are '-', but standard input is read only once"
            )
        self._reader = reader
        if sys.stdin is None:
            raise UsageError(f"{reader} is '-', but standard input is closed")
        if sys.stdin.isatty():
            note(f"reading {reader} from the keyboard; end with Ctrl-D")
        data = sys.stdin.buffer.read(limit + 1)
        if len(data) > limit:
            raise UsageError(f"standard input is longer than the limit of {limit >> 20:,} MiB for {reader}")
        if not data:
            raise UsageError(f"{reader} is '-', but standard input is empty")
        return data

    def text(self, reader: str) -> str:
        """Without the line breaks at its end, as a shell's `$(...)` gives it."""
        try:
            text = self.read(reader, _MAX_TEXT_BYTES).decode("utf-8-sig")
        except UnicodeDecodeError:
            text = "\0"
        # UTF-16 without a byte order mark would pass for UTF-8.
        if "\0" in text:
            raise UsageError(f"standard input is not UTF-8 text, which {reader} takes")
        return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")


@contextlib.contextmanager
def scratch_file(name: str) -> Iterator[Path]:
    """A pipe cannot seek, as those who write a header last or read a file twice have to."""
    with tempfile.TemporaryDirectory(prefix="msr-") as folder:
        yield Path(folder, name)


def copy_to_stdout(path: Path) -> None:
    with path.open("rb") as file:
        shutil.copyfileobj(file, sys.stdout.buffer)
    sys.stdout.buffer.flush()
