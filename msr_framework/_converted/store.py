"""The cache's folder. Entries appear whole, by renaming, so processes share it without locks."""

import contextlib
import errno
import functools
import hashlib
import logging
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from . import entry
from .entry import Damaged, Header

_log = logging.getLogger(__name__)
VARIABLE = "MSR_CACHE"
_ENTRY, _UNFINISHED = ".msr-cache", ".msr-unfinished"
_ABANDONED_AFTER_SECONDS = 3600


def folder() -> Path | None:
    """None if the cache is switched off."""
    if chosen := os.environ.get(VARIABLE):
        return None if chosen == "off" else Path(os.path.expanduser(chosen))
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return base / "msr" if base.is_absolute() else None


def cached(
    source: Path, files: Iterable[Path], form: str, version: object, make: Callable[[], tuple[Any, Any]]
) -> tuple[Any, memoryview]:
    """What `make` gives: notes that JSON can hold, and bytes or an array of them.

    It is made again when one of `files` or the `version` has changed, and replaces the earlier entry.
    """
    source, place = source.resolve(), folder()
    stamps = entry.stamps_of(file.resolve() for file in files)
    name = hashlib.sha256(os.fsencode(f"{source}\0{form}")).hexdigest()[:32] + _ENTRY
    if place is not None and (found := _read(place / name, stamps, str(version))):
        return found
    notes, made = make()
    data = memoryview(made)
    if place is None:
        return notes, data
    try:
        _write(
            place / name,
            data,
            source=str(source),
            form=form,
            version=str(version),
            stamps=stamps,
            notes=notes,
        )
    except OSError as error:
        _warn_once(place, error.strerror)
        return notes, data
    # Mapped at the first start too, so that processes share the memory.
    return _read(place / name, stamps, str(version)) or (notes, data)


def entries(place: Path) -> dict[Path, Header | None]:
    """None stands for one that is damaged."""
    found: dict[Path, Header | None] = {}
    for path in place.glob(f"*{_ENTRY}"):
        with contextlib.suppress(OSError), path.open("rb") as file:
            try:
                found[path] = entry.read_header(file)
            except Damaged:
                found[path] = None
    return found


def all_files(place: Path) -> list[Path]:
    """The user may have chosen a folder that holds other things too."""
    return [*place.glob(f"*{_ENTRY}"), *place.glob(f"*{_UNFINISHED}")]


def _read(path: Path, stamps: dict[str, list[int]], version: str) -> tuple[Any, memoryview] | None:
    try:
        with path.open("rb") as file:
            header = entry.read_header(file)
            if (header.stamps, header.version) == (stamps, version):
                return header.notes, entry.map_data(file, header)
    except Damaged:
        _log.warning("%s is damaged, so it is made again", path)
    except OSError as error:
        _log.debug("%s is not read: %s", path, error)
    return None


def _write(path: Path, data: memoryview, **fields: Any) -> None:
    place = path.parent
    place.mkdir(parents=True, exist_ok=True)
    _remove_useless(place)
    # A cache is not worth the last of a disk's room.
    if shutil.disk_usage(place).free < 2 * len(data):
        raise OSError(errno.ENOSPC, "the disk is nearly full")
    unfinished = place / f"{uuid.uuid4().hex}{_UNFINISHED}"
    try:
        entry.write(unfinished, data, **fields)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _remove_useless(place: Path) -> None:
    for path, header in entries(place).items():
        with contextlib.suppress(OSError):
            if header is None or header.outdated:
                path.unlink()
    for path in place.glob(f"*{_UNFINISHED}"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                path.unlink()


@functools.cache
def _warn_once(place: Path, cause: str) -> None:
    _log.warning(
        "converted models cannot be kept in %s (%s), so starts are slower; set %s to another folder or off",
        place,
        cause,
        VARIABLE,
    )
