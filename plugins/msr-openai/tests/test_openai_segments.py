"""The transcriber's options and its port `segments`."""

import numpy as np
import pytest

import msr_framework as msr

SOUND = msr.Audio(np.zeros(3 * 16000), 16000)
WORDS = [
    {"word": " One", "start": 0.1, "end": 1.0},
    {"word": "two", "start": 1.0, "end": 1.6},
    {"word": "three", "start": 1.6, "end": 3.4},
]
SEGMENTS = [
    {"id": 0, "start": 0, "end": 1.5, "text": " One two."},
    {"start": 1.4, "end": 30, "text": " Three."},
]
VERBOSE = {"text": " One two. Three.", "segments": SEGMENTS}


def hear(mock, answer, **options):
    mock.answer = lambda call: call.whole(answer)
    return mock.run("transcriber", {"audio": SOUND, "language": "de", "transcription": options})


def form(mock):
    return {key: value.decode() for key, value in mock.calls[0].body.items() if key not in ("file", "model")}


def test_without_timestamps_there_are_no_segments(mock):
    assert hear(mock, VERBOSE, prompt="Brücke", temperature=0.2).chunks["segments"] == []
    expected = {"response_format": "json", "language": "de", "stream": "true"}
    assert form(mock) == expected | {"prompt": "Brücke", "temperature": "0.2"}


def test_keywords_and_languages_are_sent_as_lists(mock):
    hints = {"keywords": ["Köln"], "languages": ["fr", "pt-BR"]}
    mock.run("transcriber", {"audio": SOUND, "transcription": hints})
    assert (form(mock)["keywords[]"], form(mock)["languages[]"]) == ("Köln", "pt")
    hear(mock, VERBOSE, **hints)
    assert "languages[]" not in mock.calls[1].body and mock.calls[1].body["language"] == b"de"
    hear(mock, VERBOSE, task="translate", prompt="Towns.", **hints)
    assert mock.calls[2].body["prompt"].decode() == "Towns. Köln"


def test_a_segment_keeps_the_servers_own_values(mock):
    own = {"start": 0, "end": 1, "text": "One", "avg_logprob": -0.4, "no_speech_prob": 0.1, "speaker": "A"}
    answer = {"text": "One", "segments": [own | {"id": 7, "compression_ratio": float("nan")}]}
    assert hear(mock, answer, timestamps="segment").values["segments"] == [own]


def test_segments_stay_in_order_and_inside_the_recording(mock):
    assert hear(mock, VERBOSE, timestamps="segment").values == {
        "text": "One two. Three.",
        "segments": [
            {"start": 0, "end": 1.5, "text": "One two."},
            {"start": 1.5, "end": 3, "text": "Three."},
        ],
    }
    assert form(mock) == {"response_format": "verbose_json", "language": "de"}


@pytest.mark.parametrize(
    "answer",
    [
        VERBOSE | {"words": WORDS},
        VERBOSE | {"segments": [SEGMENTS[0] | {"words": WORDS[:2]}, SEGMENTS[1] | {"words": WORDS[2:]}]},
    ],
)
def test_words_go_to_their_segments(mock, answer):
    segments = hear(mock, answer, timestamps="word").values["segments"]
    assert [[word["word"] for word in one["words"]] for one in segments] == [["One", "two"], ["three"]]
    assert form(mock)["timestamp_granularities[]"] == "word"


def test_a_translation_goes_to_its_own_route_which_has_no_word_times(mock):
    segments = hear(mock, VERBOSE, task="translate", timestamps="word").values["segments"]
    assert (mock.calls[0].path, form(mock)) == ("/v1/audio/translations", {"response_format": "verbose_json"})
    assert [list(one) for one in segments] == [["start", "end", "text"]] * 2


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ({"text": "One"}, "no 'segments'"),
        (VERBOSE, "no 'words'"),
        ({"text": "One", "segments": [{"text": "One", "start": "0"}]}, "without a 'start'"),
    ],
)
def test_an_answer_without_the_times_asked_for_is_a_failure(mock, answer, cause):
    with pytest.raises(msr.RequestFailed, match=cause):
        hear(mock, answer, timestamps="word")


@pytest.mark.parametrize(
    "options",
    [{"task": "sing"}, {"timestamps": True}, {"temperature": 2}, {"beams": 5}, {"keywords": "Köln"}],
)
def test_a_bad_option_is_refused_before_any_call(mock, options):
    with pytest.raises(msr.Refused, match=next(iter(options))):
        hear(mock, VERBOSE, **options)
    assert not mock.calls
