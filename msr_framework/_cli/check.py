"""`msr check`."""

from __future__ import annotations

import subprocess
import sys

from .._downloads.artifacts import check_artifacts
from .._seats.devices import missing_device
from .._topology.config import open_topology
from .._topology.overrides import parse_overrides
from .._topology.wiring import CheckedTopology, check_wiring
from .console import Settings, Topology, note, write

_COUNT_DEVICES = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"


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
    _warn_of_missing_devices(checked)


def _warn_of_missing_devices(checked: CheckedTopology) -> None:
    """No error, since the topology may be meant for another computer."""
    config = checked.config
    used = {lane: config.lanes[lane].device for lane in map(config.lane_of, checked.graph.order)}
    named = {lane: device for lane, device in used.items() if device not in ("auto", "cpu")}
    if not named:
        return
    # Only torch knows what its build can use, and this process is to import no model library.
    asked = subprocess.run([sys.executable, "-P", "-c", _COUNT_DEVICES], capture_output=True, text=True)
    if asked.returncode:
        note(f"warning: torch cannot list the devices: {asked.stderr.strip().rpartition(chr(10))[2]}")
        return
    for lane, device in named.items():
        if problem := missing_device(lane, device, int(asked.stdout.split()[-1])):
            note(f"warning: {problem}; to run it here, add --set lanes.{lane}.device=cpu")
