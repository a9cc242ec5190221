"""`msr graph`."""

from __future__ import annotations

import json
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Annotated

import attrs
import typer
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from .._errors import choices
from .._topology.config import to_raw
from .._topology.routes import Condition, Wire, port_of, producer_of
from .._topology.shape import REQUEST
from .._topology.wiring import CheckedTopology
from .check import checked_topology, place_of
from .console import Settings, Topology, UsageError, console, write


@attrs.frozen
class _View:
    """What is drawn in full: the whole topology, or one request's route through it."""

    wires: Sequence[Wire]
    terminals: Mapping[str, tuple[str, ...]]
    #: Stage to the reason why it is off the route.
    dropped: dict[str, str]
    may_skip: Collection[str] = ()


def command(
    topology: Topology,
    fields: Annotated[
        list[str] | None, typer.Option("--field", metavar="NAME", help="A field that the request supplies.")
    ] = None,
    outputs: Annotated[
        list[str] | None, typer.Option("--output", metavar="NAME", help="A terminal that it attaches.")
    ] = None,
    mermaid: Annotated[bool, typer.Option("--mermaid", help="Print a Mermaid flowchart.")] = False,
    settings: Settings = None,
) -> None:
    """Draw a topology, or the route that given fields and outputs take."""
    checked = checked_topology(topology, settings)
    graph = checked.graph
    view = _View(graph.wires, graph.terminals, {})
    if fields or outputs:
        view = _route_view(checked, fields or list(graph.fields), outputs)
    if mermaid:
        write("\n".join(_mermaid(checked, view)) + "\n", sys.stdout)
        return
    _draw(checked, view)
    if fields or outputs:
        lines = [f"route: {', '.join(stage for stage in graph.order if stage not in view.dropped)}"]
        lines += [f"{stage} drops out: {why}" for stage, why in view.dropped.items()]
        lines += [f"{s} may be skipped: {_why_skipped(s, view)}" for s in graph.order if s in view.may_skip]
        write("\n".join(lines) + "\n", sys.stdout)


def _route_view(checked: CheckedTopology, fields: list[str], outputs: list[str] | None) -> _View:
    graph = checked.graph
    for what, names, known in (("field", fields, graph.fields), ("terminal", outputs, graph.terminals)):
        for name in names or ():
            if name not in known:
                raise UsageError(f"this topology has no {what} '{name}'; {choices(name, known)}")
    outputs = outputs or graph.reachable(fields) or list(graph.terminals)
    plan = graph.resolve(fields, outputs)
    working = list(plan.route.stages)
    for stage in working:
        working += [s for s in _servers(checked, stage) if s not in working]
    dropped = {
        stage: f"it needs {' and '.join(missing)}" if missing else "no attached terminal needs it"
        for stage, missing in graph.missing_fields(fields).items()
        if stage not in working
    }
    return _View(plan.wires, plan.terminals, dropped, plan.may_skip)


def _servers(checked: CheckedTopology, stage_id: str) -> dict[str, str]:
    """The stages that it `uses` or `calls`, each with that word."""
    used = checked.config.stages[stage_id].uses
    return ({used: "uses"} if used else {}) | dict.fromkeys(checked.graph.callees[stage_id], "calls")


def _work(checked: CheckedTopology, stage_id: str) -> list[str]:
    runner = checked.config.stages[stage_id].runner
    return [*[runner] * bool(runner), *(f"{how} {s}" for s, how in _servers(checked, stage_id).items())]


def _manner(wire: Wire) -> str:
    return "each " * wire.each + "template " * (wire.template is not None)


def _why_skipped(stage_id: str, view: _View) -> str:
    wires = [wire for wire in view.wires if wire.consumer == stage_id]
    if conditions := [str(wire) for wire in wires if isinstance(wire, Condition)]:
        return f"it runs {' and '.join(conditions)}"
    needs = [
        " or ".join(wire.sources)
        for wire in wires
        if wire.required and wire.constant is None and producer_of(wire.sources[-1]) in view.may_skip
    ]
    return f"it needs {' and '.join(needs)}"


def _origin(wire: Wire) -> str:
    if isinstance(wire, Condition):
        return str(wire)
    sources = " or ".join([*wire.sources, *([] if wire.constant is None else [_constant(wire)])])
    return "each " * wire.each + sources + " in a template" * (wire.template is not None)


def _constant(wire: Wire) -> str:
    text = json.dumps(to_raw(wire.constant), ensure_ascii=False, default=repr)
    return text if len(text) <= 32 else f"{text[:31]}…"


def _draw(checked: CheckedTopology, view: _View) -> None:
    config, screen = checked.config, console()
    if config.label:
        screen.print(config.label, style="bold")
    for name, stage_ids in _stages_by_lane(checked).items():
        rows = Table.grid(expand=True)
        rows.add_column(justify="right", vertical="middle", overflow="fold", ratio=6)
        rows.add_column(vertical="middle", overflow="fold", ratio=5)
        rows.add_column(vertical="middle", overflow="fold", ratio=5)
        for stage_id in stage_ids:
            into = [f"{_origin(wire)} ─▶" for wire in view.wires if wire.consumer == stage_id]
            onward = [
                f"─▶ {w.consumer}:{w.name}" for w in view.wires if stage_id in map(producer_of, w.sources)
            ]
            onward += [
                f"═▶ [{t}]" for t, sources in view.terminals.items() if stage_id in map(producer_of, sources)
            ]
            label = Text.assemble(
                (stage_id, "bold"), f" ×{checked.slots(stage_id)}\n", "\n".join(_work(checked, stage_id))
            )
            style = "dim" if stage_id in view.dropped else ""
            rows.add_row("\n".join(into), Panel(label, padding=0), "\n".join(onward), style=style)
        screen.print(
            Panel(rows, title=Text(_lane_title(checked, name)), title_align="left"),
            width=min(screen.width, 100),
        )


def _mermaid(checked: CheckedTopology, view: _View) -> Iterator[str]:
    graph = checked.graph
    # Numbered, since a stage may be called `end` or the like.
    nodes = {stage_id: f"s{index}" for index, stage_id in enumerate(graph.order)}
    fields = {name: f"f{index}" for index, name in enumerate(graph.fields)}
    yield "flowchart LR"
    for index, (lane, stage_ids) in enumerate(_stages_by_lane(checked).items()):
        yield f"  subgraph l{index}[{_label(_lane_title(checked, lane))}]"
        for stage_id in stage_ids:
            why = [f"drops out: {view.dropped[stage_id]}"] if stage_id in view.dropped else []
            yield f"    {nodes[stage_id]}[{_label(stage_id, *_work(checked, stage_id), *why)}]"
        yield "  end"
    taken = {(wire.key, source) for wire in view.wires for source in wire.sources}
    for index, wire in enumerate(graph.wires):
        for rank, source in enumerate(wire.sources):
            producer, port = producer_of(source), port_of(source)
            node = f"{fields[port]}([{_label(port)}])" if producer == REQUEST else nodes[producer]
            text = (
                str(wire)
                if isinstance(wire, Condition)
                else f"{'else ' * bool(rank)}{_manner(wire)}{wire.kind}"
            )
            arrow = "-->" if (wire.key, source) in taken else "-.->"
            yield f"  {node} {arrow}|{_label(text)}| {nodes[wire.consumer]}"
        if wire.constant is not None:
            text = f"{'else ' * bool(wire.sources)}{wire.kind}"
            arrow = "-.->" if wire.consumer in view.dropped else "-->"
            yield f"  c{index}[/{_label(_constant(wire))}/] {arrow}|{_label(text)}| {nodes[wire.consumer]}"
    for stage_id in graph.order:
        for other, how in _servers(checked, stage_id).items():
            yield f"  {nodes[stage_id]} -.-o|{how}| {nodes[other]}"
    for index, (name, sources) in enumerate(graph.terminals.items()):
        for rank, source in enumerate(sources):
            arrow = "==>" if source in view.terminals.get(name, ()) else "-.->"
            yield f"  {nodes[producer_of(source)]} {arrow}{'|else|' * bool(rank)} t{index}[[{_label(name)}]]"


def _label(*lines: str) -> str:
    escaped = (
        "".join(c if c.isalnum() or c in " .,:_-()" else f"#{ord(c)};" for c in line) for line in lines
    )
    return f'"{"<br>".join(escaped)}"'


def _stages_by_lane(checked: CheckedTopology) -> dict[str, list[str]]:
    lanes: dict[str, list[str]] = {}
    for stage_id in checked.graph.order:
        lanes.setdefault(checked.config.lane_of(stage_id), []).append(stage_id)
    return lanes


def _lane_title(checked: CheckedTopology, name: str) -> str:
    lane = checked.config.lanes[name]
    threads = f", threads {lane.threads}" if lane.threads else ""
    return f"lane {name}{place_of(checked, name)} ({lane.device}{threads})"
