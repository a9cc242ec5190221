"""The modules that a file of stages imports from its own folder."""

from __future__ import annotations

import ast
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path


def hidden_neighbour(file: Path, source: bytes) -> str:
    """Says which import would give another folder's module in place of the one beside the file, if any.

    A process has one module of each name, so two topologies that each have a `helpers.py` would share one.
    """
    for name in _imported_names(source):
        own = [
            path
            for path in (file.parent / f"{name}.py", file.parent / name / "__init__.py")
            if path.is_file()
        ]
        if own and name != file.stem and (found := _file_of(name)) and not any(map(found.samefile, own)):
            return (
                f"it imports '{name}', which in this process is {found} and not {own[0]}; rename one of them"
            )
    return ""


def _imported_names(source: bytes) -> Iterator[str]:
    """Also those inside functions, which run long after the file."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _file_of(name: str) -> Path | None:
    """None for an installed package, which is meant to come before a neighbour."""
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    else:
        origin = (spec := importlib.util.find_spec(name)) and spec.origin
    if not origin or not os.path.isfile(origin) or name in sys.stdlib_module_names:
        return None
    return None if {"site-packages", "dist-packages"}.intersection(Path(origin).parts) else Path(origin)
