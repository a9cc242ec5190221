"""Giving lanes their devices and threads, and building stages on them."""

from __future__ import annotations

import functools
import gc
import importlib
import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from time import perf_counter

from .._downloads.artifacts import damaged_weights, fetch, list_files
from .._errors import LoadError, describe
from .._execution.executor import Executor
from .._execution.lane import Lane
from .._execution.scheduler import Scheduler
from .._seats.devices import Placement, resolve_device
from .._seats.stopwatch import StageUse
from .._stages.check import stage_faults
from .._stages.context import StageContext
from .._stages.interface import IStage
from .._stages.shared import SharedResources
from .._topology.origins import folder_of_table
from .._topology.wiring import CheckedTopology

_log = logging.getLogger(__name__)


def load_stage(executor: Executor, stage_id: str, shared: SharedResources) -> None:
    topology = executor.topology
    lane, stage = executor.lanes[topology.config.lane_of(stage_id)], topology.config.stages[stage_id]
    fetched: dict[Path, tuple[str, ...]] = {}
    noting = functools.partial(_fetch_noting, topology, stage_id, fetched)
    context = stage_context(topology, stage_id, lane.placement, shared._for_stage(fetched), noting)
    _log.info("loading %s (%s) on %s", stage_id, stage.artifact or stage.runner, context.device)
    start = perf_counter()
    # On the lane's own thread: thread pools, cuBLAS workspaces and the like belong to a thread.
    lane.call(functools.partial(_build, executor, lane, context, fetched))
    _log.debug("loaded %s in %.2f s", stage_id, perf_counter() - start)


def stage_context(
    topology: CheckedTopology,
    stage_id: str,
    placement: Placement,
    shared: SharedResources,
    fetcher: Callable[[Sequence[str], str | None], Path],
    *,
    refresh: bool = False,
) -> StageContext:
    return StageContext(
        stage_id=stage_id,
        config=topology.settings[stage_id],
        device=placement.device,
        threads=placement.threads,
        max_batch=topology.slots(stage_id),
        shared=shared,
        placement=placement,
        use=StageUse(stage_id),
        fetch=fetcher,
        list_files=functools.partial(list_files, topology, stage_id, refresh=refresh),
        folder_of=lambda key: folder_of_table(
            topology.config._origins, f"stages.{stage_id}.config.{key}", topology.root
        ),
    )


def failure_of(error: BaseException, fetched: Iterable[Path]) -> str:
    """Why a stage did not load, with any damaged file among those that it fetched."""
    if isinstance(error, LoadError):
        return str(error)
    damage = [f"{file} is cut off or damaged" for file in damaged_weights(fetched)]
    return "; ".join([*damage, describe(error)])


def _fetch_noting(
    topology: CheckedTopology,
    stage_id: str,
    fetched: dict[Path, tuple[str, ...]],
    globs: Sequence[str],
    artifact: str | None,
) -> Path:
    path = fetch(topology, stage_id, globs, artifact)
    fetched[path] = tuple({*fetched.get(path, ()), *globs})
    return path


def _import_torch() -> None:
    """A fifth of this import would go to searching its new objects for garbage, again and again."""
    # An application that has set the collector up in its own way keeps it so.
    if "torch" in sys.modules or not gc.isenabled() or gc.get_freeze_count():
        return
    gc.disable()
    try:
        importlib.import_module("torch")
        # This makes them old objects without a search.
        gc.freeze()
        gc.unfreeze()
    finally:
        gc.enable()


def place_lanes(topology: CheckedTopology) -> dict[str, Placement]:
    """Here, a lane that runs somewhere else is on the CPU. It has the threads that it is to have there."""
    _import_torch()
    import torch

    config = topology.config
    used = {config.lane_of(stage_id) for stage_id in config.stages}
    lanes = {name: lane for name, lane in config.lanes.items() if name in used}
    devices = {
        name: resolve_device(name, "cpu" if lane.is_moved else lane.device) for name, lane in lanes.items()
    }
    # CPU lanes that state no budget split torch's, so that they do not fight over cores.
    sharing = sum(
        lane.threads is None
        and not lane.tables
        and (lane.device == "cpu" or (lane.device == "auto" and not torch.cuda.is_available()))
        for lane in lanes.values()
    )
    share = max(1, torch.get_num_threads() // max(1, sharing))
    return {name: Placement(devices[name], lane.threads or share) for name, lane in lanes.items()}


def _build(executor: Executor, lane: Lane, context: StageContext, fetched: Iterable[Path]) -> None:
    topology, stage_id = executor.topology, context.stage_id
    runner = topology.runners[stage_id]
    try:
        stage = runner.build(context)
        if not isinstance(stage, IStage):
            raise LoadError(f"build must return an msr.IStage, not {type(stage).__name__}")
        callees = topology.graph.callees[stage_id]
        scheduler = Scheduler(stage, runner, lane, context._use, slots=context.max_batch, callees=callees)
        # Listed before it is checked, so that it is closed if anything below fails.
        lane.add(scheduler)
        if faults := stage_faults(stage):
            raise LoadError("; ".join(faults))
        stage.preallocate()
        # Weights that this stage shares may next be read on another lane's stream.
        lane.placement.synchronize()
    except (Exception, SystemExit) as error:
        _log.debug("stage '%s' failed to load", stage_id, exc_info=True)
        cause = failure_of(error, fetched)
        raise LoadError(
            f"stage '{stage_id}' ({topology.origins[stage_id]}) failed to load: {cause}"
        ) from error
    executor.add(scheduler)
    executor.stated_limits[stage_id] = context._stated
