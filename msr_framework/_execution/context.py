"""What a stage is given when it is built."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from .._errors import LoadError
from .artifacts import download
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
    _artifact: str | Path | None = None

    def fetch(self, *globs: str) -> Path:
        """The artifact's local path. From the hub, only files that match a glob are downloaded."""
        if self._artifact is None:
            raise LoadError(
                f"it needs an artifact: set stages.{self.stage_id}.artifact to hf:owner/repo or a path"
            )
        return self._artifact if isinstance(self._artifact, Path) else download(self._artifact, globs)
