"""A topology as frozen values."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, TypeVar

import attrs

from .._artifact import Artifact
from .._errors import TopologyError
from .extends import read_merged
from .origins import Origins, base_at_fault
from .overrides import apply_overrides
from .shape import CONDITIONS, as_tuple, shape_problems, tables, version_problems
from .strict import FILE_KEY, Problem, file_keys, structure
from .template import Template
from .toml_file import locate_topology

V = TypeVar("V")


def _frozen(mapping: Mapping[str, V]) -> Mapping[str, V]:
    return MappingProxyType({key: _deeply_frozen(value) for key, value in mapping.items()})


def _deeply_frozen(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _frozen(value)
    return tuple(map(_deeply_frozen, value)) if isinstance(value, list | tuple) else value


@attrs.frozen(kw_only=True)
class _LaneKeys:
    device: str = "auto"
    threads: int | None = None
    #: Whether it runs in a child process, and the interpreter of one that has other packages.
    process: bool = False
    python: str | None = None


@attrs.frozen(kw_only=True)
class LaneConfig(_LaneKeys):
    """A thread, a device and a budget of CPU threads, here or somewhere else."""

    #: Its keys that are a plugin's, each with its table.
    tables: Mapping[str, Mapping[str, Any]] = attrs.field(factory=dict, converter=_frozen, hash=False)

    @property
    def is_moved(self) -> bool:
        return self.process or self.python is not None or bool(self.tables)


LANE_KEYS = tuple(file_keys(_LaneKeys))


@attrs.frozen(kw_only=True)
class InputConfig:
    """Where an input comes from: `stage:port` or `request:field`, the first of several, or a constant.

    `each` names a source with a run for each of its items, and `template` makes a text from whole sources.
    """

    source: str | tuple[str, ...] | None = attrs.field(default=None, metadata={FILE_KEY: "from"})
    on_missing: Literal["skip", "fail"] | None = None
    value: Any = attrs.field(default=None, converter=_deeply_frozen)
    default: Any = attrs.field(default=None, converter=_deeply_frozen)
    each: str | tuple[str, ...] | None = None
    template: str | None = None

    @property
    def sources(self) -> tuple[str, ...]:
        """All that it reads, by whichever key."""
        return as_tuple(self.source or self.each) + Template.read(self.template or "").sources


@attrs.frozen(kw_only=True)
class ConditionConfig:
    """What a `when` or an `unless` tests: a flag, or whether a text is one of `equals`."""

    source: str = attrs.field(metadata={FILE_KEY: "from"})
    equals: str | tuple[str, ...] | None = None


@attrs.frozen(kw_only=True)
class StageConfig:
    """One stage: its runner, where it runs and how it is wired. No `lane` means the first."""

    #: Empty with `uses`, which names the stage whose runner, lane, slots and config do the work.
    runner: str = ""
    uses: str | None = None
    lane: str | None = None
    artifact: str | None = None
    max_batch: int = 1
    #: None leaves it to the runner.
    pure: bool | None = None
    when: ConditionConfig | None = None
    unless: ConditionConfig | None = None
    inputs: Mapping[str, InputConfig] = attrs.field(factory=dict, converter=_frozen)
    config: Mapping[str, Any] = attrs.field(factory=dict, converter=_frozen)


@attrs.frozen(kw_only=True)
class _Document:
    """The keys of a topology, once its file is merged with those that it extends."""

    schema_version: int
    label: str = ""
    requires: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    terminals: Mapping[str, str | tuple[str, ...]] = attrs.field(converter=_frozen)
    lanes: Mapping[str, LaneConfig] = attrs.field(factory=dict, converter=_frozen)
    stages: Mapping[str, StageConfig] = attrs.field(converter=_frozen)


@attrs.frozen(kw_only=True)
class _File(_Document):
    """With the keys that merging has used up, so that a misspelling of one gets its hint."""

    lanes: Mapping[str, _LaneKeys] = attrs.field(factory=dict)  # type: ignore[assignment]
    extends: Any = None
    remove: Any = None


@attrs.frozen(kw_only=True)
class MultiStageConfig(_Document):
    """A topology. Adjust one with `overrides` or `attrs.evolve`; loading it checks it again."""

    #: The file that it was read from. Relative artifacts start at its folder.
    path: Path | None = attrs.field(default=None, eq=False)
    _origins: Origins = attrs.field(factory=dict, eq=False, repr=False)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
    ) -> MultiStageConfig:
        """Read a `.toml` file, or a folder's `topology.toml`, with what it extends, and check its shape."""
        file, raw, origins = read_merged(Path(path))
        return parse(raw, file, overrides, origins)

    @property
    def folder(self) -> Path:
        """Where the relative paths of its own file start."""
        return self.path.parent if self.path else Path()

    def lane_of(self, stage_id: str) -> str:
        """The name of the lane that a stage runs on."""
        return self.stages[self.host_of(stage_id)].lane or next(iter(self.lanes), _ONLY_LANE)

    def host_of(self, stage_id: str) -> str:
        """The stage that is loaded for this one: the one that it `uses`, or else itself."""
        return self.stages[stage_id].uses or stage_id


_ONLY_LANE = "main"
TopologySource = str | os.PathLike[str] | MultiStageConfig


def open_topology(source: TopologySource, overrides: Mapping[str, Any] | None = None) -> MultiStageConfig:
    if isinstance(source, MultiStageConfig):
        return rechecked(source, overrides)
    return MultiStageConfig.load(
        locate_topology(source, Path()) if isinstance(source, str) else source, overrides
    )


def parse(
    raw: dict[str, Any],
    path: Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    origins: Origins | None = None,
) -> MultiStageConfig:
    origins = dict(origins or {})
    problems = apply_overrides(raw, to_raw(overrides or {}), origins)
    if wrong_version := version_problems(raw):
        raise topology_error(path, origins, wrong_version)
    problems += [(key, "only a file can set this key") for key in ("extends", "remove") if key in raw]
    for stage_id, stage in tables(raw.get("stages")).items():
        problems += _expand_short_forms(f"stages.{stage_id}", stage)
    wrong_shape = shape_problems(raw)
    # Which plugins there are is not known yet.
    of_plugins = {
        name: {key: lane.pop(key) for key in tables(lane) if key not in LANE_KEYS}
        for name, lane in tables(raw.get("lanes")).items()
    }
    document, type_problems = structure(raw, _File)
    untabled = {
        f"lanes.{name}.{key}": f"; a plugin's key takes a table, like {key} = {{}}"
        for name, lane in tables(raw.get("lanes")).items()
        for key, value in lane.items()
        if key not in LANE_KEYS and value is True
    }
    problems += [(key, text + untabled.get(key, "")) for key, text in type_problems] + wrong_shape
    if document is None or problems:
        raise topology_error(path, origins, problems)
    values = {key: getattr(document, key) for key in file_keys(_Document)}
    lanes = {
        name: LaneConfig(**attrs.asdict(it), tables=of_plugins[name]) for name, it in document.lanes.items()
    }
    values["lanes"] = lanes or {_ONLY_LANE: LaneConfig()}
    return MultiStageConfig(**values, path=path, origins=origins)


def rechecked(config: MultiStageConfig, overrides: Mapping[str, Any] | None = None) -> MultiStageConfig:
    """A config that the caller may have adjusted, put through the checks of a file."""
    raw = {key: to_raw(getattr(config, key)) for key in file_keys(_Document)}
    return parse(raw, config.path, overrides, config._origins)


def to_raw(value: Any) -> Any:
    """A copy made of what a TOML parser gives."""
    if isinstance(value, LaneConfig):
        own = {"device": value.device, "threads": value.threads}
        moved = {"process": value.process or None, "python": value.python, **value.tables}
        return to_raw(own | {key: item for key, item in moved.items() if item is not None})
    if isinstance(value, InputConfig | ConditionConfig | StageConfig):
        # Stored results are stamped with this, so a newer key appears only where it is set.
        unset = file_keys(type(value)) if getattr(value, "uses", None) else ("uses", "each", "template")
        return {
            key: to_raw(item)
            for key, field in file_keys(type(value)).items()
            if not ((item := getattr(value, field.name)) == field.default and key in unset)
        }
    if isinstance(value, Mapping):
        return {key: to_raw(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_raw(item) for item in value]
    return str(os.fspath(value)) if isinstance(value, os.PathLike | Artifact) else value


def topology_error(path: Path | None, origins: Origins, problems: Iterable[Problem]) -> TopologyError:
    lines = []
    for key, text in problems:
        # A base's key may be wrong only because of what was changed around it, so both files are named.
        base = base_at_fault(origins, key)
        lines.append(
            f"{base}: {key}: {text} (inherited by {path})" if base else f"{path or 'topology'}: {key}: {text}"
        )
    return TopologyError(lines)


def _expand_short_forms(where: str, stage: dict[str, Any]) -> Iterator[Problem]:
    """Write `inputs.x = "a:b"` and `when = "a:b"` out as the tables that they are short for."""
    expected = "expected 'stage:port', 'request:field'"
    inputs = tables(stage).get("inputs", {})
    for name, source in list(inputs.items()):
        if isinstance(source, str) or (isinstance(source, list) and all(isinstance(s, str) for s in source)):
            inputs[name] = {"from": source}
        elif not isinstance(source, dict):
            hint = "; a constant is { value = ... }, or after sources { from = ..., default = ... }"
            got = reprlib.repr(inputs.pop(name))
            yield (
                f"{where}.inputs.{name}",
                f"{expected}, a list of them or a table with 'from', got {got}{hint}",
            )
    for key in CONDITIONS:
        if isinstance(stage.get(key), str):
            stage[key] = {"from": stage[key]}
        elif not isinstance(stage.get(key), dict | None):
            yield f"{where}.{key}", f"{expected} or a table with 'from', got {reprlib.repr(stage.pop(key))}"
