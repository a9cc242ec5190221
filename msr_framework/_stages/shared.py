"""Things that stages and runtimes make once and share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

T = TypeVar("T")


class SharedResources:
    """The caller's store of weights and the like. What it holds lives as long as it does."""

    def __init__(self) -> None:
        self._things: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.RLock] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """The thing under `key`, made on first use. If `make` raises, the next call tries again."""
        # A lock for each key, so that `make` may get other things and a slow one holds up no other.
        with self._locks.setdefault(key, threading.RLock()):
            if key not in self._things:
                self._things[key] = make()
            return cast(T, self._things[key])
