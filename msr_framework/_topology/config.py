"""A topology as frozen values."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, TypeVar

import attrs

from .._errors import TopologyError
from .overrides import apply_overrides
from .shape import SCHEMA_VERSION, shape_problems
from .strict import FILE_KEY, Problem, file_keys, structure
from .toml_file import locate_topology, read_topology

V = TypeVar("V")


def _frozen(mapping: Mapping[str, V]) -> Mapping[str, V]:
    return MappingProxyType({key: _deeply_frozen(value) for key, value in mapping.items()})


def _deeply_frozen(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _frozen(value)
    return tuple(map(_deeply_frozen, value)) if isinstance(value, list | tuple) else value


@attrs.frozen(kw_only=True)
class LaneConfig:
    """A thread, a device and a budget of CPU threads."""

    device: str = "auto"
    threads: int | None = None


@attrs.frozen(kw_only=True)
class InputConfig:
    """Where an input comes from: `stage:port` or `request:field`."""

    source: str = attrs.field(metadata={FILE_KEY: "from"})
    on_missing: Literal["skip", "fail"] | None = None


@attrs.frozen(kw_only=True)
class StageConfig:
    """One stage: its runner, where it runs and how it is wired. No `lane` means the first."""

    runner: str
    lane: str | None = None
    artifact: str | None = None
    max_batch: int = 1
    inputs: Mapping[str, InputConfig] = attrs.field(factory=dict, converter=_frozen)
    config: Mapping[str, Any] = attrs.field(factory=dict, converter=_frozen)


@attrs.frozen(kw_only=True)
class _Document:
    """The keys of a topology file."""

    schema_version: int
    label: str = ""
    requires: tuple[str, ...] = ()
    terminals: Mapping[str, str] = attrs.field(converter=_frozen)
    lanes: Mapping[str, LaneConfig] = attrs.field(factory=dict, converter=_frozen)
    stages: Mapping[str, StageConfig] = attrs.field(converter=_frozen)


@attrs.frozen(kw_only=True)
class MultiStageConfig(_Document):
    """A topology. Adjust one with `overrides` or `attrs.evolve`; loading it checks it again."""

    #: The file that it was read from. Relative artifacts start at its folder.
    path: Path | None = attrs.field(default=None, eq=False)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
    ) -> MultiStageConfig:
        """Read a `.toml` file, or a folder's `topology.toml`, and check its shape."""
        file, raw = read_topology(Path(path))
        return parse(raw, file, overrides)

    def lane_of(self, stage_id: str) -> str:
        """The name of the lane that a stage runs on."""
        return self.stages[stage_id].lane or next(iter(self.lanes), _ONLY_LANE)


_ONLY_LANE = "main"
TopologySource = str | os.PathLike[str] | MultiStageConfig


def open_topology(source: TopologySource, overrides: Mapping[str, Any] | None = None) -> MultiStageConfig:
    if isinstance(source, MultiStageConfig):
        return rechecked(source, overrides)
    return MultiStageConfig.load(
        locate_topology(source, Path()) if isinstance(source, str) else source, overrides
    )


def parse(
    raw: dict[str, Any], path: Path | None = None, overrides: Mapping[str, Any] | None = None
) -> MultiStageConfig:
    problems = apply_overrides(raw, to_raw(overrides or {}))
    version = raw.get("schema_version")
    if type(version) is int and version != SCHEMA_VERSION:
        # Another version's keys are not ours to judge.
        text = f"this release of msr-framework reads version {SCHEMA_VERSION}, not {version}"
        raise topology_error(path, [("schema_version", text)])
    problems += _expand_inputs(raw)
    document, type_problems = structure(raw, _Document)
    problems += type_problems + shape_problems(raw)
    if document is None or problems:
        raise topology_error(path, problems)
    values = attrs.asdict(document, recurse=False)
    values["lanes"] = document.lanes or {_ONLY_LANE: LaneConfig()}
    return MultiStageConfig(**values, path=path)


def rechecked(config: MultiStageConfig, overrides: Mapping[str, Any] | None = None) -> MultiStageConfig:
    """A config that the caller may have adjusted, put through the checks of a file."""
    raw = {key: to_raw(getattr(config, key)) for key in file_keys(_Document)}
    return parse(raw, config.path, overrides)


def to_raw(value: Any) -> Any:
    """A copy made of what a TOML parser gives."""
    if isinstance(value, LaneConfig | InputConfig | StageConfig):
        return {key: to_raw(getattr(value, field.name)) for key, field in file_keys(type(value)).items()}
    if isinstance(value, Mapping):
        return {key: to_raw(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_raw(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def topology_error(path: Path | None, problems: Iterable[Problem]) -> TopologyError:
    return TopologyError(f"{path or 'topology'}: {key}: {text}" for key, text in problems)


def _expand_inputs(raw: dict[str, Any]) -> list[Problem]:
    """Write `inputs.x = "a:b"` out as the table that it is short for."""
    problems = []
    stages = raw.get("stages")
    for stage_id, stage in stages.items() if isinstance(stages, dict) else ():
        inputs = stage.get("inputs") if isinstance(stage, dict) else None
        if not isinstance(inputs, dict):
            continue
        for name, source in list(inputs.items()):
            if isinstance(source, str):
                inputs[name] = {"from": source}
            elif not isinstance(source, dict):
                text = f"expected 'stage:port', 'request:field' or a table with 'from', got {source!r}"
                problems.append((f"stages.{stage_id}.inputs.{name}", text))
                del inputs[name]
    return problems
