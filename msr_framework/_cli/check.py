"""`msr check`."""

from __future__ import annotations

import subprocess
import sys

from .._downloads.artifacts import check_artifacts
from .._elsewhere.checking import check_topology, interpreter_of
from .._seats.devices import missing_device
from .._topology.config import open_topology
from .._topology.overrides import parse_overrides
from .._topology.wiring import CheckedTopology
from .console import Settings, Topology, note, write

_COUNT_DEVICES = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"


def checked_topology(topology: str, settings: list[str] | None) -> CheckedTopology:
    return check_topology(open_topology(topology, parse_overrides(settings or ())), None)


def place_of(checked: CheckedTopology, name: str) -> str:
    """Words to follow a lane's name, if it runs somewhere else."""
    lane = checked.config.lanes[name]
    if lane.tables:
        return f" by {next(iter(lane.tables))}"
    return f" in {lane.python}" if lane.python else " in a process" * lane.process


def command(topology: Topology, settings: Settings = None) -> None:
    """Check a topology against its plugins, without loading anything."""
    checked = checked_topology(topology, settings)
    config = checked.config
    check_artifacts(checked)
    lanes = {stage_id: config.lane_of(stage_id) for stage_id in checked.graph.order}
    rows = {
        "stages": {stage_id: f"lane {lane}{place_of(checked, lane)}" for stage_id, lane in lanes.items()},
        "fields": checked.graph.fields,
        "terminals": checked.terminals,
    }
    write(f"{config.path}: ok\n", sys.stdout)
    for title, row in rows.items():
        write(f"  {title:<10} {', '.join(f'{name} ({what})' for name, what in row.items())}\n", sys.stdout)
    _warn_of_missing_devices(checked)


def _warn_of_missing_devices(checked: CheckedTopology) -> None:
    """No error, since the topology may be meant for another computer."""
    config = checked.config
    counts: dict[str, int | None] = {}
    for name in dict.fromkeys(map(config.lane_of, checked.graph.order)):
        lane = config.lanes[name]
        if lane.device in ("auto", "cpu") or lane.tables:
            continue
        if (python := interpreter_of(config, name)) not in counts:
            counts[python] = _count_devices(python)
        if (count := counts[python]) is not None and (problem := missing_device(name, lane.device, count)):
            note(f"warning: {problem}; to run it here, add --set lanes.{name}.device=cpu")


def _count_devices(python: str) -> int | None:
    """Only torch knows what its build can use, and this process is to import no model library."""
    asked = subprocess.run([python, "-P", "-c", _COUNT_DEVICES], capture_output=True, text=True)
    if asked.returncode:
        note(f"warning: torch cannot list the devices: {asked.stderr.strip().rpartition(chr(10))[2]}")
        return None
    return int(asked.stdout.split()[-1])
