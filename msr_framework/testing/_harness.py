"""One runner on the real executor, on the caller's thread, with its inputs arriving in lockstep."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs

from .._errors import RequestFailed
from .._kinds import kind_named
from .._plugins.registry import StageRegistry
from .._runtimes.cohorts import drive
from .._runtimes.loaded import open_executor
from .._stages.context import StageContext
from .._stages.interface import IStage
from .._stages.runner import Runner
from .._stages.shared import SharedResources
from .._topology.config import parse, to_raw
from ._trial import Chunks as Chunks
from ._trial import Observer, Trial, observed


@attrs.frozen
class Outcome:
    """What a runner gave for one request."""

    #: Port to its chunks, and to those chunks joined along time.
    chunks: Mapping[str, list[Any]]
    values: Mapping[str, Any]
    diagnostics: Mapping[str, Any]


class Harness:
    """A built stage to send requests through. Like an `Engine`, it never calls `reset`."""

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

        stage = {"runner": runner.name, "artifact": artifact, "max_batch": max_batch, "config": config or {}}
        topology = {
            "schema_version": 1,
            "terminals": {port: f"stage:{port}" for port in runner.ports},
            "lanes": {"main": {"device": device}},
            "stages": {"stage": stage | {"inputs": {name: f"request:{name}" for name in runner.inputs}}},
        }
        registry = StageRegistry([attrs.evolve(runner, build=build)])
        self._runner = runner
        self._timeout = timeout
        self._executor = open_executor(
            parse(to_raw(topology)), shared, registry, None, None, static_cohorts=True
        )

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
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _play(self, trials: Sequence[Trial]) -> None:
        executor = self._executor
        jobs = [executor.intake.new_job(trial.payload, trial.sinks) for trial in trials]
        for job in jobs:
            executor.intake.admit(job)
        self._observer.trials = {job.id: trial for job, trial in zip(jobs, trials, strict=True)}
        for job, trial in zip(jobs, trials, strict=True):
            executor.accept(job, timeout=self._timeout)
            trial.begin(job)
        drive(executor, jobs)
        self._observer.trials = {}
        if all(trial.response.ok for trial in trials):
            self._observer.wait_until_idle(self._timeout)

    def _outcome(self, trial: Trial) -> Outcome:
        if not trial.response.ok:
            raise RequestFailed(trial.response.error) from trial.raised
        chunks = trial.emitted()
        values = {port: kind_named(self._runner.ports[port].kind).gather(got) for port, got in chunks.items()}
        return Outcome(chunks, values, trial.response.stage_diagnostics.get("stage", {}))


def run(runner: Runner, inputs: Mapping[str, Any], **options: Any) -> Outcome:
    """Build a stage, run one request and close it. The options are `Harness`'s."""
    with Harness(runner, **options) as harness:
        return harness.run(inputs)
