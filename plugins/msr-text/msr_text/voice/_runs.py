"""Turns a piece of text into runs of phonemes, each short enough for one synthesis."""

import re
from collections.abc import Callable, Sequence

# A synthesis costs more than its share as it grows. eSpeak also drops the end of a clause of about 1,000
# phonemes without a word, so a run under this limit is known to be whole.
_MOST_PHONEMES = 400
# Control characters are commands to eSpeak, and it cannot be handed a lone surrogate.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
# Gets a space after it: "[[" opens raw phonemes, and eSpeak drops the end of a very long word or number.
_TO_SEPARATE = re.compile(r"\[(?=\[)|\d{20}(?=\d)|[^\W\d_]{32}(?=[^\W\d_])")
_PAUSES = tuple(map(re.compile, (r"[.!?]\s|[。！？]", r"[,;:]\s|[，、；：]", r"\s")))

Phonemize = Callable[[str], Sequence[str]]


def phoneme_runs(piece: str, phonemize: Phonemize) -> list[list[str]]:
    """No run at all when there is nothing to say."""
    return _runs(_TO_SEPARATE.sub(r"\g<0> ", _UNPRINTABLE.sub(" ", piece)), phonemize)


def _runs(text: str, phonemize: Phonemize) -> list[list[str]]:
    if len(text) <= _MOST_PHONEMES:
        run = list(phonemize(text))
        if len(run) <= _MOST_PHONEMES or len(text) == 1:
            return [run] if any(map(str.isalpha, run)) else []
    middle = _pause_near_middle(text)
    return _runs(text[:middle], phonemize) + _runs(text[middle:], phonemize)


def _pause_near_middle(text: str) -> int:
    middle, margin = len(text) // 2, max(1, len(text) // 4)
    for pause in _PAUSES:
        if places := [found.end() for found in pause.finditer(text, margin, len(text) - margin)]:
            return min(places, key=lambda place: abs(place - middle))
    return middle
