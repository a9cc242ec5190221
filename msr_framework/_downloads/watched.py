"""Calls that wait for the network with no limit of their own, and that are given up when they stall."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import TypeVar

T = TypeVar("T")

_THREADS = 8
_LOOK_SECONDS = 0.2


class Stalled(Exception):
    """Its message is the time that was waited."""


def run_watched(
    calls: Sequence[Callable[[], T]], patience: float, progress: Callable[[], object] = lambda: None
) -> list[T]:
    """Their results, as they end. `Stalled` if for `patience` seconds none ends and `progress` is the same.

    A call that is given up cannot be stopped. Its thread is a daemon, which does not delay the exit.
    """
    waiting = deque(calls)
    outcomes: queue.SimpleQueue[tuple[T] | Exception] = queue.SimpleQueue()

    def work() -> None:
        while True:
            try:
                call = waiting.popleft()
            except IndexError:
                return
            try:
                outcomes.put((call(),))
            except Exception as error:
                outcomes.put(error)

    threads = [threading.Thread(target=work, name="msr-download", daemon=True) for _ in calls[:_THREADS]]
    results: list[T] = []
    seen, since = None, monotonic()
    try:
        for thread in threads:
            thread.start()
        while len(results) < len(calls):
            try:
                outcome = outcomes.get(timeout=_LOOK_SECONDS)
            except queue.Empty:
                pass
            else:
                if isinstance(outcome, Exception):
                    raise outcome
                results += outcome
            if (state := (len(results), progress())) != seen:
                seen, since = state, monotonic()
            elif monotonic() - since > patience:
                raise Stalled(f"{patience:g} s")
    finally:
        waiting.clear()
    for thread in threads:
        thread.join()
    return results
