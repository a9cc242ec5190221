"""Whatever requests and stages do, the next request works and nobody hangs."""

import gc
import signal
import subprocess
import sys
import textwrap
import time
import weakref
from pathlib import Path

import pytest
from toys import (
    DONE,
    MORE,
    PATIENCE,
    STREAM,
    Gate,
    ask,
    eventually,
    forever,
    lane_threads,
    shout,
    shouter,
    spell,
    speller,
    toy,
)

import msr_framework as msr
from msr_framework._execution import executor


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize(
    ("moment", "calls"),
    [
        ("queued", ["finish"]),
        ("prepare", ["prepare", "finish"]),
        ("first step", ["prepare", "step", "finish"]),
        ("last step", ["prepare", "step", "step", "step", "finish"]),
    ],
)
def test_a_cancel_takes_effect_within_one_step(engine_of, lanes, moment, calls, times):
    gate, log = Gate(), []

    def note(call, seat, now):
        text = seat.inputs["text"].value
        if text == "abc":
            log.append(call)
        if (now == moment and text == "abc") or text == "blocker":
            gate.hold()

    def step(seat):
        note("step", seat, {None: "first step", 2: "last step"}.get(seat.state))
        return spell(seat)

    first = speller(
        prepare=lambda seat: note("prepare", seat, "prepare"),
        step=step,
        finish=lambda seat, reason: note("finish", seat, None),
    )
    engine = engine_of(first, shouter(), lanes=lanes, width=1)
    if moment == "queued":
        ask(engine, "blocker")
    (request, channel), (later, its_channel) = ask(engine, "abc"), ask(engine, "next")
    gate.reached()
    for _ in range(times):
        request.cancel()
    gate.open()
    response = request.result(PATIENCE)
    assert (log, response.ok, response.terminal_reasons) == (calls, True, {"text": "cancelled"})
    assert ("".join(its_channel), later.result().ok, channel.closes, its_channel.closes) == (
        "NEXT",
        True,
        1,
        1,
    )


def test_a_cancel_after_the_end_touches_neither_its_result_nor_the_slots_next_user(engine_of):
    gate = Gate()
    engine = engine_of(
        speller(prepare=lambda seat: seat.inputs["text"].value == "next" and gate.hold()), width=1
    )
    old, old_channel = ask(engine, "old")
    old.result()
    _, channel = ask(engine, "next")
    gate.reached()
    old.cancel()
    gate.open()
    assert ("".join(channel), "".join(old_channel), old_channel.reason) == ("next", "old", "completed")


def test_an_empty_result_upstream_ends_cleanly(engine_of, lanes):
    engine = engine_of(speller(), shouter(), toy("again", step=spell), lanes=lanes)
    assert [engine.generate(text=text).text for text in ("", "a")] == ["", "A"]


MISDEEDS = {
    "raises": (lambda seat: 1 / 0, "ZeroDivisionError"),
    "exits": (lambda seat: sys.exit(3), "SystemExit"),
    "returns None": (lambda seat: None, "must return Step"),
    "returns a string": (lambda seat: "done", "not 'done'"),
    "emits on another port": (lambda seat: seat.emit("txt", "a") or DONE, "did you mean 'text'"),
    "emits another kind": (
        lambda seat: seat.emit("text", 1) or seat.emit("text", "a") or DONE,
        "expected a str",
    ),
    "waits for no future": (lambda seat: seat.wait(3), "takes a concurrent.futures.Future"),
}


@pytest.mark.parametrize("misdeed", MISDEEDS)
def test_a_misbehaving_step_fails_its_own_request_alone(engine_of, lanes, misdeed):
    act, message = MISDEEDS[misdeed]
    feed = msr.StreamChannel()
    engine = engine_of(
        shouter(),
        toy("bad", step=lambda seat: (act if seat.inputs["text"].value == "X" else spell)(seat)),
        lanes=lanes,
    )
    _, neighbour = ask(engine, feed)
    request, channel = ask(engine, "x")
    response = request.result(PATIENCE)
    assert "stage 'bad'" in response.error and message in response.error
    assert (response.failed_stage, channel.reason, channel.closes, response.timings.first_chunk) == (
        "bad",
        "failed",
        1,
        {},
    )
    feed.push("fine")
    feed.close()
    assert ("".join(neighbour), engine.generate(text="next").text) == ("FINE", "NEXT")


@pytest.mark.parametrize("misdeed", ["returns None", "emits on another port", "emits another kind"])
def test_one_seats_wrong_answer_in_a_cohort_spares_the_rest(runtime_of, misdeed):
    act = MISDEEDS[misdeed][0]
    stage = toy("bad", step_cohort=lambda seats: [(act if seat.slot else spell)(seat) for seat in seats])
    runtime = runtime_of(stage, shouter())
    ask(runtime, "a"), ask(runtime, "b")
    assert [response.ok for response in runtime.run()] == [True, False]


@pytest.mark.parametrize("answer", [lambda seats: 1 / 0, lambda seats: [], lambda seats: DONE])
def test_a_broken_step_cohort_fails_only_the_seats_in_that_call(engine_of, answer):
    broken = []
    stage = toy(
        "shout",
        inputs=STREAM,
        step_cohort=lambda seats: answer(seats) if broken else [shout(s) for s in seats],
    )
    engine, feed = engine_of(stage), msr.StreamChannel()
    feed.push("a")
    _, asleep = ask(engine, feed)
    assert next(asleep) == "A" and engine.generate(text="b").text == "B"
    broken.append(True)
    assert "stage 'shout' failed in step_cohort" in ask(engine, "c")[0].result(PATIENCE).error
    broken.clear()
    feed.close()
    assert (list(asleep), asleep.reason) == ([], "completed")


@pytest.mark.parametrize("report", [["no mapping"], {"not": {"json"}}])
def test_diagnostics_that_are_not_json_fail_the_request(engine_of, report):
    response = ask(engine_of(speller(diagnostics=lambda seat: report)), "a")[0].result(PATIENCE)
    assert "failed in diagnostics" in response.error and response.stage_diagnostics == {}


def test_a_callback_that_raises_does_not_reach_the_canceller(engine_of):
    gate = Gate()
    engine = engine_of(speller(prepare=lambda seat: seat.abandon.on_request(lambda: 1 / 0) or gate.hold()))
    request, _ = ask(engine, "a")
    gate.reached()
    request.cancel()
    gate.open()
    assert request.result(PATIENCE).ok


def test_when_a_lane_dies_every_waiter_wakes_with_its_error_and_submit_says_so(engine_of, monkeypatch):
    gate = Gate()
    engine = engine_of(speller(), shouter(step=lambda seat: gate.hold() or 1 / 0), lanes=2, width=1)
    # tests/test_cuda_lanes.py does this with a real fault.
    monkeypatch.setattr(engine._executor.lanes["lane1"].placement, "fault", lambda: "the device is lost")
    asked = [ask(engine, text) for text in ("a", msr.StreamChannel(), "queued")]
    gate.open()
    for request, channel in asked:
        assert "lane 'lane1' died: the device is lost" in request.result(PATIENCE).error
        assert (channel.reason, channel.closes) == ("failed", 1)
    with pytest.raises(msr.Refused, match="lane 'lane1' died") as refusal:
        ask(engine, "later")
    assert "died" in engine.status().error and not refusal.value.retryable


def test_close_cancels_what_is_live_closes_each_stage_once_and_joins_the_threads(engine_of, lanes, caplog):
    closed = []
    first = speller(step=forever, close=lambda: closed.append("spell"))
    engine = engine_of(first, shouter(close=lambda: closed.append("shout") or 1 / 0), lanes=lanes, width=1)
    asked = [ask(engine, "a" * 500, msr.StreamChannel(capacity=1), timeout=1e6) for _ in range(3)]
    engine.close()
    engine.close()
    assert [(r.result(0).ok, channel.reason) for r, channel in asked] == [(True, "cancelled")] * 3
    assert sorted(closed) == ["shout", "spell"] and not lane_threads()
    assert "stage 'shout' failed in close" in caplog.text


def test_close_gives_up_on_a_stage_that_never_returns(engine_of, monkeypatch):
    monkeypatch.setattr(executor, "PATIENCE_SECONDS", 0.05)
    gate = Gate()
    engine = engine_of(speller(prepare=lambda seat: gate.hold()))
    request, channel = ask(engine, "a")
    gate.reached()
    engine.close()
    assert (request.result(0).ok, channel.reason) == (True, "cancelled")
    gate.open()
    eventually(lambda: not lane_threads())


def test_a_stage_may_close_its_own_engine(engine_of):
    engine = engine_of(speller(step=lambda seat: engine.close() or MORE))
    assert ask(engine, "a")[0].result(PATIENCE).terminal_reasons == {"text": "cancelled"}
    eventually(lambda: not lane_threads())


def test_an_ended_request_holds_no_payload_or_state_even_while_its_handles_live(engine_of):
    class Thing:
        pass

    def step(seat):
        seat.state = seat.inputs["text"].value
        return DONE

    engine, thing = engine_of(toy("keep", inputs={"text": msr.Input("thing")}, step=step)), Thing()
    alive = weakref.ref(thing)
    gc.disable()
    try:
        request, channel = ask(engine, thing, timeout=1e6)
        request.result()
        del thing
        assert alive() is None and channel.reason
    finally:
        gc.enable()


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="needs a CPU clock for each thread")
def test_idle_lanes_use_no_cpu(engine_of):
    engine = engine_of(shouter(), toy("spell", step=spell), lanes=2)
    ask(engine, msr.StreamChannel(), timeout=1e6)
    next(ask(engine, "paused", msr.StreamChannel(capacity=1))[1])
    clocks = [time.pthread_getcpuclockid(thread.ident) for thread in lane_threads()]

    def all_asleep():
        before = [time.clock_gettime_ns(clock) for clock in clocks]
        time.sleep(0.3)
        return before == [time.clock_gettime_ns(clock) for clock in clocks]

    assert len(clocks) == 3
    eventually(all_asleep)


def start(program):
    preamble = """
        import signal, msr_framework as msr
        from toys import *
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stage = speller(
            prepare=lambda seat: print("running", flush=True), step=forever, close=lambda: print("closed"),
            finish=lambda seat, reason: print(reason),
        )
    """
    command = [sys.executable, "-c", textwrap.dedent(preamble) + textwrap.dedent(program)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=Path(__file__).parent, text=True, **pipes)


@pytest.mark.slow
def test_interpreter_exit_closes_an_engine_that_was_left_running_and_nothing_is_printed():
    process = start("""
        engine = msr.Engine.load(*chain(stage, shouter(finish=lambda seat, reason: 1 / 0), lanes=2))
        ask(engine, "a", timeout=1e6)
        eventually(lambda: engine.status().slots_held["spell"])
    """)
    out, err = process.communicate(timeout=PATIENCE)
    assert (process.returncode, out.split()[::2], err) == (0, ["running", "closed"], "")


@pytest.mark.slow
@pytest.mark.parametrize(
    "program",
    [
        "msr.Engine.load(*chain(stage)).generate(text='a')",
        "r = msr.MultiStageRuntime.load(*chain(stage)); ask(r, 'a'); r.run()",
        "r = msr.MultiStageRuntime.load(*chain(stage, shouter(), lanes=2)); ask(r, 'a'); r.run()",
        "r = msr.MultiStageRuntime.load(*chain(stage)); slot, _ = ask(r, 'a')\n"
        "signal.signal(signal.SIGINT, lambda *_: r.cancel(slot)); r.run()",
    ],
    ids=["engine", "one lane", "two lanes", "cancel in a signal handler"],
)
def test_ctrl_c_cancels_and_exits(program):
    process = start(program)
    assert process.stdout.readline() == "running\n"
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=PATIENCE)[0].split() == ["cancelled", "closed"]
