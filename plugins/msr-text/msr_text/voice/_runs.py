"""Turns a piece of text into what a voice does with it: runs of phonemes, and the pauses between them."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msr_text._pieces import has_sentence_mark
from msr_text._splitter import Splitter
from msr_text._spoken import phrases_and_unsaid

# Pauses, in seconds at the usual speed.
_AT_ELLIPSIS = 0.18
AFTER_SENTENCE = 0.35
_AFTER_PARAGRAPH = 0.75
# A synthesis costs more than its share as it grows. eSpeak also drops the end of a clause of about 1,000
# phonemes without a word, so a run under this limit is known to be whole.
_MOST_PHONEMES = 400
# Control characters are commands to eSpeak, and it cannot be handed a lone surrogate.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
# Gets a space after it: "[[" opens raw phonemes, and eSpeak drops the end of a very long word or number.
_TO_SEPARATE = re.compile(r"\[(?=\[)|\d{20}(?=\d)|[^\W\d_]{32}(?=[^\W\d_])")
_PAUSES = tuple(map(re.compile, (r"[.!?]\s|[。！？]", r"[,;:]\s|[，、；：]", r"\s")))

Phonemize = Callable[[str], Sequence[str]]


class Run(NamedTuple):
    pause_before: float
    phonemes: list[str]


class Script(NamedTuple):
    runs: list[Run]
    pause_after: float
    #: The words that the voice has no sound for.
    unsaid: list[str]


def script_of(piece: str, language: str, phonemize: Phonemize, pause: float) -> Script:
    """`pause` is what the text before asks for. Several sentences are read as if they had come apart."""
    splitter, text = Splitter(hurried=False), piece.strip()
    runs, unsaid = [], []
    pause = max(pause, _opening_pause(piece))
    for part in [*splitter.feed(text), *splitter.end()] or [text]:
        pause = max(pause, _opening_pause(part))
        phrases, left_out = phrases_and_unsaid(part.lstrip(), language)
        unsaid += left_out
        for index, phrase in enumerate(phrases):
            pause = max(pause, _AT_ELLIPSIS if index else 0)
            found = phoneme_runs(phrase, phonemize)
            if not found and any(map(str.isalnum, phrase)):
                unsaid.append(phrase.strip())
            for phonemes in found:
                runs.append(Run(pause, phonemes))
                pause = 0
        pause = max(pause, AFTER_SENTENCE if has_sentence_mark(part) else 0)
    return Script(runs, max(pause, _opening_pause(piece[len(piece.rstrip()) :])), unsaid)


def _opening_pause(text: str) -> float:
    line_ends = text[: len(text) - len(text.lstrip())].count("\n")
    return (0, AFTER_SENTENCE, _AFTER_PARAGRAPH)[min(line_ends, 2)]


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
