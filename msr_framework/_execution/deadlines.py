"""Timeouts: one sleeping thread for all requests."""

from __future__ import annotations

import threading
from time import monotonic

from .._seats.request_state import RequestState
from .heap import Heap


class Deadlines:
    def __init__(self) -> None:
        self._due: Heap[tuple[RequestState, float]] = Heap()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closed = False

    def add(self, request: RequestState, timeout: float) -> None:
        with self._changed:
            deadline = monotonic() + timeout
            if not self._due.items or deadline < self._due.lowest_rank():
                self._changed.notify()
            self._due.push(deadline, request.id, (request, timeout))
            if self._thread is None:
                self._thread = threading.Thread(target=self._watch, name="msr-timeouts", daemon=True)
                self._thread.start()

    def remove(self, request: RequestState) -> None:
        if request.id in self._due.items:
            with self._changed:
                self._due.remove(request.id)

    def close(self, patience: float) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(patience)

    def _watch(self) -> None:
        while self._expire_next():
            pass

    def _expire_next(self) -> bool:
        with self._changed:
            while not self._closed:
                left = self._due.lowest_rank() - monotonic() if self._due.items else threading.TIMEOUT_MAX
                if left <= 0:
                    break
                self._changed.wait(min(left, threading.TIMEOUT_MAX))
            if self._closed:
                return False
            request, timeout = self._due.pop()
        if not request.ending:
            request.fail(f"the request timed out after {timeout:g} s")
        return True
