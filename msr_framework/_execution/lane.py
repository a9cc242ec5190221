"""A lane: the loop that gives its stations turns, and the thread that runs it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from .._errors import describe
from .devices import Placement
from .seat import Seat

if TYPE_CHECKING:
    from .executor import Executor
    from .station import Station
    from .trace import Trace

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Lane:
    """Without `start_thread`, a lane works on whichever thread calls `call` or `work_until`."""

    def __init__(self, name: str, placement: Placement, executor: Executor) -> None:
        self.name = name
        self.placement = placement
        self.on_cuda = placement.stream is not None
        self.executor = executor
        self.stations: list[Station] = []
        #: Seats to review and functions to call. Its `put` is safe even inside a signal handler.
        self.inbox: SimpleQueue[Seat | Callable[[], object]] = SimpleQueue()
        self.thread: threading.Thread | None = None
        self.trace: Trace | None = None
        #: Without a thread, this keeps another caller's `close` out of a running cohort.
        self._borrowed = threading.Lock()
        self._borrower: threading.Thread | None = None

    def start_thread(self) -> None:
        # A daemon, so that a stage which never returns cannot keep the interpreter from exiting.
        self.thread = threading.Thread(target=self._serve, name=f"msr-lane-{self.name}", daemon=True)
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

    def _call_here(self, function: Callable[[], T]) -> T:
        with self._borrowed, self.placement.entered():
            try:
                self._borrower = threading.current_thread()
                return function()
            finally:
                self._borrower = None
                if self.executor.closed and not self.executor.live:
                    self._close_stages()

    def is_current(self) -> bool:
        return threading.current_thread() in (self.thread, self._borrower)

    def work_until(self, done: Callable[[], bool]) -> None:
        while not done():
            try:
                self._round(done)
            except Exception as error:
                # Stages' exceptions stop at their station, so this is the runtime's or the device's.
                _log.exception("lane '%s' died", self.name)
                self.die(describe(error))

    def _round(self, done: Callable[[], bool]) -> None:
        idle = True
        for station in self.stations:
            self.read_inbox()
            if station.has_work():
                idle = False
                station.turn()
        if idle and not done() and not any(station.has_work() for station in self.stations):
            self._handle(self.inbox.get())

    def read_inbox(self) -> None:
        # Only what is there now: a flood of submits must not keep seats from stepping.
        for _ in range(self.inbox.qsize()):
            self._handle(self.inbox.get())

    def _handle(self, item: Any) -> None:
        if type(item) is Seat:
            item._station.review(item)
        else:
            item()

    def die(self, cause: str) -> None:
        """The loop goes on, but only to finish the seats of the requests that this fails."""
        self.executor.collapse(f"lane '{self.name}' died: {cause}")

    def join(self, timeout: float) -> bool:
        """Once the executor has closed: whether the lane has ended, with its stages closed, in time."""
        if self.thread is not None:
            self.thread.join(timeout)
            return not self.thread.is_alive()
        if not self._borrowed.acquire(timeout=timeout):
            return False
        self._borrowed.release()
        self.call(self._close_stages)
        return True

    def _close_stages(self) -> None:
        while self.stations:
            station = self.stations.pop()
            try:
                station.stage.close()
            except Exception:
                _log.exception("stage '%s' failed in close", station.id)
            # A handle that the application keeps must not keep the weights.
            del station.stage

    def _serve(self) -> None:
        executor = self.executor
        with self.placement.entered():
            self.work_until(lambda: executor.closed and not executor.live)
            # A `call` that raced with the close would wait for ever.
            self.read_inbox()
            self._close_stages()
