"""`msr show`, `--out-image`, and the command on topologies with `each`, `uses`, templates and calls."""

import json
from pathlib import Path

import pytest
import torch

import msr_framework as msr

STEPS = """
import torch
import msr_framework as msr

@msr.stage
def shout(text: str, *, end: str = "", gain: float = 1.0) -> str:
    return text.upper() + end

@msr.stage
def twice(text: str, *, other: msr.Callee) -> str:
    return other(text=text).result().text * 2

@msr.stage
def paint(shade: int) -> msr.Image:
    return torch.full([2, 3, 3], shade, dtype=torch.uint8)

@msr.stage
def length(audio: msr.Audio) -> float:
    return audio.duration
"""
BASE = r"""
schema_version = 1
terminals = { text = "again:text", picture = "paint:image", seconds = "length:data" }
stages.shout = { runner = "steps.py:shout", config = { end = "!\u007f\"\n", gain = inf } }
stages.all = { uses = "shout", inputs.text = { each = "request:lines", template = "<{item}>" } }
stages.again = { runner = "steps.py:twice", inputs.text = "all:text", config.other = "shout" }
stages.paint = { runner = "steps.py:paint", inputs.shade.each = "request:shades" }
stages.length = { runner = "steps.py:length", inputs.audio.each = "request:clips", unless = "request:quick" }
"""


@pytest.fixture(autouse=True)
def files(command):
    Path("base").mkdir()
    Path("base/steps.py").write_text(STEPS)
    Path("base/topology.toml").write_text(BASE)
    Path("own.toml").write_text('schema_version = 1\nextends = "base"\nstages.shout.config.end = ""')


def test_show_prints_one_file_that_means_the_same_from_anywhere(command):
    status, out, _ = command("show own.toml --set stages.shout.max_batch=3")
    assert status == 0 and "extends" not in out and "max_batch = 3" in out
    Path("shown.toml").write_text(out)
    assert command("show shown.toml")[1] == out
    assert command("run shown.toml --input lines=a")[1] == "<A><A>\n"
    Path("shown.toml").write_text(command("show base")[1])
    assert msr.MultiStageConfig.load("shown.toml").stages["shout"].config == {
        "end": '!\x7f"\n',
        "gain": 1e999,
    }


@pytest.mark.parametrize("name", ["voice-agent", "vision-chat"])
def test_show_loses_nothing_of_a_shipped_topology(command, name):
    Path("shown.toml").write_text(command(f"show {msr.find_topology(name)}")[1])
    assert msr.MultiStageConfig.load("shown.toml") == msr.MultiStageConfig.load(msr.find_topology(name))


def test_a_field_that_each_reads_takes_a_list(command):
    assert command("""run own.toml --input 'lines=["a", "b"]'""")[1] == "<A><B><A><B>\n"
    msr.Audio(torch.zeros(4000), 8000).save("a.wav")
    assert command("""run own.toml --input 'clips=["a.wav", "a.wav"]'""")[1] == "seconds: [0.5, 0.5]\n"


@pytest.mark.parametrize("count", [0, 1, 2])
def test_items_that_do_not_join_are_a_list_however_few_they_are(command, count):
    msr.Audio(torch.zeros(4000), 8000).save("a.wav")
    clips = json.dumps(["a.wav"] * count)
    single = command(f"run own.toml --input 'clips={clips}' --json")[1]
    Path("in.jsonl").write_text(f'{{"clips": {clips}}}\n')
    assert command("run own.toml --requests in.jsonl --out-dir out")[0] == 0
    for result in (single, Path("out/results.jsonl").read_text()):
        assert json.loads(result)["outputs"]["seconds"] == [0.5] * count


def test_out_image_writes_one_picture_or_numbers_several(command):
    assert command("run own.toml --input shades=7 --out-image a.png")[0] == 0
    assert torch.equal(msr.load_image("a.png"), torch.full([2, 3, 3], 7, dtype=torch.uint8))
    result = json.loads(command("run own.toml --input shades=[1,2] --out-image b.jpg --json")[1])
    assert result["outputs"]["picture"] == ["b-1.jpg", "b-2.jpg"] and msr.load_image("b-2.jpg").shape == (
        2,
        3,
        3,
    )
    status, _, err = command("run own.toml --input shades=7 --out-image a.txt")
    assert status == 2 and ".png" in err


def test_graph_shows_the_new_keys_and_keeps_a_callee_on_the_route(command):
    out = command("graph own.toml --field lines")[1]
    assert all(part in out for part in ("uses shout", "calls shout", "each request:lines", "paint drops out"))
    assert "shout drops out" not in out
    chart = command("graph own.toml --mermaid")[1]
    assert all(part in chart for part in ("|uses|", "|calls|", '"each template text"'))
