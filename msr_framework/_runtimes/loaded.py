"""What `Engine` and `MultiStageRuntime` have in common."""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NoReturn, Self

from .._execution.executor import Executor
from .._execution.job import Job
from .._reports import Limits
from .._seats.request import Response
from .._stages.interface import IStage
from .._topology.config import MultiStageConfig
from .._topology.routes import Route, upstream
from .._topology.shape import REQUEST
from .results import unused


def wait_for(outcome: Future[Response]) -> Response:
    """The main thread wakes now and then. It would miss a Ctrl-C that came just as it fell asleep."""
    while not outcome.done() and threading.current_thread() is threading.main_thread():
        with suppress(TimeoutError):
            return outcome.result(0.2)
    return outcome.result()


class RequestSlot:
    """A request's place in a cohort."""

    def __init__(self, job: Job) -> None:
        self._job = job

    @property
    def request_id(self) -> int:
        return self._job.id

    @property
    def route(self) -> Route:
        return self._job.route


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
    def listed_fields(self) -> list[str]:
        """The fields that an `each` reads, which take a list of items."""
        graph = self._executor.topology.graph
        return [name for name in graph.fields if graph.is_listed(f"{REQUEST}:{name}")]

    @property
    def listed_terminals(self) -> list[str]:
        """The terminals of stages with an `each`, which give a chunk for each item."""
        graph = self._executor.topology.graph
        return [name for name, sources in graph.terminals.items() if any(map(graph.is_listed, sources))]

    def reachable(self, fields: Collection[str]) -> list[str]:
        """The terminals that a request with these fields may ask for."""
        return self._executor.topology.graph.reachable(fields)

    def outputs_of(
        self, response: Response, chunks: Mapping[str, list[Any]], asked: Collection[str] | None = None
    ) -> dict[str, Any]:
        """Each terminal's chunks as one value. An optional one that gave none is left out unless `asked`."""
        topology = self._executor.topology
        left_out = unused(topology, response, asked)
        return {name: topology.gather(name, given) for name, given in chunks.items() if name not in left_out}

    @property
    def callees(self) -> dict[str, tuple[str, ...]]:
        """Stage id to the stages that it may call."""
        return dict(self._executor.topology.graph.callees)

    @property
    def limits(self) -> dict[str, Limits]:
        """Stage id to what it can hold, for the stages that state that."""
        stated, host_of = self._executor.stated_limits, self.config.host_of
        return {s: limits for s in self._executor.topology.graph.order for limits in stated[host_of(s)]}

    def limits_of(self, terminal: str) -> Limits:
        """Those of a terminal's writer: the nearest stage that states any, or of branches the least."""
        stated = self.limits
        graph = self._executor.topology.graph
        writers = upstream(graph.terminals.get(terminal, ()), graph.wires, graph.callees, stop_at=stated)
        found = [stated[stage_id] for stage_id in writers if stage_id in stated]
        return Limits(
            context_tokens=min((it.context_tokens for it in found if it.context_tokens), default=None),
            cache_tokens=min((it.cache_tokens for it in found), default=0),
        )

    def stage(self, stage_id: str) -> IStage | None:
        """The built stage, for a caller who knows its runner. None for an unknown id, and after `close`."""
        if stage_id not in self.config.stages or self._executor.live.closed:
            return None
        return self._executor.scheduler_of(stage_id).stage

    def close(self) -> None:
        """Cancel what is live, close the stages and join the threads."""
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} owns threads and device memory, and cannot be copied")
