"""Prometheus metrics, in a registry of the application's own."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

import msr_framework as msr

_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_OUTCOMES = ("completed", "cancelled", "failed", "refused", "full")
_Labels = tuple[str, ...]


class Metrics:
    def __init__(self, replica: str | None) -> None:
        self._replica, self._registry = replica, CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self.requests = self._counter("requests", "Requests by how they ended.", "outcome")
        self.stages = self._counter("stage_requests", "Requests through a stage.", "stage", "outcome")
        self.busy = self._counter(
            "stage_busy_seconds", "A stage's time in calls, each counted once.", "stage"
        )
        self.work = self._counter("stage_work_seconds", "Requests' time in a stage's work.", "stage")
        self.wait = self._counter("stage_wait_seconds", "Requests' time waiting for a stage.", "stage")
        self.held = self._counter("stage_held_seconds", "A stage's pauses for a full consumer.", "stage")
        self.tokens = self._counter("tokens", "Tokens read and written.", "stage", "kind")
        self.queued = self._histogram("queue_seconds", "The wait for a first slot.")
        self.first = self._histogram("first_chunk_seconds", "The wait for a first chunk.", "terminal")
        self.total = self._histogram("request_seconds", "The length of a completed request.")
        self.reloads = Counter(
            "msr_reloads", "Reloads by how they ended.", ["outcome"], registry=self._registry
        )
        for outcome in ("completed", "failed"):
            self.reloads.labels(outcome)
        #: After a reload, a model has several until the older ones have ended their requests.
        self._engines: dict[msr.Engine, str] = {}
        self._in_use_before: dict[_Labels, float] = {}
        self._lock = threading.Lock()

    def watch_rooms(self, used: Mapping[str, Callable[[], int]]) -> None:
        held = Gauge("msr_held_bytes", "What requests hold.", ["kind"], registry=self._registry)
        for kind, read in used.items():
            held.labels(kind).set_function(read)

    def watch(self, engines: Mapping[str, msr.Engine]) -> None:
        with self._lock:
            self._engines |= {engine: name for name, engine in engines.items()}

    def forget(self, engine: msr.Engine) -> None:
        """Its time in use stays counted, so that a counter never falls."""
        with self._lock:
            name, before = self._engines.pop(engine), self._in_use_before
            for stage, seconds in engine.status().in_use.items():
                before[name, stage] = before.get((name, stage), 0.0) + seconds

    def of(self, model: str) -> "ModelMetrics":
        return ModelMetrics(self, model)

    def collect(self) -> Iterator[Metric]:
        for family in [*self._registry.collect(), *self._of_engines()]:
            # A scrape reaches any one replica, whose counts must not pass for another's.
            label = {} if self._replica is None else {"replica": self._replica}
            family.samples = [
                sample._replace(labels=sample.labels | label)
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
            yield family

    def _of_engines(self) -> Iterator[Metric]:
        with self._lock:
            statuses = [(name, engine.status()) for engine, name in self._engines.items()]
            in_use = list(self._in_use_before.items())
        in_use += (((name, stage), n) for name, it in statuses for stage, n in it.in_use.items())
        slots = [((name, stage), n) for name, it in statuses for stage, n in it.slots_held.items()]
        queued = [((name, stage), n) for name, it in statuses for stage, n in it.queued.items()]
        live = [((name,), it.live) for name, it in statuses]
        pending = [((name,), it.pending) for name, it in statuses]
        gauge = functools.partial(_family, GaugeMetricFamily)
        yield gauge("requests_live", "Requests that have not ended.", live)
        yield gauge("requests_pending", "Requests in the queue.", pending)
        yield gauge("slots_held", "A stage's slots in use.", slots, "stage")
        yield gauge("stage_queued", "Runs that wait for one of a stage's slots.", queued, "stage")
        yield _family(CounterMetricFamily, "stage_in_use_seconds", "A stage's time at work.", in_use, "stage")

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"msr_{name}", text, ["model", *labels], registry=self._registry)

    def _histogram(self, name: str, text: str, *labels: str) -> Histogram:
        return Histogram(f"msr_{name}", text, ["model", *labels], registry=self._registry, buckets=_BUCKETS)


def _family(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    text: str,
    values: Iterable[tuple[_Labels, float]],
    *labels: str,
) -> Metric:
    sums: dict[_Labels, float] = {}
    for key, value in values:
        sums[key] = sums.get(key, 0) + value
    family = kind(f"msr_{name}", text, labels=["model", *labels])
    for key, value in sums.items():
        family.add_metric(key, value)
    return family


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
        for stage in timings.busy:
            blameless = outcome == "failed" and stage != response.failed_stage
            own = "skipped" if stage in response.skipped else "failed_elsewhere" if blameless else outcome
            metrics.stages.labels(model, stage, own).inc()
        for stage, times in timings.stages.items():
            metrics.busy.labels(model, stage).inc(times.used)
            metrics.work.labels(model, stage).inc(times.work)
            metrics.wait.labels(model, stage).inc(times.wait)
            metrics.held.labels(model, stage).inc(times.held)
        for stage, usage in response.usage.items():
            metrics.tokens.labels(model, stage, "prompt").inc(usage.prompt_tokens)
            metrics.tokens.labels(model, stage, "completion").inc(usage.completion_tokens)
