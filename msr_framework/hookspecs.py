"""Every hook: four that a plugin's module implements, and `IStage`, whose methods are a stage's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from os import PathLike

import pluggy

from ._places import Place
from ._stages.interface import IStage
from ._stages.runner import Runner

__all__ = ["IStage", "hookimpl", "msr_commands", "msr_places", "msr_runners", "msr_topologies"]

_hookspec = pluggy.HookspecMarker("msr")
hookimpl = pluggy.HookimplMarker("msr")


@_hookspec
def msr_runners() -> Iterable[Runner]:
    """The runners that this plugin brings."""
    raise NotImplementedError


@_hookspec
def msr_topologies() -> Mapping[str, str | PathLike[str]]:
    """The topologies that this plugin ships: name to file."""
    raise NotImplementedError


@_hookspec
def msr_places() -> Mapping[str, type[Place]]:
    """Where else a lane may run: a key for `lanes.NAME`, to the attrs class that its table fills."""
    raise NotImplementedError


@_hookspec
def msr_commands() -> Mapping[str, Callable[[list[str]], int | None]]:
    """Verbs for the `msr` command: each a function from its argument list to the exit status.

    The first line of the function's docstring is its line in `msr --help`.
    """
    raise NotImplementedError
