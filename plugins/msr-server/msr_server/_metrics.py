"""Prometheus metrics, in a registry of the application's own."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric

import msr_framework as msr
from msr_server._admission import Admission

_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_OUTCOMES = ("completed", "cancelled", "failed", "refused", "full")


class Metrics:
    def __init__(self, engines: Mapping[str, msr.Engine], replica: str | None) -> None:
        self._engines, self._replica = engines, replica
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self.requests = self._counter("requests", "Requests by how they ended.", "outcome")
        self.stages = self._counter("stage_requests", "Requests through a stage.", "stage", "outcome")
        self.busy = self._counter("stage_busy_seconds", "A stage's time, counted for each request.", "stage")
        self.tokens = self._counter("tokens", "Tokens read and written.", "stage", "kind")
        self.queued = self._histogram("queue_seconds", "The wait for a first slot.")
        self.first = self._histogram("first_chunk_seconds", "The wait for a first chunk.", "terminal")
        self.total = self._histogram("request_seconds", "The length of a completed request.")

    def watch(self, admission: Admission) -> None:
        held = Gauge("msr_held_bytes", "What requests hold.", ["kind"], registry=self._registry)
        held.labels("bodies").set_function(lambda: admission.bodies.used)
        held.labels("uploads").set_function(lambda: admission.uploads.used)
        held.labels("media").set_function(lambda: admission.media.used)
        held.labels("answers").set_function(lambda: admission.answers.used)

    def of(self, model: str) -> "ModelMetrics":
        return ModelMetrics(self, model)

    def collect(self) -> Iterator[Metric]:
        for family in [*self._registry.collect(), *self._gauges()]:
            # A scrape reaches any one replica, whose counts must not pass for another's.
            label = {} if self._replica is None else {"replica": self._replica}
            family.samples = [
                sample._replace(labels=sample.labels | label)
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
            yield family

    def _gauges(self) -> list[Metric]:
        live = GaugeMetricFamily("msr_requests_live", "Requests that have not ended.", labels=["model"])
        pending = GaugeMetricFamily("msr_requests_pending", "Requests in the queue.", labels=["model"])
        slots = GaugeMetricFamily("msr_slots_held", "A stage's slots in use.", labels=["model", "stage"])
        for name, engine in self._engines.items():
            status = engine.status()
            live.add_metric([name], status.live)
            pending.add_metric([name], status.pending)
            for stage, held in status.slots_held.items():
                slots.add_metric([name, stage], held)
        return [live, pending, slots]

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"msr_{name}", text, ["model", *labels], registry=self._registry)

    def _histogram(self, name: str, text: str, *labels: str) -> Histogram:
        return Histogram(f"msr_{name}", text, ["model", *labels], registry=self._registry, buckets=_BUCKETS)


class ModelMetrics:
    def __init__(self, metrics: Metrics, model: str) -> None:
        self._all, self._model = metrics, model
        # A series that first appears at 1 shows no increase.
        for outcome in _OUTCOMES:
            metrics.requests.labels(model, outcome)

    def refused(self, outcome: str) -> None:
        self._all.requests.labels(self._model, outcome).inc()

    def ended(self, outcome: str, response: msr.Response) -> None:
        metrics, model, timings = self._all, self._model, response.timings
        metrics.requests.labels(model, outcome).inc()
        metrics.queued.labels(model).observe(timings.queued)
        if outcome == "completed":
            metrics.total.labels(model).observe(timings.total)
        for terminal, seconds in timings.first_chunk.items():
            metrics.first.labels(model, terminal).observe(seconds)
        for stage, seconds in timings.busy.items():
            blameless = outcome == "failed" and stage != response.failed_stage
            own = "skipped" if stage in response.skipped else "failed_elsewhere" if blameless else outcome
            metrics.stages.labels(model, stage, own).inc()
            metrics.busy.labels(model, stage).inc(seconds)
        for stage, usage in response.usage.items():
            metrics.tokens.labels(model, stage, "prompt").inc(usage.prompt_tokens)
            metrics.tokens.labels(model, stage, "completion").inc(usage.completion_tokens)
