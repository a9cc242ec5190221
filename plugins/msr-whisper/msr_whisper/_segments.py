"""From a window's tokens to segments and words, in the recording's seconds."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from msr_vad.transcriber import Window
from msr_whisper._vocabulary import Vocabulary

Segment = dict[str, Any]

# In frames.
_SHORTEST_PROGRESS = 50
#: The speech that must be left for the rest of a window to be read: if the model says so, and if it does not.
_ANNOUNCED_REST = 20
_UNANNOUNCED_REST = 200


class Stretch(NamedTuple):
    """The text tokens from `first` up to `last`, and the frames that the model wrote around them."""

    first: int
    last: int
    start: int
    end: int


def stretches_of(tokens: list[int], frames: int, first_time: int) -> list[Stretch]:
    """One that the model did not close runs to the last of the window's `frames`."""
    marks = [(at, 2 * (token - first_time)) for at, token in enumerate(tokens) if token >= first_time]
    pairs = itertools.pairwise([*marks, (len(tokens), max(frames, marks[-1][1]))])
    return [Stretch(a + 1, b, start, end) for (a, start), (b, end) in pairs if b > a + 1]


def stopped_after(stretches: list[Stretch], count: int, window: Window) -> Stretch | None:
    """The last closed stretch of `count` tokens, if by its time the window's speech goes on after it."""
    last = next((stretch for stretch in reversed(stretches) if stretch.last < count), None)
    if last is None or not _SHORTEST_PROGRESS <= last.end < window.frames:
        return None
    # Whisper opens a further segment to say that the speech goes on.
    if last.last < count - 1:
        return last if window.speech_after(last.end) >= _ANNOUNCED_REST else None
    return last if window.speech is not None and window.speech_after(last.end) >= _UNANNOUNCED_REST else None


class Timing:
    """`ends` gives the frame at which each token ends, if words are wanted."""

    def __init__(
        self, vocabulary: Vocabulary, window: Window, tokens: list[int], ends: list[int] | None, spaced: bool
    ) -> None:
        self._vocabulary, self._window = vocabulary, window
        self._tokens, self._ends, self._spaced = tokens, ends, spaced

    def segments(self, stretches: list[Stretch], limit: float) -> list[Segment]:
        """No time passes `limit`."""
        found: list[Segment] = []
        for stretch in stretches:
            text = self._vocabulary.text(self._tokens[stretch.first : stretch.last])
            span = self._window.without_silence(stretch.start, stretch.end)
            # As in OpenAI's API, with the times around the text.
            tokens = self._tokens[stretch.first - 1 : stretch.last + 1]
            segment = self._window.times(span, limit) | {"text": text, "tokens": tokens}
            if words := list(self._words(stretch, limit)):
                segment |= {"start": words[0]["start"], "end": words[-1]["end"], "words": words}
            if found and text and segment["start"] == segment["end"]:
                # Past the window's end, say. Its words are kept, but nobody could read them in no time.
                found[-1]["text"] += " " * self._spaced + text
                found[-1]["tokens"] += tokens
                found[-1]["end"] = segment["end"]
                found[-1].get("words", []).extend(words)
            elif any(map(str.isalnum, text)):
                found.append(segment)
        return found

    def _words(self, stretch: Stretch, limit: float) -> Iterator[Segment]:
        if self._ends is not None:
            opens = True
            for word, first, last in self._vocabulary.words(
                self._tokens[stretch.first : stretch.last], self._spaced
            ):
                start, end = self._ends[stretch.first + first - 1], self._ends[stretch.first + last - 1]
                closes = not word[-1].isalnum()
                yield self._window.times(self._window.word_in(start, end, opens, closes), limit) | {
                    "word": word
                }
                opens = closes
