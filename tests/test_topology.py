"""Topology files: their shape, and the checks against the runners."""

import enum
from typing import Literal

import attrs
import pytest
from toys import DONE, STREAM, speller, toy

import msr_framework as msr

FILE = """\
schema_version = 1
label = "Zwei Stufen ü"

[terminals]
text = "second:text"

[lanes.think]
[lanes.speak]
device = "cpu"
threads = 1

[stages.first]
runner = "spell"
inputs.text = "request:text"

[stages.second]
runner = "tuned"
lane = "speak"
max_batch = 8
inputs.text = { from = "first:text" }
config.needed = "yes"
"""


class Colour(enum.Enum):
    RED = "red"


@attrs.frozen
class Inner:
    depth: int = 1


@attrs.frozen
class Tuning:
    needed: str
    size: int = attrs.field(default=1, validator=attrs.validators.ge(1))
    rate: float | None = None
    mode: Literal["fast", "exact"] = "fast"
    stop: str | tuple[str, ...] = ()
    weights: dict[str, list[int]] = attrs.Factory(dict)
    colour: Colour = Colour.RED
    inner: Inner = Inner()


RUNNERS = msr.StageRegistry(
    [
        speller(),
        toy(
            "tuned",
            inputs=STREAM | {"hint": msr.Input("options", optional=True)},
            config=Tuning,
            step=lambda seat: DONE,
        ),
        toy("loud", ports={"text": msr.Port("audio")}),
        toy("pinned", ports={"text": msr.Port("text", transport="device_tensor")}),
    ]
)


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "topology.toml"
    path.write_text(FILE, encoding="utf-8")
    return path


def problems(file, overrides=None):
    with pytest.raises(msr.TopologyError) as error:
        msr.MultiStageRuntime.check_loadable(msr.MultiStageConfig.load(file, overrides), RUNNERS)
    assert all(
        problem.startswith(f"{file}: ") and problem in str(error.value) for problem in error.value.problems
    )
    return [problem.removeprefix(f"{file}: ") for problem in error.value.problems]


def test_a_file_or_its_folder_gives_frozen_values(file):
    config = msr.MultiStageConfig.load(file.parent)
    assert config == msr.MultiStageConfig.load(str(file))
    assert (config.lane_of("first"), config.lanes["think"].device, config.stages["first"].max_batch) == (
        "think",
        "auto",
        1,
    )
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        config.label = "other"
    with pytest.raises(TypeError):
        config.stages["second"].config["needed"] = "no"


def test_crlf_and_a_byte_order_mark_change_nothing(file):
    clean = msr.MultiStageConfig.load(file)
    file.write_bytes(FILE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert msr.MultiStageConfig.load(file) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FILE.encode("utf-16"), "not UTF-8"),
        (b"a = = 1", "line 1"),
        (b"#" * (2 << 20), "1 MiB"),
        (None, "No such file"),
    ],
    ids=["utf-16", "syntax", "huge", "missing"],
)
def test_a_file_that_cannot_be_read_says_why(file, content, message):
    file.write_bytes(content) if content else file.unlink()
    assert message in problems(file)[0]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("schema_version", 2, "reads version 1, not 2"),
        ("schema_version", True, "expected an integer"),
        ("lable", "x", "did you mean 'label'"),
        ("requires", "msr-llm", "expected an array"),
        ("terminals", {}, "at least one"),
        ("terminals.text", "secnd:text", "did you mean 'second'"),
        ("terminals.text", "request:text", "unknown stage 'request'"),
        ("terminals.text", "second:txt", "did you mean 'text'"),
        ("lanes.speak.device", "gpu", "choices: auto, cpu, cuda"),
        ("lanes.speak.threads", 0, "from 1 to"),
        ("stages.first", "spell", "expected a table"),
        ("stages.first.max_bach", 2, "did you mean 'max_batch'"),
        ("stages.first.max_batch", "2", "expected an integer, got '2'"),
        ("stages.first.max_batch", 2.0, "expected an integer"),
        ("stages.first.lane", "thinc", "did you mean 'think'"),
        ("stages.first.artifact", "hf:whisper", "hf:owner/repo"),
        ("stages.first.runner", "spel", "did you mean 'spell'"),
        ("stages.first.inputs.text", "text", "not 'stage:port' or 'request:field'"),
        ("stages.first.inputs.text", 3, "a table with 'from'"),
        ("stages.first.inputs.txt", "request:text", "did you mean 'text'"),
        ("stages.first.inputs.text.on_missing", "skip", "cannot be skipped"),
        ("stages.first.inputs.text.on_missing", "fial", "did you mean 'fail'"),
        ("stages.first.config.size", 1, "takes no config"),
        ("stages.second.inputs.hint", "request:text", "read as 'options' here, but as 'text'"),
        ("stages.second.config.sise", 1, "did you mean 'size'"),
        ("stages.second.config.size", True, "expected an integer"),
        ("stages.second.config.size", 0, "'size' must be >= 1"),
        ("stages.second.config.rate", "1", "expected a number"),
        ("stages.second.config.mode", "exakt", "did you mean 'exact'"),
        ("stages.second.config.stop", [1], "expected a string or an array"),
        ("stages.second.config.weights.a", "12", "expected an array"),
        ("stages.second.config.colour", "blue", "choices: red"),
        ("stages.second.config.inner.depth", "1", "expected an integer"),
    ],
)
def test_one_mistake_is_reported_at_its_key(file, key, value, message):
    (problem,) = problems(file, {key: value})
    assert problem.startswith(f"{key}: ") and message in problem


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stages.first.inputs.text": "second:text"}, "cycle: first -> second -> first"),
        ({"stages.first.inputs": {}}, "stages.first.inputs.text: runner 'spell' requires this text input"),
        ({"stages.first.runner": "loud"}, "takes kind 'text', but first:text gives 'audio'"),
        ({"stages.first.runner": "pinned"}, "cannot cross from lane 'think' to lane 'speak'"),
        ({"stages.second.config": {}}, "stages.second.config.needed: this key is required"),
        ({"stages.frist.max_batch": 2}, "did you mean 'first'"),
        ({"lanes.speek.threads": 2}, "did you mean 'speak'"),
        ({"label.text": "x"}, "'label' is not a table"),
        ({"stages.request.runner": "spell"}, "kept for the request's fields"),
        ({"requires": ["msr-far"], "stages.first.runner": "far.away"}, "not installed: msr-far"),
    ],
)
def test_a_mistake_between_keys_is_explained(file, overrides, message):
    (problem,) = problems(file, overrides)
    assert message in problem


def test_all_problems_are_listed_at_once(file):
    shape = {
        "label": 1,
        "stages.first.lane": "x",
        "stages.first.colour": 1,
        "stages.second.inputs.text": "second:text",
    }
    wiring = {
        "stages.first.runner": "x",
        "stages.second.config.size": 0,
        "stages.second.config.x": 1,
        "terminals.y": "second:y",
    }
    assert len(problems(file, shape)) == len(problems(file, wiring)) == 4


def test_a_stage_gets_its_config_as_an_instance_of_its_class(file):
    settings = [
        "rate=1",
        'stop=["a", "b"]',
        "weights.a=[1]",
        "inner.depth=3",
        "needed=not toml",
        "colour=red",
    ]
    overrides = msr.parse_overrides(f"stages.second.config.{setting}" for setting in settings)
    with msr.MultiStageRuntime.load(file, runners=RUNNERS, overrides=overrides) as runtime:
        expected = Tuning("not toml", rate=1.0, stop=("a", "b"), weights={"a": [1]}, inner=Inner(3))
        assert runtime.stage("second").ctx.config == expected


def test_an_artifact_path_starts_at_the_files_folder_and_must_exist(file):
    overrides = {"stages.second.artifact": "owner/weights"}
    with pytest.raises(msr.LoadError, match=r"stage 'second'.*does not exist.*hf:owner/weights"):
        msr.Engine.load(file, runners=RUNNERS, overrides=overrides)
    (file.parent / "owner/weights").mkdir(parents=True)
    with msr.Engine.load(file, runners=RUNNERS, overrides=overrides) as engine:
        assert engine.stage("second").ctx.fetch("*.json") == file.parent / "owner/weights"
        with pytest.raises(msr.LoadError, match=r"set stages\.first\.artifact"):
            engine.stage("first").ctx.fetch()


@pytest.mark.slow
def test_a_hub_artifact_downloads_only_what_matches_and_prints_nothing(file, capfd):
    overrides = {"stages.second.artifact": "hf:rhasspy/piper-voices/en/en_US/john/medium@main"}
    with msr.Engine.load(file, runners=RUNNERS, overrides=overrides) as engine:
        assert (engine.stage("second").ctx.fetch("*.json") / "en_US-john-medium.onnx.json").is_file()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("text", ['"Yes" #1 fan', '"Yes",', "1, 2", "", "1\nother = 2", "1] #"])
def test_a_value_that_only_starts_like_toml_stays_whole(text):
    assert msr.parse_overrides([f"label={text}"]) == {"label": text}
