"""Which stages a request passes through: a pure function of its fields and its sinks."""

from __future__ import annotations

import graphlib
from collections.abc import Collection, Iterable, Mapping

import attrs

from .._errors import Refused
from .shape import REQUEST


@attrs.frozen
class Wire:
    """One wired input. `producer` is a stage id, or "request" with a field as `port`."""

    producer: str
    port: str
    consumer: str
    input: str
    kind: str
    streaming: bool
    required: bool

    @property
    def source(self) -> str:
        return f"{self.producer}:{self.port}"


@attrs.frozen
class Route:
    """A request's active stages, producers first, and the edges between them.

    An edge is a pair: `"stage:port"` and `"stage:input"`.
    """

    stages: tuple[str, ...]
    edges: tuple[tuple[str, str], ...]


class Graph:
    """A checked topology's wiring."""

    def __init__(self, stages: Iterable[str], wires: Iterable[Wire], terminals: Mapping[str, str]) -> None:
        self.wires = tuple(wires)
        self.terminals = {name: source.partition(":")[::2] for name, source in terminals.items()}
        self.fields = {wire.port: wire.kind for wire in self.wires if wire.producer == REQUEST}
        self.into = {stage: [wire for wire in self.wires if wire.consumer == stage] for stage in stages}
        producers = {stage: [wire.producer for wire in wires] for stage, wires in self.into.items()}
        self.order = [s for s in graphlib.TopologicalSorter(producers).static_order() if s != REQUEST]

    def missing_fields(self, supplied: Collection[str]) -> dict[str, list[str]]:
        """For each stage, the fields that it cannot do without and did not get: none if it is available."""
        missing: dict[str, list[str]] = {}
        for stage in self.order:
            lacks = set()
            for wire in self.into[stage]:
                if wire.required and wire.producer != REQUEST:
                    lacks.update(missing[wire.producer])
                elif wire.required and wire.port not in supplied:
                    lacks.add(wire.source)
            missing[stage] = sorted(lacks)
        return missing

    def reachable(self, supplied: Collection[str]) -> list[str]:
        missing = self.missing_fields(supplied)
        return [name for name, (stage, _) in self.terminals.items() if not missing[stage]]

    def resolve(self, supplied: Collection[str], attached: Iterable[str]) -> tuple[Route, list[Wire]]:
        """The route, and every wire that carries something on it, from the request too."""
        missing = self.missing_fields(supplied)
        active = set()
        for terminal in attached:
            stage, _ = self.terminals[terminal]
            if missing[stage]:
                raise Refused(
                    f"terminal '{terminal}' cannot be reached without {' and '.join(missing[stage])}"
                )
            active.add(stage)
        live = []
        for stage in reversed(self.order):
            for wire in self.into[stage] if stage in active else ():
                if wire.port in supplied if wire.producer == REQUEST else not missing[wire.producer]:
                    live.append(wire)
                    active.add(wire.producer)
        edges = [
            (w.source, f"{w.consumer}:{w.input}") for w in self.wires if w in live and w.producer != REQUEST
        ]
        return Route(tuple(stage for stage in self.order if stage in active), tuple(edges)), live
