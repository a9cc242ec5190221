"""What `Engine` and `MultiStageRuntime` have in common."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NoReturn, Self

from .._execution.executor import Executor
from .._execution.loading import load_executor
from .._plugins.registry import StageRegistry
from .._reports import Limits
from .._stages.interface import IStage
from .._stages.shared import SharedResources
from .._topology.config import MultiStageConfig, TopologySource, open_topology
from .._topology.wiring import check_wiring


class LoadedTopology:
    _executor: Executor

    def __init__(self, executor: Executor | None = None) -> None:
        if not isinstance(executor, Executor):
            raise TypeError(f"use {type(self).__name__}.load(topology)")
        self._executor = executor

    @property
    def config(self) -> MultiStageConfig:
        """The topology, with any overrides applied."""
        return self._executor.topology.config

    @property
    def fields(self) -> dict[str, str]:
        """The request fields that the topology reads: name to kind."""
        return dict(self._executor.topology.graph.fields)

    @property
    def terminals(self) -> dict[str, str]:
        """What a sink may be attached to: name to kind."""
        return self._executor.topology.terminals

    @property
    def limits(self) -> dict[str, Limits]:
        """Stage id to what it can hold, for the stages that state that."""
        return {s.id: limits for s in self._executor.schedulers.values() for limits in s.stated_limits}

    def limits_of(self, terminal: str) -> Limits:
        """Those of a terminal's writer: the nearest stage that states any, or of branches the least."""
        stated = self.limits
        found = [stated[stage_id] for stage_id in self._executor.topology.graph.nearest(terminal, stated)]
        return Limits(
            context_tokens=min((it.context_tokens for it in found if it.context_tokens), default=None),
            cache_tokens=min((it.cache_tokens for it in found), default=0),
        )

    def stage(self, stage_id: str) -> IStage | None:
        """The built stage, for a caller who knows its runner. None for an unknown id, and after `close`."""
        scheduler = self._executor.schedulers.get(stage_id)
        return None if scheduler is None or self._executor.live.closed else scheduler.stage

    def close(self) -> None:
        """Cancel what is live, close the stages and join the threads."""
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} owns threads and device memory, and cannot be copied")


def open_executor(
    source: TopologySource,
    shared: SharedResources | None,
    runners: StageRegistry | None,
    config_root: str | os.PathLike[str] | None,
    overrides: Mapping[str, Any] | None,
    *,
    static_cohorts: bool,
) -> Executor:
    topology = check_wiring(open_topology(source, overrides), runners, config_root)
    shared = SharedResources() if shared is None else shared
    return load_executor(topology, shared, static_cohorts=static_cohorts)
