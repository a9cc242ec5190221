"""From a topology to an executor with its lanes and stages."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from .._building.stages import load_stage, place_lanes
from .._downloads.artifacts import check_artifacts
from .._elsewhere.checking import check_topology
from .._elsewhere.near import add_moved_stages
from .._elsewhere.replicas import MovedLane
from .._execution.executor import Executor
from .._execution.lane import Lane
from .._plugins.edits import edits_seen
from .._plugins.registry import StageRegistry
from .._stages.shared import SharedResources
from .._topology.config import TopologySource, open_topology


def load_executor(
    source: TopologySource,
    shared: SharedResources | None,
    runners: StageRegistry | None,
    config_root: str | os.PathLike[str] | None,
    overrides: Mapping[str, Any] | None,
    *,
    static_cohorts: bool,
) -> Executor:
    topology = check_topology(open_topology(source, overrides), runners, config_root)
    shared = SharedResources() if shared is None else shared
    check_artifacts(topology)
    placements = place_lanes(topology)
    executor = Executor(topology, static_cohorts=static_cohorts)
    try:
        for name, placement in placements.items():
            executor.lanes[name] = Lane(name, placement, executor.live)
            if len(placements) > 1 or not static_cohorts or topology.places:
                executor.lanes[name].start_thread()
        # These load in their own processes meanwhile.
        moved = [MovedLane(executor, name) for name in topology.places]
        for stage_id in topology.loaded:
            if topology.config.lane_of(stage_id) not in topology.places:
                load_stage(executor, stage_id, shared)
        for lane in moved:
            add_moved_stages(executor, lane)
    except BaseException as error:
        # After Ctrl-C a lane may be deep in a download. It closes its stages when that returns.
        executor.close(patience=1.0 if isinstance(error, KeyboardInterrupt) else None)
        raise
    return executor


@contextlib.contextmanager
def reloading(shared: SharedResources) -> Iterator[SharedResources]:
    """For loading topologies again, beside the engines that they are to replace.

    The store that it gives takes over from `shared` what the block's stages ask for, unless its files have
    changed, and lets go of the rest. Edited modules are run anew. If the block raises, all is as it was.
    """
    with edits_seen(), shared._renewed() as renewed:
        yield renewed
