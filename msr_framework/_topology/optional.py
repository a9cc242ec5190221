"""A topology's `optional` inputs and terminals, which a runner put in another's place need not have."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from .._stages.runner import Runner
from .config import MultiStageConfig
from .routes import port_of, producer_of
from .shape import as_tuple


def fitted(config: MultiStageConfig, runners: Mapping[str, Runner]) -> MultiStageConfig:
    """The config without the optional keys that name an input or a port which is not there."""

    def lacks_ports(sources: str | tuple[str, ...] | None) -> bool:
        ends = [(runners.get(producer_of(source)), port_of(source)) for source in as_tuple(sources)]
        return bool(ends) and all(runner is not None and port not in runner.ports for runner, port in ends)

    stages: Any = dict(config.stages)
    for stage_id, runner in runners.items():
        inputs: Any = {
            name: entry
            for name, entry in config.stages[stage_id].inputs.items()
            if f"stages.{stage_id}.inputs.{name}" not in config.optional
            or (name in runner.inputs and not lacks_ports(entry.source or entry.each))
        }
        stages[stage_id] = attrs.evolve(config.stages[stage_id], inputs=inputs)
    terminals: Any = {
        name: sources
        for name, sources in config.terminals.items()
        if f"terminals.{name}" not in config.optional or not lacks_ports(sources)
    }
    return attrs.evolve(config, stages=stages, terminals=terminals)
