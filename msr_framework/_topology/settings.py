"""A stage's `config` table as an instance of its runner's class, and the files and stages in it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import attrs

from .._artifact import HUB_ARTIFACT, Artifact
from .._plugins.code import FunctionName, RunnerNotFound, file_named_by
from .._stages.runner import Runner
from .config import MultiStageConfig, to_raw
from .origins import folder_of
from .strict import Problem, file_keys, structure

T = TypeVar("T")


def settings_of(
    config: MultiStageConfig, stage_id: str, runner: Runner, root: Path
) -> tuple[Any, list[Problem]]:
    where, raw = f"stages.{stage_id}.config", to_raw(config.stages[stage_id].config)
    if runner.config is None:
        return None, [(f"{where}.{key}", f"runner '{runner.name}' takes no config") for key in raw]
    settings: Any
    settings, problems = structure(raw, runner.config, where)
    # Only the class knows which strings are paths, so those are made absolute and it is built again.
    changes = {
        key: str(located(config, key, artifact, root))
        for key, artifact in found_in(settings, where, Artifact)
        if _is_relative(artifact)
    }
    for key, name in found_in(settings, where, FunctionName):
        folder = folder_of(config._origins, key, name, config.folder)
        changes[key] = ":".join(file) if (file := file_named_by(name, folder)) else str(name)
        try:
            FunctionName(changes[key]).load()
        except RunnerNotFound as error:
            problems.append((key, str(error)))
    if problems or not changes:
        return settings, problems
    return structure(replaced(raw, where, changes), runner.config, where)


def located(config: MultiStageConfig, key: str, artifact: str, root: Path) -> str | Path:
    """A hub name as it is, or a path from the folder of whoever wrote it."""
    if HUB_ARTIFACT.fullmatch(artifact):
        return artifact
    return (folder_of(config._origins, key, artifact, root) / os.path.expanduser(artifact)).absolute()


def found_in(value: Any, key: str, cls: type[T]) -> Iterator[tuple[str, T]]:
    """The values of that class at any depth of a stage's settings, each with its key."""
    if isinstance(value, cls):
        yield key, value
    elif attrs.has(type(value)):
        for name, field in file_keys(type(value)).items():
            yield from found_in(getattr(value, field.name), f"{key}.{name}", cls)
    elif isinstance(value, Mapping | list | tuple | set | frozenset):
        for place, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from found_in(item, f"{key}.{place}", cls)


def _is_relative(artifact: Artifact) -> bool:
    return not HUB_ARTIFACT.fullmatch(artifact) and not Path(artifact).is_absolute()


def replaced(raw: Any, key: str, changes: Mapping[str, str]) -> Any:
    if isinstance(raw, dict):
        return {name: replaced(item, f"{key}.{name}", changes) for name, item in raw.items()}
    if isinstance(raw, list):
        return [replaced(item, f"{key}.{index}", changes) for index, item in enumerate(raw)]
    return changes.get(key, raw)
