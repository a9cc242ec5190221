"""`msr pull`."""

from __future__ import annotations

from .._downloads import artifacts
from .._elsewhere.checking import pull
from .check import checked_topology
from .console import Settings, Topology, Verbose, note, show_log


def command(topology: Topology, settings: Settings = None, verbose: Verbose = False) -> None:
    """Download or update all that a topology needs, so that it runs offline."""
    show_log(verbose)
    checked = checked_topology(topology, settings)
    artifacts.show_progress = True
    pull(checked)
    note(f"{topology}: all its files are here")
