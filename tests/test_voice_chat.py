"""`voice-chat` and the examples, end to end on real weights."""

import runpy
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from toys import PATIENCE

import msr_framework as msr

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"
QUESTION = EXAMPLES / "question.ogg"
assistant_example = runpy.run_path(str(EXAMPLES / "voice_assistant.py"))

SMALL = {
    "stages.asr.artifact": "hf:openai/whisper-tiny",
    "stages.llm.artifact": "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
    "stages.llm.config.max_tokens": 60,
    "stages.tts.config": {"noise_scale": 0, "noise_w_scale": 0},
}


@pytest.fixture(scope="module")
def shared():
    return msr.SharedResources()


@pytest.fixture(scope="module")
def engine(shared):
    with msr.Engine.load("voice-chat", shared, overrides=SMALL | assistant_example["OVERRIDES"]) as engine:
        yield engine


def heard(engine, audio):
    return engine.generate(audio=audio, outputs=["transcript"]).transcript.lower()


def test_a_spoken_question_gets_a_spoken_answer(engine):
    reply = engine.generate(audio=msr.Audio.load(QUESTION))
    assert "capital of france" in reply.transcript.lower() and "Paris" in reply.text
    assert "paris" in heard(engine, reply.audio)


def test_with_only_a_text_sink_the_speech_stages_never_run(engine, monkeypatch):
    for stage_id in ("sentences", "tts"):
        for call in ("admit", "prepare", "finish"):
            monkeypatch.setattr(engine.stage(stage_id), call, lambda *_: 1 / 0)
    reply = engine.generate(audio=msr.Audio.load(QUESTION), outputs=["text"])
    assert "Paris" in reply.text and list(reply.response.timings.busy) == ["asr", "llm"]


def test_a_static_cohort_gives_the_engines_answers(engine, shared):
    prompts = ["What is the capital of Italy?", "Name a colour."]
    with msr.MultiStageRuntime.load("voice-chat", shared, overrides=SMALL) as runtime:
        sinks = [msr.Sinks(text=msr.StreamChannel(), audio=msr.AudioStreamChannel()) for _ in prompts]
        for prompt, its_sinks in zip(prompts, sinks, strict=True):
            runtime.submit({"request:prompt": prompt, "request:sampling": {"max_tokens": 12}}, its_sinks)
        assert all(response.ok for response in runtime.run())
    for prompt, its_sinks in zip(prompts, sinks, strict=True):
        reply = engine.generate(prompt=prompt, sampling={"max_tokens": 12})
        assert "".join(its_sinks.text) == reply.text
        assert torch.equal(torch.cat([chunk.samples for chunk in its_sinks.audio]), reply.audio.samples)


def test_silence_gets_no_words_and_no_sound(engine):
    reply = engine.generate(audio=msr.Audio(torch.zeros(32000), 16000))
    assert (reply.transcript, reply.text, reply.audio) == ("", "", None)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": "word " * 3000}, "max_seq"),
        ({"prompt": "Hi", "sampling": {"temprature": 1}}, "temprature"),
        ({"prompt": "Hi", "speech": {"sped": 2}}, "sped"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(engine, fields, cause):
    with pytest.raises(msr.Refused, match=cause):
        engine.generate(**fields)


def test_a_short_request_behind_seven_long_ones_waits_for_none_of_them(engine):
    def submit(prompt, **sampling):
        payload = {"request:prompt": prompt, "request:sampling": sampling}
        return engine.submit(payload, msr.Sinks(text=(text := msr.StreamChannel()))), text

    long = [submit(f"Tell story number {n}.", min_tokens=1500, max_tokens=1500) for n in range(7)]
    assert all(next(text) for _, text in long)
    assert next(submit("Say hi.", max_tokens=4)[1]) and not any(request.done() for request, _ in long)
    for request, _ in long:
        request.cancel()


def test_the_assistant_stops_when_interrupted_and_remembers_only_what_was_spoken(engine):
    played = []

    def play(piece, audio, interrupted):
        played.append(piece)
        if len(played) == 2:
            assistant.interrupt()

    assistant = assistant_example["Assistant"](engine, play)
    with msr.Engine.load("speak", overrides={"stages.tts.config": SMALL["stages.tts.config"]}) as voice:
        question = voice.generate(text="Please tell me a long story about a dog.").audio
    assert assistant.answer(question).ok and len(played) == 2
    assert assistant.history[-1] == {"role": "assistant", "content": played[0].strip()}

    assistant.answer(msr.Audio.load(QUESTION))
    assert [message["role"] for message in assistant.history] == ["system", *["user", "assistant"] * 2]
    assert assistant.history[-1]["content"] == "".join(played[2:]).strip() and "Paris" in "".join(played[2:])


def test_streamed_text_is_spoken_before_it_has_ended():
    first_audio = threading.Event()

    def pieces():
        yield "The first sentence is here. "
        assert first_audio.wait(PATIENCE)
        yield "The second follows."

    with msr.Engine.load("speak") as engine:
        audio = runpy.run_path(str(EXAMPLES / "speak_stream.py"))["speak"](engine, pieces())
        assert next(audio).duration > 0.5
        first_audio.set()
        assert (len(list(audio)), audio.reason) == (1, "completed")


def test_the_speaking_example_runs_as_a_script(engine, tmp_path):
    line = [sys.executable, EXAMPLES / "speak_stream.py", tmp_path / "speech.wav"]
    subprocess.run(line, input="Good morning.\r\nThe weather is fine today.\r\n", text=True, check=True)
    assert "weather" in heard(engine, msr.Audio.load(tmp_path / "speech.wav"))
