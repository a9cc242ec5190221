"""Recordings of several windows, and decoders that get stuck."""

import itertools
import json
import shutil

import numpy as np
import pytest
from benchmarks import clips

import msr_framework as msr
from msr_framework import testing
from msr_vad.transcriber._windows import cut_windows
from msr_whisper import _reading

pytestmark = pytest.mark.slow

SECOND = 16000
NO_VAD = {"vad": False}
#: Those that whisper-tiny hears well, so that a missing or an extra word is the fault of a seam.
CLEAR = [clips.SENTENCES[i] for i in (0, 1, 5, 6, 9, 10, 12, 14, 15, 21, 23, 24, 27, 28, 29, 30, 31, 33, 35)]


@pytest.fixture(scope="module")
def speech():
    return np.concatenate([clips.speak(text) for text in CLEAR])


def assert_word_for_word(heard, spoken):
    assert len(heard) == len(spoken)
    assert sum(a != b for a, b in zip(heard, spoken, strict=True)) <= 2


@pytest.fixture
def engine(tiny_settings):
    overrides = {"stages.asr.artifact": tiny_settings["artifact"], "stages.asr.max_batch": 2}
    with msr.Engine.load("transcribe", tiny_settings["shared"], overrides=overrides) as engine:
        yield engine


def submit(engine, samples, **channel_settings):
    channel = msr.StreamChannel(**channel_settings)
    return engine.submit(
        {"request:audio": msr.Audio(samples, SECOND)}, msr.Sinks(transcript=channel)
    ), channel


def test_no_word_is_lost_or_doubled_at_a_seam(tiny, speech, words):
    chunks = tiny.run({"audio": msr.Audio(speech, SECOND).mono(44100)}).chunks["text"]
    assert len(chunks) >= 3
    assert_word_for_word(words("".join(chunks)), words(" ".join(CLEAR)))


@pytest.mark.parametrize("rate", [8000, 16000, 22050])
@pytest.mark.parametrize("seconds", [30, 30.001, 95.5])
def test_windows_cover_the_recording_with_no_gap_or_overlap(babble, rate, seconds):
    windows = list(cut_windows(babble(seconds).mono(rate), 80, vad=False))
    ends = [window.start + window.seconds for window in windows]
    assert [window.start for window in windows] == pytest.approx([0, *ends[:-1]], abs=1e-3)
    assert ends[-1] == pytest.approx(seconds, abs=0.03)
    assert max(window.seconds for window in windows) <= 30


def test_a_newcomer_takes_a_row_from_a_long_recording_and_both_are_heard_whole(engine, speech, words):
    long, long_text = submit(engine, speech)
    pieces = iter(long_text)
    first = next(pieces)
    short, short_text = submit(engine, clips.speak(clips.QUESTION))
    assert list(short_text) == [clips.QUESTION]
    done, total = long.progress["asr"]
    assert 15 <= done < total == len(speech) / SECOND
    assert_word_for_word(words(first + "".join(pieces)), words(" ".join(CLEAR)))
    assert short.result().ok


def test_a_cancelled_recording_gives_its_rows_back(engine, speech):
    request, text = submit(engine, np.tile(speech, 20))
    next(iter(text))
    request.cancel()
    assert request.result().terminal_reasons == {"transcript": "cancelled"}
    channels = [submit(engine, clips.speak(clips.QUESTION))[1] for _ in range(2)]
    assert [list(channel) for channel in channels] == [[clips.QUESTION]] * 2


def test_rows_taken_from_one_another_leave_every_transcript_as_it_is_alone(
    runner, make_checkpoint, babble, monkeypatch
):
    # Random weights never end a text, so make each window's reading short, and accept it.
    take = _reading.Reading.take
    monkeypatch.setattr(_reading.Reading, "take", lambda r, answer: take(r, answer) or len(r._written) == 12)
    requests = [
        {"audio": babble(seconds, seed), "language": "en"}
        for seed, seconds in enumerate([150, 2, 70, 1, 40, 3, 2])
    ]
    with testing.Harness(runner, artifact=make_checkpoint(), config=NO_VAD, max_batch=3) as harness:
        together = [outcome.chunks for outcome in harness.run_many(requests)]
        assert together == [harness.run(request).chunks for request in requests]
    assert len(together[0]["text"]) >= 5


def test_a_window_that_runs_out_of_tokens_is_read_again_in_halves(tiny, words, monkeypatch):
    samples = np.concatenate([clips.speak(text) for text in CLEAR[:4]])
    start = _reading.Reading.__init__

    def start_with_few_tokens(reading, *arguments):
        start(reading, *arguments)
        reading._limit = 26

    monkeypatch.setattr(_reading.Reading, "__init__", start_with_few_tokens)
    outcome = tiny.run({"audio": msr.Audio(samples, SECOND)})
    assert len(outcome.chunks["text"]) > 1
    assert words(outcome.values["text"]) == words(" ".join(CLEAR[:4]))
    assert outcome.diagnostics["unreliable"] == []


def test_a_speaker_who_really_repeats_a_phrase_is_quoted_every_time(hear, words):
    assert words(hear(np.tile(clips.speak("Stop the music."), 8))) == ["stop", "the", "music"] * 8


def test_stretches_where_the_decoder_stays_stuck_are_reported(
    runner, make_checkpoint, babble, caplog, tmp_path
):
    # A model that may never end a text.
    file = shutil.copytree(make_checkpoint(), tmp_path / "endless") / "generation_config.json"
    settings = json.loads(file.read_text())
    settings["suppress_tokens"].append(settings["eos_token_id"])
    file.write_text(json.dumps(settings))
    outcome = testing.run(runner, {"audio": babble(7)}, artifact=file.parent, config=NO_VAD)
    spans = outcome.diagnostics["unreliable"]
    assert (spans[0][0], spans[-1][1]) == (0, 7)
    assert all(before[1] == after[0] for before, after in itertools.pairwise(spans))
    assert caplog.text.count("is unreliable") == len(spans) > 1
