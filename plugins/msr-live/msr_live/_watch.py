"""The limits that time alone can reach: an idle line, a stale guess, and events that are not read."""

import threading
import time
from collections.abc import Callable

from msr_live._events import Closed
from msr_live._state import State

_PERIOD_SECONDS = 0.25


class Watch:
    def __init__(self, state: State) -> None:
        self._state = state
        self._active = time.monotonic()
        self._stopped = threading.Event()

    def start(self, check: Callable[[], None]) -> None:
        """Only the thread holds `check`, so that a closed talk is freed without a garbage collection."""
        threading.Thread(target=self._run, args=(check,), name="msr-live watch", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def note_activity(self) -> None:
        """For what gives no event: speech that goes on, and sound that is being played."""
        self._active = time.monotonic()

    def why_close(self) -> Closed | None:
        outbox, settings = self._state.outbox, self._state.settings
        stalled, idle = outbox.stalled_seconds, time.monotonic() - max(self._active, outbox.last_used)
        if stalled is not None and stalled >= settings.unread_seconds:
            return Closed("not_read", f"no event was read for {settings.unread_seconds:g} s")
        if settings.idle_seconds is not None and idle >= settings.idle_seconds:
            return Closed("idle", f"nothing was said for {settings.idle_seconds:g} s")
        return outbox.overflow()

    def _run(self, check: Callable[[], None]) -> None:
        while not self._stopped.wait(_PERIOD_SECONDS):
            with self._state.lock:
                check()
