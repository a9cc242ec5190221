"""Where a stage's weights are: a local path, or a download from the Hugging Face hub."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._errors import LoadError
from .._topology.config import MultiStageConfig
from .._topology.shape import HUB_ARTIFACT

#: The library prints nothing; the command turns this on.
show_progress = False


def locate_artifacts(
    config: MultiStageConfig, config_root: str | os.PathLike[str] | None = None
) -> dict[str, str | Path | None]:
    """Each stage's hub name or existing path, so that a wrong path shows before any weights load."""
    root = Path(config_root) if config_root is not None else config.path.parent if config.path else Path()
    located: dict[str, str | Path | None] = {}
    absent = []
    for stage_id, stage in config.stages.items():
        if stage.artifact is None or HUB_ARTIFACT.fullmatch(stage.artifact):
            located[stage_id] = stage.artifact
            continue
        located[stage_id] = path = (root / os.path.expanduser(stage.artifact)).absolute()
        if not os.path.exists(path):
            hub_name = f"hf:{stage.artifact}"
            hint = f" (a model on the hub is written {hub_name})" if HUB_ARTIFACT.fullmatch(hub_name) else ""
            absent.append(f"stage '{stage_id}': its artifact {path} does not exist{hint}")
    if absent:
        raise LoadError("\n".join(absent))
    return located


def fetch(stage_id: str, artifact: str | Path | None, globs: Sequence[str]) -> Path:
    if artifact is None:
        raise LoadError(f"it needs an artifact: set stages.{stage_id}.artifact to hf:owner/repo or a path")
    return artifact if isinstance(artifact, Path) else _download(artifact, globs)


def _download(artifact: str, globs: Sequence[str]) -> Path:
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
    if parts is None:
        raise ValueError(f"'{artifact}' is not hf:owner/repo[/folder][@revision]")
    folder = (parts["folder"] or "").strip("/")
    patterns = [f"{folder}/{glob}".lstrip("/") for glob in globs or ["*"]]
    try:
        snapshot = snapshot_download(
            parts["repo"], revision=parts["revision"], allow_patterns=patterns, tqdm_class=Bar
        )
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        raise LoadError(f"cannot download {artifact}: {error}") from error
    path = Path(snapshot) / folder
    if not path.exists():
        raise LoadError(f"{artifact} has no file that matches {', '.join(patterns)}")
    return path
