"""Where a stage's files are: at a local path, or in a download from the Hugging Face hub."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from .._artifact import HUB_ARTIFACT, Artifact
from .._errors import LoadError
from .._topology.settings import artifacts_in, located
from .._topology.wiring import CheckedTopology

#: The library prints nothing; the command turns this on.
show_progress = False


def check_artifacts(topology: CheckedTopology) -> None:
    """So that a wrong path shows before any weights load."""
    absent = []
    for stage_id, stage in topology.config.stages.items():
        where = f"stages.{stage_id}"
        named: dict[str, str] = {} if stage.artifact is None else {f"{where}.artifact": stage.artifact}
        named.update(artifacts_in(topology.settings[stage_id], f"{where}.config"))
        for key, artifact in named.items():
            path = located(topology.config, key, artifact, topology.root)
            if isinstance(path, Path) and not os.path.exists(path):
                hub_name = f"hf:{os.path.relpath(path, topology.root)}"
                is_hub_name = HUB_ARTIFACT.fullmatch(hub_name) and ".." not in hub_name
                hint = f" (a model on the hub is written {hub_name})" if is_hub_name else ""
                name = key.removeprefix(f"{where}.")
                absent.append(f"stage '{stage_id}': its {name} {path} does not exist{hint}")
    if absent:
        raise LoadError("\n".join(absent))


def fetch(topology: CheckedTopology, stage_id: str, globs: Sequence[str], artifact: str | None) -> Path:
    """The files of `artifact`, or else of the stage's own."""
    key, own = f"stages.{stage_id}.artifact", topology.config.stages[stage_id].artifact
    if artifact is not None:
        place = located(topology.config, "", Artifact(artifact), topology.root)
    elif own is not None:
        place = located(topology.config, key, own, topology.root)
    else:
        raise LoadError(f"it needs an artifact: set {key} to hf:owner/repo or a path")
    return place if isinstance(place, Path) else _from_the_hub(place, globs)


def _from_the_hub(artifact: str, globs: Sequence[str]) -> Path:
    name, _, _ = artifact.partition("@")
    inside = "/".join(name.split("/")[2:]).strip("/")
    patterns = [f"{inside}/{pattern}".lstrip("/") for pattern in globs or ["*"]]
    # The name alone does not tell a file from a folder, so it is asked for as both.
    path = _download(artifact, [*patterns, glob.escape(inside)] if inside else patterns) / inside
    if not path.exists():
        raise LoadError(f"{artifact} is no file, and has no file that matches {', '.join(patterns)}")
    if path.is_file():
        stem = glob.escape(str(PurePosixPath(inside).with_suffix("")))
        if companions := [stem + pattern[1:] for pattern in globs if pattern.startswith("*.")]:
            _download(artifact, companions)
    return path


def _download(artifact: str, patterns: list[str]) -> Path:
    # The variable is for the hub's native downloader, the constant for a hub that was imported earlier.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import constants, errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    constants.HF_HUB_DISABLE_TELEMETRY = True

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            # The delay keeps a model that is already on disk from flashing a bar.
            options.update({"delay": 0.5, "leave": False} if show_progress else {"disable": True})
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]

    parts = HUB_ARTIFACT.fullmatch(artifact)
    assert parts is not None
    try:
        return Path(
            snapshot_download(
                parts["repo"], revision=parts["revision"], allow_patterns=patterns, tqdm_class=Bar
            )
        )
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        raise LoadError(f"cannot download {artifact}: {error}") from error
