"""The limits that time alone can reach: an idle line, and an application that has stopped reading."""

import threading
import time
from collections.abc import Callable

from msr_live._events import Closed
from msr_live._outbox import MAX_BYTES
from msr_live._state import State

_PERIOD_SECONDS = 0.25


class Watch:
    def __init__(self, state: State, close: Callable[[Closed], None]) -> None:
        self._state, self._close = state, close
        self._active = time.monotonic()
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="msr-live watch", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def note_activity(self) -> None:
        """For what gives no event: speech that goes on, and sound that is being played."""
        self._active = time.monotonic()

    def check_unread(self) -> None:
        if self._state.outbox.bytes > MAX_BYTES:
            self._close(Closed("not_read", f"{MAX_BYTES >> 20} MB of events were left unread"))

    def _check_time(self) -> None:
        outbox, settings = self._state.outbox, self._state.settings
        stalled = outbox.stalled_seconds
        if stalled is not None and stalled >= settings.unread_seconds:
            self._close(Closed("not_read", f"no event was read for {settings.unread_seconds:g} s"))
        elif (
            settings.idle_seconds is not None
            and time.monotonic() - max(self._active, outbox.last_put) >= settings.idle_seconds
        ):
            self._close(Closed("idle", f"nothing was said for {settings.idle_seconds:g} s"))

    def _run(self) -> None:
        while not self._stopped.wait(_PERIOD_SECONDS):
            with self._state.lock:
                self._check_time()
