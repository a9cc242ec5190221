"""Which language is chosen, and sound that is not speech."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from benchmarks import clips

import msr_framework as msr
from msr_framework import testing
from msr_vad.transcriber import _windows

pytestmark = pytest.mark.slow

SECOND = 16000
GERMAN = (
    "Ich wohne in einer kleinen Stadt. Wir haben ein Haus und einen Garten. "
    "Am Sonntag gehen wir mit den Kindern in den Wald, und danach essen wir zusammen."
)


@pytest.fixture(scope="module")
def german():
    return clips.speak_foreign(GERMAN, "de")


@pytest.fixture(scope="module")
def english():
    return np.concatenate([clips.speak(clips.SENTENCES[i]) for i in (9, 14)])


def run(harness, *parts, **inputs):
    return harness.run({"audio": msr.Audio(np.concatenate(parts), SECOND), **inputs})


def silence(seconds):
    return np.zeros(int(seconds * SECOND), np.float32)


@pytest.mark.parametrize(("german_first", "pause"), [(True, 0.3), (True, 25), (False, 25)])
def test_a_recording_that_changes_language_is_written_in_both(tiny, english, german, german_first, pause):
    first, second = (german, english) if german_first else (english, german)
    outcome = run(tiny, first, silence(pause), second)
    in_english, in_german = outcome.chunks["text"][:: -1 if german_first else 1]
    assert in_english.strip().startswith("She folded") and in_english.endswith("Manchester.")
    assert in_german.strip().startswith("Ich ") and "Kindern" in in_german
    assert sorted(outcome.diagnostics["languages"]) == ["de", "en"]


def test_a_named_language_holds_for_the_whole_recording(tiny, english, german):
    report = run(tiny, english, silence(5), german, language="en").diagnostics
    assert report["language"] == "en" and "languages" not in report


@pytest.mark.parametrize(
    ("languages", "named", "expected"),
    [(["en", "deu"], "", "de"), (["nl", "ja"], "auto", "nl"), (["fr"], "", "fr"), (["fr", "de"], "en", "en")],
)
def test_detection_chooses_among_the_possible_languages(tiny, german, languages, named, expected):
    outcome = run(tiny, german[: 5 * SECOND], language=named, transcription={"languages": languages})
    assert outcome.diagnostics["language"] == expected


def sung(speech, slower, hertz):
    """A vocoder: the outline of the speech's spectrum, slowed down, on held notes."""
    rng, short_time = (
        np.random.default_rng(1),
        {"n_fft": 512, "hop_length": 128, "window": torch.hann_window(512)},
    )
    power = torch.stft(torch.from_numpy(speech), return_complex=True, **short_time).abs().square()
    outline = F.interpolate(
        F.avg_pool1d(power.T, 9, 1, 4).T.sqrt()[None], scale_factor=slower, mode="linear"
    )[0]
    time = np.arange((outline.shape[1] - 1) * 128) / SECOND
    notes = hertz * 2 ** (rng.choice([0, 3, 5, 7, 10], 100)[(2 * time).astype(int)] / 12)
    phase = 2 * np.pi * np.cumsum(notes * (1 + 0.01 * np.sin(35 * time))) / SECOND
    tone = sum(np.sin(n * phase) for n in range(1, int(7800 / notes.max()))) + 0.5 * rng.standard_normal(
        len(time)
    )
    voice = torch.istft(
        torch.stft(torch.from_numpy(tone).float(), return_complex=True, **short_time) * outline, **short_time
    )
    return (0.08 * voice / voice.std()).numpy()


@pytest.mark.parametrize("timestamps", [None, "word"])
def test_a_song_that_the_detector_takes_for_music_gives_its_words(tiny, words, timestamps, monkeypatch):
    lyrics = "We walk along the river in the morning light, and I will sing until the end of the night."
    voice = sung(clips.speak(lyrics), 1.8, 220)
    # It finds bits of this voice, and often nothing of a real singer.
    monkeypatch.setattr(_windows, "speaks_throughout", lambda samples: False)
    monkeypatch.setattr(_windows, "find_speech", lambda samples: [])
    song = voice + 0.7 * clips.music(20, 2)[: len(voice)]
    outcome = run(tiny, song, transcription={"timestamps": timestamps})
    assert len(set(words(lyrics)) - set(words(outcome.values["text"]))) <= 2
    assert "not_speech" not in outcome.diagnostics and bool(outcome.chunks["segments"]) == bool(timestamps)


@pytest.mark.parametrize("seed", range(6))
def test_music_gives_no_words_and_is_reported(tiny, seed):
    outcome = run(tiny, clips.music(seconds := (4, 20, 65)[seed % 3], seed))
    assert outcome.chunks["text"] == []
    assert outcome.diagnostics["not_speech"] == [[0, seconds]]


@pytest.mark.parametrize("seconds", [8, 28.5, 47])
def test_the_language_is_detected_on_the_speech_after_music(tiny, german, seconds):
    outcome = run(tiny, clips.music(seconds, 4), german, transcription={"timestamps": "segment"})
    assert outcome.diagnostics["language"] == "de" and "languages" not in outcome.diagnostics
    assert outcome.values["text"].startswith("Ich ")
    assert outcome.values["segments"][0]["start"] == pytest.approx(seconds, abs=0.7)


def test_music_between_and_after_speech_adds_and_costs_no_word(tiny):
    question = clips.speak(clips.QUESTION)
    outcome = run(tiny, question, clips.music(9, 1), question, clips.music(40, 2))
    assert outcome.values["text"] == f"{clips.QUESTION} {clips.QUESTION}"


def test_speech_over_music_is_heard(hear):
    question = clips.speak(clips.QUESTION)
    assert hear(question + 0.3 * clips.music(9, 1)[: len(question)]) == clips.QUESTION


def test_channels_that_cancel_are_heard(hear):
    question = clips.speak(clips.QUESTION)
    assert hear(np.stack([question, -question])) == clips.QUESTION


def test_the_config_names_a_default_and_auto_detects_all_the_same(runner, tiny_settings, german):
    with testing.Harness(runner, config={"language": "Dutch"}, **tiny_settings) as harness:
        reports = [run(harness, german[: 5 * SECOND], language=name).diagnostics for name in ("", " Auto")]
    assert [report["language"] for report in reports] == ["nl", "de"]
    with pytest.raises(msr.LoadError, match="unknown language 'Duch'"):
        testing.Harness(runner, config={"language": "Duch"}, **tiny_settings)


@pytest.mark.parametrize(
    ("file", "forced", "config", "expected"),
    [
        ("generation_config.json", "fr", {}, "fr"),
        ("generation_config.json", "en", {}, "en"),
        ("generation_config.json", "fr", {"language": "de"}, "de"),
        ("generation_config.json", "fr", {"language": "auto"}, None),
        ("generation_config.json", None, {}, None),
        ("config.json", "fr", {}, "fr"),
        # OpenAI's own multilingual checkpoints say this.
        ("config.json", "en", {}, None),
    ],
)
def test_an_older_checkpoint_forces_its_language(
    runner, make_checkpoint, tmp_path, file, forced, config, expected
):
    folder = shutil.copytree(make_checkpoint(), tmp_path / "tuned")
    ids = json.loads((folder / "generation_config.json").read_text())
    pairs = [[1, ids["lang_to_id"].get(f"<|{forced}|>")], [2, ids["task_to_id"]["transcribe"]]]
    (folder / file).write_text(
        json.dumps(json.loads((folder / file).read_text()) | {"forced_decoder_ids": pairs})
    )
    outcome = testing.run(runner, {"audio": msr.Audio(silence(1), SECOND)}, artifact=folder, config=config)
    assert outcome.diagnostics["language"] == expected


def test_an_english_only_checkpoint_takes_auto_and_refuses_to_translate(runner, make_checkpoint):
    with testing.Harness(runner, artifact=make_checkpoint(multilingual=False)) as harness:
        assert run(harness, silence(1), language="auto").diagnostics["language"] == "en"
        with pytest.raises(msr.Refused, match="cannot translate"):
            run(harness, silence(1), transcription={"task": "translate"})
