import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from msr_kokoro._options import LANGUAGES
from msr_kokoro._phonemes import Phonemizer
from msr_text.voice._runs import phoneme_runs

pytestmark = pytest.mark.slow

AMERICAN = Phonemizer("en-us")


@pytest.mark.parametrize(
    ("language", "text", "phonemes"),
    [
        ("en-us", "fire judge choice aloud player boat", "fˈIəɹ ʤˈʌʤ ʧˈYs əlˈWd plˈAəɹ bˈOt"),
        ("en-us", "a little bird water button loch", "ɐ lˈɪTᵊl bˈɜɹd wˈɔTəɹ bˈʌtn lˈɑk"),
        ("en-gb", "chair here boat water", "ʧˈɛː hˈɪə bˈQt wˈɔːtə"),
        ("es", "¿Hola, muchos años?", "ˈola, mˈuʧos ˈaɲos?"),
        ("it", "pizza", "pˈiʦːa"),
    ],
)
def test_sounds_are_spelled_in_the_models_alphabet(language, text, phonemes):
    assert Phonemizer(language)(text) == phonemes


def test_punctuation_stays_where_it_marks_a_pause():
    assert AMERICAN('"Yes," (no) - yes... No?!') == '"jˈɛs," (nˈO) — jˈɛs... nˈO?!'
    assert "." not in AMERICAN("J. K. Lee of the U.S. Army likes Node.js")


@pytest.mark.parametrize("language", LANGUAGES.values())
def test_every_language_gives_letters_that_the_model_knows(folder, language):
    known = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    phonemes = Phonemizer(language)(" ".join(map(str, range(21))))
    assert len(phonemes) > 80
    assert {letter for letter in phonemes if letter.isalpha()} <= set(known)


@pytest.mark.parametrize(
    ("text", "sound", "count"),
    [("A cat sat on the mat. " * 100, "mˈæt", 100), ("cat " * 500, "kˈæt", 500), ("7" * 100, "sˈɛvən", 100)],
    ids=["sentences", "no punctuation", "one number"],
)
def test_long_text_is_said_in_full_in_runs_that_fit_the_model(text, sound, count):
    runs = ["".join(run) for run in phoneme_runs(text, AMERICAN)]
    assert " ".join(runs).count(sound) == count
    assert max(map(len, runs)) < 510


def test_control_characters_do_not_change_the_words():
    assert phoneme_runs("say\x00hello\x01now\ud800", AMERICAN) == phoneme_runs("say hello now", AMERICAN)


def test_two_languages_on_two_threads_keep_their_own():
    both = [AMERICAN, Phonemizer("fr-fr")]
    alone = [phonemize("1 2 3") for phonemize in both]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda phonemize: phonemize("1 2 3"), both * 30)) == alone * 30
    assert alone[0] != alone[1]
