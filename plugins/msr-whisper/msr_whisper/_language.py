"""Which language a window is in, and where it changes."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from msr_vad.transcriber import Span, Window
from msr_whisper._rows import Scores

# In frames. A language shows in a few seconds; once both are known, a word or two tell them apart.
_PHRASE = 250
_WORDS = 50
#: A change of language takes this probability for the new one, and this many times that of the old one.
_SURE = 0.6
_ODDS = 4
#: The probability that a window needs if it is shorter than a phrase.
_SURE_OF_A_WORD = 0.9


def language_of(window: Window, probabilities: Scores, so_far: int | None) -> int:
    """An index into `probabilities`. Accents and noise make the model waver, so it takes much to change."""
    best = int(probabilities.argmax())
    if so_far is None:
        return best
    needed = _SURE if window.frames >= _PHRASE else _SURE_OF_A_WORD
    changes = probabilities[best] >= max(needed, _ODDS * probabilities[so_far])
    return best if changes else so_far


def find_change(window: Window, scores_of: Callable[[Sequence[Span]], Scores]) -> int | None:
    """The frame of the first pause between two languages, if the window surely holds two."""
    phrases = window.phrases(0, window.frames, _PHRASE)
    if len(phrases) < 2:
        return None
    sure = [(span, row) for span, row in zip(phrases, scores_of(phrases), strict=True) if row.max() >= _SURE]
    for ((start, _), early), ((_, end), late) in itertools.pairwise(sure):
        before, after = early.argmax(), late.argmax()
        if early[before] >= _ODDS * early[after] and late[after] >= _ODDS * late[before]:
            pieces = window.phrases(start, end, _WORDS)
            scores = scores_of(pieces)
            return pieces[_last_before_drop(scores[:, before] - scores[:, after], np.diff(pieces)[:, 0])][1]
    return None


def _last_before_drop(leads: Scores, lengths: NDArray[np.int64]) -> int:
    """The cut at which two levels, the higher first, fit the pieces' leads best.

    Not where the lead turns negative: a word or two of one language may be sure, and those of the other near
    a tie, so that a whole sentence would go to the wrong side by a hair.
    """
    shares = lengths.cumsum()[:-1] / lengths.sum()
    excess = ((leads - np.average(leads, weights=lengths)) * lengths).cumsum()[:-1]
    return int((excess / np.sqrt(shares * (1 - shares))).argmax())
