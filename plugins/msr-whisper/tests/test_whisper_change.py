"""Where a window is cut between two languages, from given scores."""

from types import SimpleNamespace

import numpy as np
import pytest

from msr_whisper._language import find_change


@pytest.mark.parametrize(
    ("first", "cut"),
    [
        ([0.99, 0.98, 0.55, 0.56, 0.2, 0.1], 200),
        ([0.9, 0.8, 0.45, 0.44, 0.02, 0.01], 400),
        ([0.99, 0.01, 0.02, 0.01, 0.01, 0.02], 100),
    ],
)
def test_words_near_a_tie_go_with_the_language_that_the_model_is_less_sure_of(first, cut):
    pieces = [(at, at + 100) for at in range(0, 600, 100)]
    window = SimpleNamespace(
        frames=600, phrases=lambda start, end, least: pieces if least < 100 else [(0, 300), (300, 600)]
    )

    def scores_of(spans):
        return np.array([[it, 1 - it] for it in (first if spans is pieces else [0.99, 0.01])])

    assert find_change(window, scores_of) == cut
