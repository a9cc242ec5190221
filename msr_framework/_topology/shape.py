"""The checks that need no plugin: names, ranges, references and cycles.

They read the raw tables and pass over values of the wrong type, which are reported elsewhere, so that one
kind of mistake does not hide another.
"""

from __future__ import annotations

import collections
import graphlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from .._artifact import Artifact
from .._errors import choices
from .strict import Problem, structure
from .template import Template

SCHEMA_VERSION = 1
REQUEST = "request"
CONDITIONS = ("when", "unless")
#: The keys that say what is loaded, which a stage with `uses` leaves to the stage that it uses.
LOADING_KEYS = ("runner", "artifact", "config", "pure", "lane", "max_batch")

_NAME = re.compile(r"[\w-]+")
_DEVICE = re.compile(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?")
_MAX_BATCH, _MAX_THREADS = 65536, 1024


def tables(value: object) -> dict[str, dict[str, Any]]:
    """The sub-tables of what should be a table of tables."""
    items = value.items() if isinstance(value, dict) else ()
    return {name: table for name, table in items if isinstance(table, dict)}


def as_tuple(one_or_many: str | Sequence[str] | None) -> tuple[str, ...]:
    return (one_or_many,) if isinstance(one_or_many, str) else tuple(one_or_many or ())


def version_problems(raw: dict[str, Any]) -> list[Problem]:
    """To be reported alone: another version's keys are not ours to judge."""
    version = raw.get("schema_version")
    if type(version) is not int or version == SCHEMA_VERSION:
        return []
    return [
        ("schema_version", f"this release of msr-framework reads version {SCHEMA_VERSION}, not {version}")
    ]


def shape_problems(raw: dict[str, Any]) -> list[Problem]:
    stages, lanes = tables(raw.get("stages")), tables(raw.get("lanes"))
    declared = list(raw["stages"]) if isinstance(raw.get("stages"), dict) else []
    problems = list(_name_problems(raw))
    for name, lane in lanes.items():
        problems += _lane_problems(f"lanes.{name}", lane)
    for name, stage in stages.items():
        problems += _stage_problems(f"stages.{name}", stage, lanes)
        problems += _uses_problems(name, stages)
        for key, sources in _sources(stage).items():
            problems += _list_problems(f"stages.{name}.{key}", sources, [*declared, REQUEST])
    terminals = raw.get("terminals")
    for name, sources in terminals.items() if isinstance(terminals, dict) else ():
        if _are_sources(sources):
            problems += _list_problems(f"terminals.{name}", as_tuple(sources), declared)
    optional = raw.get("optional")
    for key in optional if isinstance(optional, list) else ():
        if isinstance(key, str) and not re.fullmatch(r"(terminals|stages\.[^.]+\.inputs)\.[^.]+", key):
            problems.append(("optional", f"expected terminals.NAME or stages.ID.inputs.NAME, got '{key}'"))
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
    own = ["python"] if lane.get("python") is not None else ["process"] * (lane.get("process") is True)
    if len(places := own + [key for key in tables(lane) if key not in ("device", "threads", *own)]) > 1:
        yield f"{where}.{places[1]}", f"a lane runs in one place, and '{places[0]}' has set that"
    if lane.get("python") == "":
        yield f"{where}.python", "expected the path of an interpreter, like .venv/bin/python"
    elif lane.get("python") is not None and lane.get("process") is False:
        yield f"{where}.process", "with 'python', the lane always has a process of its own"


def _stage_problems(where: str, stage: dict[str, Any], lanes: dict[str, Any]) -> Iterator[Problem]:
    lane, artifact = stage.get("lane"), stage.get("artifact")
    if isinstance(lane, str) and lane not in lanes:
        yield f"{where}.lane", f"unknown lane '{lane}'; {choices(lane, lanes)}"
    if isinstance(artifact, str):
        yield from structure(artifact, Artifact, f"{where}.artifact")[1]
    for name, entry in tables(stage.get("inputs")).items():
        yield from _input_problems(f"{where}.inputs.{name}", entry)
    for key in CONDITIONS:
        if tables(stage).get(key, {}).get("equals") == []:
            yield f"{where}.{key}.equals", "at least one text is needed"
    yield from _range_problems(f"{where}.max_batch", stage.get("max_batch"), _MAX_BATCH)


def _uses_problems(name: str, stages: dict[str, dict[str, Any]]) -> Iterator[Problem]:
    where, stage = f"stages.{name}", stages[name]
    used = stage.get("uses")
    if used is None and stage.get("runner", "") == "":
        yield f"{where}.runner", "this key is required, unless the stage 'uses' another"
    if not isinstance(used, str):
        return
    if used == name:
        yield f"{where}.uses", "a stage cannot use itself"
    elif used not in stages:
        yield f"{where}.uses", f"unknown stage '{used}'; {choices(used, (s for s in stages if s != name))}"
    elif (further := stages[used].get("uses")) is not None:
        yield f"{where}.uses", f"stage '{used}' has no runner, but itself uses '{further}'; name one that has"
    for key in LOADING_KEYS:
        if stage.get(key) not in (None, {}):
            yield (
                f"{where}.{key}",
                f"with 'uses', this comes from stage '{used}'; set it there, or drop 'uses'",
            )


def _range_problems(where: str, value: object, most: int) -> Iterator[Problem]:
    if type(value) is int and not 1 <= value <= most:
        yield where, f"must be from 1 to {most}, not {value}"


def _input_problems(where: str, entry: dict[str, Any]) -> Iterator[Problem]:
    given = [key for key in ("from", "value", "default", "on_missing") if entry.get(key) is not None]
    if made_by := [key for key in ("each", "template") if entry.get(key) is not None]:
        for key in given:
            yield f"{where}.{key}", f"an input with '{made_by[0]}' takes no '{key}'"
        if isinstance(entry.get("template"), str):
            yield from _template_problems(f"{where}.template", entry["template"], has_each="each" in made_by)
    elif "value" in given and len(given) > 1:
        hint = "; a constant that stands in for a source is its 'default'" if "from" in given else ""
        yield where, f"a fixed 'value' takes no other key{hint}"
    elif "value" not in given and "from" not in given:
        yield where, "an input needs 'from', 'each', a 'template' or a fixed 'value'"
    elif "default" in given and "on_missing" in given:
        yield where, "an input with a 'default' is never missing, so it takes no 'on_missing'"


def _template_problems(where: str, text: str, *, has_each: bool) -> Iterator[Problem]:
    template = Template.read(text)
    for fault in template.faults:
        yield where, fault
    if template.has_item and not has_each:
        yield where, "{item} needs 'each' beside the template"
    if has_each and not template.has_item and not template.faults:
        yield where, "beside 'each' it needs {item}, or every run would get the same text"


def _sources(stage: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    """By their key within the stage."""
    inputs = {f"inputs.{name}": table for name, table in tables(stage.get("inputs")).items()}
    wired = inputs | {key: table for key, table in tables(stage).items() if key in CONDITIONS}
    found = {key: as_tuple(table["from"]) for key, table in wired.items() if _are_sources(table.get("from"))}
    for key, table in inputs.items():
        if _are_sources(table.get("each")):
            found[f"{key}.each"] = as_tuple(table["each"])
        if isinstance(text := table.get("template"), str) and (sources := Template.read(text).sources):
            found[f"{key}.template"] = sources
    return found


def _are_sources(value: object) -> bool:
    return isinstance(value, str) or (
        isinstance(value, list) and all(isinstance(item, str) for item in value)
    )


def _list_problems(where: str, sources: tuple[str, ...], producers: list[str]) -> Iterator[Problem]:
    if not sources:
        yield where, "at least one source is needed"
    for source, count in collections.Counter(sources).items():
        yield from _source_problems(where, source, producers)
        if count > 1:
            yield where, f"'{source}' is listed more than once"


def _source_problems(where: str, source: str, producers: list[str]) -> Iterator[Problem]:
    producer, _, port = source.partition(":")
    if not producer or not port or ":" in port:
        yield where, f"'{source}' is not 'stage:port'" + (" or 'request:field'" * (REQUEST in producers))
    elif producer not in producers:
        yield where, f"unknown stage '{producer}'; {choices(producer, producers)}"


def _cycles(stages: dict[str, dict[str, Any]]) -> Iterator[Problem]:
    feeds = {
        name: {
            source.partition(":")[0]: key for key, sources in _sources(stage).items() for source in sources
        }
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
            yield f"stages.{cycle[1]}.{key}", f"the stages form a cycle: {' -> '.join(cycle)}"
