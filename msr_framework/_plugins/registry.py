"""The runners that a topology may name."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from .._errors import choices
from .._stages.runner import Runner
from .code import RunnerNotFound, load_runner
from .discovery import Plugin, installed_plugins


class StageRegistry:
    """Runners by name. Iterating gives the usable ones."""

    def __init__(self, runners: Iterable[Runner] = ()) -> None:
        #: Name to every runner that claims it, each with its distribution, if it has one.
        self._claims: dict[str, list[tuple[Runner, str]]] = {}
        self._plugins: list[Plugin] = []
        for runner in runners:
            self.add(runner)

    @classmethod
    def discover(cls) -> StageRegistry:
        """The runners of every installed plugin."""
        registry = cls()
        registry._plugins = installed_plugins()
        for plugin in registry._plugins:
            for runner in plugin.runners:
                registry._claims.setdefault(runner.name, []).append((runner, plugin.distribution))
        return registry

    def add(self, runner: Runner) -> None:
        """Add a runner that is not installed. Its name must be new."""
        if not isinstance(runner, Runner):
            raise TypeError(f"expected an msr.Runner, got {runner!r}")
        if runner.name in self._claims:
            raise ValueError(f"there is already a runner named '{runner.name}'")
        self._claims[runner.name] = [(runner, "")]

    def __iter__(self) -> Iterator[Runner]:
        return (claims[0][0] for claims in self._claims.values() if len(claims) == 1)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and len(self._claims.get(name, ())) == 1

    def __getitem__(self, name: str) -> Runner:
        if name not in self:
            raise KeyError(why_unusable(self, name))
        return self._claims[name][0][0]


def find_runner(registry: StageRegistry, name: str, folder: Path, requires: Iterable[str] = ()) -> Runner:
    """The registry's runner, or the one in a module or in a file from `folder`. Raises `RunnerNotFound`."""
    if name in registry:
        return registry[name]
    if ":" in name and name not in registry._claims:
        return load_runner(name, folder)
    stem, _, rest = name.partition(".")
    if name not in registry._claims and rest and os.path.isfile(folder / f"{stem}.py"):
        function = "NAME" if rest == "py" else rest.removeprefix("py.")
        raise RunnerNotFound(f"unknown runner '{name}'; one in a file is written '{stem}.py:{function}'")
    raise RunnerNotFound(why_unusable(registry, name, requires))


def origin(registry: StageRegistry, name: str) -> str:
    """A runner as an error names it."""
    distribution = plugin_of(registry, name)
    return f"runner '{name}'" + (f" of plugin {distribution}" if distribution else "")


def plugin_of(registry: StageRegistry, name: str) -> str:
    """The distribution that brings a runner, if any does."""
    return registry._claims[name][0][1] if name in registry else ""


def not_installed(registry: StageRegistry, plugins: Iterable[str]) -> list[str]:
    installed = {_canonical(plugin.distribution) for plugin in registry._plugins}
    return [plugin for plugin in plugins if _canonical(plugin) not in installed]


def why_unusable(registry: StageRegistry, name: str, requires: Iterable[str] = ()) -> str:
    if name in registry._claims:
        claimants = " and ".join(distribution for _, distribution in registry._claims[name])
        return f"runner '{name}' is claimed by {claimants}; uninstall one"
    parts = [f"unknown runner '{name}'"]
    if registry._claims:
        parts.append(choices(name, sorted(registry._claims)))
    if absent := not_installed(registry, requires):
        parts.append(f"this topology requires plugins that are not installed: {', '.join(absent)}")
    return "; ".join(parts + broken_plugins(registry._plugins))


def broken_plugins(plugins: Iterable[Plugin]) -> list[str]:
    return [
        f"plugin {plugin.distribution} is broken: {fault}" for plugin in plugins for fault in plugin.faults
    ]


def _canonical(distribution: str) -> str:
    return distribution.lower().replace("_", "-").replace(".", "-")
