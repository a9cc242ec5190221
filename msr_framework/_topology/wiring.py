"""Holding a topology against its runners' declarations, before anything is downloaded or built."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from .._errors import choices
from .._plugins.registry import StageRegistry, origin, why_unusable
from .._stages.runner import Port, Runner
from .config import MultiStageConfig, to_raw, topology_error
from .routes import Graph, Wire
from .shape import REQUEST
from .strict import Problem, structure


@attrs.frozen
class CheckedTopology:
    """A topology that has passed every check, with all that is needed from the registry."""

    config: MultiStageConfig
    graph: Graph
    runners: Mapping[str, Runner]
    origins: Mapping[str, str]
    settings: Mapping[str, Any]

    @property
    def terminals(self) -> dict[str, str]:
        return {name: self.runners[s].ports[port].kind for name, (s, port) in self.graph.terminals.items()}

    def slots(self, stage_id: str) -> int:
        return self.config.stages[stage_id].max_batch if self.runners[stage_id].batches else 1


def check_wiring(config: MultiStageConfig, registry: StageRegistry | None) -> CheckedTopology:
    registry = StageRegistry.discover() if registry is None else registry
    runners = {name: registry[s.runner] for name, s in config.stages.items() if s.runner in registry}
    problems: list[Problem] = []
    wires: list[Wire] = []
    settings = {}
    for stage_id, stage in config.stages.items():
        if stage_id not in runners:
            problems.append(
                (f"stages.{stage_id}.runner", why_unusable(registry, stage.runner, config.requires))
            )
            continue
        problems += _input_problems(config, stage_id, runners[stage_id])
        wires += _wires(config, stage_id, runners[stage_id])
        settings[stage_id], faults = _settings(stage.config, runners[stage_id], f"stages.{stage_id}.config")
        problems += faults
    problems += _edge_problems(config, wires, runners)
    problems += _field_problems(wires)
    for name, source in config.terminals.items():
        problems += _port(f"terminals.{name}", source, runners)[1]
    if problems:
        raise topology_error(config.path, problems)
    origins = {stage_id: origin(registry, runner.name) for stage_id, runner in runners.items()}
    return CheckedTopology(config, Graph(config.stages, wires, config.terminals), runners, origins, settings)


def _input_problems(config: MultiStageConfig, stage_id: str, runner: Runner) -> Iterator[Problem]:
    wired, where = config.stages[stage_id].inputs, f"stages.{stage_id}.inputs"
    for name, entry in wired.items():
        if name not in runner.inputs:
            yield (
                f"{where}.{name}",
                f"runner '{runner.name}' has no such input; {choices(name, runner.inputs)}",
            )
        elif entry.on_missing == "skip" and not runner.inputs[name].optional:
            yield (
                f"{where}.{name}.on_missing",
                f"runner '{runner.name}' requires this input: it cannot be skipped",
            )
    for name, declared in runner.inputs.items():
        if name not in wired and not declared.optional:
            yield (
                f"{where}.{name}",
                f"runner '{runner.name}' requires this {declared.kind} input, and it is not wired",
            )


def _wires(config: MultiStageConfig, stage_id: str, runner: Runner) -> Iterator[Wire]:
    for name, entry in config.stages[stage_id].inputs.items():
        if declared := runner.inputs.get(name):
            producer, _, port = entry.source.partition(":")
            required = not declared.optional or entry.on_missing == "fail"
            yield Wire(producer, port, stage_id, name, declared.kind, declared.streaming, required)


def _settings(given: Mapping[str, Any], runner: Runner, where: str) -> tuple[Any, list[Problem]]:
    if runner.config is None:
        return None, [(f"{where}.{key}", f"runner '{runner.name}' takes no config") for key in given]
    return structure(to_raw(given), runner.config, where)


def _port(where: str, source: str, runners: Mapping[str, Runner]) -> tuple[Port | None, list[Problem]]:
    stage_id, _, name = source.partition(":")
    if stage_id not in runners:  # the request, or a runner already reported
        return None, []
    ports = runners[stage_id].ports
    if name not in ports:
        return None, [(where, f"stage '{stage_id}' has no port '{name}'; {choices(name, ports)}")]
    return ports[name], []


def _edge_problems(
    config: MultiStageConfig, wires: list[Wire], runners: Mapping[str, Runner]
) -> Iterator[Problem]:
    for wire in wires:
        where = f"stages.{wire.consumer}.inputs.{wire.input}"
        port, problems = _port(where, wire.source, runners)
        yield from problems
        if port is None:
            continue
        if port.kind != wire.kind:
            yield where, f"this input takes kind '{wire.kind}', but {wire.source} gives '{port.kind}'"
        lanes = config.lane_of(wire.producer), config.lane_of(wire.consumer)
        if port.transport == "device_tensor" and lanes[0] != lanes[1]:
            crossing = f"cannot cross from lane '{lanes[0]}' to lane '{lanes[1]}'"
            yield (
                where,
                f"{wire.source} is a device_tensor port, which {crossing}; put both stages on one lane",
            )


def _field_problems(wires: list[Wire]) -> Iterator[Problem]:
    first: dict[str, Wire] = {}
    for wire in wires:
        if wire.producer == REQUEST and (other := first.setdefault(wire.port, wire)).kind != wire.kind:
            clash = f"as '{wire.kind}' here, but as '{other.kind}' by stage '{other.consumer}'"
            yield f"stages.{wire.consumer}.inputs.{wire.input}", f"{wire.source} is read {clash}"
