"""What a reply is like when the request sets nothing: written, and spoken."""

import json
import shutil
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

import msr_framework as msr
from msr_llm._config import Config
from msr_llm._engine.portable.backend import PortableBackend

VOICED = """
schema_version = 1
extends = "chat"
terminals.audio = "voice:audio"
stages.llm = { artifact = "FOLDER", max_batch = 1, config.precision = "fp32" }
stages.voice = { runner = "voice.py:speak", inputs.text = "llm:text" }
"""
VOICE = """
import torch
import msr_framework as msr

@msr.stage
def speak(text: str) -> msr.Audio:
    return msr.Audio(torch.zeros(1 + len(text)), 8000)
"""
SWITCH = "{{ messages[-1].content }}|{{ enable_thinking }}|{{ thinking }}|{{ reasoning_effort }}"
TABLE = "|    |    |    |\n" * 70


@pytest.fixture(scope="module")
def roomy(make_checkpoint):
    return make_checkpoint(max_position_embeddings=1400)


@pytest.fixture
def load(roomy, tmp_path, monkeypatch):
    """An engine with a voice, whose model writes the script that it is given."""
    tokenizer, model = Tokenizer.from_file(str(roomy / "tokenizer.json")), SimpleNamespace(engine=None)

    def begin(_, row, prompt, sampling, *rest):
        model.read, model.sampling = tokenizer.decode(prompt, False), sampling

    def run(script="", spoken=False, **sampling):
        model.script = iter(tokenizer.encode(script).ids)
        outputs = ["text", "reasoning", *["audio"] * spoken]
        reply = model.engine.generate(prompt="Hi", sampling=sampling, outputs=outputs)
        model.usage = reply.response.usage_of("text")
        return reply

    def load(template=SWITCH, generation=None, **config):
        folder = shutil.copytree(roomy, tmp_path / "model")
        (folder / "chat_template.jinja").write_text(template)
        (folder / "generation_config.json").write_text(json.dumps(generation or {}))
        (tmp_path / "voice.py").write_text(VOICE)
        (tmp_path / "voiced.toml").write_text(VOICED.replace("FOLDER", str(folder)))
        overrides = {f"stages.llm.config.{key}": value for key, value in config.items()}
        model.engine, model.run = msr.Engine.load(tmp_path / "voiced.toml", overrides=overrides), run
        return model

    monkeypatch.setattr(PortableBackend, "begin", begin)
    monkeypatch.setattr(
        PortableBackend, "step", lambda _, feeds: [next(model.script, 258) for feed in feeds if feed.sample]
    )
    yield load
    if model.engine is not None:
        model.engine.close()


def test_only_a_spoken_reply_is_cut_as_a_loop(load):
    model = load()
    assert (model.run(TABLE).text, model.usage.stop_reason) == (TABLE, "stop")
    assert len(model.run(TABLE, spoken=True).text) < len(TABLE) / 4
    assert model.usage.stop_reason == "loop"
    assert model.run(TABLE, spoken=True, stop_loops=False).text == TABLE


def test_a_reply_may_fill_the_context_and_its_reasoning_is_apart_and_counted(load):
    model, thought = load(), " ".join(map(str, range(320)))
    reply = model.run(f"<think>{thought}</think>Yes.")
    assert (reply.text, reply.reasoning) == ("Yes.", thought)
    assert model.usage.reasoning_tokens == model.usage.completion_tokens - len("Yes.") - 1 > 1024
    model.run(thought * 2)
    assert model.usage.prompt_tokens + model.usage.completion_tokens == 1400
    assert model.usage.stop_reason == "length"


@pytest.mark.parametrize(
    ("config", "sampling", "spoken", "read"),
    [
        ({}, {}, False, "Hi|||"),
        ({}, {"reasoning_effort": "none"}, False, "Hi|False|False|none"),
        ({}, {"reasoning_effort": "high"}, True, "Hi|True|True|high"),
        ({}, {}, True, "Hi|False|False|none"),
        ({}, {"template": {"enable_thinking": True}}, True, "Hi|True||"),
        ({"reasoning_effort": "low"}, {}, True, "Hi|True|True|low"),
        ({"template.enable_thinking": False}, {"reasoning_effort": "low"}, False, "Hi|True|True|low"),
        ({"reasoning_effort": "low"}, {"template": {"reasoning_effort": "max"}}, False, "Hi|True|True|max"),
    ],
)
def test_the_effort_reaches_the_template_and_a_spoken_reply_reasons_only_if_asked(
    load, config, sampling, spoken, read
):
    model = load(**config)
    model.run(spoken=spoken, **sampling)
    assert model.read == read


def test_an_effort_that_a_template_lacks_becomes_the_nearest_that_it_has(load):
    check = "{% if reasoning_effort not in ['low', 'high'] %}{{ raise_exception('no') }}{% endif %}"
    model = load(check + "{{ messages[0].content }} {{ reasoning_effort }}")
    for effort, given in {"none": "low", "minimal": "low", "high": "high", "xhigh": "high"}.items():
        model.run(reasoning_effort=effort)
        assert model.read == f"Hi {given}"
    with pytest.raises(msr.Refused, match="reasoning_effort must be one of none, minimal"):
        model.run(reasoning_effort="most")


def test_a_section_that_a_template_always_opens_is_closed_when_there_is_to_be_no_reasoning(load):
    model = load("{{ messages[0].content }}<think>\n\n")
    assert model.run("Hm.</think>Yes.").reasoning == "Hm."
    assert model.run("Yes.", spoken=True).text == "Yes."
    assert model.read.rstrip().endswith("</think>")


def test_the_checkpoints_settings_lie_under_the_config_and_the_request(load):
    generation = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9, "max_new_tokens": 2}
    model = load(generation=generation, top_p=1.0)
    assert model.run("Hello").text == "Hello"
    assert (model.sampling.temperature, model.sampling.top_k, model.sampling.top_p) == (0.6, 20, 1)
    model.run(temperature=0)
    assert (model.sampling.greedy, model.sampling.top_k) == (True, 20)


@pytest.mark.parametrize(
    ("generation", "expected", "warning"),
    [
        ({"temperature": 0.7, "repetition_penalty": 1.1}, (0, 0, 1.1), ""),
        ({"do_sample": True, "top_k": -1, "repetition_penalty": None}, (1, 0, 1), ""),
        ({"do_sample": True, "temperature": 0.5, "top_k": "many"}, (0.5, 0, 1), "top_k must be"),
        ({"do_sample": True, "min_p": 0.1}, (1, 0, 1), "min_p is not used"),
        ({"presence_penalty": 1.5}, (0, 0, 1), "set config.presence_penalty"),
    ],
)
def test_a_checkpoint_samples_only_if_it_says_so_and_what_is_not_used_is_logged(
    generation, expected, warning, caplog
):
    sampling = Config().with_checkpoint(generation).with_options(None)
    assert (sampling.temperature, sampling.top_k, sampling.repetition_penalty) == expected
    assert warning in caplog.text
    assert bool(caplog.text) == bool(warning)


def test_an_input_that_comes_late_and_is_wrong_is_refused(roomy, tmp_path):
    spoil = "def spoil(text: str) -> str:\n    return text + chr(0xDC80)\n"
    (tmp_path / "steps.py").write_text("import msr_framework as msr\n@msr.stage\n" + spoil)
    stages = 'stages.spoil = { runner = "steps.py:spoil", inputs.text = "request:text" }\n'
    stages += f'stages.llm = {{ artifact = "{roomy}", inputs.prompt = "spoil:text" }}\n'
    (tmp_path / "late.toml").write_text('schema_version = 1\nextends = "chat"\n' + stages)
    with (
        msr.Engine.load(tmp_path / "late.toml") as engine,
        pytest.raises(msr.RequestFailed, match=r"refused the request: .*not valid Unicode"),
    ):
        engine.generate(text="Hi")


@pytest.mark.parametrize(
    ("family", "config", "kept"),
    [
        ("llama", {}, 8 * 512),
        ("llama", {"cache_tokens": 600}, 600),
        ("llama", {"cache_tokens": 600, "precision": "fp32"}, 600),
        ("mamba", {"max_seq": 512, "cache_tokens": 600}, 0),
    ],
)
def test_the_stage_states_its_context_and_what_it_can_keep(make_checkpoint, caplog, family, config, kept):
    overrides = {f"stages.llm.config.{key}": value for key, value in config.items()}
    overrides |= {"stages.llm.artifact": str(make_checkpoint(family))}
    with msr.Engine.load("chat", overrides=overrides) as engine:
        assert engine.limits["llm"] == msr.Limits(context_tokens=512, cache_tokens=kept)
    assert ("cache_tokens is not used" in caplog.text) == (family == "mamba")
