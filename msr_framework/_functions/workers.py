"""The threads on which a stage's function runs, beside its lane."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from .._seats.devices import Placement
from .._seats.threads import StageThread

T = TypeVar("T")
_log = logging.getLogger(__name__)

#: How long closing waits for calls that have been told to end. A stuck one is then left behind.
GRACE_SECONDS = 0.5


class Workers:
    """Up to `limit` threads, started as they are needed.

    They are daemons, unlike those of the standard library's pool, which the interpreter's exit waits for.
    """

    def __init__(self, stage_id: str, limit: int, placement: Placement) -> None:
        self._stage_id, self._limit, self._placement = stage_id, limit, placement
        self._threads: list[threading.Thread] = []
        self._waiting: deque[Callable[[], object]] = deque()
        #: Work that waits or runs.
        self._open = 0
        self._last: Callable[[], object] | None = None
        lock = threading.Lock()
        self._has_work, self._is_idle = threading.Condition(lock), threading.Condition(lock)

    def start(self, work: Callable[[], object]) -> None:
        """`work` must not raise."""
        with self._has_work:
            if self._open >= len(self._threads) < self._limit:
                thread = StageThread(self._serve, f"msr-stage-{self._stage_id}")
                thread.start()
                self._threads.append(thread)
            self._open += 1
            self._waiting.append(work)
            self._has_work.notify()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        result: Future[T] = Future()

        def work() -> None:
            try:
                if result.set_running_or_notify_cancel():
                    result.set_result(function())
            except BaseException as error:
                result.set_exception(error)

        self.start(work)
        return result

    def wait_until_idle(self, timeout: float | None) -> bool:
        with self._is_idle:
            return self._is_idle.wait_for(lambda: not self._open, timeout)

    def close(self, last: Callable[[], Any] = lambda: None) -> None:
        """End the threads. The first of them runs `last` when all the work is done, however late that is."""
        with self._has_work:
            self._last = last
            self._has_work.notify_all()
        if not self.wait_until_idle(GRACE_SECONDS):
            warn_of_a_stuck_call(self._stage_id)
        elif self._threads:
            self._threads[0].join()

    def _serve(self) -> None:
        with self._placement.entered():
            while self._do_next():
                pass
            if threading.current_thread() is self._threads[0] and self._last is not None:
                for thread in self._threads[1:]:
                    thread.join()
                last, self._last = self._last, None
                last()

    def _do_next(self) -> bool:
        with self._has_work:
            self._has_work.wait_for(lambda: self._waiting or self._last)
            if not self._waiting:
                return False
            work = self._waiting.popleft()
        work()
        del work
        with self._is_idle:
            self._open -= 1
            if not self._open:
                self._is_idle.notify_all()
        return True


def warn_of_a_stuck_call(stage_id: str) -> None:
    _log.warning("a call of stage '%s' has not returned; closing without it", stage_id)
