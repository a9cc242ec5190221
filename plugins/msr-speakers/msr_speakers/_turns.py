"""Gives each word its speaker, and cuts the segments where that changes."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from msr_speakers._embedder import Floats
from msr_speakers._windows import Window

Segment = Mapping[str, Any]

# What a change of speaker must gain, in likeness times seconds. People seldom take over in mid-sentence.
_AFTER_SENTENCE, _AFTER_CLAUSE, _AFTER_WORD = 0.03, 0.1, 0.25
_STOPS, _COMMAS = tuple(".!?…。！？؟।"), tuple(",;:、，；：،—")
_AROUND = " \"'“”‘’«»()[]「」『』¿¡"
#: A window says most about its middle. At its edge it counts for this share of that.
_EDGE_WEIGHT = 0.1


class _Word(NamedTuple):
    """The least that gets a speaker: a word, or a whole segment that has no times for its words."""

    start: float
    end: float
    #: Its place among its segment's words, and in its text.
    number: int
    letter: int
    #: That of another speaker beginning with it.
    cost: float


def labelled(segments: Sequence[Segment], windows: Sequence[Window], likeness: Floats) -> list[Segment]:
    """`likeness` is that of each window to each voice. Speakers are named in order of appearance."""
    words = [_words(segment) for segment in segments]
    every = [word for own in words for word in own]
    voices = iter(_best_path(_evidence(every, windows, likeness), [word.cost for word in every]))
    names: dict[int, str] = {}
    found: list[Segment] = []
    for segment, own in zip(segments, words, strict=True):
        turns = [(voice, next(run)) for voice, run in itertools.groupby(own, lambda _: next(voices))]
        for (voice, _), piece in zip(turns, _pieces(segment, [word for _, word in turns]), strict=True):
            found.append({**piece, "speaker": names.setdefault(voice, _name(len(names)))})
    return found


def dialogue(segments: Sequence[Segment]) -> str:
    """A line for each turn."""
    turns = itertools.groupby(segments, lambda segment: segment["speaker"])
    return "\n".join(
        " ".join([f"{speaker}:", *(word for segment in run for word in segment["text"].split())])
        for speaker, run in turns
    )


def _name(number: int) -> str:
    """A to Z, and then AA."""
    return (_name(number // 26 - 1) if number >= 26 else "") + chr(ord("A") + number % 26)


def _words(segment: Segment) -> list[_Word]:
    """One that the text spells otherwise stays with the word before it, since no cut could be placed."""
    text, found, after = segment["text"].strip(), list[_Word](), 0
    for index, word in enumerate(segment.get("words") or ()):
        letters = word["word"].strip()
        at = text.find(letters, after) if letters else -1
        if not found:
            found.append(_Word(word["start"], word["end"], 0, 0, _AFTER_SENTENCE))
        elif at <= found[-1].letter or not any(map(str.isalnum, letters)):
            found[-1] = found[-1]._replace(end=max(found[-1].end, word["end"]))
        else:
            before = text[found[-1].letter : at].rstrip(_AROUND)
            stops, pauses = before.endswith(_STOPS), before.endswith(_COMMAS)
            cost = _AFTER_SENTENCE if stops else _AFTER_CLAUSE if pauses else _AFTER_WORD
            # Marks between a space and the word, such as an opening quote, go with the word.
            letter = max(text.rfind(" ", after, at), 0) or at
            found.append(_Word(word["start"], word["end"], index, letter, cost))
        after = after if at < 0 else at + len(letters)
    return found or [_Word(segment["start"], segment["end"], 0, 0, _AFTER_SENTENCE)]


def _evidence(words: Sequence[_Word], windows: Sequence[Window], likeness: Floats) -> Floats:
    """For each word and voice, their likeness times the seconds of speech in the word."""
    starts, ends = [window.start for window in windows], [window.end for window in windows]
    spans = np.array([starts, ends])
    evidence = np.zeros((len(words), likeness.shape[1]), np.float32)
    for row, word in zip(evidence, words, strict=True):
        near = slice(bisect.bisect_right(ends, word.start), bisect.bisect_left(starts, word.end))
        begins, stops = spans[:, near]
        first, last = np.maximum(begins, word.start), np.minimum(stops, word.end)
        if (last - first).sum() > 0:
            off_centre = abs(first + last - begins - stops) / (stops - begins)
            weights = (last - first) * (1 - (1 - _EDGE_WEIGHT) * off_centre)
            seconds = (last - np.maximum(first, [0, *last[:-1]])).sum()
            row[:] = seconds * (weights @ likeness[near]) / weights.sum()
    return evidence


def _best_path(evidence: Floats, costs: Sequence[float]) -> list[int]:
    """The voice of each word, such that the evidence less the costs of the changes is greatest."""
    totals, every = np.zeros(evidence.shape[1]), np.arange(evidence.shape[1])
    came_from = np.zeros(evidence.shape, np.uint8)
    for at, cost in enumerate(costs):
        changed = totals.max() - cost
        came_from[at] = np.where(totals >= changed, every, totals.argmax())
        totals = np.maximum(totals, changed) + evidence[at]
    path, voice = [], int(totals.argmax())
    for row in came_from[::-1]:
        path.append(voice)
        voice = int(row[voice])
    return path[::-1]


def _pieces(segment: Segment, firsts: Sequence[_Word]) -> Iterator[Segment]:
    """One that begins with each of `firsts`."""
    if len(firsts) == 1:
        yield segment
        return
    # Nothing says which of a decoder's tokens belong to which piece.
    shared = {key: value for key, value in segment.items() if key != "tokens"}
    for first, following in itertools.zip_longest(firsts, firsts[1:]):
        words = segment["words"][first.number : following.number if following else None]
        text = segment["text"].strip()[first.letter : following.letter if following else None].strip()
        start, end = words[0]["start"], max(word["end"] for word in words)
        yield shared | {"start": start, "end": end, "text": text, "words": words}
