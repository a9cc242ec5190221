"""The methods of a stage, as hook specs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pluggy

from .._outcomes import FinishReason, Step
from .._seats.seat import Seat
from .context import StageContext

_hookspec = pluggy.HookspecMarker("msr")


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
