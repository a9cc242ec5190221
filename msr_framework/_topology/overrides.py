"""Changing a topology by dotted keys."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli

from .._errors import TopologyError, choices
from .shape import tables
from .strict import Problem


def parse_overrides(settings: Iterable[str]) -> dict[str, Any]:
    """The `overrides` that `--set KEY=VALUE` options mean. A value that is not TOML is a string."""
    overrides = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals:
            raise TopologyError([f"'{setting}' is not KEY=VALUE, like stages.llm.max_batch=4"])
        key, value = key.strip(), toml_or_text(text)
        # A path typed at a prompt starts at the working folder, not at the topology's.
        if key.split(".")[::2] == ["stages", "artifact"] and isinstance(value, str) and os.path.exists(value):
            value = str(Path(value).absolute())
        overrides[key] = value
    return overrides


def toml_or_text(text: str) -> Any:
    try:
        # With an element after it, a `#` cannot hide the rest of the text as a comment.
        parsed = tomli.loads(f"value = [{text}, 0]")
    except tomli.TOMLDecodeError:
        return text
    return parsed["value"][0] if len(parsed) == 1 and len(parsed["value"]) == 2 else text


def apply_overrides(raw: dict[str, Any], overrides: Mapping[str, Any]) -> list[Problem]:
    stages, lanes = list(tables(raw.get("stages"))), list(tables(raw.get("lanes")))
    problems = [problem for key, value in overrides.items() for problem in _assign(raw, key, value)]

    # A misspelt name would otherwise make a new table, and change nothing that runs.
    for name, stage in tables(raw.get("stages")).items():
        if name not in stages and "runner" not in stage:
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
        if depth == 3 and parents[2] == "inputs" and isinstance(table.get(name), str):
            table[name] = {"from": table[name]}
        table = table.setdefault(name, {})
        if not isinstance(table, dict):
            return [(key, f"cannot be set, since '{name}' is not a table")]
    table[last] = value
    return []
