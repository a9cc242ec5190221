"""One runner in an `Engine`, with its inputs arriving in lockstep."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import wait
from typing import Any, Self

import attrs

from .._errors import RequestFailed
from .._execution.executor import PATIENCE_SECONDS
from .._functions.decorator import stage as as_stage
from .._kinds import kind_named
from .._plugins.registry import StageRegistry
from .._runtimes.engine import Engine, Request
from .._stages.context import StageContext
from .._stages.interface import IStage
from .._stages.runner import Runner
from .._stages.shared import SharedResources
from .._topology.config import parse, to_raw
from ._trial import Chunks as Chunks
from ._trial import Observer, Trial, observed

_ID = "stage"


@attrs.frozen
class Outcome:
    """What a runner gave for one request."""

    #: Port to its chunks, and to those chunks joined along time.
    chunks: Mapping[str, list[Any]]
    values: Mapping[str, Any]
    diagnostics: Mapping[str, Any]


class Harness:
    """A built stage to send requests through.

    Where its `config` would name a callee, give a function or a runner that stands in for that stage.
    """

    _observer: Observer

    def __init__(
        self,
        runner: Runner,
        *,
        config: Mapping[str, Any] | None = None,
        artifact: str | os.PathLike[str] | None = None,
        max_batch: int = 1,
        device: str = "cpu",
        shared: SharedResources | None = None,
        timeout: float | None = None,
    ) -> None:
        def build(ctx: StageContext) -> IStage:
            self._observer = observed(runner.build(ctx))
            return self._observer

        stand_ins: dict[str, Runner] = {}
        config = _with_stand_ins(config or {}, (), stand_ins)
        stages = {name: {"runner": it.name, "max_batch": max_batch} for name, it in stand_ins.items()}
        stage = {"runner": runner.name, "artifact": artifact, "max_batch": max_batch, "config": config}
        topology = {
            "schema_version": 1,
            "terminals": {port: f"{_ID}:{port}" for port in runner.ports},
            "lanes": {"main": {"device": device}},
            "stages": {_ID: stage | {"inputs": {name: f"request:{name}" for name in runner.inputs}}} | stages,
        }
        registry = StageRegistry([attrs.evolve(runner, build=build), *stand_ins.values()])
        self._runner = runner
        self._timeout = timeout
        self._engine = Engine.load(parse(to_raw(topology)), shared, registry)

    @property
    def stage(self) -> Any:
        """The stage that the runner built."""
        return self._observer.stage

    def run(self, inputs: Mapping[str, Any]) -> Outcome:
        """One request: input name to a value or to `Chunks`. Raises `Refused` or `RequestFailed`."""
        return self.run_many([inputs])[0]

    def run_many(self, requests: Sequence[Mapping[str, Any]]) -> list[Outcome]:
        """Several requests at once. Those beyond `max_batch` take slots as they come free."""
        trials = [Trial(self._runner, inputs) for inputs in requests]
        self._play(trials)
        return [self._outcome(trial) for trial in trials]

    def close(self) -> None:
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _play(self, trials: Sequence[Trial]) -> None:
        observer, requests = self._observer, list[Request]()
        self._engine._executor.check_process()
        self._engine._executor.live.check_open()
        (lane,) = self._engine._executor.lanes.values()
        try:
            # So that they take their first step together, and a test sees the same batches every time.
            with lane.held():
                try:
                    for trial in trials:
                        observer.next = trial
                        requests.append(
                            self._engine.submit(trial.payload, trial.sinks, timeout=self._timeout)
                        )
                        trial.begin(requests[-1])
                except BaseException:
                    _cancel(requests)
                    raise
            for request in requests:
                request.result()
        finally:
            _cancel(requests)
            wait([request._outcome for request in requests], PATIENCE_SECONDS)
            observer.trials, observer.next = {}, None
        if all(trial.response.ok for trial in trials):
            self._observer.wait_until_idle(self._timeout)

    def _outcome(self, trial: Trial) -> Outcome:
        if not trial.response.ok:
            raise RequestFailed(trial.response.error) from trial.raised
        chunks = trial.emitted()
        values = {port: kind_named(self._runner.ports[port].kind).gather(got) for port, got in chunks.items()}
        return Outcome(chunks, values, trial.response.stage_diagnostics.get(_ID, {}))


def _cancel(requests: Sequence[Request]) -> None:
    for request in requests:
        request.cancel()


def _with_stand_ins(value: Any, at: tuple[str, ...], found: dict[str, Runner]) -> Any:
    """The config with the id of a new stage in place of each function or runner."""
    if isinstance(value, Mapping):
        return {key: _with_stand_ins(item, (*at, str(key)), found) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_stand_ins(item, (*at, str(index)), found) for index, item in enumerate(value)]
    if not (isinstance(value, Runner) or callable(value)):
        return value
    name = "-".join(at) if at != (_ID,) else f"{_ID}-callee"
    found[name] = attrs.evolve(
        value if isinstance(value, Runner) else as_stage(value), name=f"stand-in.{name}"
    )
    return name


def run(runner: Runner, inputs: Mapping[str, Any], **options: Any) -> Outcome:
    """Build a stage, run one request and close it. The options are `Harness`'s."""
    with Harness(runner, **options) as harness:
        return harness.run(inputs)
