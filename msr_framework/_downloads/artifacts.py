"""Where a stage's files are: at a local path, or in a download from the Hugging Face hub."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from .._artifact import HUB_ARTIFACT, Artifact
from .._errors import LoadError
from .._topology.settings import found_in, located
from .._topology.wiring import CheckedTopology
from .hub import download, file_names

#: The library prints nothing; the command turns this on.
show_progress = False


def artifacts_of(topology: CheckedTopology, stage_id: str) -> dict[str, str]:
    """The stage's own and those in its config, by their keys in the topology."""
    where, own = f"stages.{stage_id}", topology.config.stages[stage_id].artifact
    named: dict[str, str] = {} if own is None else {f"{where}.artifact": own}
    named.update(found_in(topology.settings.get(stage_id), f"{where}.config", Artifact))
    return named


def check_artifacts(topology: CheckedTopology) -> None:
    """So that a wrong path shows before any weights load."""
    absent = []
    for stage_id in topology.config.stages:
        # A plugin may place its lane on another machine, which looks for itself.
        if topology.config.lanes[topology.config.lane_of(stage_id)].tables:
            continue
        for key, artifact in artifacts_of(topology, stage_id).items():
            path = located(topology.config, key, artifact, topology.root)
            if isinstance(path, Path) and not os.path.exists(path):
                hub_name = f"hf:{os.path.relpath(path, topology.root)}"
                is_hub_name = HUB_ARTIFACT.fullmatch(hub_name) and ".." not in hub_name
                hint = f" (a model on the hub is written {hub_name})" if is_hub_name else ""
                name = key.removeprefix(f"stages.{stage_id}.")
                absent.append(f"stage '{stage_id}': its {name} {path} does not exist{hint}")
    if absent:
        raise LoadError("\n".join(absent))


def fetch(
    topology: CheckedTopology,
    stage_id: str,
    globs: Sequence[str],
    artifact: str | None,
    *,
    refresh: bool = False,
) -> Path:
    """The files of `artifact`, or else of the stage's own. With `refresh`, the hub's newest."""
    place = _place(topology, stage_id, artifact)
    return place if isinstance(place, Path) else _from_the_hub(place, globs, refresh)


def list_files(topology: CheckedTopology, stage_id: str, artifact: str | None, *, refresh: bool) -> list[str]:
    """The names at the top of the folder that `fetch` would give."""
    place = _place(topology, stage_id, artifact)
    if isinstance(place, Path):
        return sorted(file.name for file in place.glob("*") if file.is_file())
    with _repository(place) as (repo, revision):
        files = map(PurePosixPath, file_names(repo, revision, refresh=refresh))
    return sorted(file.name for file in files if file.parent == PurePosixPath(_inside(place)))


def _place(topology: CheckedTopology, stage_id: str, artifact: str | None) -> Path | str:
    key, own = f"stages.{stage_id}.artifact", topology.config.stages[stage_id].artifact
    if artifact is not None:
        return located(topology.config, "", Artifact(artifact), topology.root)
    if own is None:
        raise LoadError(f"it needs an artifact: set {key} to hf:owner/repo or a path")
    return located(topology.config, key, own, topology.root)


def _inside(artifact: str) -> str:
    """Its path in its repository."""
    return "/".join(artifact.partition("@")[0].split("/")[2:]).strip("/")


def _from_the_hub(artifact: str, globs: Sequence[str], refresh: bool) -> Path:
    inside = _inside(artifact)
    patterns = [f"{inside}/{pattern}".lstrip("/") for pattern in globs or ["*"]]
    # The name alone does not tell a file from a folder, so it is asked for as both.
    path = _download(artifact, [*patterns, glob.escape(inside)] if inside else patterns, refresh) / inside
    if not path.exists():
        raise LoadError(f"{artifact} is no file, and has no file that matches {', '.join(patterns)}")
    if path.is_file():
        stem = glob.escape(str(PurePosixPath(inside).with_suffix("")))
        folder = PurePosixPath(glob.escape(inside)).parent
        companions = [stem + pattern[1:] for pattern in globs if pattern.startswith("*.")]
        companions += [str(folder / pattern) for pattern in globs if pattern.startswith("./")]
        if companions:
            _download(artifact, companions, refresh)
    return path


def _download(artifact: str, patterns: list[str], refresh: bool) -> Path:
    with _repository(artifact) as (repo, revision):
        return download(repo, revision, patterns, refresh=refresh, shown=show_progress)


@contextlib.contextmanager
def _repository(artifact: str) -> Iterator[tuple[str, str | None]]:
    """Its name and revision. Errors inside name the artifact."""
    parts = HUB_ARTIFACT.fullmatch(artifact)
    assert parts is not None
    try:
        yield parts["repo"], parts["revision"]
    except LoadError as error:
        raise LoadError(f"cannot download {artifact}: {error}") from error


def damaged_weights(places: Iterable[Path]) -> list[Path]:
    """The safetensors files there that cannot be opened. Their library's errors name no file."""
    from safetensors import SafetensorError, safe_open

    files: set[Path] = set()
    for place in places:
        files.update(place.glob("*.safetensors"), place.glob("*/*.safetensors"))
        if place.suffix == ".safetensors":
            files.add(place)
    damaged = []
    for file in sorted(files):
        try:
            with contextlib.suppress(OSError), safe_open(file, "pt"):
                pass
        except SafetensorError:
            damaged.append(file)
    return damaged
