"""Finding and reading a topology file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import tomli

from .._errors import TopologyError
from .._plugins.catalogue import find_topology

_FILE_IN_FOLDER = "topology.toml"
_MAX_BYTES = 1 << 20


def locate_topology(source: str, folder: Path) -> Path:
    """The path that a shipped topology's name stands for, or else `source` from `folder`."""
    path = Path(source)
    bare = path.name == source and path.suffix.lower() != ".toml"
    return (
        find_topology(source)
        if bare and not os.path.isfile(folder / path / _FILE_IN_FOLDER)
        else folder / path
    )


def read_topology(path: Path) -> tuple[Path, dict[str, Any]]:
    file = (path / _FILE_IN_FOLDER if os.path.isdir(path) else path).absolute()
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise TopologyError([f"{file}: a topology file may have at most 1 MiB"])
        return file, tomli.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise TopologyError([f"{file}: {error.strerror}"]) from error
    except UnicodeDecodeError as error:
        raise TopologyError([f"{file}: not UTF-8 text; save it as UTF-8"]) from error
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise TopologyError([f"{file}: not valid TOML: {error}"]) from error
