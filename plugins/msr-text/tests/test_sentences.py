import itertools
import random
import re

import pytest

from msr_framework import testing
from msr_text import msr_runners
from msr_text._splitter import Splitter

(RUNNER,) = msr_runners()
# After this much speech, pieces are whole sentences.
OPENING = "This opening is long enough to settle it all. "


def split(*chunks):
    splitter = Splitter()
    return [piece for chunk in chunks for piece in splitter.feed(chunk)] + splitter.end()


@pytest.mark.parametrize(
    "pieces",
    [
        ["Hello there, ", "Dr. Lee. ", "It is 3.5 km."],
        ["Yes, it is. ", "Really."],
        ["The capital of France is a lovely old city ", "which sits on the Seine."],
        ["It was on May 5, 2020, ", "in Paris."],
        ["There is a catch—", "it is late."],
        ["今天天气很好，", "我们走吧。", "好！"],
    ],
)
def test_the_first_piece_is_a_clause(pieces):
    assert split("".join(pieces)) == pieces


@pytest.mark.parametrize(
    "pieces",
    [
        ["Later, commas stay, as here. ", "Do they? ", "Yes!"],
        ["Mr. and Mrs. Lee met Prof. Kim, e.g. Monday. ", "Fine."],
        ["Pi is 3.14, not 1,000.50. ", "That was 1999. ", "2000 came next."],
        ["J. K. Rowling left the U.S. Army. ", "He is in the U.S. ", "The end."],
        ["Pens, ink, etc. are here at 5 p.m. ", "Come."],
        ["No. ", "It is No. 5. ", "So do I. ", "Then go."],
        ["It works (see fig. 3. It helps!) well. ", "(Truly.) ", "Next."],
        ['"Is it?" she asked. ', '"Yes." ', "Wait... what?"],
        ["See example.com/a.b or v1.2.3 now. ", "all lower case. ", "still cut."],
        ["Steps: 1. Mix well. ", "2. Bake."],
        ["他说：“走吧。”", "然后走了。", "版本3.5很好！"],
        ["「こんにちは。」と彼は言った。", "コーヒーですか？", "はい。"],
        ["यह ठीक है। ", "हाँ।"],
    ],
)
def test_later_pieces_are_sentences(pieces):
    assert split(OPENING + "".join(pieces)) == [OPENING, *pieces]


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        (
            "## Title ##\nSome **bold**, _slanted_ and ~~old~~ text.",
            ["Title", "Some bold, slanted and old text."],
        ),
        ("- one\n* two\n  + [x] three\n1. Four\n2) Five", ["one", "two", "three", "1. Four", "2) Five"]),
        ("> Quoted.\n\n---\n\n***Done.*** Next", ["Quoted.", "Done.", "Next"]),
        ('See [the *new* docs](http://a.b/c_(d) "Docs") ![a cat](c.png).', ["See the new docs a cat."]),
        ("| a | b |\n|---|:-:|\n| --- | --- |\n|1|2|", ["a b", "1 2"]),
        (
            "Run `f(*a) [b](c)`:\n```python\nx = a[i](y)\n```\n**Go**",
            ["Run f(*a) [b](c):", "x = a[i](y)", "Go"],
        ),
        ("2 * 3, 2*3, C#, #1, a_b, a[0], ~5 and \\*", ["2 * 3, 2*3, C#, #1, a_b, a[0], ~5 and *"]),
        ("```ls -l``` is a*b **here**", ["ls -l is a*b here"]),
        ("```\nf(x)```\n**Go**", ["f(x)", "Go"]),
        ("a<br>b <b>c</b> <https://d.e> 1 < 2", ["a b c https://d.e 1 < 2"]),
        ("**重要**：请看[链接](http://a.b/中文)。好", ["重要：请看链接。", "好"]),
        ("An [open bracket and a ` tick. Go", ["An [open bracket and a tick. Go"]),
    ],
)
def test_markdown_marks_are_not_read(text, pieces):
    assert [piece.strip() for piece in split(OPENING + "\n\n" + text)[1:]] == pieces


def test_a_piece_opens_with_the_end_of_the_line_or_paragraph_before_it():
    pieces = split("\n\n# Tea\nBoil it. Wait. \n\n\n- a cup\n- a spoon\n## Then\nDrink.\n\n")
    assert pieces == [
        "Tea ",
        "\n\nBoil it. ",
        "Wait. ",
        "\n\na cup ",
        "\na spoon ",
        "\n\nThen ",
        "\n\nDrink. ",
    ]


def test_wrapped_prose_is_not_cut_at_its_line_ends():
    line = "This line is long enough to have been wrapped by"
    assert split(f"{OPENING}{line}\nan editor.")[1:] == [f"{line} an editor."]


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_line_ends_and_a_byte_order_mark_change_nothing(newline):
    text = "# Title\n\nThis line is long enough to have been wrapped by\nan editor.\n- item\n"
    assert split(*("\ufeff" + text.replace("\n", newline))) == split(text)


@pytest.mark.parametrize("text", ["", " \n", "...", "---\n**", "```\n```"])
def test_nothing_to_say_gives_no_piece(text):
    assert split(text) == []


@pytest.mark.parametrize(
    ("text", "piece"), [("Hello there, ", "Hello there, "), ("Hi. ", "Hi. "), ("好。是", "好。")]
)
def test_a_piece_leaves_without_waiting_for_the_next_word(text, piece):
    assert Splitter().feed(text) == [piece]


@pytest.mark.parametrize(
    "unit", ["word ", "中", "x", "(a ", "[a ", "](a ", "`a ", "a, ", "Mr. ", "1 - ", "$a ", "$$a\n"]
)
def test_text_that_never_ends_a_sentence_flows_in_bounded_pieces(unit):
    text = unit * 5000
    pieces = Splitter().feed(text)
    assert max(map(len, pieces)) <= 211
    # What is held back is bounded, which keeps the cost linear.
    assert len("".join(pieces)) > len(text.replace("`", "")) - 2500


def random_texts():
    marks = [*' \n\r.,!?*_`#|>-()["。，「」—', " ", " ", ". ", "\n\n", "**", "\n- ", "\n1. ", "] ", "\n```\n"]
    marks += ["$", "$$", "\\(", "\\)", "\\[", "\\]", " - "]
    words = ["cat", "Dr", "The", "and", "etc", "3", "U.S", "中文", "です", "é", "x" * 150]
    for seed in range(300):
        rng = random.Random(seed)
        yield rng, "".join(rng.choices(marks + words, k=rng.randrange(120))).replace("``", "` `")


def test_pieces_do_not_depend_on_chunking():
    for rng, text in random_texts():
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=10)), len(text)]
        assert split(*(text[a:b] for a, b in itertools.pairwise(cuts))) == split(*text) == split(text), text


def test_no_letter_is_lost_and_every_piece_has_one():
    for _, text in random_texts():
        pieces = split(text)
        assert re.sub(r"[\W_]", "", "".join(pieces)) == re.sub(r"[\W_]", "", text), text
        assert all(any(map(str.isalnum, piece)) and len(piece) <= 211 for piece in pieces), text


def test_the_stage_reads_a_long_chunk_to_its_end():
    text = "One more sentence. " * 500 + "End."
    assert testing.run(RUNNER, {"text": testing.Chunks(text[:5000], text[5000:])}).values["text"] == text


@pytest.mark.slow
def test_it_conforms():
    examples = [{"text": "Hello there, Dr. Lee. It is **3.5** km."}, {"text": "# 你好\n- 好。[a](b)"}]
    testing.check_conformance(RUNNER, examples)
