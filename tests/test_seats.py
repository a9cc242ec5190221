"""What a stage can count on: inputs, emit, slots, sleeping and pausing."""

import threading
from concurrent.futures import Future

import numpy as np
import pytest
import torch
from toys import (
    BLOCKED,
    DONE,
    MORE,
    PATIENCE,
    STREAM,
    TEXT,
    Gate,
    ask,
    chain,
    config_of,
    eventually,
    forever,
    shout,
    shouter,
    spell,
    speller,
    toy,
)

import msr_framework as msr
from msr_framework import testing


def echo(kind, **declared):
    def step(seat):
        seat.emit("seen", seat.inputs["x"].value)
        return DONE

    return toy("echo", inputs={"x": msr.Input(kind, **declared)}, ports={"seen": msr.Port("any")}, step=step)


def whole(kind, *chunks):
    return testing.run(echo(kind), {"x": testing.Chunks(*chunks)}).chunks["seen"][0]


def test_a_whole_input_is_joined_along_time():
    frames = np.zeros((2, 4, 4, 3), np.uint8)
    assert whole("text", "a", "b") == "ab"
    assert whole("tokens", torch.tensor([1]), np.array([2, 3])).tolist() == [1, 2, 3]
    assert whole("audio", *[msr.Audio(torch.zeros(2, 5), 8000)] * 2).samples.shape == (2, 10)
    assert whole("video", msr.Video(frames, 8), msr.Video(frames, 8)).frames.shape == (4, 4, 4, 3)
    assert (whole("text"), whole("audio"), whole("mine"), whole("mine", {1})) == ("", None, None, {1})


def test_chunks_that_cannot_be_joined_fail_the_request():
    with pytest.raises(msr.RequestFailed, match="2 chunks of kind 'mine'"):
        whole("mine", 1, 2)
    with pytest.raises(msr.RequestFailed, match="different sample rates"):
        whole("audio", msr.Audio(torch.zeros(5), 8000), msr.Audio(torch.zeros(5), 16000))
    with pytest.raises(msr.RequestFailed, match="streaming input has no value"):
        testing.run(echo("text", streaming=True), {"x": "a"})


def test_in_admit_upstream_is_empty_and_reading_consumes_nothing(engine_of):
    seen = []

    def admit(seat):
        text = seat.inputs["text"]
        seen.append((text.read(), text.read(), text.value, text.ended, seat.slot, seat.wants("text")))
        seat.state = 99

    engine = engine_of(speller(admit=admit), shouter(admit=admit))
    assert engine.generate(text="ab").text == "AB"
    assert seen == [(["ab"], ["ab"], "ab", True, None, True), ([], [], "", False, None, True)]


@pytest.mark.parametrize("admit", [lambda seat: seat.fail("too long"), lambda seat: int("too long")])
def test_admit_refuses_with_its_reason_and_nothing_is_finished(engine_of, admit):
    finished = []
    engine = engine_of(speller(finish=lambda seat, reason: finished.append(1)), shouter(admit=admit))
    channel = msr.StreamChannel()
    with pytest.raises(msr.Refused, match=r"stage 'shout' refused.*too long"):
        ask(engine, "a", channel)
    assert (finished, channel.reason, engine.status().live) == ([], None, 0)


def test_slot_and_state_last_from_prepare_to_diagnostics(engine_of):
    seen, seats = [], []

    def look(seat):
        seats.append(seat)
        seen.append((seat.slot, seat.state, seat.prepared, torch.is_inference_mode_enabled()))

    engine_of(speller(prepare=look, finish=lambda seat, reason: look(seat), diagnostics=look)).generate(
        text="ab"
    )
    assert seen == [(0, None, False, True), (0, 2, True, True), (0, 2, True, True)]
    assert (seats[0].slot, seats[0].state) == (None, None)
    with pytest.raises(RuntimeError, match="only inside"):
        seats[0].emit("text", "late")


def test_finish_may_still_emit(engine_of, lanes):
    engine = engine_of(speller(finish=lambda seat, reason: seat.emit("text", ".")), shouter(), lanes=lanes)
    assert engine.generate(text="a").text == "A."


def test_a_consumer_never_sees_a_clean_end_after_its_producer_failed(engine_of, lanes):
    ends = []

    def step(seat):
        return seat.fail("half way") if seat.state == 2 else spell(seat)

    def finish(seat, reason):
        seat.inputs["text"].read()
        ends.append((seat.inputs["text"].ended, reason))

    assert not ask(engine_of(speller(step=step), shouter(finish=finish), lanes=lanes), "abcd")[0].result().ok
    assert ends == [(False, "failed")]


def test_a_stage_that_checks_ended_before_it_reads_is_woken_by_its_own_read(engine_of, lanes):
    def step(seat):
        if seat.inputs["text"].ended:
            return DONE
        shout(seat)
        return BLOCKED

    assert engine_of(speller(), shouter(step=step), lanes=lanes).generate(text="abc").text == "ABC"


def test_blocked_with_nothing_left_to_wait_for_is_a_stall(engine_of, lanes):
    with pytest.raises(msr.RequestFailed, match=r"stage 'shout'.*stalled"):
        engine_of(speller(), shouter(step=lambda seat: BLOCKED), lanes=lanes).generate(text="abc")


def test_a_blocked_seat_is_not_stepped_until_an_input_changes(engine_of):
    steps = []
    engine = engine_of(shouter(step=lambda seat: steps.append(seat.request_id) or shout(seat)))
    feed = msr.StreamChannel()
    request, channel = ask(engine, feed)
    feed.push("a")
    assert next(channel) == "A"
    engine.generate(text="other")
    before = steps.count(request.request_id)
    for _ in range(20):
        engine.generate(text="other")
    assert steps.count(request.request_id) == before
    feed.close()
    assert request.result(PATIENCE).ok


@pytest.mark.parametrize("end", ["result", "cancel"])
def test_wait_sleeps_until_the_future_is_done_or_the_request_ends(engine_of, end):
    future, steps = Future(), []

    def step(seat):
        if seat.inputs["text"].value == "other":
            return DONE
        steps.append(1)
        if not future.done():
            return seat.wait(future)
        seat.emit("text", future.result())
        return DONE

    engine = engine_of(toy("remote", step=step))
    request, channel = ask(engine, "a")
    for _ in range(5):
        engine.generate(text="other")
    assert steps == [1]
    future.set_result("answer") if end == "result" else request.cancel()
    assert (list(channel), request.result().ok) == (["answer"] if end == "result" else [], True)


def test_a_free_slot_goes_to_the_oldest_seat_that_is_ready(engine_of):
    order = []
    engine = engine_of(shouter(prepare=lambda seat: order.append(seat.request_id)), width=1)
    feeds = [msr.StreamChannel() for _ in range(4)]
    requests = [ask(engine, feed)[0] for feed in feeds]
    feeds[2].push("first to be ready")
    eventually(lambda: order)
    for index in (3, 1, 2):
        feeds[index].close()
    requests[3].result(PATIENCE)
    assert order == [requests[index].request_id for index in (2, 1, 3)]


def test_a_producer_pauses_64_chunks_ahead_of_a_busy_consumer(engine_of):
    gate, emitted = Gate(), []

    def produce(seat):
        if seat.state == 1 and seat.inputs["text"].value.startswith("x"):
            gate.reached()
        emitted.append(seat.request_id)
        return spell(seat)

    consumer = shouter(step=lambda seat: gate.hold() or shout(seat))
    engine = engine_of(speller(step=produce), consumer, lanes=2, taps=["spell"])
    request, channel = ask(engine, "x" * 500)
    eventually(lambda: len(emitted) >= 64)
    assert engine.generate(text="y" * 200, outputs=["spell"]).spell == "y" * 200
    assert emitted.count(request.request_id) == 64
    gate.open()
    assert "".join(channel) == "X" * 500


def test_a_consumer_that_sleeps_on_unread_chunks_does_not_pause_its_producer(closing, lanes):
    def produce(seat):
        seat.state = (seat.state or 0) + 1
        seat.emit("text" if seat.state <= 200 else "go", "x")
        return MORE if seat.state <= 200 else DONE

    def consume(seat):
        seat.state = seat.state or seat.inputs["go"].read()
        return shout(seat) if seat.state else BLOCKED

    runners = [
        toy("a", ports=TEXT | {"go": msr.Port("text")}, step=produce),
        toy("b", inputs=STREAM | {"go": msr.Input("text", streaming=True)}, step=consume),
    ]
    overrides = {"stages.b.inputs.go": "a:go"}
    engine = closing(msr.Engine.load(*chain(*runners, lanes=lanes), overrides=overrides))
    assert engine.generate(text="", timeout=PATIENCE).text == "X" * 200


def test_stages_still_running_are_cancelled_once_every_terminal_has_closed(engine_of, lanes):
    reasons = []

    def produce(seat):
        seat.emit("text", "x")
        return forever(seat)

    producer = speller(step=produce, finish=lambda seat, reason: reasons.append((reason, seat.wants("text"))))
    response = engine_of(producer, shouter(step=lambda seat: DONE), lanes=lanes).generate(text="").response
    assert (reasons, response.terminal_reasons) == ([("cancelled", False)], {"text": "completed"})


def test_a_device_tensor_port_hands_over_the_very_tensor(engine_of):
    tensor, seen = torch.ones(3), []
    ports = {"text": msr.Port("hidden", transport="device_tensor")}
    first = toy("a", ports=ports, step=lambda seat: seat.emit("text", tensor) or DONE)
    second = toy(
        "b",
        inputs={"text": msr.Input("hidden")},
        step=lambda seat: seen.append(seat.inputs["text"].value) or DONE,
    )
    engine_of(first, second).generate(text="")
    assert seen[0] is tensor


def test_stages_on_two_lanes_overlap(engine_of):
    both_inside = threading.Barrier(2, timeout=PATIENCE)

    def produce(seat):
        if seat.state:
            both_inside.wait()
        return spell(seat)

    engine = engine_of(speller(step=produce), shouter(prepare=lambda seat: both_inside.wait()), lanes=2)
    assert engine.generate(text="ab").text == "AB"


@pytest.mark.parametrize("door", [msr.Engine, msr.MultiStageRuntime])
def test_a_lanes_thread_budget_holds_on_that_lane_alone(door):
    def in_a_new_thread():
        counts = []
        thread = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
        thread.start()
        thread.join()
        return counts[0]

    own, default, seen = torch.get_num_threads(), in_a_new_thread(), []
    runner = speller(prepare=lambda seat: seen.append(torch.get_num_threads()))
    stages = {"spell": {"runner": "spell", "inputs": {"text": "request:text"}}}
    config = config_of(stages, {"text": "spell:text"}, {"main": {"device": "cpu", "threads": own + 1}})
    with door.load(config, runners=msr.StageRegistry([runner])) as loaded:
        request, _ = ask(loaded, "a")
        loaded.run() if door is msr.MultiStageRuntime else request.result()
        assert (seen, loaded.stage("spell").ctx.threads) == ([own + 1], own + 1)
        assert (torch.get_num_threads(), in_a_new_thread()) == (own, default)
    assert (torch.get_num_threads(), in_a_new_thread(), torch.is_inference_mode_enabled()) == (
        own,
        default,
        False,
    )
