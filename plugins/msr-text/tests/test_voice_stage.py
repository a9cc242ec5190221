"""What every voice does, on one that sounds each character for a hundredth of a second."""

import itertools

import numpy as np
import pytest

import msr_framework as msr
from msr_framework import testing
from msr_text._splitter import Splitter
from msr_text.voice import Speaker, VoiceConfig, VoiceStage

RATE = 1000
TEXT = "# Tea\nFirst, warm the pot, Dr. Lee. Wait!\n\nYou need\n- a cup\n- a spoon\n\nThat is all."


class Toy(VoiceStage):
    own_pause = 0

    def __init__(self, ctx):
        super().__init__(ctx, ["toy"])

    def speaker(self, choice):
        def say(run):
            return np.float32([1] * 10 * len(run) + [0] * self.own_pause)

        return Speaker(
            language="en-US", sample_rate=RATE, phonemize=lambda text: text.replace("ʻ", ""), say=say
        )


RUNNER = msr.Runner(
    "toy.voice",
    build=Toy,
    inputs={"text": msr.Input("text", streaming=True), "speech": msr.Input("options", optional=True)},
    ports={"audio": msr.Port("audio")},
    config=VoiceConfig,
    batches=True,
)


def speak(*pieces, **speech):
    return testing.run(RUNNER, {"text": testing.Chunks(*pieces), "speech": speech})


def pauses(outcome):
    samples = outcome.values["audio"].samples.tolist()
    assert samples[0]
    return [len(list(run)) / RATE for level, run in itertools.groupby(samples) if not level]


def split(text):
    splitter = Splitter()
    return [piece for letter in text for piece in splitter.feed(letter)] + splitter.end()


@pytest.mark.parametrize("speed", [1, 0.5, 2])
@pytest.mark.parametrize("pieces", [[TEXT], split(TEXT)], ids=["whole", "split"])
def test_a_sentence_or_an_item_ends_with_a_pause_and_a_heading_or_a_paragraph_with_a_longer_one(
    pieces, speed
):
    outcome = speak(*pieces, speed=speed)
    assert pauses(outcome) == [seconds / speed for seconds in (0.75, 0.35, 0.75, 0.35, 0.35, 0.75)]
    assert [chunk.text for chunk in outcome.chunks["audio"]] == pieces


def test_an_ellipsis_within_a_sentence_is_a_short_pause():
    assert pauses(speak("So... maybe…not. Or... Yes...")) == [0.18, 0.18, 0.35, 0.35]


def test_pieces_from_an_application_get_their_pauses_too():
    assert pauses(speak("\n\nOne.", "Two, ", "three. ", "\n\n", "Four\n", "Five.")) == [0.35, 0.75, 0.35]


@pytest.mark.parametrize(("own", "expected"), [(100, [0.35, 0.75, 0.1]), (500, [0.5, 0.9, 0.5])])
def test_a_models_own_pause_counts(monkeypatch, own, expected):
    monkeypatch.setattr(Toy, "own_pause", own)
    assert pauses(speak("One. Two.\n\nThree.")) == expected


def test_words_that_cannot_be_said_are_reported_and_the_rest_is_spoken(caplog):
    outcome = speak("出口。", "Say Привет now. ", "ʻ", "...")
    assert [bool(chunk.samples.any()) for chunk in outcome.chunks["audio"]] == [False, True, False]
    assert outcome.diagnostics == {"unsaid": ["出口", "Привет", "ʻ"]}
    assert caplog.text.count("has no sound for some of the text") == 1


@pytest.mark.parametrize("word", ["コーヒー", "مرحبا", "สวัสดี", "Привет", "ሰላም"])
def test_a_text_of_which_nothing_can_be_said_is_refused_with_the_cause(word):
    with pytest.raises(msr.RequestFailed, match=f"refused.* en-US .*no sounds for the script of '{word}'"):
        speak(f"{word}. ", f"{word}!")
