"""Topologies by name."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .._errors import TopologyError, choices
from .._topology.config import MultiStageConfig, rechecked
from .._topology.toml_file import FILE_IN_FOLDER
from .discovery import Plugin, installed_plugins
from .registry import broken_plugins

CORE = "msr-framework"
TopologySource = str | os.PathLike[str] | MultiStageConfig


def core_topologies() -> dict[str, Path]:
    package = Path(__file__).parent.parent
    # A wheel has the folder inside the package, and a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("*.toml"))}


def topology_claims(plugins: Iterable[Plugin]) -> dict[str, list[tuple[Path, str]]]:
    claims = {name: [(file, CORE)] for name, file in core_topologies().items()}
    for plugin in plugins:
        for name, file in plugin.topologies.items():
            claims.setdefault(name, []).append((file, plugin.distribution))
    return claims


def find_topology(name: str) -> Path:
    """The file of a topology that the core or an installed plugin ships."""
    plugins = installed_plugins()
    claims = topology_claims(plugins)
    if name not in claims:
        unknown = f"no installed plugin ships a topology '{name}'; {choices(name, sorted(claims))}"
        raise TopologyError(["; ".join([unknown, *broken_plugins(plugins)])])
    if len(claims[name]) > 1:
        claimants = " and ".join(f"{distribution} ({file})" for file, distribution in claims[name])
        raise TopologyError([f"topology '{name}' is claimed by {claimants}; give a path, or uninstall one"])
    return claims[name][0][0]


def open_topology(source: TopologySource, overrides: Mapping[str, Any] | None = None) -> MultiStageConfig:
    if isinstance(source, MultiStageConfig):
        return rechecked(source, overrides)
    if isinstance(source, str) and _is_a_name(source):
        source = find_topology(source)
    return MultiStageConfig.load(source, overrides)


def _is_a_name(source: str) -> bool:
    path = Path(source)
    return (
        path.name == source and path.suffix.lower() != ".toml" and not os.path.isfile(path / FILE_IN_FOLDER)
    )
