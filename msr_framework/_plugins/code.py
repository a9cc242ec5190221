"""Runners and functions that a topology names by their place: `steps.py:shout` or `package.module:shout`."""

from __future__ import annotations

import hashlib
import importlib
import inspect
import logging
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from .._errors import choices, describe
from .._stages.runner import Runner
from .edits import FILE_PREFIX, note_source
from .neighbours import hidden_neighbour

_log = logging.getLogger(__name__)
#: Re-entrant, since a file may load a topology as it runs.
_loading = threading.RLock()


class RunnerNotFound(Exception):
    """Its message says why."""


class FarEnough(BaseException):
    """Stops a script, which a lane's process runs for its stages, where it would start that lane."""


class FunctionName(str):
    """The type of a config key that names a function as a runner is named. `msr check` imports it."""

    __slots__ = ()

    def load(self) -> Callable[..., Any]:
        module, place, name = _module_named_by(self, Path())
        if not hasattr(module, name):
            own = [
                key
                for key, value in vars(module).items()
                if inspect.isfunction(value) and value.__module__ == module.__name__
            ]
            raise RunnerNotFound(f"{place} has no function '{name}'; {choices(name, own)}")
        found: object = getattr(module, name)
        if not callable(found):
            raise RunnerNotFound(f"'{name}' in {place} is not a function")
        return found


def file_named_by(runner: str, folder: Path) -> tuple[str, str] | None:
    """The real path and the name in it, for a runner that is written `FILE.py:name`."""
    place, _, name = runner.rpartition(":")
    return (os.path.realpath(folder / os.path.expanduser(place)), name) if place.endswith(".py") else None


def _module_named_by(runner: str, folder: Path) -> tuple[ModuleType, str, str]:
    place, _, name = runner.rpartition(":")
    file = file_named_by(runner, folder)
    if not place or not name.isidentifier():
        raise RunnerNotFound(f"'{runner}' is not FILE.py:name or module:name")
    if file and not os.path.isfile(file[0]):
        raise RunnerNotFound(f"there is no file {file[0]}")
    note_source(Path(file[0]).parent if file else place.partition(".")[0])
    try:
        module = _module_of(Path(file[0])) if file else importlib.import_module(place)
    except FarEnough:
        problem = f"importing {place} loads a topology that moves a lane"
        raise RunnerNotFound(f"{problem}; put that under if __name__ == '__main__'") from None
    except (Exception, SystemExit) as error:
        _log.debug("importing %s failed", place, exc_info=True)
        where = f" at line {line}" if file and (line := _line_of(error, file[0])) else ""
        raise RunnerNotFound(f"importing {place} failed{where}: {describe(error)}") from error
    return module, place, name


def load_runner(runner: str, folder: Path) -> Runner:
    module, place, name = _module_named_by(runner, folder)
    found = getattr(module, name, None)
    if isinstance(found, Runner):
        return found
    if found is not None:
        raise RunnerNotFound(f"'{name}' in {place} is not a stage: put @msr.stage above it")
    stages = [key for key, value in vars(module).items() if isinstance(value, Runner)]
    raise RunnerNotFound(f"{place} has no stage '{name}'; {choices(name, stages)}")


def _module_of(file: Path) -> ModuleType:
    """Run once for each content, so that its stages share their globals and the next load sees an edit."""
    with _loading:
        if imported := _imported_by_the_application(file):
            return imported
        source = file.read_bytes()
        name = FILE_PREFIX + hashlib.sha256(os.fsencode(file) + source).hexdigest()[:16]
        if name not in sys.modules:
            # The file may import its neighbours. At the end of the path, they hide no installed package.
            if str(file.parent) not in sys.path:
                sys.path.append(str(file.parent))
            if problem := hidden_neighbour(file, source):
                raise ImportError(problem)
            module = sys.modules[name] = ModuleType(name)
            module.__file__ = str(file)
            try:
                exec(compile(source, file, "exec", dont_inherit=True), vars(module))
            except FarEnough:
                pass
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]


def _imported_by_the_application(file: Path) -> ModuleType | None:
    """Running it again would give the stages other globals than the application sees, or restart a script."""
    for name, module in list(sys.modules.items()):
        if name == "__main__" or name.rpartition(".")[2] == file.stem:
            its_file = getattr(module, "__file__", None)
            if its_file and os.path.realpath(its_file) == str(file):
                return module
    return None


def _line_of(error: BaseException, file: str) -> int | None:
    line, frame = None, error.__traceback__
    while frame is not None:
        if frame.tb_frame.f_code.co_filename == file:
            line = frame.tb_lineno
        frame = frame.tb_next
    return line
