"""`msr bench`, on a clock that only the stages move."""

import json
import random
import sys
import time
import types
from pathlib import Path

import pytest
from stepped_clock import SteppedClock

import msr_framework as msr
from msr_framework._cli import bench
from msr_framework._cli.bottleneck import Load, find_bottleneck

#: Every form of stage. Each passes on some text, and tells the test's `world` whenever it works.
STEPS = '''
from collections.abc import AsyncIterator, Iterator

import attrs
from bench_world import work

import msr_framework as msr


@msr.stage
def plain(text: str, ctx: msr.StageContext, other: str = "") -> str:
    work(ctx.stage_id)
    if text == "bad":
        raise OSError("no good")
    return text[:3]


@msr.stage
async def coroutine(text: str, ctx: msr.StageContext, other: str = "") -> str:
    return work(ctx.stage_id) or text[:3]


@msr.stage
def generator(text: Iterator[str], ctx: msr.StageContext, other: str = "") -> Iterator[str]:
    for chunk in text:
        yield work(ctx.stage_id) or chunk


@msr.stage
async def async_generator(
    text: AsyncIterator[str], ctx: msr.StageContext, other: str = ""
) -> AsyncIterator[str]:
    async for chunk in text:
        yield work(ctx.stage_id) or chunk


@msr.stage(batch=True)
def batch(text: list[str], ctx: msr.StageContext, other: list[str] = "") -> list[str]:
    return work(ctx.stage_id) or [one[:3] for one in text]


@msr.stage
def caller(text: str, ctx: msr.StageContext, other: str = "", *, callee: msr.Callee) -> str:
    return work(ctx.stage_id) or callee(text=text).result().text


class Steps(msr.IStage):
    """A flood is far more chunks than a slow consumer lets it get ahead by."""

    def step(self, seat):
        work(self.ctx.stage_id)
        return self.advance(seat)

    def advance(self, seat):
        seat.state = (seat.state or 0) + 1
        floods = seat.inputs["text"].value == "flood"
        for _ in range(40 if floods else 1):
            seat.emit("text", "x")
        return msr.Step.MORE if seat.state < (12 if floods else 3) else msr.Step.DONE


class Cohort(Steps):
    def step_cohort(self, seats):
        work(self.ctx.stage_id)
        return [self.advance(seat) for seat in seats]


INPUTS = {"text": msr.Input("text"), "other": msr.Input("text", optional=True)}
steps = msr.Runner("steps", build=Steps, inputs=INPUTS, ports={"text": msr.Port("text")}, batches=True)
cohort = attrs.evolve(steps, name="cohort", build=Cohort)
'''
FORMS = ["plain", "coroutine", "generator", "async_generator", "batch", "steps", "cohort"]


@pytest.fixture
def run(command, monkeypatch):
    """Benches the stages, each of which takes so many seconds a call. Gives the status, stdout and stderr."""
    clock, engines, costs = SteppedClock(monkeypatch), [], {}

    def work(stage_id):
        if stage_id in costs:
            # Else a stage that the system has put aside in the middle of a call would seem to be slow too.
            deadline = time.monotonic() + 1
            while set(engines[-1].status().busy_for) != {stage_id} and time.monotonic() < deadline:
                time.sleep(0.0002)
            clock.spend(costs[stage_id])

    def drive(engine, *rest, real=bench._drive):
        engines.append(engine)
        return real(engine, *rest)

    def run(topology, slow, flags="--json", lines=('{"text": "abc"}',)):
        costs.clear()
        costs.update(slow)
        Path("t.toml").write_text("schema_version = 1\n" + topology)
        Path("r.jsonl").write_text("\n".join(lines))
        return command(f"bench t.toml --requests r.jsonl {flags}")

    monkeypatch.setitem(sys.modules, "bench_world", types.SimpleNamespace(work=work))
    monkeypatch.setattr(bench, "_drive", drive)
    Path("steps.py").write_text(STEPS)
    return run


def stage(name, form, source="request:text", slots=1, more=""):
    keys = [f'runner = "steps.py:{form}"', f"max_batch = {slots}", f'inputs.text = "{source}"', more]
    return "\n".join([f"[stages.{name}]", *keys, ""])


def random_topology(rng):
    """Gives it with the ids of its loaded stages. All are on the route, or are used or called by it."""
    lanes = [f"lane{index}" for index in range(rng.randint(1, 3))]
    tables, sources, loaded = [f'[lanes.{lane}]\ndevice = "cpu"' for lane in lanes], ["request:text"], []

    def load(name, form):
        loaded.append(name)
        keys = f'lane = "{rng.choice(lanes)}"\nmax_batch = {rng.choice([1, 2, 8])}'
        return f'[stages.{name}]\nrunner = "steps.py:{form}"\n{keys}\n'

    for index in range(rng.randint(2, 5)):
        name, form, how = f"s{index}", rng.choice(FORMS), rng.choice(["own", "own", "each", "uses", "call"])
        if how in ("uses", "call"):
            tables.append(load(f"m{index}", form))
        if how == "uses":
            table = f'[stages.{name}]\nuses = "m{index}"\n'
        else:
            table = (
                load(name, "caller") + f'config.callee = "m{index}"\n' if how == "call" else load(name, form)
            )
        table += f'inputs.text{".each" * (how == "each")} = "{rng.choice(sources)}"\n'
        tables.append(table + f'inputs.other = "{rng.choice(sources)}"\n' * rng.randint(0, 1))
        sources.append(f"{name}:text")
    terminals = "\n".join(f'{source.partition(":")[0]} = "{source}"' for source in sources[1:])
    return "\n".join([*tables, "[terminals]", terminals]), loaded


@pytest.mark.parametrize("seed", range(40))
def test_a_slow_stage_is_named_wherever_it_is_planted(run, seed):
    topology, loaded = random_topology(rng := random.Random(seed))
    slow = rng.choice(loaded)
    status, out, err = run(topology, {slow: 0.01}, "--json --concurrency 1,4 --count 6")
    assert status == 0, err
    result = json.loads(out)
    assert [result["bottleneck"], *(level["bottleneck"] for level in result["levels"])] == [slow] * 3
    for level in result["levels"]:
        assert max(level["stages"], key=lambda name: level["stages"][name]["use"]) == slow


def test_the_consumer_is_named_though_requests_queue_at_the_producer_that_it_holds_back(run):
    topology = (
        'terminals.text = "voice:text"\n'
        + stage("llm", "cohort")
        + stage("voice", "generator", "llm:text", 8)
    )
    _, out, _ = run(topology, {"voice": 0.01}, "--json --concurrency 4 --count 4", ['{"text": "flood"}'])
    (level,) = json.loads(out)["levels"]
    assert level["bottleneck"] == "voice" and level["stages"]["llm"]["use"] < 0.01
    assert level["stages"]["llm"]["held"] > 0 and level["stages"]["llm"]["queued"] > 0


def finding(stages, first, second):
    """How requests pile up depends on real time, so these figures of the stages `a` and `b` are given."""
    Path("t.toml").write_text('schema_version = 1\nterminals.text = "b:text"\n' + stages)
    usual = {"use": 1, "on_lane": 0, "at_once": 1, "work": 1, "wait": 0, "queued": 0, "held": 0}
    with msr.Engine.load("t.toml") as engine:
        return find_bottleneck(
            engine._executor, {"a": Load(**usual | first), "b": Load(**usual | second)}, 16
        )


@pytest.mark.parametrize(
    ("form", "first", "second", "expected"),
    [
        ("cohort", {"on_lane": 1, "at_once": 2, "work": 9}, {"use": 0.9, "wait": 5}, "b"),
        ("cohort", {"on_lane": 1, "at_once": 14, "work": 9}, {"use": 0.8}, "a"),
        ("cohort", {"on_lane": 1, "at_once": 8, "wait": 9, "held": 1}, {"use": 0.9}, "b"),
        ("coroutine", {"at_once": 5, "work": 9}, {"use": 0.9}, "b"),
        ("plain", {"work": 1.1}, {"use": 0.97, "wait": 5}, "b"),
    ],
    ids=["small batches", "full batches", "held back", "few calls side by side", "both full"],
)
def test_a_stage_that_is_always_in_use_is_not_named_if_it_has_room(run, form, first, second, expected):
    assert (
        finding(stage("a", form, slots=16) + stage("b", "plain", "a:text"), first, second).stage_id
        == expected
    )


def test_the_figures_are_those_of_the_requests(run):
    topology = 'terminals.text = "only:text"\n' + stage("only", "plain")
    status, out, _ = run(topology, {"only": 0.5}, "--json --concurrency 1")
    (level,) = json.loads(out)["levels"]
    assert (status, level["requests"], level["failed"]) == (0, 4, 0)
    assert (level["seconds"], level["throughput"]) == pytest.approx((2, 2), abs=1e-3)
    assert level["total"] == pytest.approx({"p50": 0.5, "p95": 0.5, "p99": 0.5}, abs=1e-3)
    assert level["first_chunk"]["text"] == pytest.approx(level["total"], abs=1e-3)
    _, out, err = run(topology, {"only": 0.5}, "--concurrency 1")
    assert "1 at a time: 2.00 requests/s (4 requests in 2.00 s)" in out and "bottleneck: only." in out
    assert "only 100% 1.0 500.0 ms 0.0 ms" in " ".join(out.split()) and "sent more than once" in err


IDLE, QUEUE = {"use": 0.01, "work": 0.01}, {"wait": 3, "queued": 3}


@pytest.mark.parametrize(
    ("first", "second", "settings"),
    [
        (("plain", IDLE), ("batch", QUEUE), ["stages.b.max_batch=4"]),
        (("plain", IDLE | QUEUE), ("coroutine", {}), ["stages.a.max_batch=4"]),
        (("plain", IDLE), ("steps", QUEUE | {"on_lane": 1}), []),
        (
            ("steps", {"use": 0.3, "on_lane": 0.3}),
            ("steps", {"use": 0.7, "on_lane": 0.7}),
            ["lanes.main.device=auto", "lanes.b.device=auto", "stages.b.lane=b"],
        ),
    ],
    ids=["its own slots", "the slots before it", "steps that are not batched", "a shared lane"],
)
def test_the_settings_to_try_suit_the_cause_and_load(run, first, second, settings):
    found = finding(stage("a", first[0]) + stage("b", second[0], "a:text"), first[1], second[1])
    assert (found.stage_id, list(found.settings)) == ("b", settings)
    with msr.Engine.load("t.toml", overrides=msr.parse_overrides(found.settings)) as engine:
        assert (engine.config.lane_of("a") != engine.config.lane_of("b")) == ("stages.b.lane=b" in settings)


def test_failed_requests_are_counted_and_told_and_are_in_no_percentile(run):
    topology = 'terminals.text = "only:text"\n' + stage("only", "plain")
    status, out, err = run(topology, {}, "--json --concurrency 1", ['{"text": "a"}', '{"text": "bad"}'])
    assert (status, json.loads(out)["levels"][0]["failed"]) == (1, 2)
    assert "2 of 4 requests failed; the first was line 2: stage 'only' failed" in err
    status, out, _ = run(topology, {}, "--json --concurrency 1", ['{"text": "bad"}'])
    assert (status, json.loads(out)["bottleneck"], json.loads(out)["levels"][0]["total"]) == (1, None, {})


@pytest.mark.parametrize(
    ("flags", "lines", "message"),
    [
        ("--concurrency 1,many", ["{}"], "--concurrency takes numbers from 1 to 4096"),
        ("--concurrency 0", ["{}"], "--concurrency takes numbers"),
        ("--count 3", ["{}"], "--count 3 is too few to keep 16 requests in flight"),
        ("", ["", " "], "r.jsonl holds no requests"),
        ("", ['{"text": "a", "id": 1}', "", "{"], "line 3: not valid JSON"),
        ("", ['{"txet": "a"}'], "line 1: this topology has no field 'txet'"),
        ("--output audio", ['{"text": "a"}'], "no terminal 'audio'"),
    ],
)
def test_a_mistake_is_named_before_anything_loads(run, flags, lines, message):
    status, out, err = run('terminals.text = "only:text"\n' + stage("only", "plain"), {}, flags, lines)
    assert (status, out) == (2, "") and message in err and "loading" not in err
