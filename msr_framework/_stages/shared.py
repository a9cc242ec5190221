"""Things that stages and runtimes make once and share."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

T = TypeVar("T")
#: What a stage has fetched: each file or folder, with the globs that it asked for.
Fetched = Mapping[Path, tuple[str, ...]]
_NOT_WEIGHTS = (".toml", ".py", ".pyc", ".log")


class _Thing(NamedTuple):
    value: Any
    #: The files that its stage had fetched when it was made, each as it was then.
    files: dict[Path, object]
    fetched: Fetched

    def is_stale(self) -> bool:
        # A new file counts only if it was asked for, since other stages download into the same folder.
        return any(_stamp(file) != stamp for file, stamp in self.files.items()) or any(
            fnmatch(file.relative_to(path).as_posix(), glob)
            for path, globs in self.fetched.items()
            for file in _files(path)
            if file not in self.files
            for glob in globs
        )


class SharedResources:
    """The caller's store of weights and the like. What it holds lives as long as it does."""

    def __init__(self) -> None:
        self._things: dict[Hashable, _Thing] = {}
        self._locks: dict[Hashable, threading.RLock] = {}
        #: During a reload, what may be taken over from the store that this one replaces.
        self._earlier: dict[Hashable, _Thing] = {}
        self._fetched: Fetched = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """The thing under `key`, made on first use. If `make` raises, the next call tries again."""
        # A lock for each key, so that `make` may get other things and a slow one holds up no other.
        with self._locks.setdefault(key, threading.RLock()):
            if key not in self._things:
                thing = self._earlier.get(key)
                if thing is None or thing.is_stale():
                    value, fetched = make(), dict(self._fetched)
                    files = {file: _stamp(file) for path in fetched for file in _files(path)}
                    thing = _Thing(value, files, fetched)
                self._things[key] = thing
            return cast(T, self._things[key].value)

    def _for_stage(self, fetched: Fetched) -> SharedResources:
        """The same store, which knows what one stage fetches."""
        view = copy.copy(self)
        view._fetched = fetched
        return view

    @contextlib.contextmanager
    def _renewed(self) -> Iterator[SharedResources]:
        fresh = SharedResources()
        fresh._earlier.update(self._things)
        try:
            yield fresh
        finally:
            fresh._earlier.clear()


def _files(path: Path) -> list[Path]:
    # A model's folder may hold its topology and functions too, and its parts in folders.
    found = [path, *path.glob("*"), *path.glob("*/*")]
    return [file for file in found if file.suffix not in _NOT_WEIGHTS and os.path.isfile(file)]


def _stamp(file: Path) -> object:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
