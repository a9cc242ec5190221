"""How a function stage runs: beside its lane, within its limits, and never in the way of an ending."""

import asyncio
import itertools
import json
import sqlite3
import subprocess
import sys
import textwrap
import threading
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import pytest
import torch
from toys import PATIENCE, Gate, ask, config_of, eventually, lane_threads, shouter, speller

import msr_framework as msr
from msr_framework import testing


class Halves(NamedTuple):
    text: str
    long: bool | None = None


@msr.stage
def plain(text: str) -> str:
    return text.upper()


@msr.stage
def generator(text: Iterator[str]) -> Iterator[str]:
    for piece in text:
        yield piece.upper()


@msr.stage
async def coroutine(text: AsyncIterator[str]) -> str:
    return "".join([piece.upper() async for piece in text])


@msr.stage
async def async_generator(text: AsyncIterator[str]) -> AsyncIterator[str]:
    async for piece in text:
        yield await asyncio.to_thread(piece.upper)


@msr.stage
class Instance:
    def __call__(self, text: str) -> str:
        return text.upper()


@msr.stage(batch=True)
def batched(text: list[str]) -> list[str]:
    return [item.upper() for item in text]


@msr.stage(batch=True)
async def async_batched(text: list[str]) -> list[Halves]:
    return [Halves(item.upper()) for item in text]


FORMS = [plain, generator, coroutine, async_generator, Instance, batched, async_batched]


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)
def test_every_form_gives_its_result_and_leaves_no_thread(engine_of, runtime_of, lanes, form):
    engine, runtime = engine_of(speller(), form, lanes=lanes), runtime_of(speller(), form)
    assert engine.generate(text="abc").text == "ABC"
    channels = [ask(runtime, text)[1] for text in ("a", "bc")]
    assert all(response.ok for response in runtime.run()) and list(map("".join, channels)) == ["A", "BC"]
    engine.close(), runtime.close()
    assert not lane_threads()


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)
def test_every_form_keeps_the_stage_contract(form):
    testing.check_conformance(form, [{"text": "one two"}, {"text": "three"}])
    assert testing.run(form, {"text": testing.Chunks("a", "b")}).values["text"] == "AB"


@pytest.mark.slow
def test_the_kit_finds_a_reused_buffer_and_a_crash_on_empty_input_but_allows_a_value_error():
    @msr.stage
    def reuses(text: str) -> Iterator[Annotated[torch.Tensor, msr.Kind("hidden")]]:
        buffer = torch.zeros(1)
        for _ in text:
            yield buffer.add_(1)

    @msr.stage
    def first(text: str, *, politely: bool = False) -> str:
        if politely and not text:
            raise ValueError("it is empty")
        return text[0]

    for runner, rule in ((reuses, "emitted chunks stay as they are"), (first, "empty input")):
        with pytest.raises(testing.ConformanceError, match=rule):
            testing.check_conformance(runner, [{"text": "abc"}])
    testing.check_conformance(first, [{"text": "abc"}], config={"politely": True})


def test_none_emits_nothing_and_each_field_is_a_port():
    @msr.stage
    def split(text: str) -> Iterator[Halves | None]:
        yield from (Halves("a"), None, Halves("", False))

    assert testing.run(split, {"text": ""}).chunks == {"text": ["a", ""], "long": [False]}


def test_an_input_that_is_skipped_or_has_no_value():
    @msr.stage
    def show(needed: dict, maybe: dict | None, hint: str = "default") -> str:
        return f"{needed} {maybe} {hint}"

    nothing = testing.Chunks()
    assert testing.run(show, {"needed": {}, "maybe": nothing}).values["text"] == "{} None default"
    outcome = testing.run(show, {"needed": nothing, "maybe": {}})
    assert outcome.chunks == {"text": []} and "'needed'" in outcome.diagnostics["not_called"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_class_is_made_once_called_and_closed_on_one_thread(engine_of, is_async):
    log = []

    class Store:
        def __init__(self, ctx: msr.StageContext, *, start: int = 5):
            # SQLite refuses to be used from another thread than this one.
            self.database, self.count = sqlite3.connect(":memory:"), start
            log.append(ctx.stage_id)

        def __call__(self, text: str) -> str:
            self.count += 1
            return self.database.execute("SELECT ? || ?", (text, self.count)).fetchone()[0]

        def close(self):
            self.database.close()
            log.append("closed")

    class AsyncStore(Store):
        async def __call__(self, text: str) -> str:
            return super().__call__(text)

        async def close(self):
            super().close()

    engine = engine_of(msr.stage(AsyncStore if is_async else Store, name="store"), width=1)
    assert [engine.generate(text="a").text for _ in range(2)] == ["a6", "a7"]
    engine.close()
    assert log == ["store", "closed"]


def test_a_class_that_fails_to_load_names_the_cause_and_leaves_no_thread(engine_of):
    @msr.stage
    class Broken(Instance.__wrapped__):
        def __init__(self):
            raise OSError("no index")

    with pytest.raises(msr.LoadError, match=r"stage 'Broken'.*no index"):
        engine_of(Broken)
    assert not lane_threads()


@pytest.mark.parametrize("is_async", [False, True])
def test_it_runs_beside_its_lane_with_its_threads_and_inference_mode(is_async):
    def look(ctx: msr.StageContext) -> dict:
        lane = threading.current_thread().name.startswith("msr-lane")
        return {"seen": (lane, torch.get_num_threads(), ctx.threads, torch.is_inference_mode_enabled())}

    async def async_look(ctx: msr.StageContext) -> dict:
        return look(ctx)

    config = config_of({"a": {"runner": "a"}}, {"out": "a:options"}, {"l": {"device": "cpu", "threads": 3}})
    runners = msr.StageRegistry([msr.stage(async_look if is_async else look, name="a")])
    with msr.Engine.load(config, runners=runners) as engine:
        assert engine.generate().out["seen"] == (False, 3, 3, True)


def blocking(gate, name="blocks"):
    def blocks(text: str) -> str:
        if text.lower() == "block":
            gate.hold()
        return text

    return msr.stage(blocks, name=name)


def test_while_it_blocks_its_lane_carries_on_and_status_shows_it(engine_of):
    gate = Gate()
    engine = engine_of(speller(), blocking(gate), taps=["spell"])
    request, channel = ask(engine, "block")
    gate.reached()
    assert engine.generate(text="other").text == "other"
    before = engine.status().busy_for["blocks"]
    assert 0 < before < engine.status().busy_for["blocks"]
    gate.open()
    assert (list(channel), request.result().timings.busy["blocks"] > before) == (["block"], True)
    eventually(lambda: engine.status().busy_for == {})


@pytest.mark.parametrize("is_async", [False, True])
def test_max_batch_calls_overlap_and_no_more(engine_of, is_async):
    barrier, inside, counts = threading.Barrier(8), set(), []

    def meet(text: str) -> str:
        inside.add(text)
        barrier.wait(PATIENCE)
        counts.append(len(inside))
        inside.remove(text)
        return text

    async def async_meet(text: str) -> str:
        return await asyncio.to_thread(meet, text)

    engine = engine_of(msr.stage(async_meet if is_async else meet), width=8)
    requests = [ask(engine, str(number))[0] for number in range(24)]
    assert all(request.result(PATIENCE).ok for request in requests) and max(counts) == 8


@pytest.mark.parametrize("ending", ["cancel", "timeout"])
def test_an_ending_answers_at_once_and_the_next_call_waits_for_the_abandoned_one(engine_of, ending):
    gate = Gate()
    engine = engine_of(blocking(gate), width=1)
    request, channel = ask(engine, "block", timeout=0.5 if ending == "timeout" else None)
    gate.reached()
    if ending == "cancel":
        request.cancel()
    assert request.result(PATIENCE).ok == (ending == "cancel")
    later, its_channel = ask(engine, "later")
    with pytest.raises(TimeoutError):
        later.result(0.1)
    assert "blocks" in engine.status().busy_for
    gate.open()
    assert (list(its_channel), list(channel._chunks)) == (["later"], [])


def counting(is_async, log):
    def count(text: str) -> Iterator[str]:
        try:
            for number in itertools.count(1):
                log.append(number)
                yield str(number)
        finally:
            log.append("closed")

    async def async_count(text: str) -> AsyncIterator[str]:
        numbers = count(text)
        try:
            for number in numbers:
                yield number
        finally:
            numbers.close()

    return msr.stage(async_count if is_async else count, name="count")


@pytest.mark.parametrize("is_async", [False, True])
def test_a_generator_rests_while_its_seat_is_paused_and_is_closed_at_the_end(engine_of, is_async):
    log = []
    engine = engine_of(counting(is_async, log))
    request, channel = ask(engine, "", msr.StreamChannel(capacity=3))
    for made in (3, 4):
        eventually(lambda: len(channel._chunks) == 3 and engine.status().busy_for == {})
        time.sleep(0.05)
        assert log[-1] == made
        next(channel)
    request.cancel()
    eventually(lambda: log[-1] == "closed")


def test_a_slow_function_pauses_its_producer(engine_of):
    gate, log = Gate(), []

    @msr.stage
    def slow(text: Iterator[str]) -> str:
        gate.hold()
        return next(text)

    engine = engine_of(counting(False, log), slow)
    _, channel = ask(engine, "")
    gate.reached()
    eventually(lambda: list(engine.status().busy_for) == ["slow"])
    time.sleep(0.1)
    assert len(log) <= 4 * 64
    gate.open()
    assert list(channel) == ["1"]


def test_a_coroutine_is_cancelled(engine_of):
    log = []

    @msr.stage
    async def sleeps(text: str) -> str:
        try:
            log.append("asleep")
            return await asyncio.sleep(1e6)
        except asyncio.CancelledError:
            log.append("cancelled")
            raise

    request, _ = ask(engine_of(sleeps), "")
    eventually(lambda: log)
    request.cancel()
    eventually(lambda: log == ["asleep", "cancelled"])


@pytest.mark.parametrize("ending", ["producer fails", "cancel"])
def test_a_streaming_input_raises_and_never_ends_cleanly(engine_of, ending):
    log = []

    @msr.stage
    def reads(text: Iterator[str]) -> str:
        try:
            for piece in text:
                log.append(piece)
        except msr.RequestFailed as error:
            log.append(str(error))
        return "whole"

    engine, feed = engine_of(shouter(), reads), msr.StreamChannel()
    request, _ = ask(engine, feed)
    feed.push("a")
    # Waiting for input is not being busy.
    eventually(lambda: log and engine.status().busy_for == {})
    request.cancel() if ending == "cancel" else feed.push(1)
    eventually(lambda: len(log) == 2)
    assert ("cancelled" if ending == "cancel" else "expected a str") in log[1]


@pytest.mark.parametrize("error", [OSError("no"), SystemExit(3), KeyboardInterrupt(), StopIteration()])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_exception_fails_that_request_alone(engine_of, caplog, error, is_async):
    def picky(text: str) -> str:
        if text == "bad":
            raise error
        return text

    async def async_picky(text: str) -> str:
        return picky(text)

    engine = engine_of(msr.stage(async_picky if is_async else picky, name="it"))
    response = ask(engine, "bad")[0].result(PATIENCE)
    assert response.failed_stage == "it" and "picky: " in response.error and "raise error" in caplog.text
    assert engine.generate(text="fine").text == "fine"


@pytest.mark.parametrize(("result", "message"), [(1, "not a NamedTuple"), (Halves(1), "expected a str")])
def test_a_result_of_the_wrong_type_fails_the_request(result, message):
    @msr.stage
    def wrong() -> Halves:
        return result

    with pytest.raises(msr.RequestFailed, match=message):
        testing.run(wrong, {})


@pytest.mark.parametrize("is_async", [False, True])
def test_a_batch_holds_the_waiting_requests_and_a_bad_one_fails_alone(engine_of, is_async):
    gate, calls = Gate(), []

    def halve(text: list[str], hint: list[str] = "-") -> list[str]:
        calls.append(text)
        gate.hold()
        return [f"{int(item) // 2}{its_hint}" for item, its_hint in zip(text, hint, strict=True)]

    async def async_halve(text: list[str], hint: list[str] = "-") -> list[str]:
        return await asyncio.to_thread(halve, text, hint)

    engine = engine_of(msr.stage(async_halve if is_async else halve, name="halve", batch=True), width=8)
    first = ask(engine, "2")
    gate.reached()
    asked = [first, *(ask(engine, text) for text in ("4", "x", "6", "gone"))]
    eventually(lambda: engine.status().slots_held["halve"] == 5)
    asked[-1][0].cancel(), asked.pop()[0].result(PATIENCE)
    gate.open()
    assert [request.result(PATIENCE).ok for request, _ in asked] == [True, True, False, True]
    assert [list(asked[index][1]) for index in (0, 1, 3)] == [["1-"], ["2-"], ["3-"]]
    assert calls == [["2"], ["4", "x", "6"], ["4"], ["x"], ["6"]]


def test_a_batch_that_leaves_out_a_result_fails_that_request_alone_and_quotes_no_other(runtime_of):
    @msr.stage(batch=True)
    def short(text: list[str]) -> list[str]:
        return [word.upper() for word in text if word != "none"]

    runtime = runtime_of(short)
    sinks = [ask(runtime, word)[1] for word in ("salary", "none", "address")]
    first, second, third = runtime.run()
    assert first.ok and third.ok and (list(sinks[0]), list(sinks[2])) == (["SALARY"], ["ADDRESS"])
    assert second.error.endswith("an item for each request, got []")


def test_a_refusal_in_a_batch_stays_out_of_the_log(engine_of, caplog):
    gate = Gate()

    @msr.stage(batch=True)
    def picky(text: list[str]) -> list[str]:
        gate.hold()
        raise msr.Refused(f"cannot take {text}")

    caplog.set_level("INFO")
    engine = engine_of(picky, width=8)
    first = ask(engine, "salary")
    gate.reached()
    asked = [first, ask(engine, "salary"), ask(engine, "salary")]
    eventually(lambda: engine.status().slots_held["picky"] == 3)
    gate.open()
    assert all(request.result(PATIENCE).refused for request, _ in asked)
    assert "a batch raised Refused" in caplog.text and "salary" not in caplog.text


def test_close_leaves_a_stuck_call_behind_and_closes_its_class_only_after_it(engine_of, caplog):
    gate, closed = Gate(), []

    @msr.stage
    class Stuck:
        def __call__(self, text: str) -> str:
            return gate.hold()

        def close(self):
            closed.append(True)

    engine = engine_of(Stuck)
    request, _ = ask(engine, "")
    gate.reached()
    engine.close()
    assert request.done() and not closed and "a call of stage 'Stuck' has not returned" in caplog.text
    assert "lane" not in caplog.text
    gate.open()
    eventually(lambda: closed and not lane_threads())


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        "def stuck(text: str) -> str: hang()",
        "async def stuck(text: str) -> str: hang()",
        "async def stuck(text: str) -> str: await asyncio.to_thread(hang)",
    ],
)
def test_a_stuck_function_does_not_hold_up_the_interpreters_exit(function):
    program = f"""
        import asyncio, threading, msr_framework as msr
        from toys import *
        reached = threading.Event()
        hang = lambda: reached.set() or threading.Event().wait()
        @msr.stage
        {function}
        ask(msr.Engine.load(*chain(stuck)), "a")
        reached.wait()
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["@msr.stage\ndef", "@msr.stage\nasync def", "def"])
def test_a_call_that_is_stuck_in_torch_leaves_the_exit_status_alone(stage):
    program = textwrap.dedent("""
        import threading, torch, msr_framework as msr
        from toys import *
        from msr_framework._execution import executor
        executor.PATIENCE_SECONDS = 0.1
        reached, matrix = threading.Event(), torch.rand(50, 50)
        {} stuck(text: str) -> str:
            while True:
                reached.set(), matrix @ matrix
        runner = stuck if isinstance(stuck, msr.Runner) else toy("stuck", step=lambda seat: stuck(""))
        ask(msr.Engine.load(*chain(runner)), "a")
        reached.wait()
        raise SystemExit(3)
    """).format(stage)
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (3, b"")


def test_a_function_may_change_its_messages_and_options_and_nobody_else_sees_it(closing):
    @msr.stage
    def meddle(messages: msr.Messages, options: dict) -> bool:
        messages[0]["content"] = "changed"
        messages.append(messages[0])
        return options["stop"].pop() == "."

    @msr.stage
    def look(messages: msr.Messages, options: dict) -> str:
        return json.dumps([messages, options])

    inputs = {"messages": "request:messages", "options": "request:options"}
    stages = {name: {"runner": name, "inputs": inputs} for name in ("meddle", "look")}
    stages["look"]["when"] = "meddle:flag"
    config = config_of(stages, {"text": "look:text"})
    engine = closing(msr.Engine.load(config, runners=msr.StageRegistry([meddle, look])))
    messages, options = [{"role": "user", "content": "hi"}], {"stop": ["."]}
    before = json.dumps([messages, options])
    assert engine.generate(messages=messages, options=options).text == before
    assert json.dumps([messages, options]) == before


def test_a_trace_shows_each_call_on_a_row_of_its_own(command):
    Path("steps.py").write_text(
        "import msr_framework as msr\n@msr.stage\ndef same(text: str) -> str: return text"
    )
    extra = "--set stages.a.runner=steps.py:same --set stages.a.inputs.text=words:text"
    extra += " --set terminals.text=a:text"
    assert command(f"run toy --prompt hi --trace t.json {extra}")[:2] == (0, "hi \n")
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    rows = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert [rows[event["tid"]] for event in events if event["name"] == "a same"] == ["a call 1"]
