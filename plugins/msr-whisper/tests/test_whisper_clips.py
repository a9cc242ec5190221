"""Short clips on whisper-tiny, with default settings."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from benchmarks import clips

import msr_framework as msr
from msr_framework import testing
from msr_vad.transcriber._levels import levelled

pytestmark = pytest.mark.slow

SECOND = 16000


@pytest.fixture(scope="module")
def question():
    return clips.speak(clips.QUESTION)


def hiss(seconds, level=0.01):
    return level * np.random.default_rng(0).standard_normal(int(seconds * SECOND))


def test_a_question_is_heard_and_its_language_detected(tiny, question):
    outcome = tiny.run({"audio": msr.Audio(question, SECOND)})
    assert outcome.chunks["text"] == [clips.QUESTION]
    assert outcome.diagnostics == {
        "language": "en",
        "audio_seconds": round(len(question) / SECOND, 2),
        "unreliable": [],
        "end_probability": pytest.approx(0.9, abs=0.1),
    }


def test_more_clips_than_slots_each_get_the_text_they_get_alone(tiny, hear):
    spoken = [clips.with_noise(clips.speak(text), 10) for text in clips.SENTENCES[:6]]
    outcomes = tiny.run_many([{"audio": msr.Audio(samples, SECOND)} for samples in spoken])
    texts = [outcome.values["text"] for outcome in outcomes]
    assert texts == [hear(samples) for samples in spoken]
    assert len(set(texts)) == 6


@pytest.mark.parametrize(
    ("suffix", "rate", "channels"),
    [("wav", 8000, 1), ("wav", 96000, 6), ("flac", 22050, 2), ("mp3", 44100, 2), ("ogg", 48000, 1),
     ("webm", 48000, 2), ("m4a", 44100, 2)],
)  # fmt: skip
def test_every_format_rate_and_channel_count_gives_the_same_words(
    tiny, question, tmp_path, suffix, rate, channels
):
    samples = torch.zeros(channels, 1) + msr.Audio(question, SECOND).mono(rate).samples
    samples[:-1] = 0
    msr.Audio(samples, rate).save(tmp_path / f"question.{suffix}")
    assert (
        tiny.run({"audio": msr.Audio.load(tmp_path / f"question.{suffix}")}).values["text"] == clips.QUESTION
    )


SILENCES = {
    "empty": np.zeros(0),
    "one sample": np.ones(1),
    "a twentieth of a second": hiss(0.05, 0.3),
    "digital silence": np.zeros(5 * SECOND),
    "minutes of digital silence": np.zeros(150 * SECOND),
    "hiss": hiss(4),
    "hum": 0.05 * np.sin(np.arange(4 * SECOND) * 2 * np.pi * 50 / SECOND) + hiss(4, 0.001),
    "passing traffic": np.convolve(hiss(4), np.ones(8), "same") * np.hanning(4 * SECOND),
    "knocks": hiss(3, 0.001) + hiss(3, 0.3) * np.exp(-(np.arange(3 * SECOND) % SECOND) / 200),
}


@pytest.mark.parametrize("name", SILENCES)
def test_sound_without_speech_gives_no_words(tiny, name):
    assert tiny.run({"audio": msr.Audio(SILENCES[name], SECOND)}).chunks["text"] == []


def test_speech_sixty_decibels_down_in_sixteen_bits_is_heard(hear, question):
    assert hear(np.round(question * 32.768) / 32768) == clips.QUESTION


def test_floats_left_on_the_scale_of_sixteen_bit_integers_are_heard(hear, question):
    assert hear(question * 32768) == clips.QUESTION


def test_one_short_word_is_heard(hear, words):
    assert words(hear(clips.speak("Yes."))) == ["yes"]


def test_speech_after_a_long_wait_is_heard(hear, question):
    assert hear(np.concatenate([hiss(70, 0.002), question])) == clips.QUESTION


@pytest.mark.parametrize("name", ["de", "German", " GERMAN\r\n", "de-AT", "de_DE"])
def test_a_language_is_taken_by_code_tag_or_name(tiny, name):
    assert tiny.run({"audio": msr.Audio(hiss(1), SECOND), "language": name}).diagnostics["language"] == "de"


def test_codes_of_three_letters_and_withdrawn_ones_are_taken(tiny):
    codes = {"fra": "fr", "fre": "fr", "NLD_be": "nl", "in": "id", "ji": "yi", "iw-IL": "he", "fil-PH": "tl"}
    codes |= {"tgl": "tl", "cmn-Hans-CN": "zh", "nob": "no", "jav": "jw", "arb": "ar", "haw": "haw"}
    assert {code: tiny.stage._model.vocabulary.language(code) for code in codes} == codes


@pytest.mark.parametrize("decibels", [22, 45])
def test_the_quiet_side_of_a_call_is_heard_in_every_window(hear, words, decibels):
    lines = [clips.SENTENCES[i] for i in (0, 1, 5, 6, 9, 10, 12, 14, 15, 21)]
    gains = [1, 10 ** (-decibels / 20)] * 5
    turns = [
        np.pad(gain * clips.speak(line), (0, SECOND // 2)) for line, gain in zip(lines, gains, strict=True)
    ]
    call = np.concatenate(turns)
    heard = set(words(hear(call + hiss(len(call) / SECOND + 1, 5e-5)[: len(call)])))
    assert len(call) > 30 * SECOND
    assert all(len(set(words(line)) - heard) <= 2 for line in lines)


def test_only_speech_is_made_louder(question):
    for other in (0.02 * clips.music(3), 0.02 * SILENCES["knocks"], hiss(3, 0.001), 0.5 * question):
        samples = torch.from_numpy(np.concatenate([question, other])).float()
        assert torch.equal(levelled(samples), samples)
    samples = torch.from_numpy(np.concatenate([question, np.zeros(SECOND), 0.01 * question])).float()
    raised = levelled(samples)
    assert torch.equal(raised[: len(question) - SECOND], samples[: len(question) - SECOND])
    assert 0.5 < raised[-len(question) :].std() / question.std() < 1


def test_an_unknown_language_is_refused_with_a_guess(hear, question):
    with pytest.raises(msr.Refused, match=r"unknown language 'Germn' \(did you mean 'german'"):
        hear(question, language="Germn")


def test_a_language_that_only_later_checkpoints_have_is_refused(hear, question):
    with pytest.raises(msr.Refused, match="does not know the language 'Cantonese'"):
        hear(question, language="Cantonese")


def test_audio_past_the_limit_is_refused(runner, make_checkpoint, babble):
    with pytest.raises(msr.Refused, match=r"lasts 3\.0 s, and the limit \(max_seconds\) is 2 s"):
        testing.run(runner, {"audio": babble(3)}, artifact=make_checkpoint(), config={"max_seconds": 2})


def test_samples_that_are_not_numbers_fail_their_own_request_alone(tiny_settings, question):
    overrides = {"stages.asr.artifact": tiny_settings["artifact"]}
    with msr.MultiStageRuntime.load("transcribe", tiny_settings["shared"], overrides=overrides) as runtime:
        channels = [msr.StreamChannel(), msr.StreamChannel()]
        for samples, channel in zip([np.append(question, np.nan), question], channels, strict=True):
            runtime.submit({"request:audio": msr.Audio(samples, SECOND)}, msr.Sinks(transcript=channel))
        broken, _ = runtime.run()
    assert "NaN" in broken.error
    assert list(channels[1]) == [clips.QUESTION]


def test_the_runner_conforms(runner, tiny_settings):
    examples = [
        {"audio": msr.Audio(clips.speak("Yes."), SECOND)},
        {"audio": msr.Audio(clips.speak("Good morning."), SECOND), "language": "en"},
    ]
    testing.check_conformance(runner, examples, artifact=tiny_settings["artifact"])


def test_the_entry_module_imports_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, msr_whisper; sys.exit('torch' in sys.modules)"], check=True
    )
