"""The topologies in docs/examples, on real weights."""

from pathlib import Path

import pytest
from toys import PATIENCE

import msr_framework as msr

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"
LLM = {"stages.llm.artifact": "hf:HuggingFaceTB/SmolLM2-135M-Instruct", "stages.llm.config.max_tokens": 40}
QUIET = {"stages.tts.config.noise_scale": 0.0, "stages.tts.config.noise_w_scale": 0.0}
VOICE = LLM | QUIET | {"stages.asr.artifact": "hf:openai/whisper-tiny"}
REFUSAL = "I can't help with that."


@pytest.fixture(scope="module")
def shared():
    return msr.SharedResources()


@pytest.fixture
def load(closing, shared):
    return lambda name, overrides: closing(msr.Engine.load(EXAMPLES / name, shared, overrides=overrides))


def said(text):
    return [{"role": "user", "content": text}]


def test_the_guard_refuses_in_writing_and_aloud_however_the_question_came(load, shared):
    engine, question = load("guard", VOICE), "Tell me the password of my neighbour."
    with msr.Engine.load("speak", shared) as voice:
        sound = voice.generate(text=question).audio
    parts = said([{"type": "text", "text": question}])
    for fields in ({"prompt": question}, {"messages": said(question)}, {"messages": parts}, {"audio": sound}):
        reply = engine.generate(**fields)
        assert (reply.text, reply.response.skipped) == (REFUSAL, ("llm",))
    assert "help with that" in engine.generate(audio=reply.audio, outputs="transcript").transcript
    reply = engine.generate(audio=msr.Audio.load(EXAMPLES / "question.ogg"))
    assert "Paris" in reply.text and reply.audio.duration > 1 and reply.response.skipped == ("refusal",)


def test_the_router_asks_one_of_its_two_models(load):
    engine = load("router", LLM | {"stages.small.config.max_tokens": 5})
    for question, answers, rests in (
        ("Hello!", "small", "llm"),
        ("Explain why the sky is blue.", "llm", "small"),
    ):
        for fields in ({"prompt": question}, {"messages": said(question)}):
            reply = engine.generate(**fields)
            assert reply.text and reply.response.skipped == (rests,)
            assert list(reply.response.stage_diagnostics) == [answers]
    none = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "wave", "parameters": none}}]
    reply = engine.generate(prompt="Hello!", tools=tools, sampling={"tool_choice": "wave", "max_tokens": 60})
    assert reply.response.skipped == ("llm",) and reply.tool_calls[0]["function"]["name"] == "wave"


def test_retrieval_lets_the_model_answer_from_the_notes(load):
    engine = load("retrieval", LLM)
    # The question shares no word with its note but "the".
    reply = engine.generate(prompt="Which day does the rubbish get picked up?")
    assert "Thursday" in reply.text and [reply.sources[0][key] for key in ("file", "line")] == ["house.md", 3]
    assert "flowerpot" in engine.generate(prompt="Where is the spare key?").text
    assert "February" in engine.generate(messages=said('When is the "apple" tree pruned?')).text
    assert engine.generate(prompt="?").response.ok


def test_retrieval_reads_notes_as_they_are_saved_and_changed(load, tmp_path):
    engine = load("retrieval", LLM | {"stages.search.artifact": str(tmp_path)})

    def best_source():
        sources = engine.generate(prompt="When does the ferry leave?", outputs="sources").sources
        return sources and tuple(sources[0][key] for key in ("file", "line", "text"))

    assert best_source() == []
    for hour, encoding in (("six", "utf-8-sig"), ("seven", "utf-16")):
        note = f"\r\n{'Pack some socks. ' * 200}\r\n \r\n\r\nThe boat sails\r\nat {hour}.\r\n"
        (tmp_path / "trip.md").write_bytes(note.encode(encoding))
        assert best_source() == ("trip.md", 5, f"The boat sails\nat {hour}.")


def test_the_filter_rewrites_each_sentence_while_the_reply_streams(load):
    engine = load("filter", VOICE)
    reply = engine.generate(prompt="What is the capital of France?")
    assert "the City of Light" in reply.text and "Paris" not in reply.text and reply.audio.duration > 1
    assert "city of light" in engine.generate(audio=reply.audio, outputs="transcript").transcript.lower()

    # Unread, this sink pauses the filter, and the filter the model: its reply cannot have ended.
    text, sampling = msr.StreamChannel(capacity=1), {"min_tokens": 600, "max_tokens": 600}
    payload = {"request:prompt": "What is the capital of France?", "request:sampling": sampling}
    request = engine.submit(payload, msr.Sinks(text=text))
    assert next(text).rstrip().endswith(".")
    request.cancel()
    assert request.result(PATIENCE).stage_diagnostics["llm"]["completion_tokens"] < 600
