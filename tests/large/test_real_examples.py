"""The examples that fan out, loop and use tools, on the models that they name."""

import os
import sys
from pathlib import Path

import pytest
import torch

import msr_framework as msr

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
MEETING = [
    "Good morning. Today we plan the opening of the new library.",
    "The shelves arrived on Monday, but two of them are broken.",
    "Maria will call the carpenter about the shelves.",
    "The budget for books is four thousand dollars, and half of it is spent.",
    "Children will get their own room on the second floor.",
    "Peter will print the posters for the opening by Friday.",
]


@pytest.fixture(scope="module")
def shared():
    return msr.SharedResources()


@pytest.fixture(scope="module")
def said(shared):
    """Gives a recording of these sentences, one every so many seconds."""

    def said(sentences, seconds=6):
        clips = [voice.generate(text=sentence).audio.mono(16000).samples for sentence in sentences]
        padded = [torch.nn.functional.pad(clip, (0, 16000 * seconds - len(clip))) for clip in clips]
        return msr.Audio(torch.cat(padded), 16000)

    quiet = {"stages.tts.config.noise_scale": 0.0, "stages.tts.config.noise_w_scale": 0.0}
    with msr.Engine.load("speak", shared, overrides=quiet) as voice:
        yield said


def test_the_meeting_gets_a_summary_and_action_items(shared, said):
    short = {"stages.passages.config.size": 200, "stages.summary.config.max_tokens": 80}
    with msr.Engine.load(EXAMPLES / "minutes", shared, overrides=short) as engine:
        reply = engine.generate(audio=said(MEETING))
    print(reply.summary, reply.actions)
    assert "library" in reply.summary and reply.response.stage_diagnostics["notes"]["runs"] > 1
    assert any("Peter" in task["who"] and "poster" in task["what"] for task in reply.actions)


def test_a_draft_is_criticised_and_rewritten(shared):
    with msr.Engine.load(
        EXAMPLES / "rewrite", shared, overrides={"stages.llm.config.max_tokens": 50}
    ) as engine:
        reply = engine.generate(prompt="Write one sentence that sells a bicycle.")
    print(reply.draft, reply.critique, reply.text, sep="\n")
    assert reply.critique and any(word in reply.text.lower() for word in ("bicycle", "bike"))
    assert ("rewrite" in reply.response.skipped) == reply.critique.startswith("No faults")


def test_a_dub_says_each_sentence_when_the_original_does(shared, said):
    original = said(MEETING[1:3], seconds=10)
    with msr.Engine.load(EXAMPLES / "dubbing", shared) as engine:
        dub = engine.generate(audio=original)
        heard = engine.generate(audio=dub.audio, outputs="segments").segments
    print(dub.segments, heard)
    assert dub.audio.duration == pytest.approx(20, abs=0.1)
    assert next(it["start"] for it in heard if "carpenter" in it["text"]) == pytest.approx(10, abs=1)


def test_the_shop_answers_aloud_from_its_function_and_from_its_server(shared, said, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    questions = {"On which day will order number 12 arrive?": "Friday", "How many lamps are in stock?": "23"}
    with msr.Engine.load(EXAMPLES / "shop", shared) as engine:
        for question, answer in questions.items():
            reply = engine.generate(audio=said([question]), sampling={"max_tokens": 60})
            print(reply.transcript, reply.steps, reply.text)
            assert answer in reply.steps[1]["content"] and answer in reply.text and reply.audio.duration > 1
