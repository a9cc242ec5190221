"""Where a request's time goes, and how much each stage is in use. No test here reads a real clock."""

import json
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future

import pytest
from stepped_clock import SteppedClock
from toys import DONE, MORE, PATIENCE, Gate, ask, config_of, eventually, shout, shouter, speller, toy

import msr_framework as msr


@pytest.fixture
def clock(monkeypatch):
    return SteppedClock(monkeypatch)


@pytest.fixture
def load(closing):
    def load(stages, terminal, *runners):
        config = config_of(stages, {"text": terminal})
        return closing(msr.Engine.load(config, runners=msr.StageRegistry(runners)))

    return load


def near(expected):
    return pytest.approx(expected, abs=1e-3)


def parts(response):
    """What is not nothing of each stage's wait and work and of the rest, once they are seen to add up."""
    timings = response.timings
    found = {f"{s} {key}": getattr(it, key) for s, it in timings.stages.items() for key in ("wait", "work")}
    found["outside"] = timings.outside
    assert sum(found.values()) == pytest.approx(timings.total, abs=1e-9) and min(found.values()) >= 0
    return {name: round(seconds, 3) for name, seconds in found.items() if seconds > 1e-3}


def echo(name, act, **keys):
    def step(seat):
        act()
        seat.emit("text", seat.inputs["text"].value)
        return DONE

    return toy(name, step=step, **keys)


def in_every_form(act):
    def plain(text: str) -> str:
        return act() or text

    async def coroutine(text: str) -> str:
        return act() or text

    def generator(text: str) -> Iterator[str]:
        yield act() or text

    async def async_generator(text: str) -> AsyncIterator[str]:
        yield act() or text

    def batch(text: list[str]) -> list[str]:
        return act() or text

    def step_cohort(seats):
        act()
        return [seat.emit("text", "x") or DONE for seat in seats]

    functions = {
        it.__name__: msr.stage(it, name="slow") for it in (plain, coroutine, generator, async_generator)
    }
    return functions | {
        "batch": msr.stage(batch, name="slow", batch=True),
        "step": echo("slow", act),
        "step_cohort": toy("slow", step_cohort=step_cohort),
        "admit": echo("slow", lambda: None, admit=lambda seat: act()),
    }


def submit_together(engine, count):
    with next(iter(engine._executor.lanes.values())).held():
        requests = [ask(engine, "a")[0] for _ in range(count)]
    return [request.result(PATIENCE) for request in requests]


@pytest.mark.parametrize("form", in_every_form(None))
def test_a_stages_time_is_its_work_and_its_use_whatever_its_form(engine_of, clock, lanes, form):
    slow = in_every_form(lambda: clock.spend(3))[form]
    engine = engine_of(echo("first", lambda: clock.spend(1)), slow, echo("last", lambda: None), lanes=lanes)
    response = engine.generate(text="a").response
    found = parts(response)
    # On two lanes, `slow` may begin while `first` is still in its `finish`.
    assert found["first work"] + found["slow work"] == near(4) and found["slow work"] >= 1.5
    assert list(response.timings.stages) == ["first", "slow", "last"]
    assert response.timings.stages["slow"].used == near(3)
    assert response.timings.stages["last"].start == near(4)
    assert engine.status().in_use == near({"first": 1, "slow": 3, "last": 0})


def test_a_wait_for_a_later_stages_slot_is_that_stages(engine_of, clock):
    gate = Gate()

    @msr.stage
    def slow(text: str) -> str:
        gate.hold()
        clock.spend(5)
        return text

    engine = engine_of(echo("quick", lambda: None), slow, width=1)
    requests = [ask(engine, "a")[0] for _ in range(3)]
    eventually(lambda: engine.status().queued == {"quick": 0, "slow": 2})
    gate.open()
    responses = [request.result(PATIENCE) for request in requests]
    assert parts(responses[2]) == {"slow wait": 10, "slow work": 5}
    own = responses[2].timings.stages["slow"]
    assert (own.start, own.queued, own.end, responses[2].timings.queued) == near((0, 10, 15, 0))
    assert engine.status().waited == near({"quick": 0, "slow": 15})


@pytest.mark.parametrize("form", ["step_cohort", "batch"])
def test_a_batched_step_is_used_once_and_lasts_its_whole_time_for_each_request(engine_of, clock, form):
    engine = engine_of(in_every_form(lambda: clock.spend(8))[form])
    for response in submit_together(engine, 4):
        assert parts(response) == {"slow work": 8}
        assert (response.timings.stages["slow"].used, response.timings.busy["slow"]) == near((2, 8))
    assert engine.status().in_use == near({"slow": 8})


def test_calls_side_by_side_count_once_in_the_total_and_in_the_use(load, clock):
    meeting = threading.Barrier(4, lambda: clock.spend(2))

    @msr.stage
    def model(text: str) -> str:
        meeting.wait(PATIENCE)
        return text

    stages = {
        "m": {"runner": "model", "max_batch": 4},
        "items": {"uses": "m", "inputs": {"text": {"each": "request:text"}}},
    }
    engine = load(stages, "items:text", model)
    response = engine.generate(text=list("abcdefgh")).response
    assert parts(response) == {"items work": 4} and response.timings.stages["items"].used == near(16)
    assert engine.status().in_use == near({"m": 4})


def test_the_time_of_a_call_is_the_callees(load, clock):
    seen = []

    @msr.stage
    async def caller(text: str, *, other: msr.Callee) -> str:
        clock.spend(1)
        for _ in range(2):
            seen.append((await other(text=text)).response)
        return text

    def once_the_caller_waits():
        eventually(lambda: "caller" not in engine.status().busy_for)
        clock.spend(3)

    stages = {
        "caller": {"runner": "caller", "inputs": {"text": "request:text"}, "config": {"other": "slow"}},
        "slow": {"runner": "slow"},
    }
    engine = load(stages, "caller:text", caller, in_every_form(once_the_caller_waits)["plain"])
    assert parts(engine.generate(text="a").response) == {"caller work": 1, "slow work": 6}
    assert [parts(response) for response in seen] == [{"slow work": 3}] * 2
    assert engine.status().in_use == near({"caller": 1, "slow": 6})


def test_a_producer_that_is_held_back_is_not_to_blame(engine_of, clock):
    gate = Gate()

    def slowly(seat):
        if not seat.state:
            seat.state = True
            gate.hold()
        return shout(seat)

    def flood(seat):
        seat.emit("text", "x")
        return DONE if seat._run.held_for > 1 else MORE

    engine = engine_of(speller(step=flood), shouter(step=slowly), lanes=2)
    request, _ = ask(engine, "a")
    gate.reached()
    eventually(lambda: request._job.runs["spell"].paused_at)
    clock.spend(7)
    gate.open()
    response = request.result(PATIENCE)
    assert parts(response) == near({"shout work": 7})
    assert response.timings.stages["spell"].held == near(7)
    assert engine.status().in_use == near({"spell": 0, "shout": 7})


def test_a_slow_reader_and_a_slow_pusher_are_outside(engine_of, clock):
    engine = engine_of(speller())
    request, channel = ask(engine, "abc", msr.StreamChannel(capacity=1))
    eventually(lambda: request._job.runs["spell"].paused_at)
    clock.spend(2)
    assert list(channel) == ["a", "b", "c"]
    assert parts(request.result(PATIENCE)) == {"outside": 2}
    assert request.result().timings.stages["spell"].held == near(2)
    request, _ = ask(engine, pushed := msr.StreamChannel())
    eventually(request._job.runs["spell"].is_idle)
    clock.spend(3)
    pushed.close()
    assert parts(request.result(PATIENCE)) == {"outside": 3}


def test_a_stage_that_waits_for_work_of_its_own_is_in_use_until_that_ends(engine_of, clock):
    done = Future()
    engine = engine_of(toy("remote", step=lambda seat: DONE if done.done() else seat.wait(done)))
    request, _ = ask(engine, "a")
    eventually(lambda: request._job.runs["remote"].aside)
    clock.spend(4)
    assert (engine.status().in_use, engine.status().busy_for) == (near({"remote": 4}), {})
    with engine._executor.lanes["lane0"].held():
        done.set_result(None)
        clock.spend(1)
    assert parts(request.result(PATIENCE)) == {"remote wait": 1, "remote work": 4}


def test_a_request_that_ends_in_a_queue_or_in_a_call_still_adds_up(engine_of, clock):
    gate = Gate()
    engine = engine_of(in_every_form(gate.hold)["plain"], shouter(), lanes=2, width=1)
    inside, behind = ask(engine, "a")[0], ask(engine, "b")[0]
    gate.reached()
    eventually(
        lambda: engine.status().queued["slow"] and not engine._executor.schedulers["slow"].use.step_start
    )
    clock.spend(6)
    # So that the stage that never began is the first to finish.
    with engine._executor.lanes["lane0"].held():
        behind.cancel()
        eventually(lambda: len(behind._job._open) == 1)
    inside.cancel()
    assert parts(behind.result(PATIENCE)) == {"slow wait": 6}
    assert parts(inside.result(PATIENCE)) == {"slow work": 6}
    assert list(inside.result().timings.stages) == ["slow"]
    clock.spend(1)
    assert engine.status().in_use == near({"slow": 7, "shout": 0})
    gate.open()


def test_a_static_cohorts_times_count_from_run(runtime_of, clock):
    runtime = runtime_of(echo("only", lambda: clock.spend(1), admit=lambda seat: clock.spend(9)))
    ask(runtime, "a")
    clock.spend(5)
    assert [parts(response) for response in runtime.run()] == [{"only work": 1}]


def test_a_trace_has_each_stages_span_with_its_wait_and_its_share_in_use(engine_of, clock, tmp_path):
    engine = engine_of(echo("first", lambda: clock.spend(1)), echo("slow", lambda: clock.spend(3)))
    with engine._executor.tracing(tmp_path / "trace.json"):
        engine.generate(text="a")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event.get("cat") == "stage" and event["name"] == "slow"]
    assert [event["ts"] / 1e6 for event in spans] == near([1, 4])
    assert (spans[0]["args"]["work"], spans[0]["args"]["wait"]) == near((3, 0))
    assert next(event for event in events if event["ph"] == "C")["args"] == near(
        {"first": 0.25, "slow": 0.75}
    )
