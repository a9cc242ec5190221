"""`MultiStageRuntime`: each promise of the C++ API, on one lane and on two."""

import contextlib
import copy
import gc
import itertools
import linecache
import pickle
import sys
import threading
import weakref
from pathlib import Path

import attrs
import pytest
from toys import (
    DONE,
    MORE,
    STREAM,
    Gate,
    ask,
    chain,
    config_of,
    eventually,
    forever,
    lane_threads,
    raising,
    shout,
    shouter,
    spell,
    speller,
    toy,
)

import msr_framework as msr


def test_it_cannot_be_copied_or_made_without_load(runtime_of):
    runtime = runtime_of(speller(), shouter())
    for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="cannot be copied"):
            duplicate(runtime)
    with pytest.raises(TypeError, match="load"):
        msr.MultiStageRuntime()


def test_load_builds_and_preallocates_every_stage_once(runtime_of):
    calls = []
    runtime_of(
        speller(preallocate=lambda: calls.append("spell")), shouter(preallocate=lambda: calls.append("shout"))
    )
    assert calls == ["spell", "shout"]


@pytest.mark.parametrize("where", ["build", "preallocate"])
def test_a_failed_load_names_the_stage_and_closes_what_was_built(runtime_of, where):
    closed = []
    broken = shouter(preallocate=lambda: 1 / 0, close=lambda: closed.append("shout"))
    if where == "build":
        broken = attrs.evolve(broken, build=lambda ctx: 1 / 0)
    with pytest.raises(msr.LoadError, match=r"stage 'shout'.*ZeroDivisionError"):
        runtime_of(speller(close=lambda: closed.append("spell")), broken)
    assert sorted(closed) == (["spell"] if where == "build" else ["shout", "spell"])
    assert not lane_threads()


def test_the_registry_is_not_read_after_load(lanes):
    config, _, registry = chain(speller(), shouter(), lanes=lanes)
    alive = weakref.ref(registry)
    with msr.MultiStageRuntime.load(config, runners=registry) as runtime:
        del registry
        assert alive() is None
        _, channel = ask(runtime, "ab")
        runtime.run()
    assert list(channel) == ["A", "B"]


def test_an_adjusted_config_is_used_and_its_paths_start_at_config_root(lanes, tmp_path):
    (tmp_path / "weights").mkdir()
    config, _, registry = chain(speller(), shouter(), lanes=lanes)
    stages = {**config.stages, "shout": attrs.evolve(config.stages["shout"], artifact="weights", max_batch=2)}
    adjusted = attrs.evolve(config, stages=stages)
    with msr.MultiStageRuntime.load(adjusted, runners=registry, config_root=tmp_path) as runtime:
        assert runtime.config == adjusted
        assert (runtime.stage("shout").ctx.fetch(), runtime.stage("shout").ctx.max_batch) == (
            tmp_path / "weights",
            2,
        )


def test_an_adjusted_config_is_checked_again(lanes):
    config, _, registry = chain(speller(), shouter(), lanes=lanes)
    stages = {**config.stages, "shout": attrs.evolve(config.stages["shout"], lane="nowhere", max_batch="2")}
    with pytest.raises(msr.TopologyError, match=r"(?s)max_batch.*nowhere"):
        msr.MultiStageRuntime.load(attrs.evolve(config, stages=stages), runners=registry)


def test_shared_resources_make_a_thing_once_for_all_stages_and_runtimes(lanes, closing):
    shared = msr.SharedResources()
    config, _, registry = chain(speller(), shouter(), lanes=lanes)
    runtimes = [closing(msr.MultiStageRuntime.load(config, shared, registry)) for _ in range(2)]
    things = [
        r.stage(name).ctx.shared.get("weights", object) for r in runtimes for name in ("spell", "shout")
    ]
    assert len(set(things)) == 1


def test_stage_gives_the_built_stage_or_none(runtime_of):
    runtime = runtime_of(speller(), shouter())
    assert (runtime.stage("spell").ctx.stage_id, runtime.stage("other")) == ("spell", None)
    assert (runtime.fields, runtime.terminals) == ({"text": "text"}, {"text": "text"})


def test_check_loadable_builds_nothing_and_needs_no_device(lanes):
    config, _, _ = chain(speller(), shouter(), lanes=lanes)
    config = attrs.evolve(
        config, lanes={k: attrs.evolve(v, device="cuda:7") for k, v in config.lanes.items()}
    )
    runners = [attrs.evolve(runner, build=raising(AssertionError())) for runner in (speller(), shouter())]
    msr.MultiStageRuntime.check_loadable(config, msr.StageRegistry(runners))
    with pytest.raises(msr.TopologyError, match="unknown runner 'shout'"):
        msr.MultiStageRuntime.check_loadable(config, msr.StageRegistry(runners[:1]))


def test_submit_only_admits_and_does_so_on_the_callers_thread(runtime_of):
    calls = []

    def admit(seat):
        calls.append(("admit", threading.current_thread()))

    runtime = runtime_of(
        speller(admit=admit, prepare=lambda seat: calls.append("prepare")), shouter(admit=admit)
    )
    ask(runtime, "a")
    assert calls == [("admit", threading.current_thread())] * 2


def test_the_cohort_is_as_wide_as_the_narrowest_stage_on_its_route(runtime_of):
    runtime = runtime_of(speller(), shouter(batches=False), taps=["spell"], width=3)
    ask(runtime, "a")
    with pytest.raises(msr.Refused, match=r"full.*'shout'") as refusal:
        ask(runtime, "b")
    assert refusal.value.retryable
    runtime.take()
    for _ in range(3):
        runtime.submit({"request:text": "a"}, msr.Sinks(spell=msr.StreamChannel()))
    with pytest.raises(msr.Refused, match="full"):
        runtime.submit({"request:text": "a"}, msr.Sinks(spell=msr.StreamChannel()))


def test_another_route_is_refused_and_its_channel_stays_usable(runtime_of):
    runtime = runtime_of(speller(), shouter(), taps=["spell"])
    ask(runtime, "a")
    sinks = msr.Sinks(spell=msr.StreamChannel())
    with pytest.raises(msr.Refused, match="another route") as refusal:
        runtime.submit({"request:text": "b"}, sinks)
    assert refusal.value.retryable
    runtime.take()
    runtime.submit({"request:text": "b"}, sinks)
    runtime.run()
    assert list(sinks.spell) == ["b"]


def test_a_field_counts_as_supplied_only_if_it_has_a_value(runtime_of):
    with pytest.raises(msr.Refused, match="without request:text") as refusal:
        ask(runtime_of(speller(), shouter()), None)
    assert not refusal.value.retryable


def test_a_payload_is_borrowed_and_let_go_by_take(lanes, closing):
    class Thing:
        pass

    seen = []

    def step(seat):
        seen.append(id(seat.inputs["text"].value))
        return DONE

    first = toy("first", inputs={"text": msr.Input("thing")}, step=step)
    runtime = closing(msr.MultiStageRuntime.load(*chain(first, shouter(), lanes=lanes)))
    thing = Thing()
    alive, slot = weakref.ref(thing), ask(runtime, thing)
    runtime.run()
    runtime.take()
    assert seen == [id(thing)]
    del thing
    gc.collect()
    assert slot and alive() is None


def test_responses_come_in_admission_order_whoever_ends_first(runtime_of):
    runtime = runtime_of(speller(), shouter())
    asked = [ask(runtime, text) for text in ("longest", "a", "mid")]
    responses = runtime.run()
    assert [r.request_id for r in responses] == [slot.request_id for slot, _ in asked]
    assert ["".join(channel) for _, channel in asked] == ["LONGEST", "A", "MID"]
    assert all(r.ok and r.error == "" and r.terminal_reasons == {"text": "completed"} for r in responses)


def test_a_batching_stage_sees_the_members_together_from_its_first_step(runtime_of):
    cohorts = []

    def step_cohort(seats):
        cohorts.append([seat.slot for seat in seats])
        return [spell(seat) for seat in seats]

    runtime = runtime_of(toy("spell", step_cohort=step_cohort), shouter())
    for text in ("abc", "a", "ab"):
        ask(runtime, text)
    runtime.run()
    assert cohorts == [[0, 1, 2], [0, 2], [0]]


def test_one_lane_runs_on_the_callers_thread_and_two_on_their_own(runtime_of, lanes):
    threads = set()
    runtime = runtime_of(
        speller(prepare=lambda seat: threads.add(threading.current_thread())),
        shouter(prepare=lambda seat: threads.add(threading.current_thread())),
    )
    ask(runtime, "a")
    runtime.run()
    assert (len(threads), threading.current_thread() in threads) == (lanes, lanes == 1)


def test_run_ignores_capacity_since_its_caller_may_be_the_reader(runtime_of):
    runtime = runtime_of(speller(), shouter())
    _, channel = ask(runtime, "abcdef", msr.StreamChannel(capacity=1))
    runtime.run()
    assert "".join(channel) == "ABCDEF"


@pytest.mark.parametrize("call", ["prepare", "step", "fail", "finish", "diagnostics"])
def test_one_members_failure_does_not_stop_the_others(runtime_of, call):
    def sabotage(name, seat):
        if name == call and seat.request_id == bad.request_id:
            raise OSError("broken")

    def step(seat):
        sabotage("step", seat)
        return seat.fail("broken") if call == "fail" and seat.request_id == bad.request_id else shout(seat)

    stage = shouter(
        step=step,
        prepare=lambda seat: sabotage("prepare", seat),
        finish=lambda seat, reason: sabotage("finish", seat),
        diagnostics=lambda seat: sabotage("diagnostics", seat) or {"seen": True},
    )
    runtime = runtime_of(speller(), stage)
    (_, before), (bad, failed), (_, after) = [ask(runtime, text) for text in ("ab", "xy", "cd")]
    responses = runtime.run()
    assert [r.ok for r in responses] == [True, False, True]
    assert ("".join(before), "".join(after)) == ("AB", "CD")
    assert "'shout'" in responses[1].error and "broken" in responses[1].error
    assert responses[1].terminal_reasons == {"text": "failed"}
    assert ("shout" in responses[1].stage_diagnostics) == (call != "diagnostics")
    with pytest.raises(msr.RequestFailed, match="broken"):
        list(failed)


def test_an_exception_from_step_cohort_fails_every_live_member(runtime_of):
    # The second member never reaches the failing call: it is still upstream.
    first = speller(step=lambda seat: spell(seat) if seat.inputs["text"].value else forever(seat))
    runtime = runtime_of(first, toy("shout", inputs=STREAM, step_cohort=lambda seats: 1 / 0))
    ask(runtime, "a")
    ask(runtime, "")
    assert [(r.ok, r.failed_stage) for r in runtime.run()] == [(False, "shout")] * 2


def test_a_cancel_from_another_thread_reaches_every_active_stage(runtime_of):
    gate, finished = Gate(), []

    def endless(seat):
        seat.emit("text", "a")
        return MORE if seat.request_id == victim.request_id else DONE

    def finish(seat, reason):
        finished.append((seat.request_id, reason, seat.abandon.requested))

    runtime = runtime_of(
        speller(step=endless, finish=finish), shouter(prepare=lambda seat: gate.hold(), finish=finish)
    )
    (victim, channel), (_, other) = ask(runtime, "x"), ask(runtime, "y")
    canceller = threading.Thread(target=lambda: (gate.reached(), runtime.cancel(victim), gate.open()))
    canceller.start()
    cancelled, untouched = runtime.run()
    canceller.join()
    assert (cancelled.ok, cancelled.terminal_reasons, channel.reason) == (
        True,
        {"text": "cancelled"},
        "cancelled",
    )
    assert [entry[1:] for entry in finished if entry[0] == victim.request_id] == [("cancelled", True)] * 2
    assert (untouched.terminal_reasons, list(other)) == ({"text": "completed"}, ["A"])


def test_abandon_wakes_a_stage_that_waits_inside_its_step(runtime_of):
    def step(seat):
        woken = threading.Event()
        seat.abandon.on_request(woken.set)
        threading.Thread(target=runtime.cancel, args=[slot]).start()
        return MORE if woken.wait(30) else seat.fail("never woken")

    runtime = runtime_of(speller(step=step), shouter())
    slot, _ = ask(runtime, "a")
    assert [(r.ok, r.terminal_reasons) for r in runtime.run()] == [(True, {"text": "cancelled"})]


def test_cancel_never_raises_and_never_touches_a_later_cohort(runtime_of):
    runtime = runtime_of(speller(), shouter())
    old, _ = ask(runtime, "a")
    runtime.cancel(old)
    assert runtime.run()[0].terminal_reasons == {"text": "cancelled"}
    runtime.take()
    ask(runtime, "b")
    runtime.cancel(old)
    assert runtime.run()[0].terminal_reasons == {"text": "completed"}
    runtime.close()
    runtime.cancel(old)


def test_after_run_the_cohort_is_full_until_take(runtime_of):
    runtime = runtime_of(speller(), shouter())
    ask(runtime, "a")
    runtime.run()
    with pytest.raises(msr.Refused, match=r"full.*take"):
        ask(runtime, "b")
    runtime.take()
    _, channel = ask(runtime, "b")
    assert len(runtime.run()) == 1 and list(channel) == ["B"]


def test_take_without_run_resets_every_stage_and_finishes_nothing(runtime_of):
    calls = []
    watch = {"finish": lambda seat, reason: calls.append("finish"), "reset": lambda: calls.append("reset")}
    runtime = runtime_of(speller(**watch), shouter(**watch), taps=["spell"])
    sinks = msr.Sinks(spell=msr.StreamChannel())
    runtime.submit({"request:text": "a"}, sinks)
    runtime.take()
    assert (calls, sinks.spell.reason, runtime.run()) == (["reset", "reset"], "cancelled", [])


def test_a_reset_that_raises_still_frees_the_seats_and_resets_the_rest(runtime_of):
    resets = []
    runtime = runtime_of(speller(reset=lambda: 1 / 0), shouter(reset=lambda: resets.append(1)), width=1)
    ask(runtime, "a")
    runtime.run()
    with pytest.raises(ZeroDivisionError):
        runtime.take()
    ask(runtime, "b")
    assert resets == [1] and runtime.run()[0].ok


def test_diagnostics_are_taken_after_finish_and_before_reset(runtime_of):
    report = {}
    stage = speller(
        finish=lambda seat, reason: report.update(reason=reason),
        diagnostics=lambda seat: report,
        reset=lambda: report.clear(),
    )
    runtime = runtime_of(stage, shouter(diagnostics=lambda seat: {}))
    ask(runtime, "a")
    (response,) = runtime.run()
    runtime.take()
    assert response.stage_diagnostics == {"spell": {"reason": "completed"}}


def test_stages_that_no_attached_sink_needs_drop_out(runtime_of):
    runtime = runtime_of(
        speller(), shouter(admit=lambda seat: 1 / 0, finish=lambda seat, reason: 1 / 0), taps=["spell"]
    )
    sinks = msr.Sinks(spell=msr.StreamChannel(), text=None)
    assert sinks.attached_terminals(runtime.config) == ["spell:text"]
    assert runtime.submit({"request:text": "a"}, sinks).route.stages == ("spell",)
    assert [(r.ok, r.terminal_reasons) for r in runtime.run()] == [(True, {"spell": "completed"})]


def test_nothing_attached_is_refused(runtime_of):
    runtime = runtime_of(speller(), shouter())
    assert msr.Sinks().attached_terminals(runtime.config) == [] and msr.Sinks().audio is None
    with pytest.raises(msr.Refused, match="no sink is attached"):
        runtime.submit({"request:text": "a"}, msr.Sinks())


def test_a_channel_outlives_the_callers_reference_to_its_sinks(runtime_of):
    runtime = runtime_of(speller(), shouter())
    runtime.submit({"request:text": "a"}, msr.Sinks(text=msr.StreamChannel()))
    gc.collect()
    assert runtime.run()[0].terminal_reasons == {"text": "completed"}


def test_a_terminal_that_had_completed_stays_so_when_a_later_stage_fails(runtime_of):
    runtime = runtime_of(speller(), toy("late", step=lambda seat: seat.fail("no")), taps=["spell"])
    runtime.submit({"request:text": "a"}, msr.Sinks(spell=msr.StreamChannel(), text=msr.StreamChannel()))
    assert runtime.run()[0].terminal_reasons == {"spell": "completed", "text": "failed"}


def test_ctrl_c_inside_run_finishes_every_seat_and_the_runtime_goes_on(closing):
    finished = []

    def step(seat):
        if seat.inputs["text"].value == "!":
            raise KeyboardInterrupt
        return spell(seat)

    stage = speller(step=step, finish=lambda seat, reason: finished.append(reason))
    runtime = closing(msr.MultiStageRuntime.load(*chain(stage, shouter(), width=3)))
    channels = [ask(runtime, text)[1] for text in ("ab", "!", "cd")]
    with pytest.raises(KeyboardInterrupt):
        runtime.run()
    assert finished == [channel.reason for channel in channels] == ["cancelled"] * 3
    runtime.take()
    channels = [ask(runtime, text)[1] for text in "xyz"]
    runtime.run()
    assert [next(channel) for channel in channels] == ["X", "Y", "Z"]


def test_close_from_another_thread_ends_a_run(runtime_of):
    closed = []
    closer = threading.Thread(target=lambda: runtime.close())
    stage = speller(prepare=lambda seat: closer.start(), step=forever, close=lambda: closed.append(1))
    runtime = runtime_of(stage, shouter())
    ask(runtime, "a")
    assert runtime.run()[0].terminal_reasons == {"text": "cancelled"}
    closer.join()
    assert closed == [1] and not lane_threads()
    with pytest.raises(msr.Refused, match="closed"):
        ask(runtime, "b")


def test_a_device_that_the_machine_lacks_is_a_load_error_before_any_build():
    stages = {"spell": {"runner": "spell", "inputs": {"text": "request:text"}}}
    config = config_of(stages, {"text": "spell:text"}, {"far": {"device": "cuda:63"}})
    registry = msr.StageRegistry([attrs.evolve(speller(), build=raising(AssertionError()))])
    with pytest.raises(msr.LoadError, match="lane 'far' asks for device 'cuda:63'"):
        msr.MultiStageRuntime.load(config, runners=registry)


def test_a_close_from_inside_the_run_closes_the_stages_when_the_run_ends(runtime_of):
    closed = []
    runtime = runtime_of(speller(step=lambda seat: runtime.close() or MORE, close=lambda: closed.append(1)))
    ask(runtime, "a")
    assert runtime.run()[0].terminal_reasons == {"text": "cancelled"}
    eventually(lambda: closed == [1] and not lane_threads())


@pytest.mark.slow
def test_a_ctrl_c_on_any_line_of_the_step_loop_leaves_the_runtime_usable(closing):
    files = ("scheduler", "task", "job", "seat", "inputs", "outputs", "receivers", "waker", "request_state")

    def interrupt(frame, event, _):
        in_the_loop = Path(frame.f_code.co_filename).stem in files
        # The interpreter delivers no signal on the way out of a `with`, but it does trace that line again.
        guards = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")
        if in_the_loop and event == "line" and not guards and next(lines) == line:
            raise KeyboardInterrupt
        return interrupt

    runtime, tracer = (
        closing(msr.MultiStageRuntime.load(*chain(speller(), shouter(), width=1))),
        sys.gettrace(),
    )
    for line in itertools.count(1):
        lines = itertools.count(1)
        _, channel = ask(runtime, "ab")
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(interrupt)
            runtime.run()
        sys.settrace(tracer)
        runtime.take()
        _, later = ask(runtime, "c")
        assert channel.reason and runtime.run()[0].ok and list(later) == ["C"], line
        runtime.take()
        if next(lines) <= line:
            break
    assert line > 100
