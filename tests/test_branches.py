"""Conditions, lists of sources and constants, as a request meets them."""

import json
import threading
from collections.abc import Iterator
from pathlib import Path

import attrs
import numpy as np
import pytest
from toys import DONE, PATIENCE, Gate, config_of, eventually, raising, spell, toy

import msr_framework as msr


@msr.stage
def is_short(text: str) -> bool | None:
    return None if text == "?" else np.int64(len(text)) < 4


@msr.stage
def same(text: str) -> str:
    return text


@msr.stage
def show(text: str = "absent") -> str:
    return f"<{text}>"


def stage(runner="same", text="request:text", **keys):
    return {"runner": runner, "max_batch": 2, "inputs": {"text": text}, **keys}


GUARDED = {
    "guard": stage("is_short"),
    "yes": stage(when="guard:flag"),
    "no": stage(text={"value": "too long"}, unless="guard:flag"),
}
EITHER = ["yes:text", "no:text"]


@pytest.fixture
def load(closing):
    def load(stages, terminals, *runners, cls=msr.Engine):
        config = config_of(json.loads(json.dumps(stages)), terminals)
        return closing(cls.load(config, runners=msr.StageRegistry([is_short, same, show, *runners])))

    return load


@pytest.mark.parametrize(
    ("text", "answer", "skipped", "reason"),
    [
        ("abc", "abc", ("no",), "completed"),
        ("abcd", "too long", ("yes",), "completed"),
        ("?", "", ("yes", "no"), "skipped"),
    ],
)
def test_a_flag_chooses_and_no_answer_lets_neither_run(load, text, answer, skipped, reason):
    reply = load(GUARDED, {"text": EITHER}).generate(text=text)
    assert (reply.text, reply.response.skipped, reply.response.ok) == (answer, skipped, True)
    assert reply.response.terminal_reasons == {"text": reason}


def test_a_skipped_stage_takes_no_slot_is_not_prepared_and_what_it_emits_is_dropped(load):
    log = []

    def finish(seat, reason):
        log.append((reason, seat.slot, seat.prepared))
        seat.emit("text", "from finish")

    watched = toy("watched", prepare=lambda seat: log.append("prepare"), step=spell, finish=finish)
    engine = load(GUARDED | {"yes": stage("watched", when="guard:flag")}, {"text": EITHER}, watched)
    assert engine.generate(text="long").text == "too long" and log == [
        (msr.FinishReason.SKIPPED, None, False)
    ]


def test_a_skip_spreads_to_required_inputs_and_stops_at_optional_ones_and_defaults(load):
    stages = GUARDED | {
        "needs": stage(text="yes:text"),
        "tests": stage(unless={"from": "yes:text", "equals": "x"}),
        "may": stage("show", "needs:text"),
        "must": stage("show", {"from": "needs:text", "on_missing": "fail"}),
        "has": stage(text={"from": ["needs:text", "request:other"], "default": "default"}),
    }
    engine = load(stages, {name: f"{name}:text" for name in ("needs", "tests", "may", "must", "has")})
    reply = engine.generate(text="long")
    assert (reply.needs, reply.may, reply.has) == ("", "<absent>", "default")
    assert set(reply.response.skipped) == {"yes", "needs", "tests", "must"}
    assert engine.generate(text="long", other="other").has == "other"
    assert engine.generate(text="a", other="other").has == "a"


@pytest.mark.parametrize(
    ("condition", "value", "runs"),
    [
        ({"when": "request:it"}, True, True),
        ({"when": "request:it"}, False, False),
        ({"when": "request:it"}, None, False),
        ({"unless": "request:it"}, None, True),
        ({"unless": "request:it"}, True, False),
        ({"when": {"from": "request:it", "equals": ["a", "bc"]}}, "bc", True),
        ({"when": {"from": "request:it", "equals": "abc"}}, "bc", False),
        ({"when": {"from": "request:it", "equals": ""}}, None, False),
        ({"unless": {"from": "request:it", "equals": ""}}, None, True),
        ({"when": "request:it", "unless": "request:it"}, True, False),
    ],
)
def test_a_condition_on_a_request_field(load, condition, value, runs):
    reply = load({"a": stage(**condition)}, {"text": "a:text"}).generate(text="ran", it=value)
    assert (reply.text, reply.response.skipped) == (("ran", ()) if runs else ("", ("a",)))


def test_a_condition_waits_for_the_whole_of_a_field_that_streams(load):
    engine = load({"a": stage(when={"from": "request:it", "equals": "go on"})}, {"text": "a:text"})
    feed, channel = msr.StreamChannel(), msr.StreamChannel()
    engine.submit({"request:text": "ran", "request:it": feed}, msr.Sinks(text=channel))
    feed.push("go"), feed.push(" on"), feed.close()
    assert list(channel) == ["ran"]


def test_a_guard_that_fails_or_gives_two_flags_fails_the_request(load):
    def two(seat):
        seat.emit("flag", True), seat.emit("flag", True)
        return DONE

    for step, message in ((two, "2 chunks of kind 'flag'"), (lambda seat: 1 / 0, "ZeroDivision")):
        guard = toy("bad", ports={"flag": msr.Port("flag")}, step=step)
        with pytest.raises(msr.RequestFailed, match=message):
            load(GUARDED | {"guard": stage("bad")}, {"text": EITHER}, guard).generate(text="a")


@pytest.mark.parametrize(
    "admit", [lambda seat: raising(ValueError("not that"))(), lambda seat: seat.fail("not that")]
)
def test_a_refusal_is_held_and_counts_only_if_the_stage_is_chosen(load, admit):
    picky = toy("picky", admit=admit, step=spell)
    engine = load(GUARDED | {"yes": stage("picky", when="guard:flag")}, {"text": EITHER}, picky)
    assert engine.generate(text="long").text == "too long"
    response = engine.submit({"request:text": "a"}, msr.Sinks(text=msr.StreamChannel())).result(PATIENCE)
    assert (response.error, response.failed_stage) == ("stage 'yes' refused the request: not that", "yes")
    assert response.refused


def test_the_route_is_all_that_may_run_and_ends_at_a_source_that_is_sure(load):
    stages = GUARDED | {"away": stage(text="request:other"), "sure": stage(), "after": stage()}
    engine = load(stages, {"text": ["away:text", "yes:text", "sure:text", "after:text"]})
    request = engine.submit({"request:text": "a"}, msr.Sinks(text=msr.StreamChannel()))
    assert set(request.route.stages) == {"guard", "yes", "sure"}
    assert request.route.edges == (("guard:flag", "yes:when"),)
    with pytest.raises(msr.Refused, match="without request:other or request:text"):
        engine.generate()


@pytest.mark.parametrize(("text", "expected"), [("a", ["a"]), ("long", ["x"] * 100)])
def test_a_later_source_runs_ahead_and_is_dropped_if_it_loses(load, text, expected):
    gate, done = Gate(), threading.Event()

    @msr.stage
    def slow(text: str) -> bool:
        gate.hold()
        return is_short(text)

    @msr.stage
    def many(text: str) -> Iterator[str]:
        yield from "x" * 100
        done.set()

    engine = load(GUARDED | {"guard": stage("slow"), "no": stage("many")}, {"text": EITHER}, slow, many)
    engine.submit({"request:text": text}, msr.Sinks(text=(channel := msr.StreamChannel(capacity=1))))
    assert done.wait(PATIENCE) and not channel._chunks
    gate.open()
    assert list(channel) == expected


def test_the_winner_streams_while_it_runs_and_a_loser_is_not_wanted(load):
    gate, wanted = Gate(), []

    @msr.stage
    def first(text: str) -> Iterator[str]:
        yield "early"
        gate.hold()

    loser = toy("loser", step=lambda seat: wanted.append(seat.wants("text")) or msr.Step.MORE)
    stages = GUARDED | {"yes": stage("first", when="guard:flag"), "no": stage("loser")}
    engine = load(stages, {"text": EITHER}, first, loser)
    request = engine.submit({"request:text": "a"}, msr.Sinks(text=(channel := msr.StreamChannel())))
    assert next(channel) == "early"
    eventually(lambda: wanted and not wanted[-1])
    gate.open()
    assert request.result(PATIENCE).skipped == ()


def test_a_constant_is_each_requests_own(load):
    @msr.stage
    def grow(text: dict) -> dict:
        text["items"].append(1)
        return text

    engine = load({"a": stage("grow", {"value": {"items": []}})}, {"out": "a:options"}, grow)
    assert [engine.generate().out for _ in range(2)] == [{"items": [1]}] * 2


def test_members_of_one_static_cohort_take_different_branches(load):
    runtime = load(GUARDED, {"text": EITHER}, cls=msr.MultiStageRuntime)
    sinks = [msr.Sinks(text=msr.StreamChannel()) for _ in range(2)]
    for text, own in zip(("a", "long"), sinks, strict=True):
        runtime.submit({"request:text": text}, own)
    assert [response.skipped for response in runtime.run()] == [("no",), ("yes",)]
    assert [list(own.text) for own in sinks] == [["a"], ["too long"]]
    assert sinks[0].attached_terminals(runtime.config) == EITHER


def test_the_command_shows_conditions_and_what_was_skipped(command):
    Path("t.toml").write_text("""
        schema_version = 1
        extends = "toy"
        terminals.text = ["other:text", "words:text"]
        [stages.other]
        runner = "toy.words"
        when = { from = "request:mode", equals = "[b]" }
        inputs.prompt = { from = "request:second", default = "fixed" }
    """)
    _, out, err = command("run t.toml --prompt a --trace t.json")
    assert out == "a \n" and "skipped: other" in err
    assert command("run t.toml --prompt a --input mode=[b]")[1] == "fixed \n"
    assert json.loads(command("run t.toml --prompt a --json")[1])["skipped"] == ["other"]
    condition = 'when request:mode equals "[b]"'
    assert f"other skipped: {condition}" in [
        e["name"] for e in json.loads(Path("t.json").read_text())["traceEvents"]
    ]
    drawn = command("graph t.toml --field prompt")[1]
    assert f"other may be skipped: it runs {condition}" in drawn and '"fixed" ─▶' in drawn
    chart = command("graph t.toml --mermaid")[1]
    assert "when request:mode equals" in chart and "==>|else| t0" in chart and "#34;fixed#34;" in chart


def test_a_stage_that_needs_one_of_its_inputs_is_skipped_when_all_of_them_are(load):
    def step(seat):
        seat.emit("text", " ".join(seat.inputs))
        return DONE

    optional = msr.Input("text", optional=True)
    either = attrs.evolve(toy("either", step=step), inputs={"a": optional, "b": optional}, one_of=("a", "b"))
    last = {"runner": "either", "inputs": {"a": "yes:text", "b": "request:other"}}
    engine = load(GUARDED | {"last": last}, {"text": "last:text"}, either)
    assert engine.generate(text="abc").text == "a"
    assert engine.generate(text="too long", other="x").text == "b"
    assert engine.generate(text="too long").response.skipped == ("yes", "last")
