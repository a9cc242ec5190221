"""Downloading all that a topology's stages will fetch. Only a runner knows which files those are."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from .._artifact import HUB_ARTIFACT
from .._downloads.artifacts import artifacts_of, check_artifacts, fetch
from .._errors import LoadError
from .._seats.devices import Placement, resolve_device
from .._stages.shared import SharedResources
from .._topology.wiring import CheckedTopology
from .stages import failure_of, stage_context

_log = logging.getLogger(__name__)


def pull_stages(topology: CheckedTopology, stage_ids: Iterable[str]) -> None:
    check_artifacts(topology)
    for stage_id in stage_ids:
        named = list(artifacts_of(topology, stage_id).values())
        on_the_hub = [artifact for artifact in named if HUB_ARTIFACT.fullmatch(artifact)]
        if on_the_hub:
            _log.info("pulling %s (%s)", stage_id, ", ".join(on_the_hub))
        # A stage that names no artifact at all may still fetch one that its code names.
        if on_the_hub or not named:
            _pull_stage(topology, stage_id, on_the_hub)


def _pull_stage(topology: CheckedTopology, stage_id: str, on_the_hub: list[str]) -> None:
    runner, own = topology.runners[stage_id], topology.config.stages[stage_id].artifact
    fetched: set[str | None] = set()
    places: set[Path] = set()

    def fetch_newest(globs: Sequence[str], artifact: str | None) -> Path:
        fetched.add(artifact or own)
        places.add(path := fetch(topology, stage_id, globs, artifact, refresh=True))
        return path

    placement = _placement(topology, stage_id)
    # With resources of its own, each stage's weights are freed before the next one's are read.
    context = stage_context(topology, stage_id, placement, SharedResources(), fetch_newest, refresh=True)
    try:
        if runner.on_pull is not None:
            runner.on_pull(context)
            return
        with placement.entered():
            stage = runner.build(context)
            try:
                stage.preallocate()
            finally:
                stage.close()
        # Such a stage fetches when a request comes, so which of the files it needs cannot be known.
        for artifact in on_the_hub:
            if artifact not in fetched:
                fetch_newest((), artifact)
    except (Exception, SystemExit) as error:
        _log.debug("stage '%s' failed to pull", stage_id, exc_info=True)
        cause = failure_of(error, places)
        if fetched or on_the_hub:
            raise LoadError(f"stage '{stage_id}' ({topology.origins[stage_id]}): {cause}") from error
        _log.warning("warning: stage '%s' names no files, and does not load here: %s", stage_id, cause)


def _placement(topology: CheckedTopology, stage_id: str) -> Placement:
    """Its lane's, but the CPU for a device that this computer lacks."""
    import torch

    name = topology.config.lane_of(stage_id)
    lane = topology.config.lanes[name]
    try:
        device = resolve_device(name, lane.device)
    except LoadError:
        device = torch.device("cpu")
    return Placement(device, lane.threads or torch.get_num_threads())
