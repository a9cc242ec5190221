"""Whether engines can still do their work."""

from collections.abc import Mapping

import msr_framework as msr
from msr_server import _limits


def find_faults(
    engines: Mapping[str, msr.Engine], *, stuck_after: float = _limits.STUCK_SECONDS
) -> dict[str, str]:
    """What `/health` reports: the cause, for each model that has died, lost a lane or has a stuck stage.

    A stage is stuck once a call has taken `stuck_after` seconds. With 0, a call may take any time.
    """
    faults = {}
    for name, engine in engines.items():
        status = engine.status()
        stuck = [
            f"the stage '{stage}' has been in one call for {seconds:.0f} s (the limit is {stuck_after:g} s)"
            for stage, seconds in status.busy_for.items()
            if 0 < stuck_after < seconds
        ]
        down = [_restarting(lane) for lane in status.lanes.values() if not lane.up]
        if cause := status.error or "; ".join([*down, *stuck]):
            faults[name] = cause
    return faults


def find_losses(engines: Mapping[str, msr.Engine]) -> dict[str, str]:
    """The cause, for each model that works with fewer replicas of a lane than it should have."""
    losses = {
        name: [
            f"{_restarting(lane)} ({lane.up} of {lane.replicas} replicas are up)"
            for lane in engine.status().lanes.values()
            if lane.up < lane.replicas
        ]
        for name, engine in engines.items()
    }
    return {name: "; ".join(causes) for name, causes in losses.items() if causes}


def _restarting(lane: msr.LaneStatus) -> str:
    return f"{lane.error}; it is being started again"
