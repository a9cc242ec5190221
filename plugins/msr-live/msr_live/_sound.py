"""A reply's sound: how far it has been played, and which words lie in its first seconds."""

import re
import time

import attrs

import msr_framework as msr

# Only for a reply whose sound is unfinished, from a voice that gives no text with its chunks.
_CHARACTERS_PER_SECOND = 15
# Players count in whole milliseconds or blocks, and a voice ends on silence.
_SLACK_SECONDS = 0.05
# Speech answers a question that ended this shortly before it began, or that is just about to end.
_ANSWER_SECONDS = (2.0, 1.0)
_QUESTION_MARK = re.compile("[?\uff1f\u061f]")
# Scripts without spaces may be cut anywhere.
_LAST_WORD = re.compile(r"[^\s\u0e00-\u0eff\u3000-\u9fff\uff00-\uffef]*\Z")


@attrs.define
class _Piece:
    text: str
    #: Seconds into the reply's sound, without the pauses around the words.
    start: float
    end: float


@attrs.define
class Sound:
    """What is kept of a spoken reply."""

    #: All that was written, heard or not.
    text: str = ""
    seconds: float = 0.0
    pieces: list[_Piece] = attrs.field(factory=list)
    #: Whether the sound covers all of the text.
    whole: bool = attrs.field(default=False, init=False)
    #: As the application last said.
    played: float = attrs.field(default=0.0, init=False)
    #: Whether it was cut short, so that no more of it will be played.
    stopped: bool = attrs.field(default=False, init=False)
    #: The last place that it is known to have been at, and when: by the microphone, and by the clock.
    _known: tuple[float, float, float] = attrs.field(default=(0.0, 0.0, 0.0), init=False)

    def add(self, audio: msr.Audio, now: float) -> None:
        """A chunk with no text goes on with the piece before it. `now` is the microphone's time."""
        if self.position(now) >= self.seconds:
            self._known = self.seconds, now, time.monotonic()
        sounding = (audio.samples.detach().numpy() != 0).reshape(-1, audio.samples.shape[-1] or 1).any(0)
        start, self.seconds = self.seconds, self.seconds + audio.duration
        end = self.seconds - sounding[::-1].argmax() / audio.sample_rate
        if audio.text:
            self.pieces.append(_Piece(audio.text, start + sounding.argmax() / audio.sample_rate, end))
        elif self.pieces and sounding.any():
            self.pieces[-1].end = end

    def finish(self) -> None:
        self.whole = True

    def stop(self) -> None:
        self.stopped = True

    def note_played(self, seconds: float, now: float) -> None:
        self.played, self._known = seconds, (seconds, now, time.monotonic())

    def position(self, now: float) -> float:
        """Where a player should be. A microphone may stop, or run ahead of the clock, so both count."""
        place, then, by_clock = self._known
        return min(self.seconds, place + max(now - then, time.monotonic() - by_clock))

    def asks_at(self, seconds: float) -> bool:
        before, after = _ANSWER_SECONDS
        return bool(_QUESTION_MARK.search(self.heard(seconds + after), len(self.heard(seconds - before))))

    def reaches_the_end(self, seconds: float) -> bool:
        return self.whole and seconds >= self.seconds - _SLACK_SECONDS

    def heard(self, seconds: float) -> str:
        if self.reaches_the_end(seconds):
            return self.text
        if seconds <= 0:
            return ""
        if not self.pieces:
            length = self.seconds if self.whole else len(self.text) / _CHARACTERS_PER_SECOND
            return _first_words(self.text, seconds / length) if length else ""
        words = ""
        for piece in self.pieces:
            if seconds <= piece.start:
                break
            if seconds < piece.end - _SLACK_SECONDS:
                words += _first_words(piece.text, (seconds - piece.start) / (piece.end - piece.start))
                break
            words += piece.text
        return words.rstrip()


def _first_words(text: str, share: float) -> str:
    cut = int(len(text) * share)
    if text[cut : cut + 1].strip():
        # Searched from near the end, since a word is short and the text may be long.
        cut = next(_LAST_WORD.finditer(text, max(cut - 200, 0), cut)).start()
    return text[:cut].rstrip()
