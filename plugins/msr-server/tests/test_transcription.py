"""The formats and options of the transcription and translation routes, with the stock client."""

import json

import numpy as np
import openai
import pytest
from odd_requests import form
from openai.types.audio import TranscriptionDiarized, TranscriptionTextSegmentEvent


@pytest.fixture
def server(start):
    return start("timed", "hear")


@pytest.fixture
def send(server, media):
    def send(route="transcriptions", model="timed", seconds=2, **options):
        file = ("clip.wav", media.wav(seconds))
        return getattr(server.client.audio, route).create(model=model, file=file, **options)

    return send


def asked(server):
    return server.engines["timed"].stage("ears").options


def test_a_plain_request_asks_for_nothing(server, send):
    assert (send(prompt="", temperature=0).text, asked(server)) == ("Second 0. Second 1.", {})


@pytest.mark.slow
def test_prompt_and_temperature_reach_the_stage(server, send):
    send(prompt="Brücke, Einladung", temperature=0.2)
    assert asked(server) == {"prompt": "Brücke, Einladung", "temperature": 0.2}


def test_keywords_possible_languages_and_a_long_prompt_reach_the_stage(server, send):
    given = {
        "keywords": [f"word {n}" for n in range(150)],
        "languages": ["nl", "fy"],
        "prompt": "Ja. " * 5000,
    }
    assert [language.code for language in send(**given).languages] == ["nl"]
    assert asked(server) == given


def test_a_segment_has_the_stages_own_figures_and_keys_and_no_invented_ones(server, send, media):
    first = send(response_format="verbose_json").segments[0]
    assert (first.avg_logprob, first.no_speech_prob, first.temperature) == (-0.25, 0.125, 0.2)
    own = {"speaker": "B", "loudness": np.float32(0.5), "pitch": float("nan")}
    server.engines["timed"].stage("ears").figures = own
    asking = form({"model": "timed", "response_format": "verbose_json"}, media.wav(1))
    [segment] = json.loads(server.fetch("/v1/audio/transcriptions", *asking).body)["segments"]
    assert (segment["speaker"], segment["loudness"], segment["pitch"]) == ("B", 0.5, None)
    assert not segment.keys() & {"avg_logprob", "no_speech_prob", "temperature"}


def test_verbose_json_has_the_language_the_duration_and_the_segments(server, send):
    result = send(response_format="verbose_json", seconds=2.5)
    assert (result.text, result.language, result.duration) == ("Second 0. Second 1.", "nl", 2.5)
    spans = [(one.id, one.start, one.end, one.text) for one in result.segments]
    assert spans == [(0, 0, 1, "Second 0."), (1, 1, 2, "Second 1.")]
    assert (result.words, asked(server)) == (None, {"timestamps": "segment"})


@pytest.mark.parametrize(
    "options",
    [
        {"timestamp_granularities": ["word"]},
        {"timestamp_granularities": ["word", "segment"]},
        {"extra_body": {"timestamp_granularities": "word"}},
    ],
)
def test_words_come_in_one_list(send, options):
    result = send(response_format="verbose_json", **options)
    assert [(one.word, one.start) for one in result.words] == [
        ("Second", 0),
        ("0.", 0.5),
        ("Second", 1),
        ("1.", 1.5),
    ]
    assert len(result.segments) == 2


def test_subtitles_come_in_both_formats_even_for_silence(send):
    assert send(response_format="srt", seconds=1) == "1\n00:00:00,000 --> 00:00:01,000\nSecond 0.\n\n"
    assert send(response_format="vtt", seconds=1) == "WEBVTT\n\n00:00:00.000 --> 00:00:01.000\nSecond 0.\n\n"
    assert send(response_format="vtt", seconds=0.5) == "WEBVTT\n\n"
    assert send(response_format="verbose_json", seconds=0.5).segments == []


@pytest.fixture
def diarize(start, media):
    client = start("timed", "labelled").client

    def diarize(route="transcriptions", model="labelled", response_format="diarized_json", **options):
        create, file = getattr(client.audio, route).create, ("clip.wav", media.wav(3))
        return create(model=model, file=file, response_format=response_format, **options)

    return diarize


def test_diarized_json_is_the_same_whole_and_streamed(diarize):
    whole = TranscriptionDiarized.model_validate(diarize(chunking_strategy="auto").model_dump())
    assert (whole.text, whole.duration, whole.usage.seconds) == ("Second 0. Second 1. Second 2.", 3, 3)
    assert [(one.id, one.speaker, one.start, one.end, one.text) for one in whole.segments] == [
        (f"seg_{at}", speaker, at, at + 1, f"Second {at}.") for at, speaker in enumerate("ABA")
    ]
    *events, done = diarize(stream=True)
    segments = [one.model_dump() for one in events if isinstance(one, TranscriptionTextSegmentEvent)]
    assert segments == [one.model_dump() for one in whole.segments]
    deltas = [one.delta for one in events if one.type == "transcript.text.delta"]
    assert all(deltas) and (done.type, done.text) == ("transcript.text.done", whole.text)
    assert "".join(deltas) == whole.text


def test_the_number_of_speakers_reaches_the_stage_and_every_timed_format_names_them(diarize):
    three = {"extra_body": {"msr_speakers": 3}}
    for format in ("diarized_json", "verbose_json"):
        assert [one.speaker for one in diarize(response_format=format, **three).segments] == ["A", "B", "C"]
    for format in ("srt", "vtt"):
        assert "\nC: Second 2.\n" in diarize(response_format=format, **three)


def test_one_of_openais_names_means_the_model_that_suits_the_format(diarize):
    assert diarize(model="gpt-4o-transcribe-diarize").segments[1].speaker == "B"
    assert "B:" not in diarize(model="whisper-1", response_format="srt")


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"model": "timed"}, "response_format"),
        ({"model": "timed", "stream": True}, "response_format"),
        ({"route": "translations"}, "response_format"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities[]"),
        ({"known_speaker_names": ["agent"]}, "known_speaker_names[]"),
        ({"known_speaker_references": ["data:audio/wav;base64,"]}, "known_speaker_references[]"),
        ({"chunking_strategy": {"type": "server_vad"}}, "chunking_strategy[type]"),
        ({"extra_body": {"msr_speakers": 0}}, "msr_speakers"),
        ({"extra_body": {"msr_speakers": 2}, "response_format": "json"}, "msr_speakers"),
        ({"extra_body": {"msr_speakers": 2}, "response_format": "srt", "model": "timed"}, "msr_speakers"),
    ],
)
def test_what_cannot_be_honoured_about_speakers_is_refused(diarize, options, param):
    with pytest.raises(openai.BadRequestError) as caught:
        diarize(**options)
    assert caught.value.param == param


def test_a_translation_comes_in_every_format(server, send):
    assert send("translations", "whisper-1").text == "Second 0. Second 1."
    assert asked(server) == {"task": "translate"}
    assert send("translations", response_format="text") == "Second 0. Second 1.\n"
    assert send("translations", response_format="srt").count("-->") == 2
    result = send("translations", response_format="verbose_json", prompt="Names")
    assert (result.language, len(result.segments)) == ("en", 2)
    assert asked(server) == {"task": "translate", "prompt": "Names", "timestamps": "segment"}


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"temperature": 1.5}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities[]"),
        ({"timestamp_granularities": ["letter"], "response_format": "vtt"}, "timestamp_granularities[][0]"),
        ({"response_format": "srt", "stream": True}, "stream"),
        ({"response_format": "vtt", "extra_body": {"msr_details": True}}, "msr_details"),
        ({"language": "nl", "languages": ["nl"]}, "languages"),
        ({"model": "hear", "keywords": ["MSR"]}, "keywords"),
        ({"route": "translations", "model": "hear"}, "model"),
    ],
)
def test_what_cannot_be_honoured_is_refused(send, options, param):
    with pytest.raises(openai.BadRequestError) as caught:
        send(**options)
    assert caught.value.param == param
