"""`msr check`."""

from __future__ import annotations

import sys

from .._execution.artifacts import check_artifacts
from .._topology.config import open_topology
from .._topology.overrides import parse_overrides
from .._topology.wiring import CheckedTopology, check_wiring
from .console import Settings, Topology, write


def checked_topology(topology: str, settings: list[str] | None) -> CheckedTopology:
    return check_wiring(open_topology(topology, parse_overrides(settings or ())), None)


def command(topology: Topology, settings: Settings = None) -> None:
    """Check a topology against its plugins, without loading anything."""
    checked = checked_topology(topology, settings)
    config = checked.config
    check_artifacts(checked)
    rows = {
        "stages": {stage_id: f"lane {config.lane_of(stage_id)}" for stage_id in checked.graph.order},
        "fields": checked.graph.fields,
        "terminals": checked.terminals,
    }
    write(f"{config.path}: ok\n", sys.stdout)
    for title, row in rows.items():
        write(f"  {title:<10} {', '.join(f'{name} ({what})' for name, what in row.items())}\n", sys.stdout)
