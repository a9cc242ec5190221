"""Reading a topology file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import tomli

from .._errors import TopologyError

FILE_IN_FOLDER = "topology.toml"
_MAX_BYTES = 1 << 20


def read_topology(path: Path) -> tuple[Path, dict[str, Any]]:
    file = (path / FILE_IN_FOLDER if os.path.isdir(path) else path).absolute()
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
