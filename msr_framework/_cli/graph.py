"""`msr graph`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Annotated

import attrs
import typer
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from .._errors import choices
from .._topology.routes import Wire
from .._topology.shape import REQUEST
from .._topology.wiring import CheckedTopology
from .check import checked_topology
from .console import Settings, Topology, UsageError, console, write


@attrs.frozen
class _View:
    """What is drawn in full: the whole topology, or one request's route through it."""

    wires: list[Wire]
    terminals: list[str]
    #: Stage to the reason why it is off the route.
    dropped: dict[str, str]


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
    view = _View(list(graph.wires), list(graph.terminals), {})
    if fields or outputs:
        view = _route_view(checked, fields or list(graph.fields), outputs)
    if mermaid:
        write("\n".join(_mermaid(checked, view)) + "\n", sys.stdout)
        return
    _draw(checked, view)
    if fields or outputs:
        lines = [f"route: {', '.join(stage for stage in graph.order if stage not in view.dropped)}"]
        lines += [f"{stage} drops out: {why}" for stage, why in view.dropped.items()]
        write("\n".join(lines) + "\n", sys.stdout)


def _route_view(checked: CheckedTopology, fields: list[str], outputs: list[str] | None) -> _View:
    graph = checked.graph
    for what, names, known in (("field", fields, graph.fields), ("terminal", outputs, graph.terminals)):
        for name in names or ():
            if name not in known:
                raise UsageError(f"this topology has no {what} '{name}'; {choices(name, known)}")
    outputs = outputs or graph.reachable(fields) or list(graph.terminals)
    route, wires = graph.resolve(fields, outputs)
    dropped = {
        stage: f"it needs {' and '.join(missing)}" if missing else "no attached terminal needs it"
        for stage, missing in graph.missing_fields(fields).items()
        if stage not in route.stages
    }
    return _View(wires, outputs, dropped)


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
            into = [f"{wire.source} ─▶" for wire in view.wires if wire.consumer == stage_id]
            onward = [f"─▶ {wire.consumer}:{wire.input}" for wire in view.wires if wire.producer == stage_id]
            onward += [f"═▶ [{t}]" for t in view.terminals if checked.graph.terminals[t][0] == stage_id]
            label = Text.assemble(
                (stage_id, "bold"), f" ×{checked.slots(stage_id)}\n", config.stages[stage_id].runner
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
            yield f"    {nodes[stage_id]}[{_label(stage_id, checked.runners[stage_id].name, *why)}]"
        yield "  end"
    for wire in graph.wires:
        source = (
            f"{fields[wire.port]}([{_label(wire.port)}])"
            if wire.producer == REQUEST
            else nodes[wire.producer]
        )
        arrow = "-->" if wire in view.wires else "-.->"
        yield f"  {source} {arrow}|{_label(wire.kind)}| {nodes[wire.consumer]}"
    for index, (name, (stage_id, _)) in enumerate(graph.terminals.items()):
        yield f"  {nodes[stage_id]} {'==>' if name in view.terminals else '-.->'} t{index}[[{_label(name)}]]"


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
    return f"lane {name} ({lane.device}{f', threads {lane.threads}' if lane.threads else ''})"
