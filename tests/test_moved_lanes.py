"""What a lane keeps when it is moved, and the hook that moves it. The far sides are threads here."""

import collections
import dataclasses
import datetime
import enum
import json
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import pytest
import torch
from toys import (
    BLOCKED,
    DONE,
    MORE,
    PATIENCE,
    STREAM,
    Gate,
    ask,
    chain,
    check_times_add_up,
    config_of,
    eventually,
    forever,
    inject,
    shouter,
    spell,
    speller,
    toy,
)

import msr_framework as msr
from msr_framework._elsewhere import replicas
from msr_framework._elsewhere.values import pack, unpack
from msr_framework._seats.devices import Placement
from msr_framework._topology.config import rechecked, to_raw


@pytest.fixture
def moved(threaded, closing):
    """A chain of runners, by default with its first lane moved."""

    def load(*runners, lanes=1, width=4, where=("lane0",), replicas=1, taps=(), **options):
        config, _, registry = chain(*runners, lanes=lanes, width=width, taps=taps)
        return closing(
            threaded.load(config, registry, {lane: {"replicas": replicas} for lane in where}, **options)
        )

    return load


def crossed(value):
    buffers = []
    text = json.dumps(pack(value, buffers))
    return unpack(json.loads(text), [memoryview(bytes(buffer)) for buffer in buffers])


class Colour(enum.Enum):
    RED = "red"


class Span(NamedTuple):
    start: float
    colour: Colour


@dataclasses.dataclass(frozen=True)
class Box:
    spans: list


@pytest.mark.parametrize(
    "value",
    [
        "\ud800 é\0",
        2**80,
        float("inf"),
        [None, True, (1, 2.0), {3: {"list": ["tuple"]}, (4,): frozenset({5})}],
        {"bytes": b"\0\xff", "none": b"", "own": bytearray(b"x")},
        Box([Span(0.5, Colour.RED)]),
        [Path("a/b"), datetime.date(2030, 1, 2), datetime.datetime(2030, 1, 2, 3, tzinfo=datetime.UTC)],
        np.float32(1.5),
        np.arange(24, dtype=">i2").reshape(2, 3, 4).T[::2],
        np.zeros((0, 3)),
        np.array(["a", "bc"]),
        np.array(7),
        torch.arange(24).reshape(2, 3, 4).permute(2, 0, 1)[1:],
        torch.arange(6.0)[::2][1:2],
        torch.tensor([1.5, -2], dtype=torch.bfloat16),
        torch.tensor([1 + 2j]).conj(),
        torch.tensor(True),
        torch.zeros(2, 0, dtype=torch.float16),
        msr.Audio(torch.linspace(-1, 1, 8).reshape(2, 4), 8000, text="Hi."),
        msr.Video(torch.ones(1, 2, 2, 3, dtype=torch.uint8), 12.5),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_crosses_as_it_is(value):
    assert (type(got := crossed(value)), repr(got)) == (type(value), repr(value))


@dataclasses.dataclass
class Measured:
    size: int

    def __post_init__(self):
        self.twice = 2 * self.size


def test_a_record_keeps_what_is_no_field():
    assert vars(crossed(Measured(2))) == {"size": 2, "twice": 4}


def test_a_class_that_one_process_lacks_passes_through_it(monkeypatch):
    with monkeypatch.context() as patch:
        packed = pack(Box([1]), [])
        patch.delattr(sys.modules[Box.__module__], "Box")
        stand_in = unpack(packed, [])
    assert stand_in.spans == [1] and not isinstance(stand_in, Box) and crossed(stand_in) == Box([1])


@pytest.mark.parametrize("value", [object(), np.array([None]), torch.eye(2).to_sparse(), [len]], ids=type)
def test_a_value_that_cannot_cross_fails_only_its_request(moved, value):
    def step(seat):
        seat.emit("text", value if seat.inputs["text"].value == "odd" else "fine")
        return DONE

    engine = moved(toy("make", ports={"text": msr.Port("thing")}, step=step))
    with pytest.raises(
        msr.RequestFailed, match=r"stage 'make' failed: .* port 'text' for another process, but "
    ):
        engine.generate(text="odd")
    assert engine.generate(text="even").text == "fine"


def test_a_field_that_cannot_cross_is_refused(moved):
    engine = moved(
        toy("use", inputs={"text": msr.Input("options")}, admit=lambda seat: None, step=lambda seat: DONE)
    )
    with pytest.raises(msr.Refused, match="its input 'text' comes from another process, but a object cannot"):
        engine.generate(text={"key": object()})


def test_a_chunk_between_two_stages_of_one_moved_lane_stays_there(moved):
    made, seen = [], []

    class Thing:
        def __del__(self):
            seen.append("freed")

    def make(seat):
        seat.emit("text", thing := Thing())
        made.append(id(thing))
        return DONE

    def use(seat):
        seen.append(id(seat.inputs["text"].value))
        return DONE

    maker = toy("make", ports={"text": msr.Port("thing", "device_tensor")}, step=make)
    user = toy("use", inputs={"text": msr.Input("thing")}, step=use)
    moved(maker, user).generate(text="")
    eventually(lambda: seen == [*made, "freed"])
    with pytest.raises(msr.TopologyError, match="cannot cross between the replicas of lane 'lane0'"):
        moved(maker, user, replicas=2)


def test_a_full_sink_pauses_a_moved_stage_and_that_pauses_its_producer(moved):
    steps = collections.Counter()

    def count(seat):
        steps["source"] += 1
        seat.emit("text", "x")
        return MORE

    def relay(seat):
        seat.state = seat.state or seat.inputs["text"].read()
        if not seat.state:
            return BLOCKED
        steps["relay"] += 1
        seat.emit("text", seat.state.pop())
        return MORE

    engine = moved(
        toy("source", step=count), toy("relay", inputs=STREAM, step=relay), lanes=2, where=["lane1"]
    )
    request, channel = ask(engine, "", msr.StreamChannel(3))
    eventually(lambda: steps["relay"] == 3 and request._job.runs["source"].phase == "paused")
    time.sleep(0.05)
    before = steps["source"]
    time.sleep(0.05)
    assert (steps["relay"], steps["source"]) == (3, before)
    while steps["source"] == before:
        next(channel)
    request.cancel()
    assert request.result(PATIENCE).timings.stages["relay"].held > 0.05


def test_runs_join_a_moved_batch_and_a_cancel_keeps_its_report(moved):
    sizes, reasons = set(), []
    stage = toy(
        "batch",
        step_cohort=lambda seats: (sizes.add(len(seats)), [forever(seat) for seat in seats])[1],
        finish=lambda seat, reason: reasons.append(reason),
        diagnostics=lambda seat: msr.Usage(prompt_tokens=seat.request_id),
    )
    engine = moved(stage, width=2)
    first, second = ask(engine, "")[0], ask(engine, "")[0]
    late = ask(engine, "", timeout=0.05)[0]
    assert "timed out" in late.result(PATIENCE).error and reasons == ["failed"]
    eventually(lambda: 2 in sizes)
    assert engine.status().slots_held == {"batch": 2}
    first.cancel(), second.cancel()
    assert [it.result(PATIENCE).usage["batch"].prompt_tokens - it.request_id for it in (first, second)] == [
        0,
        0,
    ]
    assert (max(sizes), reasons) == (2, ["failed", "cancelled", "cancelled"])


def test_a_moved_stage_refuses_at_submit_and_keeps_nothing_of_a_refused_request(moved):
    def admit(seat):
        if seat.inputs["text"].value == "long":
            raise msr.Refused("too long", code="context_length_exceeded")

    engine = moved(speller(admit=admit), shouter(admit=lambda seat: None))
    with pytest.raises(msr.Refused, match=r"^stage 'spell' refused the request: too long$") as refused:
        ask(engine, "long")
    assert refused.value.code == "context_length_exceeded" and engine.generate(text="ok").text == "OK"
    assert not engine._executor.moved["lane0"].up[0].travellers


def test_a_far_side_that_is_silent_refuses_later(moved, monkeypatch):
    monkeypatch.setattr(replicas, "SILENT_SECONDS", -1)
    gate = Gate()
    engine = moved(speller(admit=lambda seat: (gate.hold(), seat.fail("no"))))
    request, _ = ask(engine, "a")
    gate.open()
    response = request.result(PATIENCE)
    assert (response.refused, response.error) == (True, "stage 'spell' refused the request: no")


def test_limits_progress_purity_attributes_and_a_guess_cross(moved):
    seen = []

    class Stage(msr.IStage):
        def __init__(self, ctx):
            super().__init__(ctx)
            self.voices, self.model = ("a", "b"), object()
            ctx.state_limits(msr.Limits(context_tokens=7))

        def step(self, seat):
            seat.progress(1, 2)
            if not (confirmed := self.ctx.when_confirmed(seat)).done():
                return seat.wait(confirmed)
            seen.append(
                (seat.wants("text"), seat.wants("other"), seat.leads_to("text"), seat.leads_to("audio"))
            )
            self.ctx.state_limits(msr.Limits(context_tokens=9))
            return DONE

    ports = {"text": msr.Port("text"), "other": msr.Port("text")}
    engine = moved(msr.Runner("far", build=Stage, inputs={"text": msr.Input("text")}, ports=ports, pure=True))
    assert engine.limits["far"].context_tokens == 7
    assert engine.stage("far").voices == ("a", "b") and not hasattr(engine.stage("far"), "model")
    request, _ = ask(engine, "", guess=True)
    eventually(lambda: request.progress == {"far": (1, 2)})
    assert not seen and request.confirm() and request.result(PATIENCE).ok
    assert (seen, engine.limits["far"].context_tokens) == ([(True, False, True, False)], 9)


def test_a_moved_function_calls_here_and_catches_what_fails(threaded, closing):
    @msr.stage
    def inner(text: str, *, report: msr.Diagnostics) -> Iterator[Annotated[torch.Tensor, msr.Kind("hidden")]]:
        if text == "bad":
            raise msr.Refused("not that", code="odd")
        report["prompt_tokens"] = 3
        yield from (torch.ones(1), torch.zeros(1))

    @msr.stage
    def outer(text: str, *, other: msr.Callee) -> str:
        try:
            reply = other(text=text).result()
        except msr.RequestFailed as error:
            return f"{error.code}: {error}"
        (port,) = other.ports
        return f"{reply[port].tolist()} {reply.response.usage['inner'].prompt_tokens}"

    stages = {
        "outer": {
            "runner": "outer",
            "lane": "a",
            "inputs": {"text": "request:text"},
            "config": {"other": "inner"},
        },
        "inner": {"runner": "inner", "lane": "b"},
    }
    config = config_of(stages, {"text": "outer:text"}, {"a": {"device": "cpu"}, "b": {"device": "cpu"}})
    for lanes in ("a", "b", "ab"):
        engine = closing(threaded.load(config, msr.StageRegistry([inner, outer]), {it: {} for it in lanes}))
        reply = engine.generate(text="good")
        assert (reply.text, reply.response.usage["inner"].prompt_tokens) == ("[1.0, 0.0] 3", 3)
        assert engine.generate(text="bad").text == "odd: stage 'inner' refused the request: not that"


def test_timings_and_a_trace_have_the_far_sides_calls(moved, tmp_path):
    engine = moved(speller(prepare=lambda seat: time.sleep(0.1)), shouter(), lanes=2)
    with engine._executor.tracing(tmp_path / "trace.json"):
        request, _ = ask(engine, "ab")
        timings = request.result(PATIENCE).timings
    check_times_add_up(request)
    own = timings.stages["spell"]
    assert (
        0.1 <= min(own.work, own.used, timings.busy["spell"], engine.status().in_use["spell"]) < timings.total
    )
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    calls = [event for event in events if event.get("cat") == "spell"]
    assert [it["name"].split()[1] for it in calls] == ["prepare", "step", "step", "finish", "diagnostics"]
    assert (
        calls[0]["dur"] >= 1e5 and calls[0]["ts"] > 0 and calls[0]["args"]["requests"] == [request.request_id]
    )


def test_a_static_cohort_steps_together_and_take_resets(moved):
    sizes = []

    def step_cohort(seats):
        sizes.append(len(seats))
        return [spell(seat) for seat in seats]

    stage = toy("spell", step_cohort=step_cohort, reset=inject)
    runtime = moved(stage, runtime=msr.MultiStageRuntime)
    channels = [ask(runtime, text)[1] for text in ("ab", "cd", "ef")]
    assert all(response.ok for response in runtime.run())
    assert ([list(channel) for channel in channels], sizes) == ([["a", "b"], ["c", "d"], ["e", "f"]], [3, 3])
    with pytest.raises(RuntimeError, match="OSError: injected"):
        runtime.take()


def waits_for(text):
    return lambda seat: forever(seat) if seat.inputs["text"].value == text else spell(seat)


def test_a_death_fails_the_requests_inside_and_those_that_wait_go_on(moved, threaded):
    engine = moved(speller(step=waits_for("inside"), admit=lambda seat: None), width=1)
    inside, _ = ask(engine, "inside")
    eventually(lambda: engine.status().slots_held["spell"])
    waiting, channel = ask(engine, "ab")
    threaded.links[0].close("its node died")
    response = inside.result(PATIENCE)
    assert response.error == "stage 'spell' failed: lane 'lane0' was lost: its node died"
    assert response.failed_stage == "spell" and waiting.result(PATIENCE).ok and list(channel) == ["a", "b"]
    assert engine.status().lanes == {"lane0": msr.LaneStatus(replicas=1, up=1, restarts=1, error="")}


def test_a_lost_device_ends_only_its_far_side(moved, monkeypatch):
    monkeypatch.setattr(Placement, "fault", lambda placement: "a CUDA error")
    engine = moved(speller(prepare=lambda seat: seat.inputs["text"].value == "fault" and inject()))
    with pytest.raises(msr.RequestFailed, match="stage 'spell' failed: lane 'lane0' was lost: a CUDA error"):
        engine.generate(text="fault")
    assert (engine.generate(text="ab").text, engine.status().error) == ("ab", "")


def test_replicas_share_the_runs_and_one_death_fails_only_its_own(moved, threaded):
    engine = moved(speller(step=waits_for("inside")), replicas=2, width=3)
    requests = [ask(engine, "inside")[0] for _ in range(4)]
    eventually(lambda: engine.status().slots_held["spell"] == 4)
    threaded.broken.append(True)
    threaded.links[0].close("its node died")
    eventually(lambda: "could not be started again: there is no room" in engine.status().lanes["lane0"].error)
    assert engine.generate(text="ab").text == "ab" and engine.status().lanes["lane0"].up == 1
    assert sorted(request.done() for request in requests) == [False, False, True, True]


def test_health_tells_a_lost_replica_from_a_lost_lane(moved, threaded):
    server = pytest.importorskip("msr_server")
    from fastapi.testclient import TestClient

    engine = moved(speller(), replicas=2)
    threaded.broken.append(True)
    with TestClient(server.create_app({"toy": engine}, stuck_after=7), base_url="http://localhost") as client:
        assert (client.get("/health").json(), engine.stuck_after) == ({"status": "ok"}, 7)
        threaded.links[0].close("its node died")
        eventually(lambda: engine.status().lanes["lane0"].up == 1)
        health = client.get("/health")
        assert (health.status_code, health.json()["status"]) == (200, "degraded")
        assert "1 of 2 replicas are up" in health.json()["errors"]["toy"]
        threaded.links[0].close("its node died")
        eventually(lambda: engine._executor.moved["lane0"].refusal)
        assert client.get("/health").status_code == 503
        answer = client.post("/v1/run/toy", json={"text": "ab"})
        assert (answer.status_code, answer.json()["error"]["code"]) == (503, "lane_down")


def test_a_lane_that_cannot_come_back_refuses_requests_and_backs_off_until_it_can(moved, threaded, caplog):
    engine = moved(speller(step=waits_for("inside")), width=1)
    requests = [ask(engine, "inside")[0] for _ in range(2)]
    eventually(lambda: engine.status().queued["spell"] == engine.status().slots_held["spell"] == 1)
    threaded.broken.append(True)
    threaded.links[0].close()
    assert "could not be started again: there is no room" in requests[1].result(PATIENCE).error
    with pytest.raises(msr.Refused, match="could not be started again") as refused:
        ask(engine, "ab")
    assert (refused.value.code, refused.value.retryable) == ("lane_down", True)
    eventually(lambda: "again in 0.4 s" in caplog.text)
    threaded.broken.clear()
    eventually(lambda: engine.status().lanes["lane0"].up)
    assert engine.generate(text="ab").text == "ab"
    pauses = [it.args[1] for it in caplog.records if it.levelno == logging.ERROR and it.args]
    assert pauses[:3] == [0.1, 0.2, 0.4]


def test_a_stage_that_is_stuck_shows_and_is_ended(moved):
    gate = Gate()
    engine = moved(speller(prepare=lambda seat: seat.inputs["text"].value == "stuck" and gate.hold()))
    request, _ = ask(engine, "stuck")
    eventually(lambda: engine.status().busy_for.get("spell", 0) > 0.1)
    engine.stuck_after = 0.1
    error = request.result(PATIENCE).error
    engine.stuck_after = None
    gate.open()
    assert error.endswith("it was ended, since stage 'spell' had been in one call for over 0.1 s")
    assert engine.generate(text="ab").text == "ab"


def test_a_restart_that_hangs_is_ended(moved, threaded, monkeypatch):
    monkeypatch.setattr(replicas, "_LOADS", 0)
    gate, loads = Gate(), iter([False, True])
    engine = moved(speller(preallocate=lambda: next(loads, False) and gate.hold()))
    threaded.links[0].close()
    gate.reached()
    engine.stuck_after = 0.1
    eventually(lambda: len(threaded.far_sides) > 2)
    engine.stuck_after = None
    eventually(lambda: engine.status().lanes["lane0"].up)
    gate.open()
    assert engine.generate(text="ab").text == "ab"


def test_a_stage_that_does_not_load_is_named_and_nothing_stays_up(moved, threaded):
    wanted = "lane 'lane0' did not load: stage 'spell' .* failed to load: OSError: injected"
    with pytest.raises(msr.LoadError, match=wanted):
        moved(speller(preallocate=inject), shouter(), lanes=2, where=["lane0", "lane1"])
    assert not threaded.links


@pytest.mark.parametrize(
    ("lane", "problem"),
    [
        ({"threaded": {"replica": 2}}, "lanes.lane0.threaded.replica: unknown key; did you mean 'replicas'"),
        ({"threaded": {"replicas": 0}}, "lanes.lane0.threaded: a lane has from 1 to 1024 replicas, not 0"),
        ({"threadde": {}}, "no installed plugin brings; did you mean 'threaded'"),
        ({"threaded": {}, "process": True}, "threaded: a lane runs in one place, and 'process' has set that"),
        ({"proces": True}, "lanes.lane0.proces: unknown key; did you mean 'process'"),
        ({"threaded": True}, "a plugin's key takes a table, like threaded = {}"),
        ({"process": "yes"}, "lanes.lane0.process: expected true or false"),
        ({"python": ""}, "lanes.lane0.python: expected the path of an interpreter"),
        ({"python": "python3", "process": False}, "always has a process of its own"),
        ({"process": True}, "stages.spell.runner: the process of lane 'lane0' could not find this runner"),
    ],
)
def test_a_wrong_lane_is_refused_before_anything_starts(threaded, lane, problem):
    config, _, registry = chain(speller())
    with pytest.raises(msr.TopologyError, match=problem):
        msr.Engine.load(config, runners=registry, overrides={"lanes.lane0": lane})
    assert not threaded.far_sides


def test_a_lane_that_is_not_moved_is_stored_as_before_and_a_moved_one_keeps_its_keys():
    config = chain(speller())[0]
    assert to_raw(config.lanes) == {"lane0": {"device": "cpu", "threads": None}}
    placed = rechecked(rechecked(config, {"lanes.lane0.far.replicas": 2}))
    assert to_raw(placed.lanes["lane0"])["far"] == {"replicas": 2}


def test_the_commands_show_where_a_lane_is(command, threaded):
    Path("t.toml").write_text('schema_version = 1\nextends = "toy"\nlanes.read.threaded.asks = true\n')
    assert "(lane read by threaded)" in command("check t.toml")[1] and threaded.far_sides
    assert "lane read by threaded" in command("graph t.toml")[1]
    assert "threaded = { asks = true }" in command("show t.toml")[1]
    started = len(threaded.far_sides)
    # One far side checks, and one downloads.
    assert command("pull t.toml")[0] == 0 and len(threaded.far_sides) == started + 2
    assert "lane keys   threaded" in command("plugins")[1]
