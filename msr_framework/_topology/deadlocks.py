"""Finding the wiring in which runs that hold slots could wait for each other's slots for ever.

Without `uses` and calls, a stage only ever waits for those before it, and there is no such ring.
"""

from __future__ import annotations

import graphlib
from collections.abc import Iterator, Mapping

from .config import MultiStageConfig
from .routes import Graph, Wire, producer_of
from .shape import REQUEST
from .strict import Problem

#: A loaded stage, to each one that it may wait for while it holds a slot, with the key that causes it.
_Waits = dict[str, dict[str, str]]


def deadlock_problems(
    config: MultiStageConfig, graph: Graph, calls: Mapping[str, Mapping[str, str]]
) -> Iterator[Problem]:
    """`calls` has, for each loaded stage, the config keys that name a callee."""
    waits: _Waits = {
        host: {config.host_of(callee): key for key, callee in named.items()} for host, named in calls.items()
    }
    for key, ring in _rings(waits):
        yield key, f"the stages call each other in a ring: {' -> '.join(ring)}"
    call_keys = {key for named in calls.values() for key in named}
    for stage_id, wire, needed in _waits_for_streams(config, graph, waits):
        for host in sorted(needed):
            waits[config.host_of(stage_id)].setdefault(host, wire.key)
    for key, ring in _rings(waits, spared=call_keys):
        yield (
            key,
            f"this could deadlock: while it reads this stream, a run holds a slot of '{ring[0]}', and the "
            f"stream may need one ({' waits for '.join(ring)}); give the stage a runner of its own, or an "
            "input that does not stream",
        )


def _waits_for_streams(
    config: MultiStageConfig, graph: Graph, calls: _Waits
) -> list[tuple[str, Wire, set[str]]]:
    """For each streaming input that is read in a slot, the loaded stages whose slots it may wait for."""
    found = []
    #: The slots that a stage may need from the request's start on; and after its first chunk.
    at_all: dict[str, set[str]] = {REQUEST: set()}
    once_begun: dict[str, set[str]] = {REQUEST: set()}
    for stage_id in graph.order:
        host, wires, maps = config.host_of(stage_id), graph.into[stage_id], stage_id in graph.each
        at_all[stage_id] = {host}.union(*(at_all[producer_of(s)] for wire in wires for s in wire.sources))
        once_begun[stage_id] = set(calls[host]) | ({host} if maps else set())
        streams = [wire for wire in wires if (wire.each if maps else wire.streaming)]
        # A run gets its slot when one stream has begun. If that is the only one, its producer has a slot too.
        needs = once_begun if len({wire.name for wire in streams}) == 1 else at_all
        for wire in streams:
            needed = set[str]().union(*(needs[producer_of(source)] for source in wire.sources))
            if wire.template is not None and not wire.each and needs is once_begun:
                # A template begins only when it is complete.
                needed = set()
            once_begun[stage_id] |= needed
            if not maps:
                found.append((stage_id, wire, needed))
    return found


def _rings(waits: _Waits, spared: set[str] | None = None) -> Iterator[tuple[str, list[str]]]:
    """Each with the key of one of its waits, which is then cut so that the next ring can show."""
    while True:
        try:
            graphlib.TopologicalSorter(waits).prepare()
            return
        except graphlib.CycleError as error:
            ring = error.args[1][:0:-1]
        while waits[ring[0]][ring[1 % len(ring)]] in (spared or ()):
            ring = [*ring[1:], ring[0]]
        yield waits[ring[0]].pop(ring[1 % len(ring)]), [*ring, ring[0]]
