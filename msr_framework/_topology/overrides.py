"""Changing a topology by dotted keys."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli

from .._errors import TopologyError, choices
from .._plugins.code import file_named_by
from .origins import Origin, keys_under
from .shape import CONDITIONS, tables
from .strict import Problem


def parse_overrides(settings: Iterable[str]) -> dict[str, Any]:
    """The `overrides` that `--set KEY=VALUE` options mean. A value that is not TOML is a string."""
    overrides = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals:
            raise TopologyError([f"'{setting}' is not KEY=VALUE, like stages.llm.max_batch=4"])
        key, value = key.strip(), toml_or_text(text)
        overrides[key] = _from_the_working_folder(key, value)
    return overrides


class _MaybePath(str):
    """Text that names something in the working folder. Only the runner knows if it is meant as a path."""


def _from_the_working_folder(key: str, text: Any) -> Any:
    """A path typed at a prompt starts at the working folder, if it exists there, not at the topology's."""
    if isinstance(text, list):
        return [_from_the_working_folder(f"{key}.{index}", item) for index, item in enumerate(text)]
    if isinstance(text, dict):
        return {name: _from_the_working_folder(f"{key}.{name}", item) for name, item in text.items()}
    match key.split(".") if isinstance(text, str) else None:
        case ["stages", _, "artifact"] | ["lanes", _, "python"] if os.path.exists(text):
            return str(Path(text).absolute())
        case ["stages", _, "runner"] if (file := file_named_by(text, Path())) and os.path.exists(file[0]):
            return ":".join(file)
        case ["stages", _, "config", *_] if os.path.exists((file_named_by(text, Path()) or [text])[0]):
            return _MaybePath(text)
    return text


def _unmarked(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_unmarked, value))
    if isinstance(value, dict):
        return {name: _unmarked(item) for name, item in value.items()}
    return str(value) if isinstance(value, _MaybePath) else value


def toml_or_text(text: str) -> Any:
    try:
        # With an element after it, a `#` cannot hide the rest of the text as a comment.
        parsed = tomli.loads(f"value = [{text}, 0]")
    except tomli.TOMLDecodeError:
        return text
    return parsed["value"][0] if len(parsed) == 1 and len(parsed["value"]) == 2 else text


def apply_overrides(
    raw: dict[str, Any], overrides: Mapping[str, Any], origins: dict[str, Origin]
) -> list[Problem]:
    stages, lanes = list(tables(raw.get("stages"))), list(tables(raw.get("lanes")))
    problems = []
    for key, value in overrides.items():
        for inner in [inner for inner in origins if inner.startswith(f"{key}.")]:
            del origins[inner]
        origins[key] = Origin()
        for inner, item in keys_under(key, value):
            if isinstance(item, _MaybePath):
                origins[inner] = Origin(None, Path.cwd(), str(item))
        value = _unmarked(value)
        match key.split("."):
            case ["stages", name, "runner"] if f"stages.{name}.pure" not in overrides:
                # The file vouched for the runner that it named, not for this one.
                if (stage := tables(raw.get("stages")).get(name, {})).get("runner") != value:
                    stage.pop("pure", None)
        problems += _assign(raw, key, value)

    # A misspelt name would otherwise make a new table, and change nothing that runs.
    for name, stage in tables(raw.get("stages")).items():
        if name not in stages and "runner" not in stage and "uses" not in stage:
            problems.append((f"stages.{name}", f"an override names no stage; {choices(name, stages)}"))
            del raw["stages"][name]
    used = [stage.get("lane") for stage in tables(raw.get("stages")).values()]
    for index, name in enumerate(tables(raw.get("lanes"))):
        if index and name not in lanes and name not in used:
            problems.append((f"lanes.{name}", f"an override names no lane in use; {choices(name, lanes)}"))
    return problems


def _assign(raw: dict[str, Any], key: str, value: Any) -> list[Problem]:
    *parents, last = key.split(".")
    table = raw
    for depth, name in enumerate(parents):
        is_wire = parents[2] == "inputs" if depth == 3 else depth == 2 and name in CONDITIONS
        if is_wire and isinstance(table.get(name), str | list):
            table[name] = {"from": table[name]}
        if table.get(name) is None:
            table[name] = {}
        table = table[name]
        if not isinstance(table, dict):
            return [(key, f"cannot be set, since '{name}' is not a table")]
    table[last] = value
    return []
