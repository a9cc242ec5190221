"""The files that `--audio` or `--image` name, when they are several or a folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from .console import UsageError, note

#: What is taken from a folder. A file that is named itself is tried whatever its suffix.
_SUFFIXES = {
    "audio": "3gp aac ac3 aif aifc aiff amr asf au avi caf eac3 flac flv m2ts m4a m4b m4v mka mkv mov mp2 "
    "mp3 mp4 mpeg mpg mpga mts oga ogg ogv opus ts vob w64 wav wave weba webm wma wmv",
    "image": "avif bmp gif heic heif hif jfif jpe jpeg jpg png tif tiff webp",
}
_SKIPPED_SHOWN = 3


def input_files(field: str, names: Sequence[str], out_dir: Path) -> list[Path]:
    """In the order given, and each file once."""
    files: dict[str, Path] = {}
    for path in map(Path, names):
        for file in _media_in(path, field, out_dir) if os.path.isdir(path) else [path]:
            files.setdefault(os.path.abspath(file), file)  # noqa: PTH100 (two links to one file stay two)
    return list(files.values())


def _media_in(folder: Path, field: str, out_dir: Path) -> list[Path]:
    if os.path.isdir(out_dir) and folder.samefile(out_dir):
        raise UsageError(
            f"the results would be taken for input next time: choose another --out-dir than {folder}"
        )
    suffixes = _SUFFIXES[field].split()
    found: list[Path] = []
    skipped: list[Path] = []
    for file in sorted(_walk(folder, out_dir), key=_as_people_sort):
        (found if file.suffix[1:].lower() in suffixes else skipped).append(file)
    if skipped:
        some = ", ".join(file.name for file in skipped[:_SKIPPED_SHOWN])
        more = f" and {len(skipped) - _SKIPPED_SHOWN} more" if len(skipped) > _SKIPPED_SHOWN else ""
        note(f"{folder}: left out, since they are not {field} files by their suffix: {some}{more}")
    if not found:
        raise UsageError(f"{folder} holds no {field} files")
    return found


def _walk(folder: Path, out_dir: Path) -> Iterator[Path]:
    """All but hidden files and the results. Linked folders are followed, each once."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"{error.filename}: {error.strerror}") from error

    seen = {os.path.realpath(out_dir)}
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in files if not name.startswith("."))


def _as_people_sort(file: Path) -> tuple[str, str]:
    """Part 2 before part 10, in any letter case."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file).casefold()), str(file)
