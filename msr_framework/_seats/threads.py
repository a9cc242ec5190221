"""The threads that run stages' code, and how those that are stuck end with the interpreter."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable
from time import monotonic

_GRACE_SECONDS = 0.5


class StageThread(threading.Thread):
    """A daemon, so that a stage which never returns cannot keep the interpreter from exiting."""

    def __init__(self, target: Callable[[], object], name: str) -> None:
        super().__init__(target=target, name=name, daemon=True)


# Registered on import, so it runs after every engine has been closed.
@atexit.register
def _end_stuck_threads() -> None:
    """Python kills a daemon that is still at work, and doing that inside torch aborts the process."""
    stuck = [thread for thread in threading.enumerate() if isinstance(thread, StageThread)]
    for thread in stuck:
        import ctypes

        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
        )
    deadline = monotonic() + _GRACE_SECONDS
    for thread in stuck:
        thread.join(max(0.0, deadline - monotonic()))
