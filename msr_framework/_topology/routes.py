"""Which stages a request may pass through: a pure function of the fields it supplies and of its sinks."""

from __future__ import annotations

import graphlib
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import attrs

from .._errors import Refused
from .shape import REQUEST
from .template import Template


def producer_of(source: str) -> str:
    return source.partition(":")[0]


def port_of(source: str) -> str:
    return source.partition(":")[2]


@attrs.frozen(eq=False, kw_only=True)
class Wire:
    """One wired input of a stage. An input with a template has one for each source in it."""

    consumer: str
    name: str
    kind: str
    #: Each is `stage:port` or `request:field`. The first that is there is taken.
    sources: tuple[str, ...]
    required: bool
    streaming: bool = False
    #: Whether it is among the inputs of which its stage needs at least one.
    one_of: bool = False
    #: What is taken if no source is, or None.
    constant: Any = None
    #: Whether its stage runs once for each item that it brings.
    each: bool = False
    template: Template | None = None

    @property
    def key(self) -> str:
        inner = ".each" if self.each else ".template" if self.template else ""
        return f"stages.{self.consumer}.inputs.{self.name}{inner}"

    @property
    def field_kind(self) -> str:
        """The kind of a request's field that it reads."""
        return "images" if self.each and self.kind == "image" else self.kind


@attrs.frozen(eq=False, kw_only=True)
class Condition(Wire):
    """A `when` or an `unless`, by its `name`. It has one source."""

    equals: tuple[str, ...] | None

    @property
    def key(self) -> str:
        return f"stages.{self.consumer}.{self.name}"

    def lets_run(self, value: str | bool | None) -> bool:
        """None is a request field that was not supplied."""
        return (bool(value) if self.equals is None else value in self.equals) == (self.name == "when")

    def __str__(self) -> str:
        texts = " or ".join(json.dumps(text, ensure_ascii=False) for text in self.equals or ())
        return f"{self.name} {self.sources[0]}{texts and f' equals {texts}'}"


@attrs.frozen
class Route:
    """The stages that a request may run, producers first, and the edges between them.

    An edge is a pair: `"stage:port"` and `"stage:input"`, or `"stage:when"` or `"stage:unless"`.
    """

    stages: tuple[str, ...]
    edges: tuple[tuple[str, str], ...]


@attrs.frozen
class Plan:
    """A route with what is needed to connect it. Wires and terminals keep only the sources that may win."""

    route: Route
    wires: tuple[Wire, ...]
    terminals: Mapping[str, tuple[str, ...]]
    may_skip: frozenset[str]
    callees: Mapping[str, tuple[str, ...]]
    #: Each terminal's `writers`, where no stage is skipped and where every source may yet win.
    _writers: dict[tuple[str, ...] | None, Mapping[str, tuple[str, ...]]] = attrs.field(
        factory=dict, init=False, eq=False, repr=False
    )

    def writers(self, skipped: tuple[str, ...] | None) -> Mapping[str, tuple[str, ...]]:
        """`upstream` of each terminal. With None, before the request has run, no callee counts."""
        if (found := self._writers.get(skipped)) is None:
            callees = {} if skipped is None else self.callees
            found = {
                name: upstream(ends, self.wires, callees, skipped) for name, ends in self.terminals.items()
            }
            if not skipped:
                self._writers[skipped] = found
        return found


def upstream(
    terminal: tuple[str, ...],
    wires: Sequence[Wire],
    callees: Mapping[str, tuple[str, ...]],
    skipped: tuple[str, ...] | None = None,
    stop_at: Collection[str] = (),
) -> tuple[str, ...]:
    """The stages whose output leads to a terminal, nearest first, each followed by those that it calls.

    A condition is no output. Of several sources, the first that was not `skipped` counts; before that is
    known (None), all do. What lies behind a stage in `stop_at` is left out.
    """
    found: dict[str, None] = {}
    followed, to_follow = {REQUEST}, [terminal]
    for sources in to_follow:
        running = [stage for stage in map(producer_of, sources) if stage not in (skipped or ())]
        for stage in running if skipped is None else running[:1]:
            if stage in followed:
                continue
            followed.add(stage)
            working = [stage]
            for caller in working:
                working += () if caller in stop_at else callees.get(caller, ())
            found.update(dict.fromkeys(working))
            if not any(one in stop_at for one in working):
                to_follow += (
                    w.sources for w in wires if w.consumer == stage and not isinstance(w, Condition)
                )
    return tuple(found)


class Graph:
    """A checked topology's wiring."""

    def __init__(
        self,
        callees: Mapping[str, tuple[str, ...]],
        wires: Iterable[Wire],
        terminals: Mapping[str, tuple[str, ...]],
    ) -> None:
        #: Every stage, to those that it may call.
        self.callees = callees
        self.wires = tuple(wires)
        self.terminals = terminals
        read = [(source, w) for w in self.wires for source in w.sources if producer_of(source) == REQUEST]
        self.fields = {port_of(source): wire.field_kind for source, wire in read}
        #: The stages that run once for each item.
        self.each = frozenset(wire.consumer for wire in self.wires if wire.each)
        self._listed_fields = frozenset(source for source, wire in read if wire.each)
        self.into = {stage: [wire for wire in self.wires if wire.consumer == stage] for stage in callees}
        producers = {
            stage: [producer_of(source) for wire in wires for source in wire.sources]
            for stage, wires in self.into.items()
        }
        self.order = [s for s in graphlib.TopologicalSorter(producers).static_order() if s != REQUEST]

    def missing_fields(self, supplied: Collection[str]) -> dict[str, list[str]]:
        """For each stage, the fields that it cannot do without and did not get: none if it is available."""
        return _Availability(self, supplied).missing

    def reachable(self, supplied: Collection[str]) -> list[str]:
        available = _Availability(self, supplied)
        return [name for name, sources in self.terminals.items() if not available.lacks(sources)]

    def is_listed(self, source: str) -> bool:
        """Whether its chunks are items: it is a field that an `each` reads, or a port of such a stage."""
        return source in self._listed_fields or producer_of(source) in self.each

    def resolve(self, supplied: Collection[str], attached: Iterable[str]) -> Plan:
        available = _Availability(self, supplied)
        terminals = {}
        for name in attached:
            if lacks := available.lacks(self.terminals[name]):
                raise Refused(f"terminal '{name}' cannot be reached without {' and '.join(lacks)}")
            terminals[name] = available.contenders(self.terminals[name])
        active = {producer_of(source) for sources in terminals.values() for source in sources}
        narrowed: dict[Wire, Wire] = {}
        for stage in reversed(self.order):
            for wire in self.into[stage] if stage in active else ():
                sources = available.contenders(wire.sources)
                active.update(map(producer_of, sources))
                if isinstance(wire, Condition):
                    narrowed[wire] = wire
                elif sources or wire.constant is not None:
                    narrowed[wire] = attrs.evolve(wire, sources=sources)
        wires = tuple(narrowed[wire] for wire in self.wires if wire in narrowed)
        edges = [(s, f"{w.consumer}:{w.name}") for w in wires for s in w.sources if producer_of(s) != REQUEST]
        route = Route(tuple(stage for stage in self.order if stage in active), tuple(edges))
        return Plan(route, wires, terminals, frozenset(route.stages) - available.sure, self.callees)


class _Availability:
    """Which stages a set of fields makes available, and which of those no condition can skip."""

    def __init__(self, graph: Graph, supplied: Collection[str]) -> None:
        self.missing: dict[str, list[str]] = {}
        self.sure = {REQUEST}
        self._supplied = supplied
        for stage in graph.order:
            needed = [wire for wire in graph.into[stage] if wire.required and wire.constant is None]
            missing = {field for wire in needed for field in self.lacks(wire.sources)}
            group = [wire for wire in graph.into[stage] if wire.one_of]
            has_one = not group or any(wire.constant is not None for wire in group)
            if not has_one:
                missing.update(self.lacks(source for wire in group for source in wire.sources))
            self.missing[stage] = sorted(missing)
            tested = any(isinstance(wire, Condition) for wire in graph.into[stage])
            has_one = has_one or any(map(self._has_a_sure_source, group))
            if not tested and has_one and all(map(self._has_a_sure_source, needed)):
                self.sure.add(stage)

    def lacks(self, sources: Iterable[str]) -> list[str]:
        """What a request would have to add for one of the sources to be available."""
        each = [self._lacks(source) for source in sources]
        fewest = min(map(len, each))
        if fewest != 1:
            return next(fields for fields in each if len(fields) == fewest)
        # Any one of these would do. As a set, they keep the message from growing with the graph.
        return [
            " or ".join(sorted({f for fields in each if len(fields) == 1 for f in fields[0].split(" or ")}))
        ]

    def contenders(self, sources: Iterable[str]) -> tuple[str, ...]:
        """The available sources, up to the first that is sure to run."""
        found = []
        for source in sources:
            if not self._lacks(source):
                found.append(source)
                if producer_of(source) in self.sure:
                    break
        return tuple(found)

    def _has_a_sure_source(self, wire: Wire) -> bool:
        return any(producer_of(source) in self.sure for source in self.contenders(wire.sources))

    def _lacks(self, source: str) -> list[str]:
        if producer_of(source) == REQUEST:
            return [] if port_of(source) in self._supplied else [source]
        return self.missing[producer_of(source)]
