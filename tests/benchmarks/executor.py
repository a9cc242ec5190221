"""What the executor costs for a seat's step, a function's call and a run, beside an empty Python call."""

import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor

import attrs
from measure import in_turns, report

import msr_framework as msr
from msr_framework._topology.config import parse

STEPS = 200_000
MORE, BLOCKED, DONE = msr.Step.MORE, msr.Step.BLOCKED, msr.Step.DONE


class Source(msr.IStage):
    """Emits a chunk a step, and times its steps from the moment when every request is seated or queued."""

    go, start, end, left = False, 0.0, 0.0, 0

    def step(self, seat):
        if not self.go:
            return MORE
        self.start = self.start or time.perf_counter()
        self.left -= 1
        if self.left < 0:
            self.end = self.end or time.perf_counter()
            return DONE
        seat.emit("text", "x")
        return MORE


class CohortSource(Source):
    def step_cohort(self, seats):
        return [self.step(seat) for seat in seats]


class Relay(msr.IStage):
    def step(self, seat):
        text = seat.inputs["text"]
        for chunk in text.read():
            seat.emit("text", chunk)
        return DONE if text.ended else BLOCKED


def microseconds(seats, waiting=0, steps=STEPS, source=Source, relay=False):
    ports = {"text": msr.Port("text")}
    runners = msr.StageRegistry(
        [
            msr.Runner("source", build=source, ports=ports, batches=True),
            msr.Runner(
                "relay", build=Relay, inputs={"text": msr.Input("text", True)}, ports=ports, batches=True
            ),
        ]
    )
    stages = {
        "source": {"runner": "source", "max_batch": seats},
        "relay": {"runner": "relay", "max_batch": seats, "inputs": {"text": "source:text"}},
    }
    terminals = {"text": "relay:text" if relay else "source:text"}
    config = parse(
        {"schema_version": 1, "stages": stages, "terminals": terminals, "lanes": {"a": {"device": "cpu"}}}
    )
    with msr.Engine.load(config, runners=runners) as engine:
        # Nobody reads the sinks, so a seat's chunks pile up: its cost must not grow with them.
        requests = [engine.submit({}, msr.Sinks(text=msr.StreamChannel())) for _ in range(seats + waiting)]
        stage = engine.stage("source")
        while engine.status().slots_held["source"] < seats or engine._executor.lanes["a"].inbox.qsize():
            time.sleep(0.01)
        stage.left, stage.go = steps, True
        requests[0].result()
    return (stage.end - stage.start) / (steps * (1 + relay)) * 1e6


class Echo(msr.IStage):
    def step(self, seat):
        seat.emit("text", seat.inputs["text"].value)
        return DONE


ECHO = msr.Runner("echo", build=Echo, inputs={"text": msr.Input("text")}, ports={"text": msr.Port("text")})


@msr.stage
def plain(text: str) -> str:
    return text


@msr.stage
async def coroutine(text: str) -> str:
    return text


@msr.stage
def generator(text: str) -> Iterator[str]:
    yield from text


@msr.stage
async def async_generator(text: str) -> AsyncIterator[str]:
    for letter in text:
        yield letter


def per_request(runner, text="x", requests=3000):
    """One request at a time, from `submit` to its response, so that each change of thread counts."""
    stages = {"a": {"runner": runner.name, "inputs": {"text": "request:text"}}}
    topology = {"stages": stages, "terminals": {"text": "a:text"}, "lanes": {"a": {"device": "cpu"}}}
    with msr.Engine.load(
        parse({"schema_version": 1, **topology}), runners=msr.StageRegistry([runner])
    ) as engine:
        start = time.perf_counter()
        for _ in range(requests):
            engine.submit({"request:text": text}, msr.Sinks(text=msr.StreamChannel())).result()
        return (time.perf_counter() - start) / requests / len(text) * 1e6


@msr.stage
def caller(text: str, *, other: msr.Callee) -> str:
    return "".join(other(text=letter).result().text for letter in text)


def per_run(runner, items, called=False):
    """One request's runs at a stage with 8 slots: one for each item, or one call after another."""
    stages = {"a": {"runner": runner.name, "max_batch": 8, "inputs": {"text": {"each": "request:text"}}}}
    if called:
        wiring = {"inputs": {"text": "request:text"}, "config": {"other": "b"}}
        stages = {"a": {"runner": "caller", **wiring}, "b": {"runner": runner.name, "max_batch": 8}}
    topology = {"stages": stages, "terminals": {"text": "a:text"}, "lanes": {"a": {"device": "cpu"}}}
    registry = msr.StageRegistry([attrs.evolve(runner, batches=True), caller])
    with msr.Engine.load(parse({"schema_version": 1, **topology}), runners=registry) as engine:
        requests = max(1, 5000 // items)
        start = time.perf_counter()
        for _ in range(requests):
            assert len(engine.generate(text="x" * items if called else ["x"] * items).text) == items
        return (time.perf_counter() - start) / requests / items * 1e6


def thread_pool(calls=10_000):
    with ThreadPoolExecutor(1) as pool:
        start = time.perf_counter()
        for _ in range(calls):
            pool.submit(plain, "x").result()
        return (time.perf_counter() - start) / calls * 1e6


def empty_call():
    def nothing():
        pass

    start = time.perf_counter()
    for _ in range(1_000_000):
        nothing()
    return time.perf_counter() - start


CASES = {
    "8 seats": lambda: microseconds(8),
    "64 seats": lambda: microseconds(64),
    "256 seats": lambda: microseconds(256),
    "8 seats, step_cohort": lambda: microseconds(8, source=CohortSource),
    "256 seats, step_cohort": lambda: microseconds(256, source=CohortSource),
    "8 seats, two stages, BLOCKED between chunks": lambda: microseconds(8, steps=STEPS // 4, relay=True),
    "256 seats, two stages": lambda: microseconds(256, steps=STEPS // 4, relay=True),
    "8 seats, 100 waiting": lambda: microseconds(8, waiting=100),
    "8 seats, 10,000 waiting": lambda: microseconds(8, waiting=10_000),
    "1 seat, 1,000 chunks": lambda: microseconds(1, steps=1_000),
    "1 seat, 100,000 chunks": lambda: microseconds(1, steps=100_000),
}

CALLS = {
    "a request through an IStage": lambda: per_request(ECHO),
    "a request through a plain function": lambda: per_request(plain),
    "a request through a coroutine": lambda: per_request(coroutine),
    "a chunk from a generator": lambda: per_request(generator, "x" * 50_000, 1),
    "a chunk from an async generator": lambda: per_request(async_generator, "x" * 50_000, 1),
    "a call through ThreadPoolExecutor": thread_pool,
}

RUNS = {
    "a run of an IStage, 100 items": lambda: per_run(ECHO, 100),
    "a run of an IStage, 100,000 items": lambda: per_run(ECHO, 100_000),
    "a run of a plain function, 10,000 items": lambda: per_run(plain, 10_000),
    "a run of an IStage that a function calls and waits for": lambda: per_run(ECHO, 5000, called=True),
}

if __name__ == "__main__":
    figures = in_turns({"an empty Python call": empty_call, **CASES, **CALLS, **RUNS}, rounds=3, warmups=0)
    call = figures["an empty Python call"]
    report(
        "executor",
        [{"case": name, "us": us, "empty calls": us / call} for name, us in figures.items()],
    )
