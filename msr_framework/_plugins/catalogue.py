"""Topologies by name."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from .._errors import TopologyError, choices
from .discovery import Plugin, installed_plugins
from .registry import broken_plugins

CORE = "msr-framework"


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
