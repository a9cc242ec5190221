"""What a stage declares: that it is pure, its tokens and its limits."""

import logging
import re

import pytest
from toys import DONE, PATIENCE, ask, config_of, eventually, forever, speller, toy

import msr_framework as msr
from msr_framework import testing


def model(name, **usage):
    """Writes its own name, and reports those tokens."""
    return toy(name, step=lambda seat: seat.emit("text", name) or DONE, diagnostics=lambda seat: usage)


@msr.stage(pure=True)
def echo(text: str) -> str:
    return text


@msr.stage
def act(text: str) -> str:
    return text


@msr.stage(pure=True)
def verdict(text: str, asked: str) -> bool:
    return asked != "no"


@pytest.fixture
def load(closing):
    def load(stages, terminals, *runners, **options):
        registry = msr.StageRegistry([echo, act, verdict, *runners])
        return closing(msr.Engine.load(config_of(stages, terminals), None, registry, **options))

    return load


def reads(runner, source="request:text", **keys):
    return {"runner": runner, "inputs": {"text": source}, **keys}


def test_a_replys_usage_is_its_writers_behind_a_guard_and_through_a_filter(load):
    engine = load(
        {
            "guard": reads("guard"),
            "verdict": {"runner": "verdict", "inputs": {"text": "guard:text", "asked": "request:text"}},
            "llm": reads("llm", when="verdict:flag"),
            "filter": reads("echo", "llm:text"),
            "refusal": reads("echo", unless="verdict:flag"),
        },
        {"text": ["filter:text", "refusal:text"]},
        model("guard", prompt_tokens=9, completion_tokens=1, stop_reason="stop"),
        model("llm", **msr.Usage(prompt_tokens=5, completion_tokens=7, stop_reason="length"), backend="toy"),
    )
    answered, refused = (engine.generate(text=text).response for text in ("yes", "no"))
    assert answered.usage_of("text") == msr.Usage(prompt_tokens=5, completion_tokens=7, stop_reason="length")
    assert {stage: usage.completion_tokens for stage, usage in answered.usage.items()} == {
        "guard": 1,
        "llm": 7,
    }
    assert (answered.writers, refused.writers) == ({"text": ("filter", "llm")}, {"text": ("refusal",)})
    assert refused.usage_of("text") is None and list(refused.usage) == ["guard"]


@pytest.mark.parametrize("count", ["3", -1, 2.5, True])
def test_a_count_of_the_wrong_type_is_logged_and_the_answer_kept(engine_of, caplog, count):
    with caplog.at_level(logging.WARNING):
        reply = engine_of(model("llm", completion_tokens=count)).generate(text="a")
    assert (reply.text, reply.response.usage) == ("llm", {})
    assert "stage 'llm' reported tokens" in caplog.text and "completion_tokens must be an int" in caplog.text


def test_a_class_states_its_limits(engine_of):
    @msr.stage
    class Small:
        def __init__(self, ctx: msr.StageContext) -> None:
            ctx.state_limits(msr.Limits(context_tokens=512))

        def __call__(self, text: str) -> str:
            return text

    assert engine_of(echo, Small).limits == {"Small": msr.Limits(context_tokens=512)}


def test_a_terminals_limits_are_the_least_of_its_writers_and_not_a_guards_or_an_earlier_models(load):
    @msr.stage
    class Model:
        def __init__(self, ctx: msr.StageContext, *, size: int) -> None:
            ctx.state_limits(msr.Limits(context_tokens=size, cache_tokens=2 * size))

        def __call__(self, text: str) -> str:
            return text

    stages = {
        "guard": reads("Model", config={"size": 1}),
        "small": reads(
            "Model", "guard:text", config={"size": 20}, when={"from": "guard:text", "equals": "a"}
        ),
        "large": reads("Model", config={"size": 300}),
        "filter": reads("echo", ["small:text", "large:text"]),
    }
    engine = load(stages, {"text": "filter:text", "long": "large:text"}, Model)
    assert engine.limits_of("text") == msr.Limits(context_tokens=20, cache_tokens=40)
    assert (engine.limits_of("long").context_tokens, engine.limits_of("none")) == (300, msr.Limits())


def test_a_stage_knows_whether_its_text_will_be_spoken_but_a_guards_is_not(load):
    def noting(name):
        def admit(seat):
            spoken[name] = seat.leads_to("audio")

        return toy(name, admit=admit, step=lambda seat: seat.emit("text", "yes") or DONE)

    spoken, voice = {}, toy("voice", ports={"audio": msr.Port("audio")}, step=lambda seat: DONE)
    llm = reads("llm", when={"from": "guard:text", "equals": "yes"})
    stages = {"guard": reads("guard"), "llm": llm, "tts": reads("voice", "llm:text")}
    engine = load(stages, {"text": "llm:text", "audio": "tts:audio"}, noting("guard"), noting("llm"), voice)
    engine.generate(text="a")
    assert spoken == {"guard": False, "llm": True}
    engine.generate(text="a", outputs=["text"])
    assert spoken == {"guard": False, "llm": False}


@pytest.mark.parametrize(
    ("runner", "stated", "runs"),
    [("echo", None, True), ("act", None, False), ("act", True, True), ("echo", False, False)],
)
def test_a_guess_runs_only_if_all_its_stages_are_pure(load, runner, stated, runs):
    stages = {"first": reads("echo"), "second": reads(runner, "first:text", pure=stated)}
    engine = load(stages, {"text": "second:text", "early": "first:text"})
    assert engine.submit({"request:text": "a"}, msr.Sinks(early=msr.StreamChannel()), guess=True).result().ok
    if runs:
        assert list(ask(engine, "a", guess=True)[1]) == ["a"]
    else:
        with pytest.raises(msr.Refused, match="'second' is not pure") as refusal:
            ask(engine, "a", guess=True)
        assert refusal.value.code == "not_pure"


def test_another_runner_does_not_inherit_the_word_that_a_stage_is_pure(tmp_path):
    head = "schema_version = 1\n"
    stage = 'stages.a = { runner = "echo", pure = true, inputs.text = "request:text" }'
    (tmp_path / "base.toml").write_text(f'{head}terminals.text = "a:text"\n{stage}')
    (tmp_path / "other.toml").write_text(f'{head}extends = "base.toml"\nstages.a.runner = "act"')

    def pure(name, overrides=None):
        return msr.MultiStageConfig.load(tmp_path / name, overrides).stages["a"].pure

    assert pure("base.toml") and pure("base.toml", {"stages.a.runner": "act", "stages.a.pure": True})
    assert pure("other.toml") is None and pure("base.toml", {"stages.a.runner": "act"}) is None


@pytest.fixture
def two_slots(load):
    """Each request holds its slot for ever, unless its text is "quick"."""

    def step(seat):
        return DONE if seat.inputs["text"].value == "quick" else forever(seat)

    stages = {"llm": reads("llm", pure=True, max_batch=2)}
    return lambda **options: load(stages, {"text": "llm:text"}, toy("llm", step=step), **options)


@pytest.mark.parametrize("limit", [{}, {"max_pending": 0}, {"max_live": 2}])
def test_the_newest_guess_gives_way_to_a_real_request_and_a_confirmed_one_does_not(two_slots, limit):
    engine = two_slots(**limit)
    older, newer = (ask(engine, "a", guess=True)[0] for _ in range(2))
    eventually(lambda: engine.status().slots_held["llm"] == 2)
    assert ask(engine, "quick")[0].result(PATIENCE).terminal_reasons == {"text": "completed"}
    assert newer.result(PATIENCE).terminal_reasons == {"text": "cancelled"} and not newer.confirm()
    assert older.confirm() and older.confirm()
    last = ask(engine, "a", guess=True)[0]
    assert ask(engine, "quick")[0].result(PATIENCE).ok
    assert not last.confirm() and not older.done()


def test_a_guess_that_waits_drops_no_other_until_it_is_confirmed(two_slots):
    engine = two_slots()
    older, newer = (ask(engine, "a", guess=True)[0] for _ in range(2))
    waiting = ask(engine, "quick", guess=True)[0]
    eventually(lambda: engine.status().slots_held["llm"] == 2 and engine.status().pending == 1)
    assert not newer.done() and waiting.confirm()
    assert waiting.result(PATIENCE).terminal_reasons == {"text": "completed"}
    assert (older.confirm(), newer.confirm()) == (True, False)


def test_a_function_refuses_at_submit_or_as_soon_as_its_input_has_come(engine_of):
    checked, called = [], []

    def fits(text, most):
        checked.append(text)
        if len(text) > most:
            raise msr.Refused(f"over {most} letters", code="too_long")

    @msr.stage(admit=fits)
    def short(text: str, *, most: int = 3) -> str:
        called.append(text)
        return text

    with pytest.raises(msr.Refused, match="over 3 letters"):
        ask(first := engine_of(short), "long")
    response = ask(second := engine_of(speller(), short), "longer")[0].result(PATIENCE)
    assert (response.refused, response.code) == (True, "too_long")
    assert (first.generate(text="a").text, second.generate(text="b").text) == ("a", "b")
    assert (checked, called) == (["long", "longer", "a", "b"], ["a", "b"])


def test_the_check_of_a_class_gets_its_instance():
    def known(self, text):
        if text not in self.words:
            raise msr.Refused(f"no word {text}")

    @msr.stage(admit=known)
    class Dictionary:
        def __init__(self) -> None:
            self.words = {"Hund": "dog"}

        def __call__(self, text: str) -> str:
            return self.words[text]

    assert testing.run(Dictionary, {"text": "Hund"}).values == {"text": "dog"}
    with pytest.raises(msr.Refused, match="no word Maus"):
        testing.run(Dictionary, {"text": "Maus"})


def test_a_check_that_names_no_parameter_of_the_function_is_an_error():
    with pytest.raises(TypeError, match=re.escape("admit takes 'txt', which is no whole input")):
        msr.stage(echo.__wrapped__, admit=lambda txt: None)


def test_a_function_reports_on_each_request_also_in_a_batch(engine_of):
    @msr.stage
    async def count(text: str, report: msr.Diagnostics) -> str:
        report.update(msr.Usage(completion_tokens=len(text)), cached=False)
        return text

    @msr.stage(batch=True)
    def measure(text: list[str], reports: list[msr.Diagnostics]) -> list[str]:
        for one, report in zip(text, reports, strict=True):
            report["first"] = one[0]
        return text

    response = engine_of(count).generate(text="abc").response
    assert (
        response.usage_of("text").completion_tokens == 3 and not response.stage_diagnostics["count"]["cached"]
    )
    with testing.Harness(measure, max_batch=2) as harness:
        outcomes = harness.run_many([{"text": "ab"}, {"text": "cd"}])
    assert [outcome.diagnostics for outcome in outcomes] == [{"first": "a"}, {"first": "c"}]
