"""Timed text, and its files: SubRip and WebVTT."""

from __future__ import annotations

import bisect
import html
import itertools
import math
import numbers
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import MediaError, choices
from .files import writing

Segment = Mapping[str, Any]

_FORMATS = ("srt", "vtt")
# What broadcasters ask for: two lines of 42 columns, shown for between 1 and 7 seconds.
_COLUMNS = 42
_LONGEST_SECONDS = 7.0
_SHORTEST_SECONDS = 1.0
_STOPS, _COMMAS = ".!?…。！？؟।", ",;:、，；：،"


class _Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]


def as_segments(value: Any) -> list[Segment]:
    _check_spans(value, "segment", "text")
    for segment in value:
        _check_spans(segment.get("words") or [], "word", "word")
    return list(value)


def _check_spans(spans: Any, noun: str, key: str) -> None:
    if not isinstance(spans, list | tuple):
        raise TypeError(f"expected a list of {noun}s, got {type(spans).__name__}")
    for index, span in enumerate(spans):
        if not isinstance(span, Mapping) or not isinstance(span.get(key), str):
            raise TypeError(f"{noun} {index} is not a mapping with a '{key}'")
        start: Any = span.get("start")
        end: Any = span.get("end")
        if (
            not all(isinstance(time, numbers.Real) for time in (start, end))
            or not 0 <= start <= end < math.inf
        ):
            raise ValueError(
                f"{noun} {index} needs seconds with 0 <= start <= end, not {start!r} and {end!r}"
            )


def join_segments(chunks: Sequence[Sequence[Segment]]) -> list[Segment]:
    return [segment for chunk in chunks for segment in chunk]


def format_subtitles(segments: Sequence[Segment], format: str = "srt") -> str:
    """The text of a SubRip (`srt`) or WebVTT (`vtt`) file. A segment too long for one cue becomes several.

    Each cue of a segment that has a `speaker` begins with that name.
    """
    if format not in _FORMATS:
        raise ValueError(f"unknown subtitle format {format!r}; {choices(format, _FORMATS)}")
    in_order = sorted(as_segments(segments), key=lambda segment: segment["start"])
    cues = [cue for segment in in_order for cue in _Text(segment).cues()]
    blocks = ["WEBVTT"] if format == "vtt" else []
    for number, (start, end, lines) in enumerate(_shown(cues), 1):
        text = "\n".join(lines)
        if format == "vtt":
            blocks.append(f"{_clock(start, '.')} --> {_clock(end, '.')}\n{html.escape(text, quote=False)}")
        else:
            # SubRip has no escapes. An invisible joiner keeps a player from reading a tag or a time.
            text = re.sub(r"<(?=[/\w])|\{(?=\\|\w:)|--(?=>)", "\\g<0>\u2060", text)
            blocks.append(f"{number}\n{_clock(start, ',')} --> {_clock(end, ',')}\n{text}")
    return "".join(f"{block}\n\n" for block in blocks)


def subtitle_format(path: str | os.PathLike[str]) -> str:
    suffix, known = Path(path).suffix.lower(), [f".{name}" for name in _FORMATS]
    if suffix not in known:
        raise MediaError(f"cannot write {path}: unknown subtitle suffix '{suffix}'; {choices(suffix, known)}")
    return suffix[1:]


def save_subtitles(segments: Sequence[Segment], path: str | os.PathLike[str]) -> None:
    text = format_subtitles(segments, subtitle_format(path))
    with writing(path) as file:
        file.write(text.encode())


def _shown(cues: list[_Cue]) -> Iterator[tuple[int, int, list[str]]]:
    """In milliseconds, never empty and never overlapping. A brief cue stays on into a pause after it."""
    end = 0
    for cue, following in itertools.zip_longest(cues, cues[1:]):
        until = min(max(cue.end, cue.start + _SHORTEST_SECONDS), following.start) if following else cue.end
        start = max(end, round(1000 * cue.start))
        end = max(start + 1, round(1000 * until))
        yield start, end, cue.lines


def _clock(milliseconds: int, point: str) -> str:
    minutes, rest = divmod(milliseconds, 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest // 1000:02}{point}{rest % 1000:03}"


class _Text:
    """One segment, with a time for every place in its text."""

    def __init__(self, segment: Segment) -> None:
        self._text = text = " ".join(segment["text"].split())
        self._columns = [0, *itertools.accumulate(map(_width, text))]
        speaker = segment.get("speaker")
        name = "" if speaker is None else " ".join(str(speaker).split())
        # WebVTT has a tag for a voice, but players do not show it.
        self._label = f"{name}: " if name else ""
        #: For a cue's first line. A very long name makes that line longer, so that words still fit.
        self._room = max(_COLUMNS - sum(map(_width, self._label)), _COLUMNS // 2)
        #: The places whose times are known. Between them, letters are taken to come evenly.
        self._places, self._times = [0], [float(segment["start"])]
        for word in segment.get("words") or ():
            letters = word["word"].strip()
            if letters and (at := text.find(letters, self._places[-1])) >= 0:
                for place, time in ((at, word["start"]), (at + len(letters), word["end"])):
                    self._places.append(place)
                    self._times.append(min(max(time, self._times[-1]), segment["end"]))
        self._places.append(len(text))
        self._times.append(segment["end"])

    def cues(self) -> list[_Cue]:
        return self._cues(0, len(self._text)) if self._text else []

    def _cues(self, first: int, last: int) -> list[_Cue]:
        start, end = self._time(first), self._time(last)
        if end - start <= _LONGEST_SECONDS and (lines := self._lines(first, last)):
            return [_Cue(start, end, [self._label + lines[0], *lines[1:]])]
        breaks = self._breaks(first, last)
        if not breaks:
            return [_Cue(start, min(end, start + _LONGEST_SECONDS), [self._label + self._text[first:last]])]
        before, after = self._best(breaks, first, last)
        return self._cues(first, before) + self._cues(after, last)

    def _lines(self, first: int, last: int) -> list[str] | None:
        if self._fits(first, last, self._room):
            return [self._text[first:last]]
        breaks = [
            (a, b)
            for a, b in self._breaks(first, last)
            if self._fits(first, a, self._room) and self._fits(b, last, _COLUMNS)
        ]
        if not breaks:
            return None
        before, after = self._best(breaks, first, last)
        return [self._text[first:before], self._text[after:last]]

    def _fits(self, first: int, last: int, room: int) -> bool:
        return self._columns[last] - self._columns[first] <= room

    def _breaks(self, first: int, last: int) -> list[tuple[int, int]]:
        """Where one line may end and the next begin: at a space, or between letters of a script with none."""
        text, inside = self._text, range(first + 1, last)
        letters = [at for at in inside if text[at].isalpha() and text[at - 1] != " "]
        breaks = [(at, at + 1) for at in inside if text[at] == " "]
        breaks += [(at, at) for at in letters if _width(text[at]) == _width(text[at - 1]) == 2]
        return breaks if breaks or self._fits(first, last, self._room) else [(at, at) for at in letters]

    def _best(self, breaks: list[tuple[int, int]], first: int, last: int) -> tuple[int, int]:
        """Near the middle, but rather after a sentence or a clause."""

        def cost(place: tuple[int, int]) -> float:
            mark = self._text[place[0] - 1]
            bonus = 0.3 if mark in _STOPS else 0.2 if mark in _COMMAS else 0.0
            return abs((place[0] - first) / (last - first) - 0.5) - bonus

        return min(breaks, key=cost)

    def _time(self, place: int) -> float:
        at = bisect.bisect_right(self._places, place) - 1
        if self._places[at] == place:
            return self._times[at]
        share = (place - self._places[at]) / (self._places[at + 1] - self._places[at])
        return self._times[at] + share * (self._times[at + 1] - self._times[at])


def _width(letter: str) -> int:
    if unicodedata.category(letter) == "Mn":
        return 0
    return 2 if unicodedata.east_asian_width(letter) in ("W", "F") else 1
