"""`msr check`."""

from __future__ import annotations

import sys

from .._execution.artifacts import locate_artifacts
from .._plugins.catalogue import open_topology
from .._plugins.wiring import Blueprint, check_wiring
from .._topology.overrides import parse_overrides
from .console import Settings, Topology, write


def blueprint_of(topology: str, settings: list[str] | None) -> Blueprint:
    return check_wiring(open_topology(topology, parse_overrides(settings or ())), None)


def command(topology: Topology, settings: Settings = None) -> None:
    """Check a topology against its plugins, without loading anything."""
    blueprint = blueprint_of(topology, settings)
    config = blueprint.config
    locate_artifacts(config)
    rows = {
        "stages": {stage_id: f"lane {config.lane_of(stage_id)}" for stage_id in blueprint.graph.order},
        "fields": blueprint.graph.fields,
        "terminals": blueprint.terminals,
    }
    write(f"{config.path}: ok\n", sys.stdout)
    for title, row in rows.items():
        write(f"  {title:<10} {', '.join(f'{name} ({what})' for name, what in row.items())}\n", sys.stdout)
