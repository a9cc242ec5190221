"""One stage, many runs: `each`, `uses`, `template` and calls."""

import asyncio
import collections
import json
import threading
from collections.abc import AsyncIterator, Iterator
from typing import Annotated

import attrs
import pytest
import torch
from toys import (
    DONE,
    MORE,
    PATIENCE,
    STREAM,
    TEXT,
    WHOLE,
    Gate,
    ask,
    config_of,
    eventually,
    forever,
    spell,
    toy,
)

import msr_framework as msr
from msr_framework import testing

Segments = Annotated[list, msr.Kind("segments")]


@msr.stage(pure=True)
def words(text: str) -> Iterator[str]:
    yield from text.split()


@msr.stage(pure=True)
def upper(text: str, report: msr.Diagnostics) -> str:
    if text == "bad":
        raise OSError("no good")
    if text == "long":
        raise msr.Refused("too long", code="too_long")
    report.update(msr.Usage(prompt_tokens=1, completion_tokens=len(text), stop_reason=text))
    return text.upper()


@msr.stage
def listed(text: Iterator[str]) -> list[str]:
    return list(text)


@msr.stage
def pair(a: str, b: str) -> str:
    return f"{a}{b};"


@msr.stage(pure=True)
def twice(text: str, *, other: msr.Callee) -> str:
    return other(text=other(text=text).result().text + "x").result().text


@attrs.frozen
class Calls:
    other: msr.Callee


def each(runner, source="request:text", **keys):
    return {"runner": runner, "inputs": {"text": {"each": source}}, **keys}


def reads(runner, source="request:text", **keys):
    return {"runner": runner, "inputs": {"text": source}, **keys}


def calls(runner, callee, **keys):
    return reads(runner, config={"other": callee}, **keys)


@pytest.fixture
def load(closing):
    def load(stages, terminal, *runners, cls=msr.Engine, **options):
        registry = msr.StageRegistry([words, upper, listed, pair, twice, *runners])
        terminals = terminal if isinstance(terminal, dict) else {"text": terminal}
        return closing(cls.load(config_of(stages, terminals), runners=registry, **options))

    return load


def chunks(engine, **fields):
    sink = msr.StreamChannel()
    request = engine.submit({f"request:{k}": v for k, v in fields.items()}, msr.Sinks(text=sink))
    assert request.result(PATIENCE).ok, request.result().error
    return list(sink)


def test_each_gives_a_joined_chunk_for_each_run_that_emitted_in_the_items_order(load):
    engine = load({"a": each("spell", max_batch=3)}, "a:text", toy("spell", step=spell))
    assert chunks(engine, text=["a long one", "", "b", "cd"]) == ["a long one", "b", "cd"]
    assert (chunks(engine, text=[]), chunks(engine, text="one item")) == ([], ["one item"])
    with pytest.raises(msr.Refused, match="item 2: expected a str"):
        engine.generate(text=["a", 1])


def test_items_that_do_not_join_are_a_list_and_are_counted_however_few_they_are(load):
    engine = load({"a": each("listed")}, "a:data")
    replies = [engine.generate(text=items) for items in ([], ["a"], ["a", "b"])]
    assert [reply.text for reply in replies] == [[], [["a"]], [["a"], ["b"]]]
    assert [reply.response.stage_diagnostics["a"]["runs"] for reply in replies] == [0, 1, 2]


def test_an_item_runs_as_soon_as_it_has_come(load):
    feed = msr.StreamChannel()
    request, sink = ask(load({"a": each("upper")}, "a:text"), feed)
    for word in ("a", "b"):
        feed.push(word)
        assert next(sink) == word.upper()
    feed.close()
    assert request.result(PATIENCE).ok and request.progress == {"a": (2, 2)}


def test_the_designs_summary_loads_one_model_and_never_reads_a_source_as_a_template(load):
    built = []
    model = attrs.evolve(upper, name="model", build=lambda ctx: built.append(ctx) or upper.build(ctx))
    stages = {
        "llm": {"runner": "model"},
        "split": reads("words"),
        "notes": {
            "uses": "llm",
            "inputs": {"text": {"each": "split:text", "template": "{item}/{request:to}"}},
        },
        "sum": {"uses": "llm", "inputs": {"text": {"template": "{{{request:to}}}: {notes:text}"}}},
    }
    engine = load(stages, "sum:text", model)
    reply = engine.generate(text="{request:to} length b", to="{item}")
    assert reply.text == "{{ITEM}}: {REQUEST:TO}/{ITEM}\nLENGTH/{ITEM}\nB/{ITEM}"
    assert len(built) == 1 and engine.stage("notes") is engine.stage("llm")
    assert list(engine.status().slots_held) == ["llm", "split"]
    response = reply.response
    assert {stage: usage.prompt_tokens for stage, usage in response.usage.items()} == {"notes": 3, "sum": 1}
    assert response.stage_diagnostics["notes"]["runs"] == 3 and response.timings.busy["notes"] > 0
    assert response.writers == {"text": ("sum", "notes", "split")}
    with pytest.raises(msr.Refused, match="without request:to"):
        engine.generate(text="a")


def test_a_template_of_fields_is_refused_at_submit_and_one_of_a_skipped_stage_is_skipped(load):
    def admit(seat):
        return seat.fail("no") if seat.inputs["text"].value == "<no>" else None

    stages = {
        "a": reads("spell", {"template": "<{request:text}>"}, when="request:go"),
        "b": reads("upper", {"template": "{a:text}{a:text}"}),
        "c": reads("upper", {"template": "{{fixed}}"}),
        "d": {"uses": "a", "inputs": {"text": {"template": "<{request:text}>"}}},
    }
    engine = load(
        stages, {"text": ["b:text", "c:text"], "d": "d:text"}, toy("spell", step=spell, admit=admit)
    )
    assert [engine.generate(text="a", go=go).text for go in (True, False)] == ["<A><A>", "{FIXED}"]
    with pytest.raises(msr.Refused, match="stage 'd' refused"):
        engine.generate(text="no", outputs=["d"])


def test_an_item_that_was_cut_short_shows_in_the_usage(load):
    usage = load({"a": each("upper")}, "a:text").generate(text=["length", "stop"]).response.usage_of("text")
    assert usage == msr.Usage(prompt_tokens=2, completion_tokens=10, stop_reason="length")


def test_each_inputs_are_paired_and_the_others_go_whole(load):
    stages = {
        "both": {"runner": "pair", "inputs": {"a": {"each": "request:a"}, "b": {"each": "request:b"}}},
        "one": {"uses": "both", "inputs": {"a": {"each": "both:text"}, "b": "both:text"}},
    }
    engine = load(stages, "one:text")
    assert chunks(engine, a=["a", "b"], b=["1", "2"]) == ["a1;a1;b2;;", "b2;a1;b2;;"]
    with pytest.raises(msr.RequestFailed, match="paired, but 'b' has 1 and 'a' has more"):
        engine.generate(a=["a", "b"], b=["1"])


def test_a_chunk_of_images_or_segments_gives_each_of_them(load):
    @msr.stage
    def halves(image: msr.Image) -> list[msr.Image]:
        return [image[:1], image[1:]]

    @msr.stage
    def height(image: msr.Image) -> int:
        return len(image)

    @msr.stage
    def count(segments: Segments) -> list[str]:
        return [segment["text"] for segment in segments]

    stages = {
        "halves": {"runner": "halves", "inputs": {"image": {"each": "request:images"}}},
        "height": {"runner": "height", "inputs": {"image": {"each": "halves:images"}}},
        "count": {"runner": "count", "inputs": {"segments": {"each": "request:segments"}}},
    }
    engine = load(stages, {"heights": "height:data", "texts": "count:data"}, halves, height, count)
    images = [torch.zeros(size, 2, 3, dtype=torch.uint8) for size in (3, 5)]
    reply = engine.generate(images=images, segments=[{"start": 0, "end": 1, "text": text} for text in "ab"])
    assert (reply.heights, reply.texts) == ([1, 2, 1, 4], [["a"], ["b"]])


def test_data_is_json_and_a_function_gets_the_type_that_it_names(load):
    @msr.stage
    def mean(numbers: list[float], scale: int = 1) -> float:
        return torch.tensor(numbers).float().mean() * scale

    inputs = {"numbers": "request:numbers", "scale": "request:scale"}
    engine = load({"a": {"runner": "mean", "inputs": inputs}}, "a:data", mean)
    assert json.dumps(engine.generate(numbers=(1, 2), scale=2).text) == "3.0"
    for fields, message in [
        ({"numbers": [{1}]}, "a JSON value"),
        ({"numbers": [], "scale": "2"}, "type int"),
    ]:
        with pytest.raises(msr.Refused, match=message):
            engine.generate(**fields)
    with pytest.raises(msr.RequestFailed, match="JSON has no nan"):
        engine.generate(numbers=[])


def test_items_calls_and_other_requests_share_a_step_which_counts_once_for_each_request(load):
    def step_cohort(seats):
        threading.Event().wait(0.02)
        return [(seat.emit("text", "x") or DONE) if full.is_set() else MORE for seat in seats]

    def watched(seats):
        if len(seats) == 6:
            full.set()
        return step_cohort(seats)

    full = threading.Event()
    stages = {
        "m": reads("model", max_batch=6),
        "items": {"uses": "m", "inputs": {"text": {"each": "request:items"}}},
        "caller": calls("twice", "m"),
    }
    terminals = {name: f"{name}:text" for name in stages}
    engine = load(stages, terminals, toy("model", step_cohort=watched))
    payload = {"request:text": "a", "request:items": list("abcd")}
    requests = [engine.submit(payload, msr.Sinks(**{name: msr.StreamChannel()})) for name in stages]
    responses = [request.result(PATIENCE) for request in requests]
    assert all(response.ok for response in responses)
    assert 0.02 <= responses[1].timings.busy["items"] <= responses[1].timings.total


@pytest.mark.parametrize(
    ("item", "error", "code"),
    [
        ("bad", "failed in upper: OSError: no good", None),
        ("long", "refused the request: too long", "too_long"),
    ],
)
def test_a_failed_run_fails_its_request_and_keeps_the_blame(load, item, error, code):
    stages = {"a": each("upper", "request:items"), "b": calls("twice", "a")}
    engine = load(stages, {"text": "b:text", "items": "a:text"})
    sinks = msr.Sinks(items=msr.StreamChannel())
    mapped = engine.submit({"request:items": ["a", item, "c"]}, sinks).result(PATIENCE)
    called = ask(engine, item)[0].result(PATIENCE)
    assert (mapped.error, called.error) == (f"stage 'a' {error} (item 2)", f"stage 'a' {error}")
    assert {(r.failed_stage, r.code, r.refused) for r in (mapped, called)} == {("a", code, bool(code))}


def test_a_caller_may_catch_a_failure_or_give_up_on_a_run(load):
    @msr.stage
    async def careful(text: str, *, other: msr.Callee, slow: msr.Callee = "slow") -> str:
        with pytest.raises(msr.RequestFailed, match="too long") as failure:
            await other(text="long")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(abandoned := slow(text=text), 0.01)
        with pytest.raises(msr.RequestFailed, match="was cancelled"):
            await abandoned
        for inputs, message in [({}, "requires the input"), ({"txet": ""}, "'text'"), ({"text": 1}, "a str")]:
            with pytest.raises(TypeError, match=message):
                other(**inputs)
        with pytest.raises(RuntimeError, match="no config key"):
            msr.Callee("b")(text=text)
        slow(text="never waited for")
        reply = await other(text=failure.value.code)
        return f"{reply.text} {reply.response.usage_of('text').completion_tokens}"

    reasons = []
    slow = toy("slow", step=forever, finish=lambda seat, reason: reasons.append(reason))
    stages = {"a": {"runner": "upper"}, "slow": {"runner": "slow"}, "b": calls("careful", "a")}
    reply = load(stages, "b:text", careful, slow).generate(text="a")
    assert (reply.text, reasons) == ("TOO_LONG 8", ["cancelled"] * 2)
    assert reply.response.usage_of("text").completion_tokens == 8


def test_a_call_takes_its_inputs_as_they_are_when_it_is_made(load):
    @msr.stage
    def last(messages: msr.Messages) -> str:
        gate.hold()
        return messages[-1]["content"]

    @msr.stage
    def many(text: str, *, other: msr.Callee) -> str:
        messages, runs = [{"role": "user"}], []
        for messages[-1]["content"] in text:
            runs.append(other(messages=messages))
        gate.open()
        return "".join(run.result().text for run in runs)

    gate = Gate()
    engine = load({"m": {"runner": "last"}, "a": calls("many", "m")}, "a:text", last, many)
    assert engine.generate(text="abc").text == "abc"


def test_a_call_names_data_that_contains_itself(load):
    @msr.stage
    def size(data: list) -> str:
        return str(len(data))

    @msr.stage
    def circular(text: str, *, other: msr.Callee) -> str:
        data = [text]
        data.append(data)
        return other(data=data).result().text

    engine = load({"m": {"runner": "size"}, "a": calls("circular", "m")}, "a:text", size, circular)
    with pytest.raises(msr.RequestFailed, match=r"input 'data' of stage 'm' .* contains itself"):
        engine.generate(text="a")


def test_a_cancel_that_reaches_a_callee_during_its_callers_step_is_no_failure(closing):
    class Caller(msr.IStage):
        def step(self, seat):
            run = self.ctx.config.other(text="")
            gate.hold()
            eventually(run.done)
            run.result()

    gate = Gate()
    stages = {"a": calls("caller", "m"), "m": {"runner": "slow", "lane": "far"}}
    config = config_of(stages, {"text": "a:text"}, {name: {"device": "cpu"} for name in ("near", "far")})
    caller = msr.Runner("caller", build=Caller, inputs=WHOLE, ports=TEXT, config=Calls)
    engine = closing(msr.Engine.load(config, runners=msr.StageRegistry([caller, toy("slow", step=forever)])))
    request, sink = ask(engine, "a")
    gate.reached()
    request.cancel()
    gate.open()
    assert request.result(PATIENCE).ok and sink.reason == "cancelled"


def test_a_failure_that_its_caller_never_asked_about_fails_the_request(load):
    @msr.stage
    def careless(text: str, *, other: msr.Callee) -> str:
        run = other(text=text)
        eventually(run.done)
        return "".join(run.read("text"))

    engine = load({"m": {"runner": "upper"}, "a": calls("careless", "m")}, "a:text", careless)
    assert engine.generate(text="a").text == "A"
    with pytest.raises(msr.RequestFailed, match=r"stage 'm' failed.*no good"):
        engine.generate(text="bad")


def test_a_condition_decides_for_all_items_and_each_takes_the_first_source_that_runs(load):
    stages = {
        "split": reads("words"),
        "loud": each("upper", "split:text", when="request:loud"),
        "all": reads("listed", {"each": ["loud:text", "split:text"], "template": "{item}!"}),
    }
    engine = load(stages, "all:data")
    loud, plain = (engine.generate(text="a b", loud=flag) for flag in (True, False))
    assert (loud.text, plain.text, plain.response.skipped) == ([["A!"], ["B!"]], [["a!"], ["b!"]], ("loud",))


@pytest.mark.parametrize("ending", ["cancel", "timeout"])
def test_an_ending_reaches_every_run_within_a_step(load, ending):
    late, reasons = collections.Counter(), []

    def step(seat):
        late[seat] += seat.abandon.requested
        return forever(seat)

    slow = toy("slow", step=step, finish=lambda seat, reason: reasons.append(reason))
    stages = {"m": {"runner": "slow", "max_batch": 2}, "a": each("twice", config={"other": "m"}, max_batch=3)}
    engine = load(stages, "a:text", slow)
    request, _ = ask(engine, ["a"] * 10_000, timeout=0.5 if ending == "timeout" else None)
    if ending == "cancel":
        eventually(lambda: engine.status().slots_held == {"m": 2, "a": 3})
        request.cancel()
    assert request.result(PATIENCE).ok == (ending == "cancel")
    assert set(reasons) <= {"cancelled" if ending == "cancel" else "failed"} and len(reasons) <= 3
    assert max(late.values(), default=0) <= 1 and not any(engine.status().slots_held.values())


@pytest.mark.parametrize("how", ["a list", "a splitter with one slot", "calls"])
def test_many_items_do_not_hold_up_a_request_with_one(load, how):
    @msr.stage
    async def gather(text: str, *, other: msr.Callee) -> str:
        return "".join([(await run).text for run in [other(text=word) for word in text.split()]])

    def step(seat):
        seen.append(seat.inputs["text"].value)
        if len(seen) == 5:
            gate.hold()
        # The long request would never end, so the short one can only end by passing it.
        threading.Event().wait(0.01)
        return DONE

    seen, gate = [], Gate()
    stages = {
        "a list": {"a": each("model")},
        "a splitter with one slot": {"split": reads("words"), "a": each("model", "split:text")},
        "calls": {"m": {"runner": "model"}, "a": calls("gather", "m", max_batch=2)},
    }[how]
    engine = load(stages, "a:text", toy("model", step=step), gather)
    many, _ = ask(engine, ["x"] * 10_000 if how == "a list" else "x " * 3000)
    gate.reached()
    one, _ = ask(engine, "one")
    gate.open()
    assert one.result(PATIENCE).ok and not many.done() and seen.index("one") < 1000
    assert how != "a list" or seen.index("one") <= 7


def test_a_long_list_is_not_in_memory_at_once(load):
    made, ahead = [0], []

    @msr.stage
    def numbers(text: str) -> Iterator[str]:
        for made[0] in range(2000):
            yield str(made[0])

    def echo(seat):
        return seat.emit("text", seat.inputs["text"].value) or DONE

    stages = {"n": reads("numbers"), "a": each("echo", "n:text"), "b": each("echo", "a:text")}
    _, sink = ask(load(stages, "b:text", numbers, toy("echo", step=echo)), "", msr.StreamChannel(1))
    for index, chunk in enumerate(sink):
        assert chunk == str(index)
        ahead.append(made[0] - index)
    assert len(ahead) == 2000 and max(ahead) < 400


@pytest.mark.parametrize("reader", ["each", "a function"])
def test_one_slot_serves_a_stream_and_the_runs_that_read_it(load, reader):
    @msr.stage
    def relay(text: Iterator[str], *, other: msr.Callee) -> Iterator[str]:
        for piece in text:
            yield from other(text=piece).stream("text")

    again = {"uses": "m", "inputs": {"text": {"each": "m:text"}}}
    stages = {"m": reads("spell"), "a": again if reader == "each" else calls("relay", "m", source="m:text")}
    assert chunks(load(stages, "a:text", toy("spell", step=spell), relay), text="ab" * 150) == list(
        "ab" * 150
    )


@pytest.mark.parametrize("style", ["step", "step_cohort", "async"])
def test_a_stage_streams_from_its_callee_while_the_lane_goes_on(load, style):
    class Relay(msr.IStage):
        def step(self, seat):
            other = self.ctx.config.other if style == "step" else self.ctx.config.other.for_seat(seat)
            run = seat.state = seat.state or other(text=seat.inputs["text"].value)
            if not (done := run.done()):
                with pytest.raises(RuntimeError, match="would block the lane"):
                    run.result()
            for chunk in run.read("text"):
                seat.emit("text", chunk)
            return run.result() and DONE if done else seat.wait()

    class Together(Relay):
        def step_cohort(self, seats):
            return [self.step(seat) for seat in seats]

    @msr.stage(name="relay")
    class Function:
        def __init__(self, *, other: msr.Callee):
            self.other = other

        async def __call__(self, text: str) -> AsyncIterator[str]:
            run = self.other(text=text)
            async for chunk in run.stream("text"):
                yield chunk
            assert (await run).text == text

    def step(seat):
        # It writes on only when its last chunk has reached the caller.
        return spell(seat) if (seat.state or 0) <= len(heard) else forever(seat)

    build = Relay if style == "step" else Together
    relay = (
        Function
        if style == "async"
        else msr.Runner("relay", build=build, inputs=WHOLE, ports=TEXT, config=Calls)
    )
    heard = []
    engine = load({"m": {"runner": "m"}, "a": calls("relay", "m")}, "a:text", toy("m", step=step), relay)
    request, sink = ask(engine, "abc", timeout=PATIENCE)
    for chunk in sink:
        heard.append(chunk)
    assert heard == list("abc") and request.result().ok


def test_a_callee_has_its_callers_limits_and_knows_where_its_output_leads(load):
    class Model(msr.IStage):
        def preallocate(self):
            self.ctx.state_limits(msr.Limits(context_tokens=9))

        def step(self, seat):
            return seat.emit("text", str(seat.leads_to("text"))) or DONE

    model = msr.Runner("model", build=Model, inputs=WHOLE, ports=TEXT)
    stages = {
        "m": {"runner": "model"},
        "a": calls("twice", "m"),
        "b": {"uses": "m", "inputs": {"text": "a:text"}},
    }
    engine = load(stages, {"text": "a:text", "b": "b:text"}, model)
    assert {engine.limits_of(name).context_tokens for name in ("text", "b")} == {9}
    assert engine.generate(text="a", outputs=["text"]).text == "True"


def test_a_guess_never_reaches_an_impure_callee_or_work_that_waits_for_its_confirmation(load):
    effects, waiting = [], threading.Semaphore(0)

    @msr.stage(pure=True)
    def tool(ctx: msr.StageContext, text: str) -> str:
        waiting.release()
        ctx.when_confirmed().result()
        effects.append(text)
        return text

    stages = {"m": {"runner": "tool", "pure": False}, "u": {"uses": "m"}, "a": calls("twice", "u")}
    with pytest.raises(msr.Refused, match="stage 'u' is not pure"):
        ask(load(stages, "a:text", tool), "a", guess=True)
    engine = load({"a": each("tool", max_batch=2)}, "a:text", tool)
    guess, _ = ask(engine, ["x", "y"], guess=True)
    assert waiting.acquire(timeout=PATIENCE) and waiting.acquire(timeout=PATIENCE)
    assert engine.generate(text=["real"]).text == "real" and not guess.confirm()
    guess, sink = ask(engine, ["meant"], guess=True)
    assert effects == ["real"] and guess.confirm() and list(sink) == ["meant"]


@pytest.mark.parametrize("waiter", ["a run that is cancelled", "a thread that is left behind"])
def test_what_has_ended_on_a_guess_does_not_wait_for_its_confirmation(load, waiter):
    waits = []

    @msr.stage(pure=True)
    def tool(ctx: msr.StageContext, text: str) -> str:
        waits.append(ctx.when_confirmed())
        if waiter == "a run that is cancelled":
            waits[0].result()
        return text

    @msr.stage(pure=True)
    def impatient(text: str, *, other: msr.Callee) -> str:
        run = other(text=text)
        eventually(lambda: waits)
        if waiter == "a run that is cancelled":
            run.cancel()
            assert waits[0].done()
        eventually(run.done)
        return text

    engine = load({"m": {"runner": "tool"}, "a": calls("impatient", "m")}, "a:text", tool, impatient)
    guess, _ = ask(engine, "a", guess=True)
    assert guess.result(PATIENCE).ok and guess.confirm()
    assert isinstance(waits[0].exception(0), msr.RequestFailed)


def test_requests_whose_runs_wait_count_as_pending(load):
    engine = load({"a": each("slow")}, "a:text", toy("slow", step=forever), max_pending=1)
    ask(engine, ["a", "b"])
    eventually(lambda: engine.status().slots_held["a"])
    ask(engine, ["c"])
    with pytest.raises(msr.Refused, match="max_pending"):
        ask(engine, ["d"])


def test_a_static_cohort_runs_items_and_calls(load):
    stages = {"m": {"runner": "upper"}, "a": each("twice", config={"other": "m"}, max_batch=2)}
    runtime = load(stages, "a:text", cls=msr.MultiStageRuntime)
    for _ in range(2):
        sinks = [ask(runtime, items)[1] for items in (["a", "b", "c"], ["d"])]
        assert all(response.ok for response in runtime.run())
        assert [list(sink) for sink in sinks] == [["AX", "BX", "CX"], ["DX"]]
        runtime.take()


def test_a_trace_has_a_span_for_each_run(load, tmp_path):
    engine = load({"m": {"runner": "upper"}, "a": each("twice", config={"other": "m"})}, "a:text")
    with engine._executor.tracing(tmp_path / "trace.json"):
        engine.generate(text=["a", "b"])
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = [e["name"] for e in events if e.get("cat") == "run" and e["ph"] == "b" and e["name"] != "queued"]
    assert sorted(names) == ["a item 1", "a item 2", *["m call"] * 4]


def test_the_test_kit_takes_a_stand_in_for_a_callee():
    def fake(text: str) -> str:
        return f"<{text}>"

    assert testing.run(twice, {"text": "a"}, config={"other": fake}).values == {"text": "<<a>x>"}
    testing.check_conformance(twice, [{"text": "a"}, {"text": "bc"}], config={"other": upper})


FILE = """
schema_version = 1
terminals.text = "b:text"
stages.a = { runner = "upper", inputs.text = "request:text" }
stages.n = { runner = "listed", inputs.text = "a:text" }
[stages.b]
"""
UPPER = 'runner = "upper"\ninputs.text = '


@pytest.mark.parametrize(
    ("text", "key", "message"),
    [
        ('uses = "aa"', "uses", "did you mean 'a'"),
        ('uses = "b"', "uses", "cannot use itself"),
        ('uses = "c"\n[stages.c]\nuses = "a"', "uses", "itself uses 'a'"),
        ('uses = "a"\nrunner = "upper"', "runner", "comes from stage 'a'"),
        ('uses = "a"\nmax_batch = 1', "max_batch", "comes from stage 'a'"),
        ('uses = "a"\nconfig.size = 1', "config", "comes from stage 'a'"),
        ('uses = "a"', "inputs.text", "it is not wired"),
        ('inputs.text = "a:text"', "runner", "required"),
        (UPPER + "{ each = 3 }", "inputs.text.each", "expected a string"),
        (UPPER + '{ each = "c:text" }', "inputs.text.each", "unknown stage 'c'"),
        (UPPER + '{ each = "a:txet" }', "inputs.text.each", "no port 'txet'"),
        (UPPER + '{ each = "n:data" }', "inputs.text.each", "gives 'data'; a list that a function"),
        (UPPER + '{ each = "b:text" }', "inputs.text.each", "cycle"),
        (UPPER + '{ each = "a:text", from = "a:text" }', "inputs.text.from", "takes no 'from'"),
        (UPPER + '{ each = "a:text", template = "x" }', "inputs.text.template", "needs {item}"),
        (UPPER + '{ template = "{item}" }', "inputs.text.template", "needs 'each'"),
        (UPPER + '{ template = "{a:text" }', "inputs.text.template", "a plain brace"),
        (UPPER + """{ template = '{"a": 1}' }""", "inputs.text.template", "a plain brace"),
        (UPPER + '{ template = "{request:user.name}" }', "inputs.text.template", "is not {stage:port}"),
        (UPPER + '{ template = "{c:text}" }', "inputs.text.template", "unknown stage 'c'"),
        (UPPER + '{ template = "{a:txet}" }', "inputs.text.template", "no port 'txet'"),
        (UPPER + '{ template = "{n:data}" }', "inputs.text.template", "takes text"),
        (UPPER + '{ template = "{b:text}" }', "inputs.text.template", "cycle"),
        ('runner = "sized"\ninputs.size = { template = "1" }', "inputs.size.template", "makes text"),
        (
            'runner = "sized"\ninputs.size = "c:data"\n[stages.c]\nuses = "n"\ninputs.text.each = "a:text"',
            "inputs.size",
            "cannot be joined",
        ),
        ('runner = "twice"\ninputs.text = "a:text"\nconfig.other = "aa"', "config.other", "did you mean 'a'"),
        ('runner = "twice"\ninputs.text = "a:text"\nconfig.other = 1', "config.other", "the id of a stage"),
        ('runner = "twice"\ninputs.text = "a:text"\nconfig.other = "b"', "config.other", "ring: b -> b"),
        (
            'runner = "twice"\ninputs.text = "a:text"\nconfig.other = "c"\n[stages.c]\nuses = "b"',
            "config.other",
            "ring: b -> b",
        ),
        (
            'runner = "shout"\ninputs.text = "c:text"\n'
            '[stages.c]\nrunner = "twice"\ninputs.text = "a:text"\nconfig.other = "b"',
            "inputs.text",
            "could deadlock",
        ),
        (
            'runner = "shout"\ninputs.text = "c:text"\n[stages.c]\nuses = "b"\ninputs.text.each = "a:text"',
            "inputs.text",
            "could deadlock",
        ),
    ],
)
def test_a_mistake_is_found_before_load_with_its_file_and_key(tmp_path, text, key, message):
    @msr.stage
    def sized(size: int) -> str: ...

    (file := tmp_path / "wrong.toml").write_text(FILE + text)
    registry = msr.StageRegistry([upper, listed, twice, sized, toy("shout", inputs=STREAM, step=forever)])
    with pytest.raises(msr.TopologyError) as error:
        msr.MultiStageRuntime.check_loadable(msr.MultiStageConfig.load(file), registry)
    (problem,) = error.value.problems
    assert problem.startswith(f"{file}: stages.b.{key}: ") and message in problem


def test_a_condition_that_would_guard_nothing_is_refused(load):
    with pytest.raises(msr.TopologyError, match=r"stages\.m\.when: this would decide nothing"):
        load({"m": {"runner": "upper", "when": "request:allowed"}, "a": calls("twice", "m")}, "a:text")


def test_uses_and_a_runner_take_each_others_place_in_a_file_that_extends(tmp_path):
    (tmp_path / "base.toml").write_text(FILE + UPPER + '"a:text"\nmax_batch = 4')
    (tmp_path / "shared.toml").write_text('schema_version = 1\nextends = "base.toml"\nstages.b.uses = "a"')
    (tmp_path / "own.toml").write_text('schema_version = 1\nextends = "shared.toml"\nstages.b.runner = "x"')
    shared, own = (msr.MultiStageConfig.load(tmp_path / f"{n}.toml").stages["b"] for n in ("shared", "own"))
    assert [(stage.uses, stage.runner) for stage in (shared, own)] == [("a", ""), (None, "x")]
