"""Rounds of calls, with functions as the tools."""

import json
import shutil
from pathlib import Path

import pytest

import msr_framework as msr

TOYS = Path(__file__).parent / "toys"
THEIRS = [{"type": "function", "function": {"name": "wave"}}]


def ask(engine, *rounds, **fields):
    return engine.generate(prompt=json.dumps(rounds), **fields)


def results(reply):
    return [message["content"] for message in reply.steps if message["role"] == "tool"]


def test_it_goes_several_rounds_and_gives_the_steps_as_messages(load, toys):
    system = [{"role": "system", "content": "Be brief."}]
    reply = ask(load(), [["add", {"a": 1}]], [["add", {"a": 2, "b": 3}]], messages=system)
    assert reply.text == "Wait.\n\nWait.\n\nResults: 2 5" and not reply.tool_calls
    assert [message["role"] for message in reply.steps] == ["assistant", "tool"] * 2
    assert reply.steps[2]["tool_calls"][0]["id"] == reply.steps[3]["tool_call_id"]
    last = toys.asked[-1]["talk"]
    assert [message["role"] for message in last] == ["system", "user", *["assistant", "tool"] * 2]
    assert last[2]["content"] == "Wait."


def test_the_schema_is_the_signatures_and_arguments_are_held_to_it(load, toys):
    good = {"day": "2031-03-03", "json": 2, "room": "a"}
    wrong = [["book", good | {"json": 0}], ["add", {"a": 1, "c": 1}], ["add", []], ["sub", {}]]
    done, *errors = results(ask(load("add", "book"), [["book", good], *wrong]))
    assert json.loads(done) == {"weekday": 1, "day": "2031-03-03", "seats": 2} and not toys.ran
    for error, cause in zip(errors, ("json: Input", "c: Extra", "JSON object", "add, book"), strict=True):
        assert error.startswith("Error in ") and cause in error
    add, book = (tool["function"] for tool in toys.asked[0]["tools"])
    numbers = {"a": {"type": "integer"}, "b": {"type": "integer", "default": 1}}
    assert add["description"] == "Adds two numbers."
    assert add["parameters"] == {"type": "object", "properties": numbers, "required": ["a"]}
    assert book["parameters"]["properties"]["json"] == {
        "type": "integer",
        "minimum": 1,
        "description": "Seats.",
    }


def test_the_calls_of_a_round_run_together(load):
    assert (
        results(ask(load("meet", "meet_too"), [["meet", {}], ["meet_too", {}], ["meet", {}]])) == ["met"] * 3
    )


def test_errors_timeouts_and_floods_go_back_to_the_model(load, toys):
    engine = load("fail", "leave", "hang", "sleep", "flood", tool_timeout=0.5, max_result_characters=50)
    failing = [["fail", {"how": how}] for how in ("value", "stop", "timeout")]
    reply = ask(engine, [*failing, *([name, {}] for name in ("leave", "hang", "sleep", "flood"))])
    toys.release.set()
    assert results(reply) == [
        "Error in fail: ValueError: no stock",
        "Error in fail: StopIteration()",
        "Error in fail: TimeoutError: theirs",
        "Error in leave: SystemExit: 3",
        "Error in hang: it took over 0.5 s",
        "Error in sleep: it took over 0.5 s",
        "?" + "x" * 49 + "\n[cut off: the whole has 10,001 characters]",
    ]


def test_words_stream_before_a_tool_ends_and_a_cancel_reaches_it(load, toys):
    toys.began.clear()
    toys.cancelled.clear()
    engine, text = load("sleep"), msr.StreamChannel()
    request = engine.submit({"request:prompt": '[[["sleep", {}]]]'}, msr.Sinks(text=text))
    assert next(text) == "Wait." and toys.began.wait(20)
    assert ask(engine).text == "Results:"
    request.cancel()
    assert toys.cancelled.wait(20) and request.result(20).terminal_reasons["text"].name == "CANCELLED"


def test_after_max_rounds_the_model_must_answer_and_a_call_is_required_only_once(load, toys):
    rounds = [[["add", {"a": n}]] for n in range(1, 6)]
    reply = ask(load(max_rounds=2), *rounds, sampling={"tool_choice": "required"})
    assert reply.text.endswith("Results: 2 3")
    assert [it["sampling"]["tool_choice"] for it in toys.asked] == ["required", "auto", "none"]


def test_after_a_round_that_repeats_the_last_and_its_results_the_model_must_answer(load):
    one, two = [["add", {"a": 1}]], [["add", {"a": 2}]]
    assert results(ask(load(), one, two, one, one, one, two)) == ["2", "3", "2", "2"]


def test_the_clients_tools_come_out_as_calls(load, toys):
    engine = load()
    reply = ask(engine, [["wave", {}], ["add", {"a": 4}]], tools=THEIRS)
    assert [call["function"]["name"] for call in reply.tool_calls] == ["wave"]
    assert results(reply) == ["5"] and len(toys.asked) == 1
    ask(engine, [["wave", {}]], tools=THEIRS, sampling={"tool_choice": "required"})
    assert toys.asked[-1]["tools"] == THEIRS
    with pytest.raises(msr.Refused, match="a tool 'add' of its own"):
        ask(engine, tools=[{"type": "function", "function": {"name": "add"}}])


def test_the_models_refusal_keeps_its_code(load):
    with pytest.raises(msr.RequestFailed) as failure:
        load().generate(prompt='"too long"')
    assert (failure.value.refused, failure.value.code) == (True, "context_length_exceeded")


@pytest.mark.parametrize("confirmed", [True, False])
def test_a_guess_gets_words_but_runs_no_tool_until_it_is_confirmed(load, toys, confirmed):
    engine, text = load(), msr.StreamChannel()
    request = engine.submit({"request:prompt": '[[["add", {"a": 7}]]]'}, msr.Sinks(text=text), guess=True)
    # The blank line is written right before the calls would start.
    assert [next(text), next(text)] == ["Wait.", "\n\n"]
    assert results(ask(engine, [["add", {"a": 1}]])) == ["2"] and toys.ran == [(1, 1)]
    request.confirm() if confirmed else request.cancel()
    request.result(20)
    assert toys.ran[1:] == [(7, 1)] * confirmed


@pytest.mark.parametrize(
    ("tools", "error", "text"),
    [
        (["ad"], msr.TopologyError, r"config.tools.0: .* no function 'ad'; did you mean 'add'"),
        (["ran"], msr.TopologyError, "is not a function"),
        (["loose"], msr.LoadError, "'names' is variadic"),
        (["odd"], msr.LoadError, "odd cannot be a tool: .*Event"),
        (["add", "add"], msr.LoadError, "both give a tool 'add'"),
    ],
)
def test_what_cannot_be_a_tool_is_named(load, tools, error, text):
    with pytest.raises(error, match=text):
        load(*tools)


def test_a_tools_file_is_found_beside_the_base_or_where_it_was_typed(tmp_path, monkeypatch):
    shutil.copytree(TOYS, tmp_path / "base")
    (tmp_path / "own.toml").write_text('schema_version = 1\nextends = "base"')
    with msr.Engine.load(tmp_path / "own.toml") as engine:
        assert results(ask(engine, [["add", {"a": 1}]])) == ["2"]
    (tmp_path / "typed.py").write_text("def add(a: int): return -a")
    monkeypatch.chdir(tmp_path)
    typed = msr.parse_overrides(['stages.agent.config.tools=["typed.py:add"]'])
    with msr.Engine.load(TOYS, overrides=typed) as engine:
        assert results(ask(engine, [["add", {"a": 1}]])) == ["-1"]
