import pytest

from msr_text._splitter import Splitter


@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        ("\n<think>Red? No. Blue.</think>\n\nBlue it is.", "Blue it is."),
        ("<think>It never ends. And so on.", ""),
        ("<thin ice is a risk.", "<thin ice is a risk."),
    ],
)
@pytest.mark.parametrize("size", [1, 3, 1000])
def test_the_reasoning_that_opens_a_reply_is_left_out(text, spoken, size):
    splitter = Splitter()
    pieces = [piece for at in range(0, len(text), size) for piece in splitter.feed(text[at : at + size])]
    assert "".join(pieces + splitter.end()).strip() == spoken
