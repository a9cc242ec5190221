"""The stock client with the smallest real models."""

import json
import re
import shutil
from pathlib import Path

import pytest

import msr_framework as msr

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[4] / "docs"
SMALL = {
    "stages.asr.artifact": "hf:openai/whisper-tiny",
    "stages.llm.artifact": "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
    "stages.llm.config.max_seq": 512,
}


@pytest.fixture(scope="module")
def engine():
    with msr.Engine.load("voice-chat", overrides=SMALL) as engine:
        yield engine


@pytest.fixture
def served(serve, engine):
    return serve(engines={"voice-chat": engine})


def test_the_manuals_example_runs(served, tmp_path, monkeypatch, capsys):
    example = re.search(r"```python\n(.*?)```", (DOCS / "realtime.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    shutil.copy(DOCS / "examples" / "question.ogg", tmp_path)
    exec(example.replace("ws://127.0.0.1:8000/v1", served.address), names := {})
    assert re.search(r"You: What is the capital of France\?\n.*Paris", capsys.readouterr().out)
    assert names["sound"]


def test_a_second_spoken_turn_is_answered_in_speech_that_can_be_understood(engine, line, question):
    line.update(spoken={"voice": "marin"}, instructions="Answer in one short sentence.")
    for _ in range(2):
        line.play(question, 1)
        response = line.expect("response.done").response
    line.update({"turn_detection": None})
    line.play(line.sound(response))
    line.connection.input_audio_buffer.commit()
    heard = line.expect("conversation.item.input_audio_transcription.completed").transcript
    assert "Paris" in response.output[0].content[0].transcript and "capital" in heard


def test_the_model_speaks_first_if_it_has_instructions(line):
    line.connection.response.create()
    assert "nothing to answer" in line.expect("response.done").response.status_details.error.message
    line.connection.response.create(response={"instructions": "Greet the caller.", "max_output_tokens": 8})
    assert line.sound(line.expect("response.done").response)


def test_a_call_fits_its_schema_is_not_spoken_and_its_result_is_answered(line):
    schema = {"type": "object", "properties": {"city": {"enum": ["Köln"]}}, "required": ["city"]}
    line.update(
        tools=[{"type": "function", "name": "weather", "parameters": schema}], parallel_tool_calls=False
    )
    response = line.ask("What is the weather?", tool_choice="required")
    [call] = response.output
    assert (call.name, json.loads(call.arguments), line.sound(response)) == ("weather", {"city": "Köln"}, b"")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}
    line.connection.conversation.item.create(item=result)
    line.connection.response.create(response={"tool_choice": "none", "max_output_tokens": 8})
    assert line.sound(line.expect("response.done").response)


def test_a_talk_outlives_the_models_context(line):
    line.update(output_modalities=["text"], max_output_tokens=4)
    responses = [line.ask("Here is one more line of a long story. " * 10) for _ in range(8)]
    assert all(response.output for response in responses)
    assert max(response.usage.input_tokens for response in responses) < 512
    assert line.of("conversation.item.deleted")
