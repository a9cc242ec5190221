"""Whether engines can still do their work."""

from collections.abc import Mapping

import msr_framework as msr
from msr_server import _limits


def find_faults(
    engines: Mapping[str, msr.Engine], *, stuck_after: float = _limits.STUCK_SECONDS
) -> dict[str, str]:
    """What `/health` reports: the cause, for each model that has died or has a stage that is stuck.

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
        if cause := status.error or "; ".join(stuck):
            faults[name] = cause
    return faults
