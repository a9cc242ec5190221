"""`msr show`."""

from __future__ import annotations

import datetime
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from .._artifact import Artifact
from .._elsewhere.checking import interpreter_of
from .._plugins.code import FunctionName, file_named_by
from .._topology.config import to_raw
from .._topology.origins import folder_of
from .._topology.settings import found_in, located, replaced
from .._topology.wiring import CheckedTopology
from .check import checked_topology
from .console import Settings, Topology, write


def command(topology: Topology, settings: Settings = None) -> None:
    """Print a topology as one file, with its bases and overrides merged."""
    checked = checked_topology(topology, settings)
    config = checked.config
    head = {"schema_version": config.schema_version, "label": config.label, "requires": config.requires}
    tables: dict[str, Any] = {"": _set(head | {"optional": config.optional}), "terminals": config.terminals}
    tables |= {f"lanes.{_key(name)}": _lane(checked, name) for name in config.lanes}
    tables |= {f"stages.{_key(name)}": _stage(checked, name) for name in config.stages}
    blocks = ["\n".join([*[f"[{name}]"] * bool(name), *_lines(table)]) for name, table in tables.items()]
    write("\n\n".join(blocks) + "\n", sys.stdout)


def _lane(checked: CheckedTopology, name: str) -> dict[str, Any]:
    # An empty table still places its lane.
    raw = {key: value for key, value in to_raw(checked.config.lanes[name]).items() if value is not None}
    return raw | ({"python": interpreter_of(checked.config, name)} if "python" in raw else {})


def _stage(checked: CheckedTopology, stage_id: str) -> dict[str, Any]:
    config, where = checked.config, f"stages.{stage_id}"
    stage, settings = config.stages[stage_id], checked.settings.get(stage_id)
    # A base's paths start at its own folder, so all are given in full.
    folder = folder_of(config._origins, f"{where}.runner", stage.runner, config.folder)
    paths = {
        key: str(it)
        for kind in (Artifact, FunctionName)
        for key, it in found_in(settings, f"{where}.config", kind)
    }
    if code := file_named_by(stage.runner, folder):
        paths[f"{where}.runner"] = ":".join(code)
    if stage.artifact is not None:
        paths[f"{where}.artifact"] = os.fspath(
            located(config, f"{where}.artifact", stage.artifact, checked.root)
        )
    raw = _set(replaced(to_raw(stage), where, paths))
    if raw.get("max_batch") == 1:
        del raw["max_batch"]
    for table, keys in ((raw, ("when", "unless")), (raw.get("inputs", {}), stage.inputs)):
        for key in filter(table.__contains__, keys):
            wire = {name: value for name, value in table[key].items() if value is not None}
            table[key] = wire["from"] if list(wire) == ["from"] else wire
    return raw


def _set(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value not in (None, "", (), {})}


def _lines(table: Mapping[str, Any]) -> Iterator[str]:
    for key, value in table.items():
        if key in ("inputs", "config") and isinstance(value, Mapping):
            yield from (f"{key}.{_key(name)} = {_toml(item)}" for name, item in value.items())
        else:
            yield f"{_key(key)} = {_toml(value)}"


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml(name)


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        pairs = ", ".join(f"{_key(key)} = {_toml(item)}" for key, item in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, float | datetime.date | datetime.time):
        return str(value)
    # JSON leaves these as they are, where TOML or a terminal would not take them.
    text = json.dumps(value, ensure_ascii=False)
    return re.sub(r"[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", text)
