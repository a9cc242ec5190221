"""An input or a terminal whose source is not known until conditions have been tested."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

from .._outcomes import FinishReason
from .._seats.receivers import UNLIMITED, Receiver


class Candidate:
    """Stands between one source and the receiver: it holds chunks back, then passes them on or drops them."""

    __slots__ = ("_chosen", "_ended", "_held", "_lock", "_receiver")

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._chosen: bool | None = None
        self._held: list[Any] = []
        self._ended: FinishReason | None = None
        # The source's lane puts while another thread decides.
        self._lock = threading.RLock()

    def put(self, chunk: Any) -> None:
        with self._lock:
            if self._chosen:
                self._receiver.put(chunk)
            elif self._chosen is None:
                self._held.append(chunk)

    def close(self, reason: FinishReason) -> None:
        with self._lock:
            self._ended = reason
            if self._chosen:
                self._receiver.close(reason)

    def listens(self) -> bool:
        return self._chosen is not False and self._receiver.listens()

    def room(self) -> int:
        # The choice may hang on this very source's end, so it must not pause before the choice is made.
        return self._receiver.room() if self._chosen else UNLIMITED

    def decide(self, chosen: bool) -> None:
        with self._lock:
            held, self._held, self._chosen = self._held, [], chosen
            for chunk in held:
                self.put(chunk)
            if self._ended is not None:
                self.close(self._ended)


class Choice:
    """The first source that is not skipped wins."""

    def __init__(self, receiver: Receiver, on_missing: Callable[[], None]) -> None:
        self.made = False
        #: Whether every source was skipped.
        self.missing = False
        self._receiver, self._on_missing = receiver, on_missing
        self._candidates: list[tuple[str, Candidate]] = []

    def add(self, producer: str) -> Candidate:
        self._candidates.append((producer, candidate := Candidate(self._receiver)))
        return candidate

    def update(self, runs: Mapping[str, bool]) -> None:
        """`runs` has the producers that are decided."""
        if self.made:
            return
        winner = None
        for producer, candidate in self._candidates:
            if producer not in runs:
                return
            if runs[producer]:
                winner = candidate
                break
        self.made, self.missing = True, winner is None
        for _, candidate in self._candidates:
            candidate.decide(candidate is winner)
        if self.missing:
            self._on_missing()
