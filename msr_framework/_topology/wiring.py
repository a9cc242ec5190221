"""Holding a topology against its runners' declarations, before anything is downloaded or built."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from .._errors import choices
from .._kinds import Port, kind_named
from .._places import Place
from .._plugins.code import RunnerNotFound
from .._plugins.registry import StageRegistry, find_runner, origin
from .._stages.callee import Callee
from .._stages.runner import Runner
from .config import MultiStageConfig, StageConfig, to_raw, topology_error
from .deadlocks import deadlock_problems
from .optional import fitted
from .origins import folder_of
from .routes import Condition, Graph, Wire, port_of, producer_of
from .settings import found_in, settings_of
from .shape import REQUEST, as_tuple
from .strict import Problem
from .template import Template


@attrs.frozen
class CheckedTopology:
    """A topology that has passed every check, with all that is needed from the registry."""

    config: MultiStageConfig
    #: Where the relative artifacts of its own file start.
    root: Path
    graph: Graph
    runners: Mapping[str, Runner]
    #: Each loaded stage's runner as an error names it, and its config.
    origins: Mapping[str, str]
    settings: Mapping[str, Any]
    #: The lanes in use that run somewhere else.
    places: Mapping[str, Place] = attrs.Factory(dict)
    #: For their stages whose runner is no plugin's, but was added to the registry: its file or module.
    found_at: Mapping[str, str] = attrs.Factory(dict)

    @property
    def terminals(self) -> dict[str, str]:
        firsts = {name: sources[0] for name, sources in self.graph.terminals.items()}
        return {name: self.runners[producer_of(s)].ports[port_of(s)].kind for name, s in firsts.items()}

    @property
    def loaded(self) -> list[str]:
        """The stages that have a runner of their own, producers first."""
        return [stage_id for stage_id in self.graph.order if self.config.stages[stage_id].uses is None]

    def loaded_on(self, lane: str) -> list[str]:
        return [stage_id for stage_id in self.loaded if self.config.lane_of(stage_id) == lane]

    def gather(self, terminal: str, chunks: list[Any]) -> Any:
        """A terminal's value. Items that do not join are a list however few they are."""
        kind = kind_named(self.terminals[terminal])
        if kind.concatenate is None and any(map(self.graph.is_listed, self.graph.terminals[terminal])):
            return chunks
        return kind.gather(chunks)

    def slots(self, stage_id: str) -> int:
        host = self.config.stages[self.config.host_of(stage_id)]
        return host.max_batch if self.runners[stage_id].batches else 1

    def impure(self, stage_ids: Iterable[str]) -> list[str]:
        """Those that are not pure, among these stages and all that they may call."""
        found, to_check = [], list(stage_ids)
        for stage_id in to_check:
            to_check += self.graph.callees[stage_id]
            stated = self.config.stages[self.config.host_of(stage_id)].pure
            if not (self.runners[stage_id].pure if stated is None else stated):
                found.append(stage_id)
        return found


@attrs.frozen
class Resolved:
    """A loaded stage's runner, unless that was not found, and its config."""

    runner: Runner | None
    origin: str
    settings: Any
    problems: list[Problem]

    def calls(self, stage_id: str) -> dict[str, str]:
        """The config keys that name a stage."""
        return {key: it.stage_id for key, it in found_in(self.settings, f"stages.{stage_id}.config", Callee)}


def resolve_stage(config: MultiStageConfig, stage_id: str, registry: StageRegistry, root: Path) -> Resolved:
    key, name = f"stages.{stage_id}.runner", config.stages[stage_id].runner
    try:
        runner = find_runner(
            registry, name, folder_of(config._origins, key, name, config.folder), config.requires
        )
    except RunnerNotFound as error:
        return Resolved(None, "", None, [(key, str(error))])
    return Resolved(runner, origin(registry, name), *settings_of(config, stage_id, runner, root))


def check_wiring(
    config: MultiStageConfig, registry: StageRegistry, root: Path, known: Mapping[str, Resolved]
) -> CheckedTopology:
    """`known` has the stages whose runners another interpreter has found."""
    problems: list[Problem] = []
    wires: list[Wire] = []
    loaded = {stage_id: stage for stage_id, stage in config.stages.items() if stage.uses is None}
    runners, settings, calls, origins = {}, {}, {}, {}
    #: Each stage's own problems, so that they are reported together.
    faults: dict[str, list[Problem]] = {stage_id: [] for stage_id in config.stages}
    for stage_id in loaded:
        found = known.get(stage_id) or resolve_stage(config, stage_id, registry, root)
        faults[stage_id] += found.problems
        if found.runner is not None:
            runners[stage_id], settings[stage_id], origins[stage_id] = (
                found.runner,
                found.settings,
                found.origin,
            )
            calls[stage_id] = found.calls(stage_id)
            faults[stage_id] += _callee_problems(calls[stage_id], config)
    runners = {s: runners[config.host_of(s)] for s in config.stages if config.host_of(s) in runners}
    config = fitted(config, runners)
    terminals = {name: as_tuple(sources) for name, sources in config.terminals.items()}
    knows_all_calls = not any(faults.values())
    serving = _only_serving(config, calls, knows_all_calls=knows_all_calls)
    for stage_id, stage in config.stages.items():
        wires += _conditions(stage_id, stage)
        if (runner := runners.get(stage_id)) is not None:
            name = config.stages[config.host_of(stage_id)].runner
            problems += _input_problems(stage_id, stage, runner, name, needs_inputs=stage_id not in serving)
            wires += _wires(stage_id, stage, runner)
        problems += faults[stage_id]
        if stage_id in serving and knows_all_calls:
            problems += _idle_condition_problems(stage_id, stage)
    problems += [*_edge_problems(config, wires, runners), *_field_problems(wires)]
    problems += _terminal_problems(terminals, runners)
    if problems:
        raise topology_error(config.path, config._origins, problems)
    callees = {s: tuple(dict.fromkeys(calls[config.host_of(s)].values())) for s in config.stages}
    graph = Graph(callees, wires, terminals)
    if problems := list(deadlock_problems(config, graph, calls)):
        raise topology_error(config.path, config._origins, problems)
    return CheckedTopology(config, root, graph, runners, origins, settings)


def _callee_problems(named: Mapping[str, str], config: MultiStageConfig) -> Iterator[Problem]:
    for key, callee in named.items():
        if callee not in config.stages:
            yield key, f"unknown stage '{callee}'; {choices(callee, config.stages)}"


def _only_serving(
    config: MultiStageConfig, calls: Mapping[str, Mapping[str, str]], *, knows_all_calls: bool
) -> set[str]:
    """The stages that others use or call, and whose own ports nobody reads. They need no inputs."""
    stages = config.stages.values()
    wanted = {stage.uses for stage in stages} | {s for named in calls.values() for s in named.values()}
    read = [source for sources in config.terminals.values() for source in as_tuple(sources)]
    read += [source for stage in stages for entry in stage.inputs.values() for source in entry.sources]
    read += [test.source for stage in stages for test in (stage.when, stage.unless) if test]
    # Where a caller's config is wrong, its callee should not be blamed as well.
    unread = {s for s, stage in config.stages.items() if s in wanted or not (knows_all_calls or stage.inputs)}
    return unread - set(map(producer_of, read))


def _idle_condition_problems(stage_id: str, stage: StageConfig) -> Iterator[Problem]:
    """Whoever wrote it takes the stage for guarded."""
    for condition in _conditions(stage_id, stage):
        yield (
            condition.key,
            "this would decide nothing: nobody reads this stage's ports, and a call or a 'uses' does not "
            "test its conditions; put it on the stage that calls or uses it",
        )


def _input_problems(
    stage_id: str, stage: StageConfig, runner: Runner, runner_name: str, *, needs_inputs: bool
) -> Iterator[Problem]:
    where, its_runner = f"stages.{stage_id}.inputs", f"runner '{runner_name}'"
    for name, entry in stage.inputs.items():
        if name not in runner.inputs:
            yield f"{where}.{name}", f"{its_runner} has no such input; {choices(name, runner.inputs)}"
            continue
        if entry.on_missing == "skip" and not runner.inputs[name].optional:
            yield f"{where}.{name}.on_missing", f"{its_runner} requires this input: it cannot be skipped"
        kind = kind_named(runner.inputs[name].kind)
        if entry.template is not None and kind.name != "text":
            yield (
                f"{where}.{name}.template",
                f"a template makes text, but this input takes kind '{kind.name}'",
            )
        for key, constant in (("value", entry.value), ("default", entry.default)):
            try:
                if constant is not None:
                    kind.check(to_raw(constant))
            except (TypeError, ValueError) as error:
                yield f"{where}.{name}.{key}", f"this input takes kind '{kind.name}': {error}"
    if not needs_inputs:
        return
    for name, declared in runner.inputs.items():
        if name not in stage.inputs and not declared.optional:
            yield f"{where}.{name}", f"{its_runner} requires this {declared.kind} input, and it is not wired"
    if runner.one_of and not stage.inputs.keys() & set(runner.one_of):
        yield where, f"{its_runner} requires one of the inputs {', '.join(runner.one_of)}, and none is wired"


def _wires(stage_id: str, stage: StageConfig, runner: Runner) -> Iterator[Wire]:
    for name, entry in stage.inputs.items():
        if (declared := runner.inputs.get(name)) is None:
            continue
        wire = Wire(
            consumer=stage_id,
            name=name,
            kind=declared.kind,
            sources=as_tuple(entry.source),
            required=not declared.optional or entry.on_missing == "fail",
            streaming=declared.streaming,
            one_of=name in runner.one_of,
            constant=entry.default if entry.value is None else entry.value,
        )
        if entry.each is None and entry.template is None:
            yield wire
            continue
        # Without one of these sources, the stage would run on something else than was written.
        template = None if entry.template is None else Template.read(entry.template)
        wire = attrs.evolve(wire, kind="text" if template else wire.kind, required=True, template=template)
        if entry.each is not None:
            yield attrs.evolve(wire, sources=as_tuple(entry.each), each=True)
        if template is not None:
            yield from (attrs.evolve(wire, sources=(source,)) for source in template.sources)
            if not template.names:
                yield attrs.evolve(wire, template=None, constant=template.texts[0])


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
    mapped = {wire.consumer for wire in wires if wire.each}
    for wire, source in _each_source(wires):
        port, problems = _port(wire.key, source, runners)
        yield from problems
        if port is None:
            continue
        if port.kind not in (wire.kind, wire.field_kind):
            yield wire.key, _wrong_kind(wire, source, port.kind)
        elif producer_of(source) in mapped and not (
            wire.each or wire.streaming or kind_named(wire.kind).concatenate
        ):
            how = "read it with 'each', or as a stream (Iterator[T] in a function)"
            if isinstance(wire, Condition):
                how = "a condition decides once for all items, so a function must make one flag of them"
            gives = f"{source} gives a chunk for each item, and chunks of kind '{port.kind}' cannot be joined"
            yield wire.key, f"{gives}; {how}"
        lanes = config.lane_of(producer_of(source)), config.lane_of(wire.consumer)
        if port.transport == "device_tensor" and lanes[0] != lanes[1]:
            crossing = f"cannot cross from lane '{lanes[0]}' to lane '{lanes[1]}'"
            yield wire.key, f"{source} is a device_tensor port, which {crossing}; put both stages on one lane"


def _wrong_kind(wire: Wire, source: str, kind: str) -> str:
    if not isinstance(wire, Condition):
        takes = "a template takes text" if wire.template else f"this input takes kind '{wire.kind}'"
        problem = f"{takes}, but {source} gives '{kind}'"
        if wire.each and kind == "data":
            problem += "; a list that a function returns is one item, so yield its elements (Iterator[T])"
        return problem
    if kind == "text":
        return f'{source} is text, which needs equals: {wire.name} = {{ from = "{source}", equals = "..." }}'
    if kind == "flag":
        return f'{source} is a flag, which takes no equals: {wire.name} = "{source}"'
    return f"a condition reads a flag, or text with equals, but {source} gives '{kind}'"


def _field_problems(wires: list[Wire]) -> Iterator[Problem]:
    first: dict[str, Wire] = {}
    # Inputs first: they say what a field is, and a condition on it has to agree.
    for wire, source in _each_source(sorted(wires, key=lambda wire: isinstance(wire, Condition))):
        if (
            producer_of(source) != REQUEST
            or (other := first.setdefault(source, wire)).field_kind == wire.field_kind
        ):
            continue
        if isinstance(wire, Condition):
            yield wire.key, f"{_wrong_kind(wire, source, other.field_kind)} (see {other.key})"
        else:
            clash = f"as '{wire.field_kind}' here, but as '{other.field_kind}' by stage '{other.consumer}'"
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
