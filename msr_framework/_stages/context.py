"""What a stage is given when it is built."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from .._reports import Limits
from .._seats.devices import Placement
from .._seats.seat import Seat
from .._seats.stopwatch import StageUse
from .callee import calling
from .shared import SharedResources

if TYPE_CHECKING:
    import torch


@attrs.frozen(kw_only=True)
class StageContext:
    """A stage's place in its topology."""

    stage_id: str
    #: An instance of the runner's config class, or None if it has none.
    config: Any
    device: torch.device
    #: The lane's budget of CPU threads. torch already keeps to it; pass it to any other library.
    threads: int
    #: The number of slots: 1 unless the runner batches.
    max_batch: int
    shared: SharedResources
    _placement: Placement
    _use: StageUse
    _fetch: Callable[[Sequence[str], str | None], Path]
    _list_files: Callable[[str | None], list[str]]
    _folder_of: Callable[[str], Path]
    _stated: list[Limits] = attrs.field(factory=list, init=False)

    def fetch(self, *globs: str, artifact: str | None = None) -> Path:
        """The local path of the stage's artifact, or of an `Artifact` from its config.

        From a folder on the hub, only files that match a glob are downloaded. With a single file come those
        that have its name and the ending of a `*.ending` glob, and those beside it that match a `./name`.
        """
        return self._fetch(globs, artifact)

    def list_files(self, artifact: str | None = None) -> list[str]:
        """The names of the files at the top of the folder that `fetch` would give. None is downloaded.

        An artifact that is itself a file has none.
        """
        return self._list_files(artifact)

    def folder_of(self, key: str) -> Path:
        """Where relative paths in the value of a dotted config key start: beside the file that wrote it."""
        return self._folder_of(key)

    def when_confirmed(self, seat: Seat | None = None) -> Future[None]:
        """Done once the request is no guess; it raises `RequestFailed` if the run or request ends first.

        A pure stage waits for it before any work that has an effect. A function gives no `seat`.
        """
        if seat is not None:
            return seat._run.request.when_confirmed(seat._run.fate)
        if (caller := calling.get()) is None:
            raise RuntimeError("when_confirmed needs a seat, except in the call of a function")
        return caller.run.request.when_confirmed(caller.run.fate)

    def state_limits(self, limits: Limits) -> None:
        """Tell the engine's users what the stage can hold. Call it at load, and again if that changes."""
        if not isinstance(limits, Limits):
            raise TypeError(f"state_limits takes an msr.Limits, not {type(limits).__name__}")
        self._stated[:] = [limits]
