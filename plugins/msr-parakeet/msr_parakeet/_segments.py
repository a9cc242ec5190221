"""From a window's tokens to its words, and from those to sentences with their times."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from msr_parakeet._checkpoint import STRIDE
from msr_parakeet._decoder import Token
from msr_vad.transcriber import Window, compression_ratio

# In frames. A pause of the first length ends any segment, and one of the second shows that "Jo." is no "Dr."
_LONG_PAUSE = 100
_PAUSE = 30
#: What the speech detector would set apart.
_GAP = 300
#: For each token. Plain speech has a third of this or less.
_CLEAR = -0.3
_ABBREVIATION = len("Prof.")


@attrs.define
class Word:
    """With its punctuation, which takes no time. Its times are frames of the window."""

    text: str
    start: int
    end: int
    tokens: list[Token]


def words_of(tokens: Sequence[Token], pieces: Sequence[str]) -> list[Word]:
    runs: list[list[Token]] = []
    for token in tokens:
        if pieces[token.id].startswith(" ") or not runs:
            runs.append([])
        runs[-1].append(token)
    words: list[Word] = []
    for run in runs:
        text = "".join(pieces[token.id] for token in run)
        if spoken := [token for token in run if any(map(str.isalnum, pieces[token.id]))]:
            start, end = run[0].start, spoken[-1].start + max(spoken[-1].duration, 1)
            words.append(Word(text.strip(), STRIDE * start, STRIDE * end, run))
        elif words:
            words[-1].text += text.rstrip()
            words[-1].tokens += run
    for word, following in itertools.pairwise(words):
        word.end = min(word.end, following.start)
    return words


def text_of(words: Sequence[Word]) -> str:
    return " ".join(word.text for word in words)


def _mean_log_probability(words: Sequence[Word]) -> float:
    return statistics.fmean(token.log_probability for word in words for token in word.tokens)


def fills(words: Sequence[Word], window: Window) -> bool:
    """Whether the model is sure of the words, and they leave no room for music or a long pause."""
    edges = [0, *(edge for word in words for edge in (word.start, word.end)), window.frames]
    longest = max(end - start for start, end in zip(edges[::2], edges[1::2], strict=True))
    return are_clear(words) and longest < _GAP


def are_clear(words: Sequence[Word]) -> bool:
    return bool(words) and _mean_log_probability(words) >= _CLEAR


def segments_of(words: Sequence[Word], window: Window, duration: float, timed: bool) -> list[dict[str, Any]]:
    """`duration` is the recording's. `timed` adds each word's times."""
    limit, segments = min(duration, window.start + window.seconds), []
    for sentence in _sentences(words):
        segment = window.times((sentence[0].start, sentence[-1].end), limit)
        segment |= {"text": text_of(sentence), "tokens": [t.id for word in sentence for t in word.tokens]}
        if timed:
            segment["words"] = [window.times((w.start, w.end), limit) | {"word": w.text} for w in sentence]
        measures = {
            "temperature": 0.0,
            "avg_logprob": _mean_log_probability(sentence),
            "compression_ratio": compression_ratio(segment["text"]),
        }
        segments.append(segment | measures)
    return segments


def _sentences(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    first = 0
    for index, word in enumerate(words, 1):
        if index == len(words) or (word.end > words[first].start and _ends_sentence(word, words[index])):
            yield words[first:index]
            first = index


def _ends_sentence(word: Word, following: Word) -> bool:
    pause = following.start - word.end
    if pause >= _LONG_PAUSE or word.text.endswith(("?", "!")):
        return True
    may_be_title = word.text[0].isupper() and len(word.text) <= _ABBREVIATION
    return (
        word.text.endswith(".") and not following.text[0].islower() and (pause >= _PAUSE or not may_be_title)
    )
