import pytest

from msr_piper._voice import Voice
from msr_text.voice._runs import phoneme_runs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runs(voice_file):
    phonemize = Voice(voice_file, 1).phonemize
    return lambda text: ["".join(run) for run in phoneme_runs(text, phonemize)]


@pytest.mark.parametrize("text", ["say [[hello]] now", "say [[[hello now", "say\x00hello\x01now\ud800"])
def test_markup_and_control_characters_do_not_change_the_words(runs, text):
    assert runs(text) == runs("say hello now")


@pytest.mark.parametrize(
    ("text", "sound", "count"),
    [
        ("A cat sat on the mat. " * 100, "mˈat", 100),
        ("cat " * 500, "kˈat", 500),
        ("777777777 " * 30, "sˈɛvən", 270),
        ("7" * 100, "sˈɛvən", 100),
        ("Q" * 100, "kj", 100),
    ],
    ids=["sentences", "no punctuation", "numbers", "one number", "one word"],
)
def test_long_text_is_said_in_full_in_short_runs(runs, text, sound, count):
    parts = runs(text)
    assert " ".join(parts).count(sound) == count
    assert max(map(len, parts)) <= 400


def test_long_text_is_parted_between_sentences(runs):
    assert all(run.endswith(".") for run in runs("Well, a cat sat on the mat. " * 37))


def test_an_abbreviation_does_not_part_a_piece(runs):
    assert len(runs("Ask Dr. Smith.")) == 1
