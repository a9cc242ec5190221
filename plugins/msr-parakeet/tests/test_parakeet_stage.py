"""Requests, options and long recordings, on a seeded model."""

import itertools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import msr_framework as msr
from msr_framework import testing
from msr_parakeet._decoder import Token
from msr_parakeet._readers import EagerReader
from msr_parakeet._segments import segments_of, words_of
from msr_vad.transcriber import Window

NO_VAD = {"vad": False}
WORDS = {"timestamps": "word"}


@pytest.fixture
def engine(make_checkpoint):
    stage = {"runner": "parakeet.transcriber", "artifact": str(make_checkpoint()), "config.vad": False}
    overrides = {f"stages.asr.{key}": value for key, value in stage.items()} | {"lanes.main.device": "cpu"}
    with msr.Engine.load("transcribe", overrides=overrides) as engine:
        yield engine


@pytest.fixture
def copy(make_checkpoint, tmp_path):
    return shutil.copytree(make_checkpoint(), tmp_path / "copy")


def test_it_keeps_the_stage_contract(runner, make_checkpoint, beeps):
    requests = [{"audio": beeps(2)}, {"audio": beeps(1, 1), "transcription": WORDS}]
    testing.check_conformance(runner, requests, artifact=make_checkpoint(), config=NO_VAD)


def test_requests_share_a_batch_and_each_gets_what_it_gets_alone(tiny, beeps, monkeypatch):
    requests = [
        {"audio": beeps(seconds, seed), "transcription": WORDS, "language": ["", "en"][seed % 2]}
        for seed, seconds in enumerate([3, 70, 1, 2, 40, 5])
    ]
    sizes, read = [], EagerReader.read
    monkeypatch.setattr(EagerReader, "read", lambda it, sounds: sizes.append(len(sounds)) or read(it, sounds))
    together = tiny.run_many(requests)
    assert max(sizes) > 1
    assert [one.chunks for one in together] == [tiny.run(request).chunks for request in requests]


def test_a_long_recording_has_the_same_text_with_times_and_they_run_through_it(engine, beeps):
    audio = beeps(75.123).mono(22050)
    reply = engine.generate(audio=audio, transcription=WORDS)
    words = [word for segment in reply.segments for word in segment["words"]]
    assert reply.transcript == engine.generate(audio=audio).transcript == " ".join(w["word"] for w in words)
    times = [0, *(word[edge] for word in words for edge in ("start", "end")), audio.duration]
    assert times == sorted(times) and max(b - a for a, b in itertools.pairwise(times)) < 5
    plain = engine.generate(audio=audio, transcription={"timestamps": "segment"}).segments
    assert plain == [{key: it for key, it in one.items() if key != "words"} for one in reply.segments]
    assert msr.format_subtitles(reply.segments).startswith("1\n00:00:0")


def test_a_newcomer_overtakes_a_long_recording_and_a_cancel_drops_its_batch(engine, beeps, monkeypatch):
    read, started = EagerReader.read, []

    def endless_after_the_first(reader, sounds):
        if sounds[0].positions > 100:
            started.append(sounds)
            while len(started) > 1:
                yield 1.0
        return (yield from read(reader, sounds))

    expected = engine.generate(audio=beeps(2)).transcript
    monkeypatch.setattr(EagerReader, "read", endless_after_the_first)
    long = engine.submit({"request:audio": beeps(100)}, msr.Sinks(transcript=(text := msr.StreamChannel())))
    next(iter(text))
    assert [engine.generate(audio=beeps(2)).transcript for _ in range(2)] == [expected] * 2
    assert len(started) == 2 and 15 <= long.progress["asr"][0] <= 30
    long.cancel()
    assert long.result().terminal_reasons == {"transcript": "cancelled"}
    assert not engine.stage("asr")._batches


@pytest.mark.parametrize("samples", [torch.zeros(0), torch.ones(1), torch.zeros(40 * 16000), torch.rand(700)])
def test_silence_and_scraps_give_no_words(tiny, samples):
    assert tiny.run({"audio": msr.Audio(samples, 16000), "transcription": WORDS}).values["text"] == ""


def test_samples_that_are_no_numbers_fail_only_their_request(engine, beeps):
    broken = beeps(3)
    broken.samples[100] = torch.nan
    requests = [
        engine.submit({"request:audio": audio}, msr.Sinks(transcript=msr.StreamChannel()))
        for audio in (beeps(3), broken, beeps(2))
    ]
    assert [request.result().ok for request in requests] == [True, False, True]
    assert "NaN" in requests[1].result().error


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"transcription": {"task": "translate"}}, "cannot honour transcription.task = 'translate'"),
        ({"transcription": {"prompt": "Ann"}}, "cannot honour transcription.prompt"),
        ({"transcription": {"keywords": ["Ann"]}}, "cannot honour transcription.keywords"),
        ({"transcription": {"temperature": 0.2}}, "cannot honour transcription.temperature"),
        ({"transcription": {"timestamps": "letter"}}, "must be 'segment' or 'word'"),
        ({"transcription": {"languages": ["en", "ja"]}}, "does not know the language 'ja'"),
        ({"language": "Chinese"}, "does not know the language 'Chinese': it knows en de ru el"),
        ({"language": "Germna"}, "did you mean 'german'"),
    ],
)
def test_what_it_cannot_honour_is_refused(tiny, beeps, fields, cause):
    with pytest.raises(msr.Refused, match=cause):
        tiny.run({"audio": beeps(1), **fields})


def test_options_that_ask_for_nothing_are_taken(tiny, beeps):
    idle = {"task": "transcribe", "prompt": " ", "keywords": [], "temperature": 0, "languages": None}
    outcome = tiny.run({"audio": beeps(2), "language": "auto", "transcription": idle})
    assert outcome == tiny.run({"audio": beeps(2)})
    assert outcome.diagnostics == {"language": None, "audio_seconds": 2, "unreliable": []}


@pytest.mark.parametrize(
    ("fields", "alphabets", "reported"),
    [
        ({}, (True, True), None),
        ({"language": "de-AT"}, (False, False), "de"),
        ({"language": "Russian"}, (True, False), "ru"),
        ({"transcription": {"languages": ["ell", "en"]}}, (False, True), None),
    ],
)
def test_a_language_rules_out_the_alphabets_of_the_others(tiny, beeps, fields, alphabets, reported):
    outcome = tiny.run({"audio": beeps(28), **fields})
    assert (
        tuple(bool(re.search(letters, outcome.values["text"])) for letters in ("[жщ]", "[λω]")) == alphabets
    )
    assert outcome.diagnostics["language"] == reported


def test_without_a_model_card_the_config_lists_the_languages(runner, copy, beeps):
    (copy / "README.md").unlink()
    with pytest.raises(msr.Refused, match=r"set config\.languages"):
        testing.run(runner, {"audio": beeps(1), "language": "en"}, artifact=copy, config=NO_VAD)
    config = NO_VAD | {"languages": ["ga", "en"], "language": "ga"}
    assert (
        testing.run(runner, {"audio": beeps(1)}, artifact=copy, config=config).diagnostics["language"] == "ga"
    )
    with pytest.raises(msr.LoadError, match="does not know the language 'de'"):
        testing.Harness(runner, artifact=copy, config=config | {"language": "de"})


def test_audio_past_the_limit_is_refused(runner, make_checkpoint, beeps):
    with pytest.raises(msr.Refused, match="max_seconds"):
        testing.run(
            runner, {"audio": beeps(3)}, artifact=make_checkpoint(), config=NO_VAD | {"max_seconds": 2}
        )


@pytest.mark.parametrize("later", [False, True], ids=["as on a CPU", "as on a GPU"])
def test_unsure_words_in_what_is_not_speech_are_left_out_and_reported(
    runner, make_checkpoint, beeps, monkeypatch, later
):
    monkeypatch.setattr(EagerReader, "quicker_than_detector", later)
    outcome = testing.run(runner, {"audio": beeps(6)}, artifact=make_checkpoint())
    assert (outcome.values["text"], outcome.diagnostics["not_speech"]) == ("", [[0, 6]])


def test_a_detector_that_listens_after_the_model_sets_the_same_stretches_apart(
    runner, make_checkpoint, beeps, monkeypatch
):
    question = msr.Audio.load(Path(__file__).parents[3] / "docs/examples/question.ogg").mono(16000).samples
    audio = msr.Audio(torch.cat([question, beeps(8).samples, question, torch.zeros(80000)]), 16000)
    first = testing.run(runner, {"audio": audio, "transcription": WORDS}, artifact=make_checkpoint())
    monkeypatch.setattr(EagerReader, "quicker_than_detector", True)
    assert first == testing.run(runner, {"audio": audio, "transcription": WORDS}, artifact=make_checkpoint())
    assert len(first.chunks["text"]) == 2 and first.diagnostics["not_speech"]


@pytest.mark.parametrize(("seconds", "added"), [(1, 6400), (29.9, 1600), (30, 0)])
def test_speech_that_gives_no_words_is_read_once_more_with_quiet_after_it(
    runner, make_checkpoint, monkeypatch, seconds, added
):
    def says_nothing(model):
        model.joint.head.bias[model.config.blank_token_id] = 100

    question = msr.Audio.load(Path(__file__).parents[3] / "docs/examples/question.ogg").mono(16000).samples
    samples, lengths, read = question[:20000].repeat(24)[: round(16000 * seconds)], [], EagerReader.read

    def noting(reader, sounds):
        lengths.extend(len(sound.samples) for sound in sounds)
        return read(reader, sounds)

    with testing.Harness(runner, artifact=make_checkpoint(adjust=says_nothing)) as harness:
        monkeypatch.setattr(EagerReader, "read", noting)
        assert harness.run({"audio": msr.Audio(samples, 16000)}).values["text"] == ""
    assert lengths == [len(samples), len(samples) + added]


def test_a_model_that_never_moves_on_is_moved_and_reported(runner, make_checkpoint, beeps):
    def never_moves(model):
        model.joint.head.bias[[5, model.config.vocab_size]] = 100

    outcome = testing.run(
        runner, {"audio": beeps(0.8)}, artifact=make_checkpoint(adjust=never_moves), config=NO_VAD
    )
    assert len(outcome.values["text"].split()) == 10 * 10
    assert outcome.diagnostics["unreliable"] == [[0, 0.8]]


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("config.json", '"parakeet_tdt"', '"parakeet_ctc"', "parakeet_tdt, not parakeet_ctc"),
        ("config.json", '"subsampling_factor": 8', '"subsampling_factor": 4', "subsampling_factor = 4"),
        ("config.json", '"hidden_size": 32', '"hidden_size": 64', "config.json implies"),
        ("config.json", '"num_hidden_layers": 2', '"num_hidden_layers": 1', "more layers"),
        ("config.json", '"vocab_size": 91', '"vocab_size": null', "its vocab_size is None"),
        ("processor_config.json", '"feature_size"', '"hop_length": 80, "feature_size"', "hop_length = 80"),
        ("tokenizer.json", "{", "", "tokenizer.json is missing, cut off or damaged"),
        ("README.md", "- de", "[", "README.md is damaged"),
    ],
)
def test_a_checkpoint_that_cannot_run_is_refused_with_its_cause(runner, copy, file, old, new, cause):
    (copy / file).write_text((copy / file).read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(msr.LoadError, match=cause):
        testing.Harness(runner, artifact=copy)


def test_a_second_load_reads_no_weights(runner, tiny, make_checkpoint, beeps, monkeypatch):
    monkeypatch.setattr("msr_parakeet._parts.Tensors", None)
    again = testing.run(runner, {"audio": beeps(2)}, artifact=make_checkpoint(), config=NO_VAD)
    assert again == tiny.run({"audio": beeps(2)})


@pytest.mark.parametrize(
    ("pieces", "sentences"),
    [
        (" Ask| Dr|.| Lee|.|||| Why|?| It| is| late|.| Go", ["Ask Dr. Lee.", "Why?", "It is late.", "Go"]),
        (" ¿|Qué|?| Non| |!| 3|.|5| |%| etc|.| ok", ["¿Qué?", "Non !", "3.5 % etc. ok"]),
        (" well" + "|" * 14 + " then", ["well", "then"]),
        (".| -", []),
    ],
)
def test_segments_end_with_sentences_and_long_pauses(pieces, sentences):
    """Each piece takes one position, and an empty one is a pause."""
    pieces, window = pieces.split("|"), Window(10.0, torch.zeros(0), torch.zeros(80, 300))
    tokens = [Token(at, at, 1, -0.5) for at, piece in enumerate(pieces) if piece]
    segments = json.loads(json.dumps(segments_of(words_of(tokens, pieces), window, 60, timed=True)))
    assert [segment["text"] for segment in segments] == sentences
    assert all(10 <= one["start"] < one["end"] == one["words"][-1]["end"] for one in segments)


def test_finding_the_plugin_imports_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, msr_parakeet; sys.exit('torch' in sys.modules)"], check=True
    )
