"""A topology's `optional` keys, and a runner that needs one of several inputs."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from toys import DONE, TEXT, config_of

import msr_framework as msr

STEPS = """
from typing import Annotated, NamedTuple
import msr_framework as msr

class Answer(NamedTuple):
    text: str
    note: str | None

@msr.stage
def full(prompt: str, images: Annotated[list, msr.Kind("images")] = ()) -> Answer:
    return Answer(prompt, f"{len(images)} images" if images else None)

@msr.stage
def plain(prompt: str) -> str:
    return prompt.upper()
"""
TOPOLOGY = """
schema_version = 1
optional = ["stages.llm.inputs.images", "terminals.note"]
terminals = { text = "llm:text", note = "llm:note" }
[stages.llm]
runner = "steps.py:full"
inputs = { prompt = "request:prompt", images = "request:images" }
"""


@pytest.fixture
def run(command):
    Path("steps.py").write_text(STEPS)
    Path("topology.toml").write_text(TOPOLOGY)
    return lambda flags: command(f"run topology.toml --prompt hi {flags}")


def test_a_runner_without_the_optional_input_and_port_takes_the_place(run):
    assert run("--set stages.llm.runner=steps.py:plain")[:2] == (0, "HI\n")
    status, _, error = run("--set stages.llm.runner=steps.py:plain --output note")
    assert status == 2 and "note" in error


def test_without_the_key_that_runner_is_refused(run):
    status, _, error = run("--set stages.llm.runner=steps.py:plain --set optional=[]")
    assert status == 2 and "inputs.images" in error and "terminals.note" in error


def test_an_optional_key_of_another_form_is_a_mistake(run):
    status, _, error = run("""--set 'optional=["note"]'""")
    assert status == 2 and "expected terminals.NAME" in error


def test_an_optional_terminal_is_shown_only_if_it_is_used_or_named(run):
    def outputs(flags):
        return json.loads(run(f"--json {flags}")[1])["outputs"]

    Image.fromarray(np.zeros((2, 2, 3), np.uint8)).save("a.png")
    assert outputs("") == {"text": "hi"}
    assert outputs("--output note") == {"note": ""}
    assert outputs("""--input 'images=["a.png", "a.png"]'""") == {"text": "hi", "note": "2 images"}


class Names(msr.IStage):
    def step(self, seat):
        seat.emit("text", "".join(seat.inputs))
        return DONE


INPUTS = {name: msr.Input("text", optional=True) for name in "abc"}


def load(wired):
    runner = msr.Runner("names", build=Names, inputs=INPUTS, ports=TEXT, one_of=("a", "b"))
    stages = {"names": {"runner": "names", "inputs": {name: f"request:{name}" for name in wired}}}
    return msr.Engine.load(config_of(stages, {"text": "names:text"}), None, msr.StageRegistry([runner]))


def test_a_stage_runs_with_either_of_its_inputs_but_not_with_neither():
    with load("abc") as engine:
        assert [engine.generate(**{name: "x"}).text for name in "ab"] == ["a", "b"]
        with pytest.raises(msr.Refused, match="request:a"):
            engine.generate(c="x", outputs=["text"])


def test_one_of_them_must_be_wired_and_each_must_be_optional():
    with pytest.raises(msr.TopologyError, match="one of the inputs a, b"):
        load("c")
    with pytest.raises(TypeError, match="must name optional inputs"):
        msr.Runner("names", build=Names, inputs=INPUTS, ports=TEXT, one_of=("d",))
