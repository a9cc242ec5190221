"""For `msr bench`: from each stage's load to the one that limits the others, and the setting to try."""

from __future__ import annotations

import os
from collections.abc import Mapping

import attrs

from .._elsewhere.checking import check_topology
from .._elsewhere.near import MovedScheduler
from .._errors import TopologyError
from .._execution.executor import Executor
from .._execution.scheduler import Scheduler
from .._functions.stage import BatchStage, CallStage
from .._stages.check import defines
from .._topology.config import open_topology
from .._topology.overrides import parse_overrides
from .._topology.wiring import CheckedTopology

#: A stage or a lane that is in use for this share of what it could be has no time to spare.
_FULL = 0.8
#: A smaller share of the time is not worth a change of settings.
_NOTABLE = 0.1


@attrs.frozen(kw_only=True)
class Load:
    """A loaded stage at one concurrency, with the stages that use it."""

    #: Shares of the time: in which it worked for anyone, and in which it did so on its lane.
    use: float
    on_lane: float
    #: While it worked, the mean number of runs that it served, in a batch or side by side.
    at_once: float
    #: The means of `StageTimings`, over all requests.
    work: float
    wait: float
    queued: float
    held: float


@attrs.frozen
class Finding:
    stage_id: str
    advice: str
    #: Each as `--set` takes it.
    settings: tuple[str, ...] = ()


def find_bottleneck(executor: Executor, loads: Mapping[str, Load], concurrency: int) -> Finding:
    """Use decides first, since requests also wait at a stage that a slower one holds back."""
    lane_of = executor.topology.config.lane_of
    filled = {s: _filled(executor.schedulers[s], load, concurrency) for s, load in loads.items()}
    fullness = {s: load.use * filled[s] for s, load in loads.items()}
    # Stages that take turns can fill a lane though none of them looks full. Its largest user answers for it.
    for lane in set(map(lane_of, loads)):
        shares = {s: load.on_lane * filled[s] for s, load in loads.items() if lane_of(s) == lane}
        largest = max(shares, key=shares.__getitem__)
        fullness[largest] = max(fullness[largest], sum(shares.values()))
    fullest = [s for s in loads if fullness[s] >= (1 - _NOTABLE) * max(fullness.values())]
    stage_id = max(fullest, key=lambda s: loads[s].work + loads[s].wait)
    return _advise(executor, stage_id, loads, fullness[stage_id])


def _filled(scheduler: Scheduler, load: Load, concurrency: int) -> float:
    """How full it is while it works. A model that could batch 16 runs has room with 2, though never idle."""
    width = min(scheduler.slots, concurrency)
    if _batches(scheduler):
        # While one batch is served, the next gathers.
        filled = 2 * load.at_once / width
    else:
        filled = 1.0 if load.at_once < 1.05 or _steps(load) else load.at_once / width
    return min(1.0, filled) * (load.work / (load.work + load.held) if load.held else 1.0)


def _batches(scheduler: Scheduler) -> bool:
    if isinstance(scheduler, MovedScheduler):
        return scheduler.loaded.batches
    return isinstance(scheduler.stage, BatchStage) or defines(scheduler.stage, "step_cohort")


def _calls_for_each_run(scheduler: Scheduler) -> bool:
    if isinstance(scheduler, MovedScheduler):
        return scheduler.loaded.is_function and not scheduler.loaded.batches
    return isinstance(scheduler.stage, CallStage)


def _steps(load: Load) -> bool:
    """Whether most of its work is on its lane."""
    return load.on_lane > load.use / 2


def _advise(executor: Executor, stage_id: str, loads: Mapping[str, Load], fullness: float) -> Finding:
    checked, load = executor.topology, loads[stage_id]
    lane = checked.config.lane_of(stage_id)
    neighbours = sum(
        it.on_lane for s, it in loads.items() if s != stage_id and checked.config.lane_of(s) == lane
    )
    notable = _NOTABLE * sum(it.work + it.wait for it in loads.values())
    # Steps on a lane gain from more slots only if they are batched.
    gains = checked.runners[stage_id].batches and (
        not _steps(load) or _batches(executor.schedulers[stage_id])
    )
    if gains and load.queued > notable:
        return _more_slots(executor, stage_id, stage_id, "Requests wait for its slots.")
    queue = max(loads, key=lambda s: loads[s].queued)
    if gains and loads[queue].queued > notable and checked.runners[queue].batches:
        return _more_slots(
            executor, stage_id, queue, f"It has room, but requests wait for a slot of {queue}."
        )
    if _steps(load) and neighbours > _NOTABLE and (settings := _own_lane(checked, stage_id)):
        return Finding(stage_id, f"It takes turns with other stages on the lane {lane}.", settings)
    if fullness < _FULL:
        return Finding(stage_id, "It still has time to spare, so try a higher --concurrency.")
    threads, cores = checked.config.lanes[lane].threads, os.cpu_count() or 1
    if threads is not None and threads < cores:
        advice = f"Its lane has {threads} of this computer's {cores} threads."
        return Finding(stage_id, advice, (f"lanes.{lane}.threads={min(2 * threads, cores)}",))
    if gains:
        return Finding(stage_id, "No request waits for a slot, so it may take a higher --concurrency.")
    advice = f"More slots would not help. It needs less to do, or a faster device as lanes.{lane}.device."
    return Finding(stage_id, advice)


def _more_slots(executor: Executor, stage_id: str, queue: str, why: str) -> Finding:
    slots = executor.topology.slots(queue)
    if slots == 1 and _calls_for_each_run(executor.schedulers[queue]):
        why += " Its function must then be safe to call for several requests at once."
    return Finding(stage_id, why, (f"stages.{queue}.max_batch={max(4, 2 * slots)}",))


def _own_lane(checked: CheckedTopology, stage_id: str) -> tuple[str, ...]:
    """Empty if the topology would then be refused, as when a port's tensors must stay on their lane."""
    lanes, own, name = checked.config.lanes, checked.config.lane_of(stage_id), stage_id
    while name in lanes:
        name += "-2"
    # A file that names no lanes would otherwise have the new one as its first, and all its stages there.
    named = [own, name] if len(lanes) == 1 else [name]
    settings = (*(f"lanes.{it}.device={lanes[own].device}" for it in named), f"stages.{stage_id}.lane={name}")
    if lanes[own].is_moved:
        # The new lane would be here, where the stage may not belong.
        return ()
    try:
        check_topology(open_topology(checked.config, parse_overrides(settings)), None)
    except TopologyError:
        return ()
    return settings
