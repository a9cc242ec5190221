"""Reading the installed plugins, each on its own, so that a broken one breaks no other."""

from __future__ import annotations

import importlib.metadata
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import attrs
import pluggy

from .. import hookspecs
from .._errors import choices, describe
from .._functions.decorator import FunctionRunner
from .._places import Place
from .._stages.runner import Runner

_log = logging.getLogger(__name__)
_HOOKS = ("msr_runners", "msr_topologies", "msr_commands", "msr_places")

Command = Callable[[list[str]], int | None]


@attrs.define
class Plugin:
    distribution: str
    version: str
    runners: list[Runner] = attrs.Factory(list)
    topologies: dict[str, Path] = attrs.Factory(dict)
    commands: dict[str, Command] = attrs.Factory(dict)
    places: dict[str, type[Place]] = attrs.Factory(dict)
    faults: list[str] = attrs.Factory(list)


def installed_plugins() -> list[Plugin]:
    entries = importlib.metadata.entry_points(group="msr")
    return sorted(map(_read, entries), key=lambda plugin: plugin.distribution)


def _read(entry: importlib.metadata.EntryPoint) -> Plugin:
    plugin = Plugin(entry.dist.name, entry.dist.version) if entry.dist else Plugin(entry.name, "")
    manager = pluggy.PluginManager("msr")
    manager.add_hookspecs(hookspecs)
    doing = f"loading {entry.value}"
    try:
        module = entry.load()
        manager.register(module, name=entry.name)
        plugin.faults += _hook_faults(manager, module)
        doing = "msr_runners"
        plugin.runners = [_runner(item) for result in manager.hook.msr_runners() for item in result]
        plugin.runners += _function_stages(entry, module, plugin.runners)
        doing = "msr_topologies"
        plugin.topologies = {k: Path(v) for k, v in _merged(manager.hook.msr_topologies()).items()}
        doing = "msr_commands"
        plugin.commands = {k: _command(v) for k, v in _merged(manager.hook.msr_commands()).items()}
        doing = "msr_places"
        plugin.places = {k: _place(v) for k, v in _merged(manager.hook.msr_places()).items()}
    except (Exception, SystemExit) as error:
        _log.debug("plugin %s failed in %s", plugin.distribution, doing, exc_info=True)
        plugin.faults.append(f"{doing} failed: {describe(error)}")
    return plugin


def _hook_faults(manager: pluggy.PluginManager, module: object) -> list[str]:
    """pluggy passes over both of these in silence."""
    marked = [caller.name for caller in manager.get_hookcallers(module) or ()]
    misspelt = [f"unknown hook '{name}'; {choices(name, _HOOKS)}" for name in marked if name not in _HOOKS]
    unmarked = [
        f"{name} lacks @msr.hookimpl" for name in _HOOKS if name in dir(module) and name not in marked
    ]
    return misspelt + unmarked


def _function_stages(
    entry: importlib.metadata.EntryPoint, module: object, hooked: list[Runner]
) -> list[Runner]:
    """The module's public `@msr.stage`s, but for another package's and those that its hook has given."""
    package = entry.module.partition(".")[0]
    taken = {runner.__wrapped__ for runner in hooked if isinstance(runner, FunctionRunner)}
    found = dict.fromkeys(
        value
        for name, value in (vars(module) if isinstance(module, ModuleType) else {"stage": module}).items()
        if isinstance(value, FunctionRunner) and not name.startswith("_")
    )
    return [
        runner
        if runner.name.startswith(f"{entry.name}.")
        else attrs.evolve(runner, name=f"{entry.name}.{runner.name}")
        for runner in found
        if runner.__module__.partition(".")[0] == package and runner.__wrapped__ not in taken
    ]


def _runner(item: object) -> Runner:
    if not isinstance(item, Runner):
        raise TypeError(f"expected an msr.Runner, got {item!r}")
    return item


def _command(item: Command) -> Command:
    if not callable(item):
        raise TypeError(f"expected a function, got {item!r}")
    return item


def _place(item: object) -> type[Place]:
    if not (isinstance(item, type) and attrs.has(item) and issubclass(item, Place)):
        raise TypeError(f"expected an attrs class that is an msr.Place, got {item!r}")
    return item


def _merged(results: list[Any]) -> dict[str, Any]:
    for result in results:
        if not isinstance(result, Mapping) or not all(isinstance(name, str) for name in result):
            raise TypeError(f"expected a mapping by name, got {result!r}")
    return {name: value for result in results for name, value in result.items()}
