"""Which of the modules that topologies have brought in were edited since, so that a reload runs them anew."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import attrs

#: Begins the name of a module that is run from a file, and that no other imports.
FILE_PREFIX = "_msr_file_"


@attrs.define
class _Source:
    """A folder with a file of stages, or a package that a topology names."""

    place: Path | str
    #: The top-level modules that were imported before it. They are the application's, and stay.
    before: frozenset[str] = attrs.Factory(lambda: frozenset(n.partition(".")[0] for n in list(sys.modules)))
    #: When its modules were last known to be as their files are.
    since: int = attrs.Factory(time.time_ns)

    def modules(self) -> dict[str, ModuleType]:
        # Not `getattr`, which a lazy module answers by importing.
        loaded = [(name, it) for name, it in list(sys.modules.items()) if type(it) is ModuleType]
        own = {name: it for name, it in loaded if self._owns(name, vars(it).get("__file__") or "")}
        # A package with no `__init__.py` has no file, and would go on giving its old modules as attributes.
        parents = {name[:at] for name in own for at, mark in enumerate(name) if mark == "."}
        return own | {name: it for name, it in loaded if name in parents and not vars(it).get("__file__")}

    def _owns(self, name: str, file: str) -> bool:
        top = name.partition(".")[0]
        if top in self.before or not file.endswith(".py"):
            return False
        if isinstance(self.place, str):
            return top == self.place
        if name.startswith(FILE_PREFIX):
            return Path(file).parent == self.place
        start = str(self.place / top)
        return file == f"{start}.py" or file.startswith(start + os.sep)

    def forget_edited(self) -> None:
        now, modules = time.time_ns(), self.modules()
        files = {name: vars(module).get("__file__") for name, module in modules.items()}
        edited = [name for name, file in files.items() if file and _changed_at(file) >= self.since]
        for name in edited:
            # Python would trust it for a file of the same size that was saved within the same second.
            with contextlib.suppress(OSError):
                Path(vars(modules[name]).get("__cached__") or "").unlink()
        # Any of the others may hold names from a module that can be imported.
        for name in edited if all(name.startswith(FILE_PREFIX) for name in edited) else modules:
            del sys.modules[name]
        self.since = now


_sources: dict[Path | str, _Source] = {}


def note_source(place: Path | str) -> None:
    """Before code is first run from this folder, or from the top-level module of this name."""
    if place not in _sources:
        _sources[place] = _Source(place)


@contextlib.contextmanager
def edits_seen() -> Iterator[None]:
    """Edited modules run again when they are next named. If the block fails, the old ones are put back."""
    earlier = {place: (source.since, source.modules()) for place, source in _sources.items()}
    for source in _sources.values():
        source.forget_edited()
    importlib.invalidate_caches()
    try:
        yield
    except BaseException:
        for place, source in _sources.items():
            for name in source.modules():
                del sys.modules[name]
            source.since, modules = earlier.get(place, (source.since, {}))
            sys.modules.update(modules)
        raise


def _changed_at(file: str) -> float:
    try:
        status = Path(file).stat()
    except OSError:
        return float("inf")
    # A file that is moved or copied into place may keep an old time of modification.
    return status.st_ctime_ns if os.name == "posix" else status.st_mtime_ns
