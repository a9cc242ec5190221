"""Telling a stage, in the middle of a step, that its request has ended."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .job import Job

_log = logging.getLogger(__name__)


class Abandon:
    """`requested` turns true when the request is cancelled or fails."""

    __slots__ = ("_job", "_wakes")

    def __init__(self, job: Job) -> None:
        self._job = job
        self._wakes: list[Callable[[], object]] = []

    @property
    def requested(self) -> bool:
        return self._job.ending

    def on_request(self, wake: Callable[[], object]) -> None:
        """Call `wake` once, on some thread, if the request ends before this seat's `finish`."""
        self._wakes.append(wake)
        if self.requested:
            self._run_wakes()

    def _run_wakes(self) -> None:
        # Popping needs no lock for each to run once, whichever threads race here.
        while True:
            try:
                wake = self._wakes.pop(0)
            except IndexError:
                return
            try:
                wake()
            except Exception:
                _log.exception("an abandon.on_request callback raised")
