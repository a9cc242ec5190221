"""Checking a topology, and downloading for it, with the help of the interpreters that its lanes name."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

import attrs

from .._building.pulling import pull_stages
from .._errors import LoadError, choices
from .._places import Place
from .._plugins.code import FarEnough
from .._plugins.discovery import installed_plugins
from .._plugins.edits import FILE_PREFIX
from .._plugins.registry import StageRegistry, broken_plugins, not_installed, plugin_of
from .._stages.runner import Runner
from .._topology.config import LANE_KEYS, MultiStageConfig, to_raw, topology_error
from .._topology.origins import folder_of
from .._topology.routes import port_of, producer_of
from .._topology.strict import Problem, structure
from .._topology.wiring import CheckedTopology, Resolved, check_wiring
from .contact import Contact, how_to_install, order_for
from .messages import Order
from .process import ChildProcess

#: True while a far side runs the files that have its stages.
finding_stages = ContextVar("msr_finding_stages", default=False)
_MAX_REPLICAS = 1024


def check_topology(
    config: MultiStageConfig,
    registry: StageRegistry | None,
    config_root: str | os.PathLike[str] | None = None,
) -> CheckedTopology:
    registry = StageRegistry.discover() if registry is None else registry
    root = (config.folder if config_root is None else Path(config_root)).absolute()
    if not any(lane.is_moved for lane in config.lanes.values()):
        return check_wiring(config, registry, root, {})
    if finding_stages.get():
        # A script with no `__main__` guard. By now it has defined all that it had when it started this lane.
        raise FarEnough
    problems: list[Problem] = []
    places, known, found_at = dict[str, Place](), dict[str, Resolved](), dict[str, str]()
    for name in (name for name, lane in config.lanes.items() if lane.is_moved):
        stage_ids = [s for s, stage in config.stages.items() if not stage.uses and config.lane_of(s) == name]
        place, wrong = _place_of(config, name)
        problems += wrong
        if place is None or not stage_ids:
            continue
        places[name] = place
        if isinstance(place, ChildProcess) and (problem := place.problem()):
            problems.append((_key_of(config, name), problem))
        elif place.has_own_plugins():
            try:
                known |= _resolve_there(place, order_for("check", config, root, stage_ids), registry)
            except LoadError as error:
                problems.append((_key_of(config, name), str(error)))
        else:
            added = {s: runner for s in stage_ids if (runner := _added(registry, config.stages[s].runner))}
            found_at |= {s: _where_is(runner) for s, runner in added.items()}
            problems += [_cannot_be_found(s, name) for s in added if not found_at[s]]
    if not problems:
        checked = attrs.evolve(check_wiring(config, registry, root, known), places=places, found_at=found_at)
        if not (problems := list(_replica_problems(checked))):
            return checked
    raise topology_error(config.path, config._origins, problems)


def pull(topology: CheckedTopology) -> None:
    config, apart = topology.config, [name for name, it in topology.places.items() if it.has_own_plugins()]
    pull_stages(topology, [stage_id for stage_id in topology.loaded if config.lane_of(stage_id) not in apart])
    for name in apart:
        order = order_for("pull", config, topology.root, topology.loaded_on(name))
        try:
            _ask(topology.places[name], order)
        except LoadError as error:
            raise LoadError(f"lane '{name}': {error}") from error


def interpreter_of(config: MultiStageConfig, lane: str) -> str:
    """Links in its path are not followed: that would lead out of a virtual environment."""
    python = config.lanes[lane].python
    if python is None or not os.path.dirname(python):  # noqa: PTH120 - a Path would drop "./"
        return python or sys.executable
    folder = folder_of(config._origins, f"lanes.{lane}.python", python, config.folder)
    return str((folder / os.path.expanduser(python)).absolute())


def _key_of(config: MultiStageConfig, name: str) -> str:
    lane = config.lanes[name]
    return f"lanes.{name}.{next(iter(lane.tables), 'python' if lane.python else 'process')}"


def _place_of(config: MultiStageConfig, name: str) -> tuple[Place | None, list[Problem]]:
    lane, where = config.lanes[name], _key_of(config, name)
    if not lane.tables:
        return ChildProcess(lane.python and interpreter_of(config, name)), []
    ((key, table),), plugins = lane.tables.items(), installed_plugins()
    claims = [plugin for plugin in plugins if key in plugin.places]
    if len(claims) > 1:
        return None, [
            (where, f"it is claimed by {' and '.join(it.distribution for it in claims)}; uninstall one")
        ]
    if not claims:
        legal = [*LANE_KEYS, *(other for plugin in plugins for other in plugin.places)]
        unknown = f"unknown key, which no installed plugin brings; {choices(key, legal)}"
        return None, [(where, "; ".join([unknown, *broken_plugins(plugins)]))]
    place, problems = structure(to_raw(table), claims[0].places[key], where)
    if place is not None and not 1 <= place.replica_count() <= _MAX_REPLICAS:
        return None, [(where, f"a lane has from 1 to {_MAX_REPLICAS} replicas, not {place.replica_count()}")]
    return place, problems


def _ask(place: Place, order: Order) -> Any:
    with contextlib.closing(Contact.open(place, *order.config.lanes)) as contact:
        return contact.ask(order)


def _resolve_there(place: Place, order: Order, registry: StageRegistry) -> dict[str, Resolved]:
    config = order.config
    # Those that we have may be for other lanes, unless they bring one of this lane's runners.
    needed = [plugin_of(registry, stage.runner) for stage in config.stages.values()]
    needed = list(dict.fromkeys([*filter(None, needed), *not_installed(registry, config.requires)]))
    python, absent, stages = _ask(
        place, attrs.evolve(order, config=attrs.evolve(config, requires=tuple(needed)))
    )
    resolved = {}
    for stage_id, (declaration, origin, problems) in stages.items():
        name = config.stages[stage_id].runner
        if declaration is not None:
            resolved[stage_id] = declaration.resolved(name, origin, problems)
            continue
        ((key, text),) = problems
        if ":" not in name:
            text += f"; install its plugin there with: {how_to_install(python, absent or ['PLUGIN'])}"
        resolved[stage_id] = Resolved(None, "", None, [(key, f"in {python}: {text}")])
    return resolved


def _added(registry: StageRegistry, name: str) -> Runner | None:
    return registry[name] if name in registry and not plugin_of(registry, name) else None


def _where_is(runner: Runner) -> str:
    """As a topology would name it, by a module that has it as a global. Empty if there is none."""
    modules = {name: vars(it) for name, it in list(sys.modules.items()) if type(it) is ModuleType}
    # Its own module first, and the script last: running that again costs the most.
    for module in sorted(modules, key=lambda name: (name != runner.__module__, name == "__main__")):
        for name in (name for name, value in list(modules[module].items()) if value is runner):
            spec, file = modules[module].get("__spec__"), modules[module].get("__file__") or ""
            if (module != "__main__" and not module.startswith(FILE_PREFIX)) or (spec and spec.parent):
                return f"{spec.name if module == '__main__' and spec else module}:{name}"
            if file.endswith(".py"):
                return f"{os.path.realpath(file)}:{name}"
    return ""


def _cannot_be_found(stage_id: str, lane: str) -> Problem:
    return (
        f"stages.{stage_id}.runner",
        f"the process of lane '{lane}' could not find this runner, since no module or .py file has it as a "
        "global; define it at the top level of one",
    )


def _replica_problems(checked: CheckedTopology) -> Iterator[Problem]:
    for wire in checked.graph.wires:
        place = checked.places.get(lane := checked.config.lane_of(wire.consumer))
        for source in wire.sources if place is not None and place.replica_count() > 1 else ():
            runner = checked.runners.get(producer_of(source))
            if runner is not None and runner.ports[port_of(source)].transport == "device_tensor":
                crossing = f"cannot cross between the replicas of lane '{lane}'"
                yield wire.key, f"{source} is a device_tensor port, which {crossing}"
