import base64
import http.client
import io
import json

import av
import numpy as np
import openai
import pytest

import msr_framework as msr
from msr_server import _limits

SPEECH = "/v1/audio/speech"


def speak(server, words, voice="alloy", **options):
    return server.client.audio.speech.create(model="say", input=words, voice=voice, **options)


def transcribe(server, file, model="hear", **options):
    return server.client.audio.transcriptions.create(model=model, file=("clip.wav", file), **options)


def test_pcm_is_one_seamless_tone_at_the_rate_that_clients_assume(server):
    samples = np.frombuffer(speak(server, "a b c d e", response_format="pcm").content, "<i2") / 32768
    wanted = 0.5 * np.sin(2 * np.pi * 440 * np.arange(24000) / 24000)
    assert len(samples) == len(wanted)
    assert np.abs(samples - wanted)[50:-50].max() < 0.001


@pytest.mark.parametrize(
    ("name", "container", "media_type"),
    [
        (openai.omit, "mp3", "audio/mpeg"),
        ("wav", "wav", "audio/wav"),
        ("flac", "flac", "audio/flac"),
        ("opus", "ogg", "audio/ogg"),
        ("aac", "aac", "audio/aac"),
    ],
)
def test_speech_is_one_container_that_holds_all_the_sound(server, name, container, media_type):
    answer = speak(server, "a " * 10, response_format=name)
    assert answer.response.headers["content-type"] == media_type
    with av.open(io.BytesIO(answer.content)) as file:
        assert file.format.name == container
    audio = msr.Audio.load(answer.content)
    assert audio.duration == pytest.approx(2, abs=0.1)
    assert np.abs(np.fft.rfft(audio.samples.numpy())).argmax() / audio.duration == pytest.approx(440, abs=1)


@pytest.mark.parametrize("name", ["pcm", "wav", "flac", "mp3", "opus", "aac"])
def test_sound_leaves_while_the_rest_is_made_and_leaving_cancels_it(server, name, eventually):
    cancelled = server.metric("msr_requests_total", model="say", outcome="cancelled")
    create = server.client.audio.speech.with_streaming_response.create
    with create(model="say", input="a b c " + "pause " * 500, voice="nova", response_format=name) as answer:
        # Held in a name, since the client hangs up as soon as its iterator is dropped.
        chunks = answer.iter_bytes(2000)
        assert len(next(chunks)) == 2000
        assert not server.idle()
    eventually(lambda: server.metric("msr_requests_total", model="say", outcome="cancelled") > cancelled)
    assert server.idle()


def test_speech_as_events_carries_the_same_bytes(server):
    blocks = speak(server, "a b", response_format="wav", stream_format="sse").text.split("\n\n")
    *deltas, done = [json.loads(block.removeprefix("data: ")) for block in blocks if block]
    assert done == {"type": "speech.audio.done"}
    sound = b"".join(base64.b64decode(delta["audio"]) for delta in deltas)
    assert sound == speak(server, "a b", response_format="wav").content


def test_stock_voices_mean_the_default_and_other_voices_go_to_the_stage(server):
    stage = server.engines["say"].stage("tone")
    for voice, options, wanted in [
        ("marin", {}, None),
        ("ada", {"speed": 2}, {"speaker": "ada", "speed": 2}),
        ({"id": "ada"}, {}, {"speaker": "ada"}),
        (0, {}, {"speaker": 0}),
    ]:
        speak(server, "a", voice, **options)
        assert stage.speech == wanted
    with pytest.raises(openai.BadRequestError, match="unknown speaker 'bob'"):
        speak(server, "a", "bob")


@pytest.mark.parametrize("name", ["wav", "flac", "mp3", "opus"])
def test_nothing_to_say_is_a_short_silent_file(server, name):
    audio = msr.Audio.load(speak(server, "...", response_format=name).content)
    assert audio.duration < 0.2
    assert audio.samples.abs().max() < 1e-4


@pytest.mark.parametrize(
    "change",
    [
        {"input": ""},
        {"input": "a" * 20_001},
        {"speed": 5},
        {"voice": ["a"]},
        {"response_format": "wma"},
        {"instructions": 1},
        {"msr_details": True},
        {"model": "omni"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_bad_speech_request_is_refused_by_name(server, change):
    answer = server.fetch(SPEECH, {"model": "say", "input": "a"} | change)
    assert (answer.status, json.loads(answer.body)["error"]["param"]) == (400, *change)
    assert len(answer.body) < 400


def test_speech_that_fails_is_500_at_first_and_a_broken_body_later(server):
    with pytest.raises(openai.InternalServerError, match="tone"):
        speak(server, "cough")
    with pytest.raises(http.client.IncompleteRead):
        server.fetch(SPEECH, {"model": "say", "input": "a b pause cough"})


def test_a_transcription_comes_as_json_text_or_events(server, media):
    clip = media.wav(1.5)
    result = transcribe(server, clip, language="de", temperature=0)
    assert (result.text, result.usage.seconds) == ("1.5 seconds of de", 1.5)
    assert transcribe(server, clip, response_format="text") == "1.5 seconds of sound\n"
    *deltas, done = transcribe(server, clip, stream=True)
    assert "".join(event.delta for event in deltas) == done.text == "1.5 seconds of sound"


def test_any_topology_with_a_transcript_transcribes_and_runs_nothing_else(server, media):
    result = transcribe(server, media.wav(1), "omni", extra_body={"msr_details": True})
    assert (result.text, result.msr["route"]["stages"]) == ("1.0 seconds of sound", ["ears"])


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"response_format": "srt"}, "response_format"),
        ({"prompt": "Names"}, "prompt"),
        ({"temperature": 0.5}, "temperature"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities[]"),
        ({"model": "say"}, "model"),
    ],
)
def test_a_transcription_option_that_cannot_be_honoured_is_refused(server, media, options, param):
    with pytest.raises(openai.BadRequestError) as caught:
        transcribe(server, media.wav(1), **options)
    assert caught.value.param == param


def test_a_bad_missing_or_overlong_file_is_refused(server, media, monkeypatch, tmp_path):
    monkeypatch.setattr(_limits, "AUDIO_SECONDS", 2)
    for file, cause in [(b"", "empty"), (b"words", "not audio"), (media.wav(3), "limit of 2 seconds")]:
        with pytest.raises(openai.BadRequestError, match=cause):
            transcribe(server, file)
    (path := tmp_path / "clip.wav").write_bytes(media.wav(1))
    for content_type in ("application/x-www-form-urlencoded", "multipart/form-data; boundary=b"):
        form = f"model=hear&file={path}"
        answer = server.fetch("/v1/audio/transcriptions", form, {"Content-Type": content_type})
        assert (answer.status, json.loads(answer.body)["error"]["type"]) == (400, "invalid_request_error")
