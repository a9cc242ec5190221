"""Nothing hangs or hides: `max_live`, `busy_for`, forks, and waking a seat."""

import contextlib
import gc
import re
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from toys import DONE, PATIENCE, Gate, ask, chain, config_of, eventually, forever, speller, toy

import msr_framework as msr
from msr_framework._execution import lane, scheduler


def test_max_live_counts_requests_that_wait_behind_a_quick_first_stage(closing):
    engine = closing(msr.Engine.load(*chain(speller(), toy("slow", step=forever), width=1), max_live=3))
    requests = [ask(engine, "a")[0] for _ in range(3)]
    eventually(lambda: engine.status().slots_held == {"spell": 0, "slow": 1})
    with pytest.raises(msr.Refused, match="max_live is 3") as refusal:
        ask(engine, "a", channel := msr.StreamChannel())
    assert refusal.value.retryable
    requests[0].cancel(), requests[0].result(PATIENCE)
    assert not ask(engine, "a", channel)[0].done()


@pytest.mark.parametrize("value", [0, -1, True, 1.5])
def test_max_live_is_a_positive_count(value):
    with pytest.raises(ValueError, match="max_live"):
        msr.Engine.load(*chain(speller()), max_live=value)


@pytest.mark.parametrize("call", ["admit", "prepare", "step", "step_cohort", "finish"])
def test_busy_for_names_a_stage_that_has_not_returned(engine_of, call):
    gate, answer = Gate(), [DONE] if call == "step_cohort" else DONE
    methods = {"finish": lambda seat, reason: gate.hold(), "step_cohort": lambda seats: gate.hold() or answer}
    engine = engine_of(speller(**{call: methods.get(call, lambda seat: gate.hold() or answer)}))
    assert engine.status().busy_for == {}
    threading.Thread(target=ask, args=(engine, "a")).start()
    gate.reached()
    (before,) = engine.status().busy_for.values()
    assert 0 < before < engine.status().busy_for["spell"]
    gate.open()
    eventually(lambda: engine.status().busy_for == {})


@pytest.mark.slow
def test_a_forked_child_is_told_at_once_and_the_parent_goes_on():
    program = """
        import os, sys, warnings, msr_framework as msr
        from toys import *
        warnings.simplefilter("ignore")
        engine, feed = msr.Engine.load(*chain(shouter())), msr.StreamChannel()
        two_lanes = msr.MultiStageRuntime.load(*chain(speller(), shouter(), lanes=2))
        no_threads = msr.MultiStageRuntime.load(*chain(shouter()))
        request, channel = ask(engine, feed)
        if os.fork() == 0:
            for use in (lambda: engine.generate(text="a"), request.result, channel.__next__, two_lanes.run):
                try:
                    use()
                except (msr.Refused, RuntimeError) as error:
                    print("forked" in str(error) and "spawn" in str(error))
            print("forked" in engine.status().error)
            ask(no_threads, "a")
            print(no_threads.run()[0].ok)
            engine.close()
            sys.exit()
        print(os.wait()[1] == 0 and engine.generate(text="a").text == "A")
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    done = subprocess.run(
        command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=PATIENCE
    )
    assert (done.stdout.split(), done.stderr) == (["True"] * 7, "")


@pytest.mark.parametrize("early", [False, True], ids=["from another thread", "before the wait"])
def test_wake_ends_a_wait(engine_of, early):
    seats = []

    def step(seat):
        seats.append(seat)
        if early:
            seat.wake()
        return seat.wait() if len(seats) == 1 else DONE

    engine = engine_of(speller(step=step))
    request, _ = ask(engine, "a")
    if not early:
        eventually(lambda: seats and not engine.status().busy_for)
        assert not request.done()
        seats[0].wake()
    assert request.result(PATIENCE).ok and len(seats) == 2
    seats[0].wake()


def test_a_seat_waits_for_another_engines_request(engine_of):
    gate, steps = Gate(), []
    inner = engine_of(speller(prepare=lambda seat: gate.hold()))

    def step(seat):
        steps.append(seat)
        seat.state = seat.state or ask(inner, seat.inputs["text"].value)
        if not seat.state[0].done():
            return seat.wait(seat.state[0])
        seat.emit("text", "".join(seat.state[1]))
        return DONE

    _, channel = ask(engine_of(toy("outer", step=step)), "abc")
    eventually(lambda: steps)
    gate.open()
    assert list(channel) == ["abc"] and len(steps) <= 2


@pytest.mark.parametrize("code", ["context_length_exceeded", None])
def test_a_stage_can_blame_its_input_after_admit(code, tmp_path):
    @msr.stage
    def picky(text: str) -> str:
        raise msr.Refused("too long", code=code)

    (tmp_path / "topology.toml").write_text(
        'schema_version = 1\nterminals.text = "a:text"\n'
        'stages.a = { runner = "picky", inputs.text = "request:text" }'
    )
    with msr.Engine.load(tmp_path, runners=msr.StageRegistry([picky])) as engine:
        response = engine.submit({"request:text": "x"}, msr.Sinks(text=msr.StreamChannel())).result(10)
    assert (response.ok, response.refused, response.code, response.failed_stage) == (False, True, code, "a")
    assert response.error.endswith("too long")


def test_max_pending_counts_requests_that_wait_behind_a_quick_first_stage_while_their_lane_is_busy(engine_of):
    gate = Gate()
    slow = toy("slow", step=lambda seat: gate.hold() or DONE)
    engine = engine_of(speller(), slow, lanes=2, width=1, max_pending=2)
    requests = [ask(engine, "a")[0]]
    gate.reached()
    for _ in range(2):
        requests.append(ask(engine, "a")[0])
        eventually(lambda: engine.status().pending == len(requests) - 1)
    with pytest.raises(msr.Refused, match="max_pending is 2"):
        ask(engine, "a")
    gate.open()
    assert all(request.result(PATIENCE).ok for request in requests) and engine.status().pending == 0


def test_generate_raises_if_the_engine_closes_in_the_middle_of_the_answer(engine_of):
    engine = engine_of(toy("half", step=lambda seat: seat.emit("text", "a") or forever(seat)))
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(engine.generate, text="a")
        eventually(lambda: engine.status().slots_held["half"])
        engine.close()
        with pytest.raises(msr.RequestFailed, match="the engine was closed"):
            reply.result(PATIENCE)


def test_what_a_shared_step_raises_goes_to_the_log_and_to_none_of_its_requests(engine_of, caplog):
    def step_cohort(seats):
        if len(seats) == 2:
            raise KeyError(seats[0].inputs["text"].value)
        return [forever(seat) for seat in seats]

    engine = engine_of(toy("shared", step_cohort=step_cohort))
    requests = [ask(engine, text)[0] for text in ("a diagnosis", "hello")]
    for request in requests:
        error = request.result(PATIENCE).error
        assert "failed in step_cohort: KeyError" in error and "diagnosis" not in error
    assert "a diagnosis" in caplog.text


def test_long_work_gives_most_of_its_lane_to_a_short_request_and_still_goes_on(closing, monkeypatch):
    clock, turns = [0.0], []
    for module in (scheduler, lane):
        monkeypatch.setattr(module, "perf_counter", lambda: clock[0])

    def stepper(name, seconds):
        def step(seat):
            clock[0] += seconds
            turns.append(name)
            if turns == ["L"] * 3:
                requests.append(engine.submit({"request:text": "a"}, msr.Sinks(s=msr.StreamChannel())))
            return DONE if turns.count("s") == 40 else msr.Step.MORE

        return toy(name, step=step)

    stages = {name: {"runner": name, "inputs": {"text": "request:text"}} for name in "Ls"}
    registry, requests = msr.StageRegistry([stepper("L", 1), stepper("s", 0.25)]), []
    engine = closing(msr.Engine.load(config_of(stages, {"L": "L:text", "s": "s:text"}), None, registry))
    engine.generate(text="a", outputs=["L"])
    assert requests[0].result(PATIENCE).ok
    assert re.match("LLL(s{12,16}L){3}", "".join(turns))


def test_a_shared_step_can_refuse_one_of_its_requests(engine_of):
    def step_cohort(seats):
        if len(seats) < 2:
            return [forever(seat) for seat in seats]
        return [seats[0].refuse("too hard", code="invalid_value"), DONE]

    engine = engine_of(toy("shared", step_cohort=step_cohort))
    first, second = (request.result(PATIENCE) for request in [ask(engine, text)[0] for text in "ab"])
    assert (first.refused, first.code, second.ok) == (True, "invalid_value", True)
    assert first.error == "stage 'shared' refused the request: too hard"


@pytest.mark.parametrize("full", [False, True], ids=["by a stage", "as full"])
def test_a_refused_payload_is_freed_without_the_collector(engine_of, full):
    class Text(str):
        pass

    def admit(seat):
        return seat.fail("no") if seat.inputs["text"].value == "big" and not full else None

    engine = engine_of(
        toy("slow", admit=admit, step=forever), speller(), width=1, max_pending=0 if full else 9
    )
    ask(engine, "a")
    held = weakref.ref(text := Text("big"))
    gc.disable()
    try:
        with contextlib.suppress(msr.Refused):
            ask(engine, text)
        del text
        assert held() is None
    finally:
        gc.enable()
