"""The filter banks, the grouping of voices and the cutting of segments, each against a plainer way."""

import itertools
import random

import numpy as np
import pytest
import torch
from transformers import audio_utils

import msr_framework as msr
from msr_speakers import _voices
from msr_speakers._embedder import filter_banks
from msr_speakers._turns import labelled
from msr_speakers._windows import Window


def test_the_filter_banks_are_kaldis_as_transformers_computes_them(talk):
    samples = talk("1")["audio"].samples.numpy()
    filters = audio_utils.mel_filter_bank(
        257, 80, 20, 8000, 16000, mel_scale="kaldi", triangularize_in_mel_space=True
    )
    expected = audio_utils.spectrogram(
        samples,
        audio_utils.window_function(400, "povey", periodic=False),
        frame_length=400,
        hop_length=160,
        fft_length=512,
        power=2.0,
        center=False,
        preemphasis=0.97,
        mel_filters=filters,
        log_mel="log",
        mel_floor=np.finfo(np.float32).eps,
        remove_dc_offset=True,
    )
    np.testing.assert_allclose(filter_banks(samples), expected.T, atol=0.01)


def result_of(work):
    try:
        while True:
            next(work)
    except StopIteration as end:
        return end.value


def voices(sizes, seed=0):
    """Windows of a second's speech each, their vectors, and each voice's own."""
    draw = torch.Generator().manual_seed(seed)
    true = torch.eye(64)[: len(sizes)]
    vectors = true.repeat_interleave(torch.tensor(sizes), 0) + 0.1 * torch.randn(
        sum(sizes), 64, generator=draw
    )
    return [Window(at, at + 2, 1) for at in range(sum(sizes))], torch.nn.functional.normalize(vectors), true


@pytest.mark.parametrize("seed", range(5))
def test_the_chains_make_the_joins_of_plain_average_linkage(seed):
    _, vectors, _ = voices([7, 5, 6], seed)
    seconds = np.random.default_rng(seed).uniform(0.5, 2, len(vectors))
    table, groups, expected = (vectors @ vectors.T).numpy(), [[at] for at in range(len(vectors))], []
    while len(groups) > 1:
        likeness, one, other = max(
            (np.average(table[np.ix_(a, b)], weights=np.outer(seconds[a], seconds[b])), a, b)
            for a, b in itertools.combinations(groups, 2)
        )
        groups = [group for group in groups if group not in (one, other)] + [one + other]
        expected.append(likeness)
    joins = sorted(result_of(_voices._joins(vectors, seconds.tolist())), reverse=True)
    assert [join.likeness for join in joins] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("count", [None, 3])
def test_someone_who_says_little_is_a_speaker_and_an_odd_moment_is_not(count):
    windows, vectors, true = voices([300, 40, 4, 1])
    found = result_of(_voices.find_voices(windows, vectors, count, 0.3))
    assert len(found) == 3 and ((found * true[:3]).sum(1) > 0.85).all()


def test_a_long_recording_is_grouped_by_an_even_sample(monkeypatch):
    monkeypatch.setattr(_voices, "_MOST_WINDOWS", 50)
    windows, vectors, true = voices([300, 100, 30])
    found = result_of(_voices.find_voices(windows, vectors, None, 0.3))
    assert len(found) == 3 and ((found * true).sum(1) > 0.85).all()


def test_windows_that_are_all_the_same_are_one_voice():
    windows, _, true = voices([30])
    assert len(result_of(_voices.find_voices(windows, true.repeat(30, 1), None, 0.3))) == 1


def label(text, words, voice_of_each, seconds=1.0):
    """One window for each word, which is like its own voice only."""
    spans = [(seconds * at, seconds * (at + 1)) for at in range(len(words))]
    timed = [{"word": word, "start": a, "end": b} for word, (a, b) in zip(words, spans, strict=True)]
    segment = {"start": 0, "end": spans[-1][1], "text": text, "words": timed, "tokens": [1], "mine": 7}
    likeness = np.eye(max(voice_of_each) + 1, dtype=np.float32)[voice_of_each]
    return labelled([segment], [Window(a, b, seconds) for a, b in spans], likeness)


def test_a_brief_doubt_changes_the_speaker_between_sentences_and_not_inside_one():
    for text, expected in [("We go now. Yes. Good then", "ABA"), ("We go now and then stop", "A")]:
        found = label(text, text.split(), [0, 0, 0, 1, 0, 0], seconds=0.2)
        assert "".join(segment["speaker"] for segment in found) == expected


def test_pieces_keep_other_keys_but_not_the_tokens_of_the_whole():
    found = label("你好。再见。", ["你", "好。", "再", "见。"], [0, 0, 1, 1])
    assert [(one["text"], one["mine"], "tokens" in one) for one in found] == [
        ("你好。", 7, False),
        ("再见。", 7, False),
    ]


def test_an_opening_mark_goes_with_the_word_after_it():
    found = label('Fine. "¿Qué?"', ["Fine", "Qué"], [0, 1])
    assert [segment["text"] for segment in found] == ["Fine.", '"¿Qué?"']


def test_names_go_on_after_z():
    found = label(" ".join("w" * 28), "w" * 28, list(range(28)))
    assert [segment["speaker"] for segment in found[-3:]] == ["Z", "AA", "AB"]


@pytest.mark.parametrize("seed", range(30))
def test_no_letter_and_no_word_is_lost_even_if_the_words_do_not_fit_the_text(seed):
    draw = random.Random(seed)
    written = draw.choices(["a", "an", "banana.", "-", "No,", "好", "“Yes”"], k=draw.randint(1, 20))
    words = [draw.choice([word, word, f" {word}", word.upper(), ""]) for word in written]
    found = label(" ".join(written), words, [draw.randrange(3) for _ in words])
    assert "".join(one["text"] for one in found).replace(" ", "") == "".join(written)
    assert [word["word"] for one in found for word in one["words"]] == words
    assert all(one["text"] for one in found) and msr.format_subtitles(found)
