import base64
import re
from pathlib import Path

import pytest

import msr_framework as msr
import msr_server

pytestmark = pytest.mark.slow

OVERRIDES = {
    "stages.asr.artifact": "hf:openai/whisper-tiny",
    "stages.llm.artifact": "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
    "stages.llm.config.max_tokens": 16,
    "stages.tts.config.noise_scale": 0.0,
    "stages.tts.config.noise_w_scale": 0.0,
}
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def server(serving):
    with serving(msr_server.load_engines(["voice-chat", "speak"], OVERRIDES)) as handle:
        yield handle


@pytest.fixture(scope="module")
def question(server):
    return server.client.audio.speech.create(model="speak", input=QUESTION, voice="alloy").content


def words_in(server, sound):
    return server.client.audio.transcriptions.create(model="voice-chat", file=sound, language="en").text


def ask_aloud(server, question, **options):
    part = {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(question).decode(), "format": "mp3"},
    }
    voice = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "wav"}}
    return server.chat([part], "voice-chat", **voice, **options)


def test_what_the_speech_route_says_the_transcription_route_hears(server, question):
    assert "capital of france" in words_in(server, question).lower()


def test_the_stock_client_gets_every_transcription_format_and_a_translation(server, question):
    def hear(format, **options):
        create = server.client.audio.transcriptions.create
        return create(model="whisper-1", file=question, language="auto", response_format=format, **options)

    verbose = hear("verbose_json", timestamp_granularities=["word"], prompt="Geography.")
    assert (verbose.language, verbose.segments[0].text) == ("en", QUESTION)
    assert [word.word for word in verbose.words] == QUESTION.split()
    assert verbose.words[-1].end <= verbose.duration
    assert hear("json").text == hear("text").strip() == QUESTION
    assert re.fullmatch(rf"1\n00:00:00,\d+ --> 00:00:0[12],\d+\n{re.escape(QUESTION)}\n\n", hear("srt"))
    assert hear("vtt").startswith("WEBVTT\n\n00:00:00.")
    assert "France" in server.client.audio.translations.create(model="whisper-1", file=question).text


def test_a_spoken_question_gets_a_spoken_answer(server, question):
    reply = ask_aloud(server, question)
    audio = reply.choices[0].message.audio
    assert "Paris" in audio.transcript
    assert "paris" in words_in(server, base64.b64decode(audio.data)).lower()
    assert reply.usage.prompt_tokens > reply.usage.completion_tokens > 0


def test_a_spoken_question_gets_a_streamed_spoken_answer(server, question):
    chunks = ask_aloud(server, question, stream=True)
    deltas = [chunk.choices[0].delta.to_dict().get("audio", {}) for chunk in chunks]
    sound = b"".join(base64.b64decode(delta.get("data", "")) for delta in deltas)
    assert "Paris" in "".join(delta.get("transcript", "") for delta in deltas)
    assert msr.Audio.load(sound).sample_rate == 24000
    assert "paris" in words_in(server, sound).lower()


def test_a_reply_over_http_is_the_engines_own(server):
    own = server.engines["voice-chat"].generate(prompt=QUESTION, sampling={"max_tokens": 4}, outputs=["text"])
    [choice] = server.chat(QUESTION, "voice-chat", max_tokens=4).choices
    assert (choice.message.content, choice.finish_reason) == (own.text, "length")


def test_the_manuals_example_runs(server, tmp_path, monkeypatch, capsys):
    manual = (Path(__file__).parents[3] / "docs" / "serving.md").read_text()
    example = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    exec(example.replace("http://127.0.0.1:8000", server.url), {})
    assert "Paris" in capsys.readouterr().out
    assert msr.Audio.load("reply.wav").duration > 1
