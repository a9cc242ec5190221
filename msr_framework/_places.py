"""What a plugin implements to run a lane somewhere else: starting a far side, and a link to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import attrs


class LinkLost(Exception):
    """The other end of a `Link` is gone. The message says why, like "its node died"."""


class Link(Protocol):
    """One end of a private channel, which delivers messages whole and in order."""

    def send(self, head: bytes, buffers: Sequence[memoryview]) -> None:
        """One thread calls it at a time. It may block, keep the buffers, or raise `LinkLost`."""

    def receive(self) -> tuple[bytes, Sequence[memoryview]]:
        """Wait for the next message, or raise `LinkLost`. Its buffers stay valid while they are held."""

    def close(self) -> None:
        """End the far side at once, and any wait at this end. Any thread may call it, any number of times."""


class Place:
    """Where a lane runs. A plugin's subclass is an attrs class, which is filled from the lane's table."""

    __slots__ = ()

    def start(self, lane: str) -> Link:
        """Start a far side that calls `msr.serve_lane`, and give the near end. It may raise `LoadError`."""
        raise NotImplementedError

    def replica_count(self) -> int:
        """How many far sides share the lane's runs."""
        return 1

    def has_own_plugins(self) -> bool:
        """Whether a far side must be started to learn what its runners declare."""
        return False


@attrs.frozen(kw_only=True)
class LaneStatus:
    """A lane that runs somewhere else, at one moment."""

    #: How many far sides it should have, and how many of them take runs.
    replicas: int
    up: int
    #: How often one has been started again.
    restarts: int
    #: Why one is down. Empty while all are up.
    error: str
