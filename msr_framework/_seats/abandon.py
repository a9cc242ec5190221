"""Telling a stage, in the middle of a step, that its request has ended."""

from __future__ import annotations

import logging
from collections.abc import Callable

from .request_state import RequestState

_log = logging.getLogger(__name__)


class Callbacks:
    """Each runs at most once, whichever threads race to run them."""

    __slots__ = ("_waiting",)

    def __init__(self) -> None:
        self._waiting: list[Callable[[], object]] = []

    def add(self, callback: Callable[[], object]) -> None:
        self._waiting.append(callback)

    def clear(self) -> None:
        self._waiting.clear()

    def run(self) -> None:
        while True:
            try:
                callback = self._waiting.pop(0)
            except IndexError:
                return
            try:
                callback()
            except Exception:
                _log.exception("an abandon.on_request callback raised")


class Abandon:
    """`requested` turns true when the request is cancelled or fails."""

    __slots__ = ("_callbacks", "_request")

    def __init__(self, request: RequestState, callbacks: Callbacks) -> None:
        self._request, self._callbacks = request, callbacks

    @property
    def requested(self) -> bool:
        return self._request.ending

    def on_request(self, wake: Callable[[], object]) -> None:
        """Call `wake` once, on some thread, if the request ends before this seat's `finish`."""
        self._callbacks.add(wake)
        if self.requested:
            self._callbacks.run()
