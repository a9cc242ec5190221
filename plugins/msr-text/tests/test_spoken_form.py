import random
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from msr_text import spoken_form
from msr_text._splitter import Splitter

LINES = Path(__file__).with_name("spoken_forms.txt").read_text("utf-8").splitlines()
CASES = [(line.split(" => ") * 2)[:2] for line in LINES if line and not line.startswith("# ")]


def split(text):
    splitter = Splitter()
    return splitter.feed(text) + splitter.end()


def heard(text, language="en-US"):
    return " ".join(" ".join(spoken_form(piece, language) for piece in split(text)).split())


@pytest.mark.parametrize(("written", "said"), CASES)
def test_it_is_said_as_a_person_would_with_or_without_the_splitter(written, said):
    assert spoken_form(written, "en-US") == said
    assert heard(written) == said


@pytest.mark.parametrize(
    "form",
    [
        "€2.5 million",
        "19 - 4 - 3 = 12",
        "x - 3 = y",
        "9 am - 5 pm",
        "10 to 15 km",
        "1 1/2 cups",
        "Jan. 5th, 1998",
        "9 March 2031",
        "King Edward III",
        "Dr. Lee",
        "12 Elm St. today",
        "500 sq. ft. of",
        "+44 20 7946 0958",
        r"$a, b. c + \frac{1}{2}$",
        r"\( x_1 * y_1, \{ z \} \)",
        "$$\nx^2\n- 3\n+ y\n$$",
        "https://example.com/a_b?c=d,e",
    ],
)
def test_a_form_is_said_whole_wherever_a_piece_fills_up(form):
    said = spoken_form(form, "en-US")
    for count in range(60):
        assert said in heard(f"{'go ' * count}{form} now"), count


def test_a_price_does_not_hold_back_its_piece_as_a_formula_would():
    assert Splitter().feed("It is $18.40. ") == ["It is $18.40. "]
    assert Splitter().feed("Pay $5 now. ") == ["Pay $5 now. "]


def test_a_web_address_too_long_for_a_piece_is_said_without_its_end():
    assert heard(f"See https://example.com/a?id={'x7' * 400} now.") == "See example dot com slash a now."


def test_a_long_web_address_keeps_all_of_its_path():
    assert heard(f"See https://example.com/{'word/' * 90}end?id={'x7' * 400} now.").count("word") == 90


def test_a_sentence_in_capitals_keeps_its_pronoun_wherever_a_piece_fills_up():
    for count in range(60):
        assert heard(f"{'RUN ' * count}GO WITH US.").endswith("WITH us."), count


def test_a_dash_that_opens_a_line_is_a_list_mark_only_with_a_space():
    assert heard("Lows:\n-7 here\n- 2 there\n- -3") == "Lows: minus seven here two there minus three"


@pytest.mark.parametrize("language", ["en-GB", "en_GB", "en"])
def test_english_outside_america_has_the_day_first_and_an_and(language):
    assert spoken_form("105 on 03/09/2005", language) == (
        "one hundred and five on September third, two thousand and five"
    )


@pytest.mark.parametrize("language", ["de", "fr-FR", "es", "zh_CN", "ja", "enm"])
def test_other_languages_get_no_english_words(language):
    for written, _ in CASES:
        said = spoken_form(written, language)
        assert set(re.findall("[a-zA-Z]+", said)) <= set(re.findall("[a-zA-Z]+", written)), written


@pytest.mark.parametrize(
    ("language", "written", "said"),
    [
        ("de", "Am 9.3.2031 kostet es 18,40 € bei -5 °C.", None),
        ("cmn", "出口在2031年。", None),
        ("ja", "出口はコーヒー。", None),
        ("ru", "Привет, hello, 出口.", "Привет hello."),
        ("de", "𝐆𝐮𝐭 &amp; ＫＬＡＲ… ①", "Gut & KLAR 1"),
        ("el", "Καλημέρα σας", None),
        ("fa", "می\u200cخواهم", None),
        ("hi", "क्\u200dष", None),
        ("de", r"**Gut** 🎉 ist \(x + 1\)", "Gut ist x + 1"),
    ],
)
def test_other_languages_lose_only_marks_emoji_and_foreign_scripts(language, written, said):
    assert spoken_form(written, language).replace(",", "") == (said or written).replace(",", "")


def test_no_mixture_of_forms_fails_or_loses_a_plain_word():
    parts = [part for written, _ in CASES for part in re.findall(r"\w+|\W", written)] + ["٣", "ſ", "K", "\0"]
    for seed in range(3000):
        rng = random.Random(seed)
        text = "".join(rng.choices(parts, k=rng.randrange(14)))
        said = spoken_form(f"Zebra {text} \nzebra", "en-US")
        assert said.startswith("Zebra") and said.endswith("zebra"), text


@pytest.mark.parametrize(
    "unit",
    [
        *"1$`[{( I😀a",
        "1,",
        "1.",
        "1-",
        "1/",
        "$x ",
        r"\(",
        r"\frac{",
        "[a](",
        "a.",
        "a@",
        "www.a(",
        "<http://",
        "IT ",
        ". ",
        "&a",
        "αβ ",
    ],
)
def test_the_cost_is_linear_in_the_length(unit):
    def cost(length):
        # This thread's own time, which other work on the machine does not add to.
        start = time.thread_time()
        spoken_form(unit * (length // len(unit)), "en-US")
        return time.thread_time() - start

    spoken_form("1", "en-US")
    # Sixteen times the text: a quadratic rule would take 256 times as long.
    assert cost(32_000) < 80 * cost(2000) + 0.1


def test_importing_the_plugin_loads_no_rules_and_no_numeric_library():
    code = "import sys, msr_text.voice; print({'unicode_rbnf', 'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
