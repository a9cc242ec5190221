import io
import json
import wave

import attrs
import av
import numpy as np
import openai
import pytest

import msr_framework as msr
import msr_server

pytestmark = pytest.mark.slow

SPEECH = "/v1/audio/speech"
TOPOLOGY = """
schema_version = 1
terminals = { audio = "tts:audio", text = "tts:text" }

[stages.tts]
runner = "toy.voice"
inputs.text = ["request:text", "request:prompt"]
inputs.speech = "request:speech"
config.voices = { low = "", nova = "" }
"""


@attrs.frozen
class Config:
    voices: dict[str, str]


class Configured(msr.IStage):
    def admit(self, seat):
        self.speech = seat.inputs["speech"].value if "speech" in seat.inputs else None

    def step(self, seat):
        seat.emit("text", "Hi.")
        seat.emit("audio", msr.Audio(np.zeros(2400, np.float32), 24000))
        return msr.Step.DONE


class Named(Configured):
    voices = ("high", "low", "nova")


@pytest.fixture(scope="module")
def voiced(serving, tmp_path_factory):
    engines = {}
    for name, stage in {"configured": Configured, "named": Named}.items():
        inputs = {"text": msr.Input("text"), "speech": msr.Input("options", optional=True)}
        ports = {"audio": msr.Port("audio"), "text": msr.Port("text")}
        runners = msr.StageRegistry()
        runners.add(msr.Runner("toy.voice", build=stage, inputs=inputs, ports=ports, config=Config))
        file = tmp_path_factory.mktemp(name) / "voice.toml"
        file.write_text(TOPOLOGY)
        engines[name] = msr.Engine.load(file, runners=runners)
    with serving(engines) as handle:
        yield handle


def voices(server):
    return {model["id"]: model.get("voices") for model in json.loads(server.fetch("/v1/models").body)["data"]}


def test_each_model_that_speaks_lists_its_voices_with_the_default_first(server, voiced):
    assert voices(voiced) == {"configured": ["default", "low", "nova"], "named": ["high", "low", "nova"]}
    assert (voices(server)["say"], voices(server)["hear"]) == (["default"], None)


@pytest.mark.parametrize(
    ("model", "voice", "speech"),
    [
        ("named", "low", {"voice": "low"}),
        ("named", "nova", {"voice": "nova"}),
        ("named", "marin", None),
        ("named", "ada", {"speaker": "ada"}),
        ("configured", "low", {"voice": "low"}),
        ("configured", "default", None),
    ],
)
def test_a_voice_is_chosen_alike_in_speech_and_in_chat(voiced, model, voice, speech):
    stage = voiced.engines[model].stage("tts")
    voiced.client.audio.speech.create(model=model, input="Hi.", voice=voice)
    assert stage.speech == speech
    stage.speech = "not asked"
    voiced.chat("Hi.", model, modalities=["text", "audio"], audio={"voice": voice, "format": "wav"})
    assert stage.speech == speech


@pytest.mark.parametrize(("model", "speech"), [("named", {"instructions": "Calmly."}), ("configured", None)])
def test_instructions_reach_only_a_stage_that_takes_them(voiced, model, speech):
    assert voiced.client.audio.speech.create(
        model=model, input="Hi.", voice="ash", instructions="Calmly."
    ).content
    assert voiced.engines[model].stage("tts").speech == speech


def whole(server, name, words="a b c d e"):
    return server.fetch(SPEECH, {"model": "say", "input": words, "response_format": name, "stream": False})


def test_a_whole_wav_states_its_true_length(server):
    with wave.open(io.BytesIO(whole(server, "wav").body)) as file:
        assert (file.getnframes(), file.getframerate()) == (24000, 24000)


@pytest.mark.parametrize("name", ["wav", "flac", "mp3", "opus"])
def test_a_whole_file_states_its_size_and_its_duration(server, name):
    answer = whole(server, name)
    assert int(answer.headers["Content-Length"]) == len(answer.body)
    with av.open(io.BytesIO(answer.body)) as file:
        assert file.duration / av.time_base == pytest.approx(1, abs=0.06)


def test_a_whole_file_that_fails_midway_is_an_error(server):
    assert whole(server, "wav", "a b pause cough").status == 500


def test_events_cannot_be_a_whole_file(server):
    with pytest.raises(openai.BadRequestError, match="'stream' cannot be false"):
        server.client.audio.speech.create(
            model="say", input="a", voice="ash", stream_format="sse", extra_body={"stream": False}
        )


def test_real_voices_are_listed_chosen_and_refused(serving):
    john = "hf:rhasspy/piper-voices/en/en_US/john/medium"
    steady = {"voices": {"john": john}, "noise_scale": 0.0, "noise_w_scale": 0.0}
    with serving(msr_server.load_engines(["speak"], {"stages.tts.config": steady})) as server:
        assert voices(server) == {"speak": ["en_US-ljspeech-medium", "john"]}

        def say(voice, **options):
            create = server.client.audio.speech.create
            return create(model="tts-1", input="Hi.", voice=voice, response_format="pcm", **options).content

        assert say("alloy", instructions="Speak calmly.") == say("en_US-ljspeech-medium") != say("john")
        with pytest.raises(openai.BadRequestError, match="The voices are en_US-ljspeech-medium, john"):
            say("jon")
