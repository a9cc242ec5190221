"""`voice-chat` with its models replaced by a second `msr serve`, on real weights."""

import json
import re
import subprocess
import sys

import pytest

import msr_framework as msr

pytestmark = pytest.mark.slow

SMALL = {
    "asr": {"stages.asr.artifact": "hf:openai/whisper-tiny"},
    "llm": {"stages.llm.artifact": "hf:HuggingFaceTB/SmolLM2-135M-Instruct"},
    # Without its noise the voice is the same in every run, and so is what Whisper hears of it.
    "tts": {"stages.tts.config.noise_scale": 0.0, "stages.tts.config.noise_w_scale": 0.0},
}
REMOTE = {
    "asr": ("openai.transcriber", "voice-chat"),
    "llm": ("openai.chat", "voice-chat"),
    "tts": ("openai.voice", "speak"),
}
QUESTION = "What is the capital of France?"
SHORT = {"max_tokens": 16}


@pytest.fixture(scope="module")
def url():
    settings = [f"--set={key}={value}" for small in SMALL.values() for key, value in small.items()]
    command = [sys.executable, "-m", "msr_framework", "serve", "voice-chat", "speak", "--port=0", *settings]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (address := re.search(r"http://127\.0\.0\.1:\d+", log)):
                line = server.stderr.readline()
                assert line, log
                log += line
            yield f"{address[0]}/v1"
        finally:
            server.terminate()
            server.communicate()


def swapped(folder, url, stages, base="voice-chat"):
    text = f'schema_version = 1\nextends = "{base}"\n'
    for stage in stages:
        runner, model = REMOTE[stage]
        text += (
            f'[stages.{stage}]\nrunner = "{runner}"\nconfig.base_url = "{url}"\nconfig.model = "{model}"\n'
        )
    (folder / "topology.toml").write_text(text)
    return folder


@pytest.fixture(scope="module")
def remote(url, tmp_path_factory):
    folder = swapped(tmp_path_factory.mktemp("remote"), url, REMOTE)
    with msr.Engine.load(folder, overrides={"stages.llm.config.extensions": True}) as engine:
        yield engine


@pytest.fixture(scope="module")
def question():
    with msr.Engine.load("speak", overrides=SMALL["tts"]) as engine:
        return engine.generate(text=QUESTION).audio


@pytest.mark.parametrize(
    ("local", "far"),
    [
        ("llm.backbone", "openai.chat"),
        ("whisper.transcriber", "openai.transcriber"),
        ("piper.voice", "openai.voice"),
    ],
)
def test_a_remote_runner_has_the_inputs_and_ports_of_the_local_one(local, far):
    runners = msr.StageRegistry.discover()
    # A remote model has no encoder in front of it, so it takes the pictures themselves too.
    inputs = {name: given for name, given in runners[far].inputs.items() if name != "images"}
    assert (inputs, runners[far].ports) == (runners[local].inputs, runners[local].ports)


def test_word_times_come_through_a_server(remote, question):
    reply = remote.generate(audio=question, transcription={"timestamps": "word"}, outputs=["segments"])
    assert [word["word"] for segment in reply.segments for word in segment["words"]] == QUESTION.split()


@pytest.mark.parametrize("stages", [["asr"], ["llm"], ["tts"], ["asr", "llm", "tts"]], ids="+".join)
def test_voice_chat_answers_aloud_with_its_models_swapped(url, remote, question, tmp_path, stages):
    overrides = {key: value for stage in SMALL.keys() - stages for key, value in SMALL[stage].items()}
    with msr.Engine.load(swapped(tmp_path, url, stages), overrides=overrides) as engine:
        reply = engine.generate(audio=question, language="en", sampling=SHORT)
    assert "capital of france" in reply.transcript.lower()
    assert "Paris" in reply.text
    assert "paris" in remote.generate(audio=reply.audio, outputs="transcript").transcript.lower()
    report = reply.response.stage_diagnostics["llm"]
    assert report["prompt_tokens"] > 10 and 0 < report["completion_tokens"] <= 16


def test_the_servers_limits_reach_the_caller(remote):
    reply = remote.generate(prompt=QUESTION, sampling={"max_tokens": 2, "top_k": 1}, outputs="text")
    assert reply.response.stage_diagnostics["llm"]["stop_reason"] == "length"
    request = remote.submit({"request:prompt": "word " * 3000}, msr.Sinks(text=msr.StreamChannel()))
    assert request.result(120).code == "context_length_exceeded"


def test_a_tool_round_goes_through_the_server(remote):
    city = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Zürich"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
    talk = [{"role": "user", "content": "What is the weather in Oslo?"}]
    forced = {"tool_choice": "weather", "parallel_tool_calls": False, "max_tokens": 64}
    reply = remote.generate(messages=talk, tools=tools, sampling=forced)
    (call,) = reply.tool_calls
    assert json.loads(call["function"]["arguments"])["city"] in ("Oslo", "Zürich")
    assert (reply.text, reply.audio) == ("", None)
    assert reply.response.stage_diagnostics["llm"]["stop_reason"] == "tool_calls"
    talk.append({"role": "assistant", "content": None, "tool_calls": [call]})
    talk.append({"role": "tool", "tool_call_id": call["id"], "content": "Snow."})
    answer = remote.generate(
        messages=talk, tools=tools, sampling={"tool_choice": "none", **SHORT}, outputs="text"
    )
    assert answer.text


def test_a_schema_goes_through_the_server(remote):
    schema = {"type": "object", "properties": {"yes": {"type": "boolean"}}, "required": ["yes"]}
    sampling = {"json_schema": schema | {"additionalProperties": False}, "max_tokens": 64}
    reply = remote.generate(prompt="Is Paris in France?", sampling=sampling, outputs="text")
    assert json.loads(reply.text) in ({"yes": True}, {"yes": False})
