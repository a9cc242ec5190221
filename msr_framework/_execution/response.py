"""What became of a request."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from .._outcomes import FinishReason
from .._reports import Usage


@attrs.frozen(kw_only=True)
class Timings:
    """Seconds. The first three count from the request's start: `submit`, or `run` for a static cohort."""

    #: Until its first slot.
    queued: float
    #: Terminal to its first chunk. A terminal that gave none is absent.
    first_chunk: Mapping[str, float]
    total: float
    #: Stage to the time spent in calls for this request. A batched step counts in full for each of its seats.
    busy: Mapping[str, float]


@attrs.frozen(kw_only=True)
class Response:
    """The outcome of one request."""

    request_id: int
    #: No stage failed. A cancelled request is ok.
    ok: bool
    #: Empty when ok.
    error: str
    #: The stage that `error` blames, if any: a timeout or a lost lane blames none.
    failed_stage: str | None
    #: Whether `error` is a stage's refusal of its input, which came too late for `submit` to raise it.
    refused: bool
    #: That refusal's `Refused.code`.
    code: str | None
    #: The stages of the route that were skipped, in the route's order.
    skipped: tuple[str, ...]
    terminal_reasons: Mapping[str, FinishReason]
    stage_diagnostics: Mapping[str, Mapping[str, Any]]
    #: Of every stage that counts tokens.
    usage: Mapping[str, Usage]
    #: Terminal to the stages whose output led to it, nearest first. A stage that only decided is not one.
    writers: Mapping[str, tuple[str, ...]]
    timings: Timings

    def usage_of(self, terminal: str) -> Usage | None:
        """That of the stage that wrote a terminal's output: the nearest that counts tokens, if any does."""
        return next((self.usage[s] for s in self.writers.get(terminal, ()) if s in self.usage), None)
