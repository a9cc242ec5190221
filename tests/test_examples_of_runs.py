"""The examples that fan out, loop and use tools, with stand-ins for their models."""

import os
import sys
from pathlib import Path

import pytest
import torch

import msr_framework as msr

HERE = Path(__file__).parent


@pytest.fixture
def load(closing, tmp_path):
    def load(name, **runners):
        lines = ["schema_version = 1", f"extends = '{HERE.parent / 'docs/examples' / name}'"]
        lines += [f"stages.{s}.runner = '{HERE}/example_toys.py:{toy}'" for s, toy in runners.items()]
        (tmp_path / "topology.toml").write_text("\n".join(lines))
        return closing(msr.Engine.load(tmp_path))

    return load


def recording(seconds):
    return msr.Audio(torch.tensor(seconds).repeat_interleave(1000), 1000)


def test_a_meeting_far_longer_than_the_context_is_summed_up_whole(load):
    engine = load("minutes", asr="ears", llm="secretary")
    reply = engine.generate(audio=recording([1.0] * 1000))
    assert reply.summary.rstrip(".") == "#0# to #999#"
    points = [int(task["what"].strip("#")) for task in reply.actions]
    assert (points[0], points[-1]) == (0, 999) and len(points) > 50
    # Each passage begins where the one before it ended.
    assert [end + 1 for end in points[1:-1:2]] == points[2::2]
    silence = engine.generate(audio=recording([0.0]))
    assert (silence.transcript, silence.summary, silence.actions) == ("", "", [])


def test_one_model_drafts_criticises_and_rewrites_if_need_be(load):
    engine = load("rewrite", llm="writer")
    assert engine.generate(prompt="a {poem}").text == "a {poem} / A {POEM} / Too loud."
    reply = engine.generate(prompt="fine")
    assert (reply.text, reply.response.skipped) == ("FINE", ("rewrite",))
    assert engine.stage("draft") is engine.stage("critique") is engine.stage("rewrite")


def test_dubbing_speaks_each_segment_at_its_own_time(load):
    # Five words, then nothing that can be said, then fourteen words that must be said faster.
    audio = load("dubbing", asr="ears", tts="voice").generate(audio=recording([0, 0.15, -1, 0, 0.6, 0])).audio
    edges = audio.samples.diff().nonzero().flatten() / audio.sample_rate
    assert edges.tolist() == pytest.approx([1, 1.5, 4, 5], abs=0.001) and audio.duration == 6


def test_each_part_of_a_photo_gets_its_own_label(load):
    engine, photo = load("photo", detect="stripes", classify="shade"), torch.zeros(3, 4, 3, dtype=torch.uint8)
    assert engine.generate(image=photo).text == "Nothing was found."
    photo[0], photo[2] = 200, 9
    reply = engine.generate(image=photo)
    assert reply.text == "stripe at [0, 0, 4, 1]: light\nstripe at [0, 2, 4, 3]: dark"
    assert [part["closer"]["score"] for part in reply.parts] == [200, 9] and len(reply.crops) == 2


def test_the_voice_agent_asks_its_function_and_then_its_server(load, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    reply = load("shop", asr="ears", llm="clerk", tts="voice").generate(audio=recording([0] * 12 + [0.1]))
    assert reply.text == "We have 7 in stock." and reply.audio.duration == 0.5
    calls = [step["tool_calls"][0]["function"]["name"] for step in reply.steps[::2]]
    assert calls == ["order_status", "items_in_stock"]
