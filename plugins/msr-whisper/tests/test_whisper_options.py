"""Timestamps, translation, prompts and temperature, on whisper-tiny beside transformers."""

import itertools
import zlib

import numpy as np
import pytest
import torch
from benchmarks import clips, peer_whisper

import msr_framework as msr
from msr_framework import testing
from msr_vad.transcriber import Asked, Window
from msr_whisper import _reading, _stage
from msr_whisper._alignment import cheapest_path
from msr_whisper._options import options_for
from msr_whisper._rows import StaticRows

pytestmark = pytest.mark.slow

SECOND = 16000
GERMAN = "Ich wohne in einer kleinen Stadt. Wir haben ein Haus und einen Garten."


@pytest.fixture(scope="module")
def reference():
    return peer_whisper.load_reference("openai/whisper-tiny")


@pytest.fixture(scope="module")
def exact(runner, tiny_settings):
    with testing.Harness(runner, config={"precision": "fp32"}, max_batch=2, **tiny_settings) as harness:
        yield harness


@pytest.fixture(scope="module")
def passage():
    return np.concatenate([clips.speak(clips.SENTENCES[i]) for i in (6, 9, 14)])


def run(harness, samples, language="", **options):
    return harness.run({"audio": msr.Audio(samples, SECOND), "language": language, "transcription": options})


def all_words(outcome):
    return [word for segment in outcome.values["segments"] for word in segment["words"]]


def assert_in_order(spans, duration):
    times = [0, *(span[edge] for span in spans for edge in ("start", "end")), duration]
    assert times == sorted(times)


def test_fp32_gives_the_segments_of_transformers(exact, reference, passage):
    chunks = reference(passage, return_timestamps=True, generate_kwargs={"num_beams": 1})["chunks"]
    segments = run(exact, passage, timestamps="segment").values["segments"]
    assert len(segments) > 1
    assert [{key: one[key] for key in ("start", "end", "text")} for one in segments] == [
        {
            "start": chunk["timestamp"][0],
            "end": pytest.approx(min(chunk["timestamp"][1], len(passage) / SECOND), abs=0.01),
            "text": chunk["text"].strip(),
        }
        for chunk in chunks
    ]


def test_a_segments_measures_are_those_of_transformers(exact, reference, passage, monkeypatch):
    from transformers.generation.logits_process import WhisperNoSpeechDetection

    model, seen = reference.model, {}
    average, detect = model._retrieve_avg_logprobs, WhisperNoSpeechDetection.__call__

    def keep_no_speech(detection, *arguments):
        scores = detect(detection, *arguments)
        seen.setdefault("no_speech_prob", float(detection.no_speech_prob))
        return scores

    monkeypatch.setattr(WhisperNoSpeechDetection, "__call__", keep_no_speech)
    monkeypatch.setattr(
        model, "_retrieve_avg_logprobs", lambda *a: seen.setdefault("avg_logprob", average(*a))
    )
    features = reference.feature_extractor(passage, sampling_rate=SECOND, return_tensors="pt").input_features
    checks = {"temperature": 0.0, "logprob_threshold": -1.0, "no_speech_threshold": 0.6}
    expected = model.generate(features, language="en", return_timestamps=True, return_segments=True, **checks)
    outcome = run(exact, passage, "en", timestamps="segment")
    segments, text = outcome.values["segments"], outcome.values["text"].encode()
    assert [one["tokens"] for one in segments] == [one["tokens"].tolist() for one in expected["segments"][0]]
    for one in segments:
        assert one["avg_logprob"] == pytest.approx(float(seen["avg_logprob"]), abs=2e-3)
        assert one["no_speech_prob"] == pytest.approx(seen["no_speech_prob"], rel=0.02)
        assert (one["temperature"], one["compression_ratio"]) == (0, len(text) / len(zlib.compress(text)))


@pytest.mark.parametrize(
    ("span", "opens", "closes", "expected"),
    [
        ((0, 290), True, False, (270, 290)),
        ((0, 330), True, True, (280, 330)),
        ((370, 640), False, True, (370, 420)),
        ((390, 640), True, False, (580, 640)),
        ((705, 900), False, True, (705, 725)),
        ((290, 420), False, False, (290, 420)),
    ],
    ids=["soft first", "alone", "before a pause", "after a pause", "soft last", "no pause"],
)
def test_a_word_does_not_take_in_the_pause_beside_it(span, opens, closes, expected):
    window = Window(0, torch.zeros(9 * SECOND), torch.zeros(80, 900), speech=[(300, 400), (600, 700)])
    assert window.word_in(*span, opens, closes) == expected


@pytest.mark.parametrize("timestamps", ["segment", "word"])
def test_a_soft_first_word_after_a_wait_starts_on_time(tiny, timestamps):
    speech = clips.speak("Take the boxes to the shed.").copy()
    speech[: SECOND // 4] *= 0.05
    samples = clips.with_noise(np.concatenate([np.zeros(int(2.2 * SECOND), np.float32), speech]), 35)
    segments = run(tiny, samples, timestamps=timestamps).values["segments"]
    assert segments[0]["start"] == pytest.approx(2.2, abs=0.5)


def test_word_times_are_those_of_transformers(exact, tiny, reference, passage):
    expected = peer_whisper.reference_words(reference, passage, "en")
    words = all_words(run(exact, passage, timestamps="word"))
    assert [word["word"] for word in words] == [word["word"].strip() for word in expected]
    assert max(peer_whisper.time_gaps(words, expected)) <= 0.04
    gaps = peer_whisper.time_gaps(all_words(run(tiny, passage, timestamps="word")), expected)
    assert np.mean(np.array(gaps) <= 0.1) >= 0.95 and len(gaps) >= 1.8 * len(expected)


def test_fp32_gives_the_translation_of_transformers(exact, reference):
    samples = clips.speak_foreign(GERMAN, "de")
    settings = {"task": "translate", "language": "de", "num_beams": 1}
    text = run(exact, samples, "de", task="translate").values["text"]
    assert text == reference(samples, generate_kwargs=settings)["text"].strip()
    assert "garden" in text


@pytest.mark.parametrize("repeats", [1, 8])
def test_a_prompt_guides_the_spelling_as_in_transformers(exact, reference, repeats):
    samples = clips.speak("Please ask Kathryn about the grey colour.")
    prompt = " ".join(["Kathryn's favourite colour is grey."] * repeats)
    settings = {"prompt_ids": reference.tokenizer.get_prompt_ids(prompt, "pt"), "language": "en"}
    features = reference.feature_extractor(samples, sampling_rate=SECOND, return_tensors="pt").input_features
    expected = reference.tokenizer.decode(reference.model.generate(features, **settings)[0], True)
    text = run(exact, samples, prompt=prompt).values["text"]
    assert text == expected.strip()
    assert "Kathryn" in text and "Kathryn" not in run(exact, samples).values["text"]


def test_keywords_guide_the_spelling(tiny):
    samples = clips.speak("Please ask Kathryn about the grey colour.")
    assert "Kathryn" in run(tiny, samples, keywords=["Kathryn", " ", "Ms. Okafor"]).values["text"]


@pytest.mark.parametrize("start", ["word " * 300, "x" * 10_000_000], ids=["long", "huge"])
def test_a_long_prompt_keeps_its_end_and_shares_the_room_with_the_first_keywords(tiny, start):
    vocabulary, prompt = tiny.stage._model.vocabulary, f"{start} The end."
    alone = options_for(Asked(prompt=prompt), "", vocabulary).prompt
    assert len(alone) == 223 and vocabulary.text(alone).endswith(f"{start[-10:].strip()} The end.")
    options = {"prompt": prompt, "keywords": ["Ann", *["Bob"] * 99]}
    shared = options_for(Asked(**options), "", vocabulary).prompt
    assert vocabulary.text(shared[:112]) == "Ann," + " Bob," * 55 and shared[112:] == alone[112:]
    report = run(tiny, torch.zeros(SECOND), **options).diagnostics
    assert (report["prompt_cut"], report["unused_keywords"]) == (True, 44)


def test_control_tokens_in_a_prompt_stay_text(tiny):
    vocabulary = tiny.stage._model.vocabulary
    tokens = vocabulary.prompt_tokens(prompt := "<|endoftext|> <|de|><|1.00|> Brücke")
    assert max(tokens) < vocabulary.end and vocabulary.text(tokens) == prompt


def test_a_temperature_draws_other_words_where_the_model_is_unsure(tiny, monkeypatch):
    seeds, make = itertools.count(), np.random.default_rng
    samples = clips.with_noise(clips.speak(clips.SENTENCES[4]), 3)
    monkeypatch.setattr(np.random, "default_rng", lambda: make(next(seeds)))
    texts = [run(tiny, samples, "en", temperature=value).values["text"] for value in (0, 1e-6, 0.6, 0.6)]
    assert texts[0] == texts[1] and len(set(texts)) == 3


def test_without_timestamps_there_are_no_segments(tiny):
    outcome = run(tiny, clips.speak(clips.QUESTION), timestamps=None, prompt="")
    assert outcome.chunks == {"text": [clips.QUESTION], "segments": []}


@pytest.mark.parametrize("timestamps", ["segment", "word"])
def test_times_stay_right_across_windows_and_pauses(tiny, words, timestamps):
    parts, starts = [], {}
    for index, pause in zip(
        (6, 9, 14, 21, 23, 28, 29, 31, 33, 35), itertools.cycle((0.4, 0.4, 0.4, 0.4, 0.4, 0.4, 33))
    ):
        starts[clips.SENTENCES[index]] = sum(map(len, parts)) / SECOND
        parts += [clips.speak(clips.SENTENCES[index]), np.zeros(int(pause * SECOND), np.float32)]
    audio = msr.Audio(np.concatenate(parts[:-1]), SECOND).mono(22050)
    outcome = tiny.run({"audio": audio, "transcription": {"timestamps": timestamps}})
    segments = outcome.values["segments"]
    assert len(outcome.chunks["segments"]) >= 3
    assert " ".join(segment["text"] for segment in segments) == outcome.values["text"]
    assert abs(len(words(outcome.values["text"])) - len(words(" ".join(starts)))) <= 1
    assert_in_order(segments, audio.duration)
    found = [
        (one["start"], at) for one in segments for text, at in starts.items() if one["text"][:12] == text[:12]
    ]
    assert len(found) >= 6 and all(abs(start - at) < 1 for start, at in found)
    if timestamps == "word":
        assert_in_order(all_words(outcome), audio.duration)
        assert " ".join(word["word"] for word in all_words(outcome)) == outcome.values["text"]


def test_speech_after_the_models_last_segment_is_read_anew(tiny, passage, words, monkeypatch):
    whole, take = run(tiny, passage, timestamps="word"), _reading.Reading.take

    def stop_after_one_segment(reading, answer):
        over = take(reading, answer)
        return over or sum(token > reading._vocabulary.end for token in reading._written) == 2

    monkeypatch.setattr(_reading.Reading, "take", stop_after_one_segment)
    outcome = run(tiny, passage, timestamps="word")
    assert len(outcome.chunks["segments"]) > len(whole.chunks["segments"])
    assert words(outcome.values["text"]) == words(whole.values["text"])
    assert_in_order(all_words(outcome), len(passage) / SECOND)


def test_times_that_lag_behind_the_words_do_not_make_them_come_twice(tiny, passage, monkeypatch):
    right, stretches_of = run(tiny, passage, timestamps="segment"), _reading.stretches_of

    def lagging(*arguments):
        return [one._replace(start=one.start // 2, end=one.end // 2) for one in stretches_of(*arguments)]

    monkeypatch.setattr(_reading, "stretches_of", lagging)
    outcome = run(tiny, passage, timestamps="segment")
    assert outcome.values["text"] == right.values["text"]
    assert outcome.values["segments"][-1]["end"] == pytest.approx(len(passage) / SECOND, abs=0.6)


def test_a_script_without_spaces_is_cut_between_whole_letters(tiny):
    vocabulary, text = tiny.stage._model.vocabulary, "饕餮吃了15个iPhone，真的。"
    tokens = vocabulary.prompt_tokens(text)
    words = list(vocabulary.words(tokens, spaced=False))
    assert "".join(word for word, _, _ in words) == text
    assert {"饕", "15", "iPhone，"} <= {word for word, _, _ in words}
    assert [first for _, first, _ in words] == [0, *(last for _, _, last in words[:-1])]


@pytest.mark.parametrize("shape", [(1, 9), (9, 1), (20, 6), (12, 80)])
def test_the_cheapest_path_is_that_of_transformers(shape):
    from transformers.models.whisper.generation_whisper import _dynamic_time_warping

    costs = np.random.default_rng(0).standard_normal(shape)
    rows, columns = _dynamic_time_warping(costs)
    assert cheapest_path(costs) == [columns[rows == row][0] for row in range(shape[0])]


def test_the_rows_for_a_gpu_give_the_same_under_every_option(runner, tiny_settings, exact, monkeypatch):
    audio = msr.Audio(clips.speak(clips.QUESTION), SECOND)
    options = [{"timestamps": "word"}, {"prompt": "About the weather. " * 9, "task": "translate"}]
    requests = [{"audio": audio, "transcription": one} for one in options]
    monkeypatch.setattr(_stage, "EagerRows", StaticRows)
    with testing.Harness(runner, config={"precision": "fp32"}, max_batch=2, **tiny_settings) as static:
        found = [one.chunks for one in static.run_many(requests)]
    expected = [exact.run(one).chunks for one in requests]
    # Sums in another order differ in their last bits.
    for segment in expected[0]["segments"][0]:
        segment |= {key: pytest.approx(segment[key], rel=1e-3) for key in ("avg_logprob", "no_speech_prob")}
    assert found == expected


def test_a_checkpoint_that_writes_nonsense_still_keeps_its_times_in_order(runner, make_checkpoint, babble):
    inputs = {"audio": babble(5), "transcription": {"timestamps": "word"}}
    outcome = testing.run(runner, inputs, artifact=make_checkpoint(), config={"vad": False})
    assert all_words(outcome)
    assert_in_order(all_words(outcome), 5)
    assert_in_order(outcome.values["segments"], 5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"timestamp": "word"}, "unknown transcription key 'timestamp'"),
        ({"timestamps": True}, "must be 'segment' or 'word', not True"),
        ({"task": "summarise"}, "must be 'transcribe' or 'translate'"),
        ({"temperature": float("nan")}, "a number from 0 to 1"),
        ({"temperature": "0.2"}, "a number from 0 to 1"),
        ({"prompt": ["a"]}, "must be text"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"keywords": "Ann"}, "keywords must be a list of texts"),
        ({"languages": [1]}, "languages must be a list of texts"),
        ({"languages": ["en", "xx"]}, "unknown language 'xx'"),
    ],
)
def test_a_bad_option_is_refused(tiny, options, cause):
    with pytest.raises(msr.Refused, match=cause):
        run(tiny, torch.zeros(SECOND), **options)
