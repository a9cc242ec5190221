"""The checks that need no plugin: names, ranges, references and cycles.

They read the raw tables and pass over values of the wrong type, which are reported elsewhere, so that one
kind of mistake does not hide another.
"""

from __future__ import annotations

import graphlib
import re
from collections.abc import Iterator
from typing import Any

from .._errors import choices
from .strict import Problem

SCHEMA_VERSION = 1
REQUEST = "request"
HUB_ARTIFACT = re.compile(r"hf:(?P<repo>[\w.-]+/[\w.-]+)(?:/(?P<folder>[^@]*))?(?:@(?P<revision>.+))?")

_NAME = re.compile(r"[\w-]+")
_DEVICE = re.compile(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?")
_MAX_BATCH, _MAX_THREADS = 65536, 1024


def tables(value: object) -> dict[str, dict[str, Any]]:
    """The sub-tables of what should be a table of tables."""
    items = value.items() if isinstance(value, dict) else ()
    return {name: table for name, table in items if isinstance(table, dict)}


def shape_problems(raw: dict[str, Any]) -> list[Problem]:
    stages, lanes = tables(raw.get("stages")), tables(raw.get("lanes"))
    declared = list(raw["stages"]) if isinstance(raw.get("stages"), dict) else []
    problems = list(_name_problems(raw))
    for name, lane in lanes.items():
        problems += _lane_problems(f"lanes.{name}", lane)
    for name, stage in stages.items():
        problems += _stage_problems(f"stages.{name}", stage, lanes)
        for key, source in _sources(stage).items():
            problems += _source_problems(f"stages.{name}.inputs.{key}", source, [*declared, REQUEST])
    terminals = raw.get("terminals")
    for name, source in terminals.items() if isinstance(terminals, dict) else ():
        if isinstance(source, str):
            problems += _source_problems(f"terminals.{name}", source, declared)
    return problems + list(_cycles(stages))


def _name_problems(raw: dict[str, Any]) -> Iterator[Problem]:
    for section in ("terminals", "lanes", "stages"):
        table = raw.get(section)
        if table == {} and section != "lanes":
            yield section, "at least one is needed"
        for name in table if isinstance(table, dict) else ():
            if not _NAME.fullmatch(str(name)):
                yield f"{section}.{name}", "a name is made of letters, digits, '_' and '-'"
    if REQUEST in tables(raw.get("stages")):
        yield f"stages.{REQUEST}", "this name is kept for the request's fields"


def _lane_problems(where: str, lane: dict[str, Any]) -> Iterator[Problem]:
    device = lane.get("device")
    if isinstance(device, str) and not _DEVICE.fullmatch(device):
        yield (
            f"{where}.device",
            f"unknown device '{device}'; {choices(device, ['auto', 'cpu', 'cuda', 'cuda:1'])}",
        )
    yield from _range_problems(f"{where}.threads", lane.get("threads"), _MAX_THREADS)


def _stage_problems(where: str, stage: dict[str, Any], lanes: dict[str, Any]) -> Iterator[Problem]:
    lane, artifact = stage.get("lane"), stage.get("artifact")
    if isinstance(lane, str) and lane not in lanes:
        yield f"{where}.lane", f"unknown lane '{lane}'; {choices(lane, lanes)}"
    if isinstance(artifact, str) and artifact.startswith("hf:") and not HUB_ARTIFACT.fullmatch(artifact):
        yield f"{where}.artifact", f"'{artifact}' is not hf:owner/repo[/folder][@revision]"
    yield from _range_problems(f"{where}.max_batch", stage.get("max_batch"), _MAX_BATCH)


def _range_problems(where: str, value: object, most: int) -> Iterator[Problem]:
    if type(value) is int and not 1 <= value <= most:
        yield where, f"must be from 1 to {most}, not {value}"


def _sources(stage: dict[str, Any]) -> dict[str, str]:
    wired = tables(stage.get("inputs"))
    return {name: table["from"] for name, table in wired.items() if isinstance(table.get("from"), str)}


def _source_problems(where: str, source: str, producers: list[str]) -> Iterator[Problem]:
    producer, _, port = source.partition(":")
    if not producer or not port or ":" in port:
        yield where, f"'{source}' is not 'stage:port'" + (" or 'request:field'" * (REQUEST in producers))
    elif producer not in producers:
        yield where, f"unknown stage '{producer}'; {choices(producer, producers)}"


def _cycles(stages: dict[str, dict[str, Any]]) -> Iterator[Problem]:
    feeds = {
        name: {source.partition(":")[0]: key for key, source in _sources(stage).items()}
        for name, stage in stages.items()
        if name != REQUEST
    }
    while True:
        try:
            graphlib.TopologicalSorter(feeds).prepare()
            return
        except graphlib.CycleError as error:
            cycle = error.args[1]
            # Cutting the edge that is reported lets the next cycle show.
            key = feeds[cycle[1]].pop(cycle[0])
            yield f"stages.{cycle[1]}.inputs.{key}", f"the stages form a cycle: {' -> '.join(cycle)}"
