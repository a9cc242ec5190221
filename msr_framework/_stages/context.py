"""What a stage is given when it is built."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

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
    _fetch: Callable[[Sequence[str]], Path]

    def fetch(self, *globs: str) -> Path:
        """The artifact's local path. From the hub, only files that match a glob are downloaded."""
        return self._fetch(globs)
