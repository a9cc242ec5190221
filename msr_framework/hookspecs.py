"""Every hook: three that a plugin's module implements, and the methods of a stage."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from ._execution.context import StageContext
    from ._execution.seat import Seat
    from ._runner import FinishReason, Runner, Step

__all__ = ["IStage", "hookimpl", "msr_commands", "msr_runners", "msr_topologies"]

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
def msr_commands() -> Mapping[str, Callable[[list[str]], int | None]]:
    """Verbs for the `msr` command: each a function from its argument list to the exit status.

    The first line of the function's docstring is its line in `msr --help`.
    """
    raise NotImplementedError


class IStage:
    """One stage of a topology. Define `step` or `step_cohort`; the rest is optional.

    Every call but `admit` arrives one at a time, on the stage's lane, inside that lane's CUDA stream and in
    inference mode. An exception from a call about one seat fails that request alone.
    """

    def __init__(self, ctx: StageContext) -> None:
        self.ctx = ctx

    @_hookspec
    def preallocate(self) -> None:
        """At load, right after `build`: claim caches, graphs and all other device memory."""

    @_hookspec
    def admit(self, seat: Seat) -> object:
        """At submit, on the caller's thread: raise, or return `seat.fail(...)`, to refuse the request.

        Use no device and claim nothing. Inputs from upstream are present but empty, reading consumes
        nothing, and `seat.state` is not kept.
        """

    @_hookspec
    def prepare(self, seat: Seat) -> object:
        """Once, when the seat has a slot, its whole inputs are complete and a streaming one has begun."""

    @_hookspec
    def step(self, seat: Seat) -> Step:
        """Do a short piece of work: cancellation and newcomers wait for it."""
        raise NotImplementedError

    @_hookspec
    def step_cohort(self, seats: list[Seat]) -> Sequence[Step]:
        """Instead of `step`, where defined: step all ready seats at once and answer for each, in order."""
        raise NotImplementedError

    @_hookspec
    def finish(self, seat: Seat, reason: FinishReason) -> object:
        """Exactly once for every started request, prepared or not: free its state. May still emit."""

    @_hookspec
    def diagnostics(self, seat: Seat) -> Mapping[str, Any] | None:
        """Right after `finish`: a JSON-ready report for `Response.stage_diagnostics`."""
        return None

    @_hookspec
    def reset(self) -> None:
        """At `MultiStageRuntime.take()`. An `Engine` never calls it."""

    @_hookspec
    def close(self) -> None:
        """When the runtime closes, or when loading fails after this stage was built."""
