"""A lane: the loop that gives its stages turns, and the thread that runs it."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from time import perf_counter
from typing import Protocol, TypeVar

from .._seats.devices import Placement
from .._seats.threads import StageThread
from .live import LiveRequests

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Scheduled(Protocol):
    """What a lane needs of a stage's scheduler."""

    def has_work(self) -> bool: ...

    def rests_until(self) -> float:
        """Before that time, by `perf_counter`, other stages go first. It is 0 if it does not rest."""

    def turn(self) -> None: ...

    def close(self) -> None: ...


class Lane:
    """Without `start_thread`, a lane works on whichever thread calls `call` or `work_until`."""

    def __init__(self, name: str, placement: Placement, live: LiveRequests) -> None:
        self.name = name
        self.placement = placement
        #: Functions to call between steps. Its `put` is safe even inside a signal handler.
        self.inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.thread: threading.Thread | None = None
        self.live = live
        live.lanes.append(self.inbox.put)
        self._schedulers: list[Scheduled] = []
        #: Without a thread, this keeps another caller's `close` out of a running cohort.
        self._in_use = threading.Lock()
        self._user: threading.Thread | None = None

    def add(self, scheduler: Scheduled) -> None:
        self._schedulers.append(scheduler)

    def start_thread(self) -> None:
        self.thread = StageThread(self._serve, f"msr-lane-{self.name}")
        self.thread.start()

    def call(self, function: Callable[[], T]) -> T:
        """Run a function between steps, on this lane's thread and stream."""
        if self.thread is None:
            return self._call_here(function)
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(function())
            except BaseException as error:
                result.set_exception(error)

        self.inbox.put(run)
        return result.result()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep its thread from reading what is posted meanwhile, and from stepping."""
        is_held, may_go = threading.Event(), threading.Event()

        def hold() -> None:
            is_held.set()
            may_go.wait()

        try:
            self.inbox.put(hold)
            is_held.wait()
            yield
        finally:
            may_go.set()

    def _call_here(self, function: Callable[[], T]) -> T:
        with self._in_use, self.placement.entered():
            try:
                self._user = threading.current_thread()
                return function()
            finally:
                self._user = None
                if self.live.all_over():
                    self._close_stages()

    def is_current(self) -> bool:
        return threading.current_thread() in (self.thread, self._user)

    def work_until(self, done: Callable[[], bool]) -> None:
        while not done():
            try:
                self._round(done)
            except Exception as error:
                # Stages' exceptions stop at their scheduler, so this is the runtime's or the device's.
                _log.exception("lane '%s' died", self.name)
                self.die(f"{type(error).__name__}; the log has its message")

    def _round(self, done: Callable[[], bool]) -> None:
        idle = True
        for scheduler in self._schedulers:
            self.read_inbox()
            if scheduler.has_work():
                idle = False
                if not ((until := scheduler.rests_until()) and self._gives_way(until)):
                    scheduler.turn()
        if idle and not done() and not any(scheduler.has_work() for scheduler in self._schedulers):
            self.inbox.get()()

    def _gives_way(self, until: float) -> bool:
        """Or a short answer would wait for a window of a long recording between every two tokens."""
        return until > perf_counter() and any(
            other.has_work() and other.rests_until() < until for other in self._schedulers
        )

    def read_inbox(self) -> None:
        # Only what is there now: a flood of submits must not keep seats from stepping.
        for _ in range(self.inbox.qsize()):
            self.inbox.get()()

    def die(self, cause: str) -> None:
        """The loop goes on, but only to finish the seats of the requests that this fails."""
        self.live.break_down(f"lane '{self.name}' died: {cause}")

    def join(self, timeout: float) -> bool:
        """Once the executor has closed: whether the lane has ended, with its stages closed, in time."""
        if self.thread is not None:
            self.thread.join(timeout)
            return not self.thread.is_alive()
        if not self._in_use.acquire(timeout=timeout):
            return False
        self._in_use.release()
        self.call(self._close_stages)
        return True

    def _close_stages(self) -> None:
        while self._schedulers:
            self._schedulers.pop().close()

    def _serve(self) -> None:
        with self.placement.entered():
            self.work_until(self.live.all_over)
            # A `call` that raced with the close would wait for ever.
            self.read_inbox()
            self._close_stages()
