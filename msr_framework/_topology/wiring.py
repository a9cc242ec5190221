"""Holding a topology against its runners' declarations, before anything is downloaded or built."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from .._errors import choices
from .._kinds import kind_named
from .._plugins.code import RunnerNotFound
from .._plugins.registry import StageRegistry, find_runner, origin
from .._stages.runner import Port, Runner
from .config import MultiStageConfig, StageConfig, to_raw, topology_error
from .optional import fitted
from .origins import folder_of
from .routes import Condition, Graph, Wire, port_of, producer_of
from .settings import settings_of
from .shape import REQUEST, as_tuple
from .strict import Problem


@attrs.frozen
class CheckedTopology:
    """A topology that has passed every check, with all that is needed from the registry."""

    config: MultiStageConfig
    #: Where the relative artifacts of its own file start.
    root: Path
    graph: Graph
    runners: Mapping[str, Runner]
    #: Each stage's runner as an error names it.
    origins: Mapping[str, str]
    settings: Mapping[str, Any]

    @property
    def terminals(self) -> dict[str, str]:
        firsts = {name: sources[0] for name, sources in self.graph.terminals.items()}
        return {name: self.runners[producer_of(s)].ports[port_of(s)].kind for name, s in firsts.items()}

    def slots(self, stage_id: str) -> int:
        return self.config.stages[stage_id].max_batch if self.runners[stage_id].batches else 1

    def is_pure(self, stage_id: str) -> bool:
        stated = self.config.stages[stage_id].pure
        return self.runners[stage_id].pure if stated is None else stated


def check_wiring(
    config: MultiStageConfig,
    registry: StageRegistry | None,
    config_root: str | os.PathLike[str] | None = None,
) -> CheckedTopology:
    registry = StageRegistry.discover() if registry is None else registry
    folder = config.path.parent if config.path else Path()
    root = (folder if config_root is None else Path(config_root)).absolute()
    problems: list[Problem] = []
    wires: list[Wire] = []
    runners, settings, not_found = {}, {}, {}
    for stage_id, stage in config.stages.items():
        its_folder = folder_of(config._origins, f"stages.{stage_id}.runner", stage.runner, folder)
        try:
            runners[stage_id] = find_runner(registry, stage.runner, its_folder, config.requires)
        except RunnerNotFound as error:
            not_found[stage_id] = str(error)
    config = fitted(config, runners)
    for stage_id, stage in config.stages.items():
        wires += _conditions(stage_id, stage)
        if (runner := runners.get(stage_id)) is None:
            problems.append((f"stages.{stage_id}.runner", not_found[stage_id]))
            continue
        problems += _input_problems(stage_id, stage, runner)
        wires += _wires(stage_id, stage, runner)
        settings[stage_id], faults = settings_of(config, stage_id, runner, root)
        problems += faults
    terminals = {name: as_tuple(sources) for name, sources in config.terminals.items()}
    problems += [*_edge_problems(config, wires, runners), *_field_problems(wires)]
    problems += _terminal_problems(terminals, runners)
    if problems:
        raise topology_error(config.path, config._origins, problems)
    origins = {stage_id: origin(registry, stage.runner) for stage_id, stage in config.stages.items()}
    return CheckedTopology(config, root, Graph(config.stages, wires, terminals), runners, origins, settings)


def _input_problems(stage_id: str, stage: StageConfig, runner: Runner) -> Iterator[Problem]:
    where, its_runner = f"stages.{stage_id}.inputs", f"runner '{stage.runner}'"
    for name, entry in stage.inputs.items():
        if name not in runner.inputs:
            yield f"{where}.{name}", f"{its_runner} has no such input; {choices(name, runner.inputs)}"
            continue
        if entry.on_missing == "skip" and not runner.inputs[name].optional:
            yield f"{where}.{name}.on_missing", f"{its_runner} requires this input: it cannot be skipped"
        kind = kind_named(runner.inputs[name].kind)
        for key, constant in (("value", entry.value), ("default", entry.default)):
            try:
                if constant is not None:
                    kind.check(to_raw(constant))
            except (TypeError, ValueError) as error:
                yield f"{where}.{name}.{key}", f"this input takes kind '{kind.name}': {error}"
    for name, declared in runner.inputs.items():
        if name not in stage.inputs and not declared.optional:
            yield f"{where}.{name}", f"{its_runner} requires this {declared.kind} input, and it is not wired"
    if runner.one_of and not stage.inputs.keys() & set(runner.one_of):
        yield where, f"{its_runner} requires one of the inputs {', '.join(runner.one_of)}, and none is wired"


def _wires(stage_id: str, stage: StageConfig, runner: Runner) -> Iterator[Wire]:
    for name, entry in stage.inputs.items():
        if declared := runner.inputs.get(name):
            yield Wire(
                consumer=stage_id,
                name=name,
                kind=declared.kind,
                sources=as_tuple(entry.source),
                required=not declared.optional or entry.on_missing == "fail",
                streaming=declared.streaming,
                one_of=name in runner.one_of,
                constant=entry.default if entry.value is None else entry.value,
            )


def _conditions(stage_id: str, stage: StageConfig) -> Iterator[Condition]:
    for name, condition in (("when", stage.when), ("unless", stage.unless)):
        if condition is not None:
            yield Condition(
                consumer=stage_id,
                name=name,
                kind="flag" if condition.equals is None else "text",
                sources=(condition.source,),
                required=producer_of(condition.source) != REQUEST,
                equals=None if condition.equals is None else as_tuple(condition.equals),
            )


def _port(where: str, source: str, runners: Mapping[str, Runner]) -> tuple[Port | None, list[Problem]]:
    stage_id, _, name = source.partition(":")
    if stage_id not in runners:  # the request, or a runner already reported
        return None, []
    ports = runners[stage_id].ports
    if name not in ports:
        return None, [(where, f"stage '{stage_id}' has no port '{name}'; {choices(name, ports)}")]
    return ports[name], []


def _each_source(wires: Iterable[Wire]) -> list[tuple[Wire, str]]:
    return [(wire, source) for wire in wires for source in wire.sources]


def _edge_problems(
    config: MultiStageConfig, wires: list[Wire], runners: Mapping[str, Runner]
) -> Iterator[Problem]:
    for wire, source in _each_source(wires):
        port, problems = _port(wire.key, source, runners)
        yield from problems
        if port is None:
            continue
        if port.kind != wire.kind:
            yield wire.key, _wrong_kind(wire, source, port.kind)
        lanes = config.lane_of(producer_of(source)), config.lane_of(wire.consumer)
        if port.transport == "device_tensor" and lanes[0] != lanes[1]:
            crossing = f"cannot cross from lane '{lanes[0]}' to lane '{lanes[1]}'"
            yield wire.key, f"{source} is a device_tensor port, which {crossing}; put both stages on one lane"


def _wrong_kind(wire: Wire, source: str, kind: str) -> str:
    if not isinstance(wire, Condition):
        return f"this input takes kind '{wire.kind}', but {source} gives '{kind}'"
    if kind == "text":
        return f'{source} is text, which needs equals: {wire.name} = {{ from = "{source}", equals = "..." }}'
    if kind == "flag":
        return f'{source} is a flag, which takes no equals: {wire.name} = "{source}"'
    return f"a condition reads a flag, or text with equals, but {source} gives '{kind}'"


def _field_problems(wires: list[Wire]) -> Iterator[Problem]:
    first: dict[str, Wire] = {}
    # Inputs first: they say what a field is, and a condition on it has to agree.
    for wire, source in _each_source(sorted(wires, key=lambda wire: isinstance(wire, Condition))):
        if producer_of(source) != REQUEST or (other := first.setdefault(source, wire)).kind == wire.kind:
            continue
        if isinstance(wire, Condition):
            yield wire.key, f"{_wrong_kind(wire, source, other.kind)} (see {other.key})"
        else:
            clash = f"as '{wire.kind}' here, but as '{other.kind}' by stage '{other.consumer}'"
            yield wire.key, f"{source} is read {clash}"


def _terminal_problems(
    terminals: Mapping[str, tuple[str, ...]], runners: Mapping[str, Runner]
) -> Iterator[Problem]:
    for name, sources in terminals.items():
        kinds = {}
        for source in sources:
            port, problems = _port(f"terminals.{name}", source, runners)
            yield from problems
            if port is not None:
                kinds[source] = port.kind
        if len(set(kinds.values())) > 1:
            found = " and ".join(f"{source} gives '{kind}'" for source, kind in kinds.items())
            yield f"terminals.{name}", f"its sources must have one kind, but {found}"
