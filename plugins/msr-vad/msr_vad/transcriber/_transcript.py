"""One request's way through its windows, which are read in any order and sent in theirs."""

import logging
import zlib
from collections import defaultdict
from typing import Any

import msr_framework as msr
from msr_vad.transcriber._windows import Window, cut_windows

_log = logging.getLogger(__name__)


class Transcript:
    """A window is settled by giving it its `text`, and its `segments` if they are wanted."""

    def __init__(
        self, audio: msr.Audio, language: str | None, *, vad: bool, bands: int = 80, timed: bool = False
    ) -> None:
        """`bands` is for each window's `power`. With `timed` and `vad`, each knows where its `speech` is."""
        self.seconds = audio.duration
        self.language = language
        #: Whether any have been sent.
        self.has_words = False
        self.seconds_done = 0.0
        self._uncut = cut_windows(audio, bands, vad=vad, timed=timed)
        self._all_cut = False
        #: Cut, and not yet sent; in order.
        self._windows: list[Window] = []
        self._was_spaced = False
        self._end_probability: float | None = None
        self._seconds_in: defaultdict[str | None, float] = defaultdict(float)
        self._unreliable: list[list[float]] = []
        self._not_speech: list[list[float]] = []

    def cut(self) -> None:
        """One more window, unless the recording has ended. Raises ValueError for NaN or infinity."""
        window = next(self._uncut, None)
        self._all_cut = window is None
        self._windows += [window] if window else []

    def unread(self) -> list[Window]:
        """Those that are cut and not settled, in order."""
        return [window for window in self._windows if window.text is None]

    def replace(self, window: Window, parts: list[Window]) -> None:
        at = self._windows.index(window)
        self._windows[at : at + 1] = parts

    def doubt(self, window: Window, reason: str) -> None:
        self._unreliable.append(span := self._span(window))
        _log.warning("the transcript from %.1f s to %.1f s is unreliable: %s", *span, reason)

    def _span(self, window: Window) -> list[float]:
        return [round(window.start, 2), round(min(window.start + window.seconds, self.seconds), 2)]

    def send(self, seat: msr.Seat) -> msr.Step:
        """Emits what has become ready on the ports `text` and `segments`, and gives the step's result."""
        while self._windows and self._windows[0].text is not None:
            window = self._windows.pop(0)
            self.seconds_done = min(window.start + window.seconds, self.seconds)
            if window.not_speech and not window.text:
                start, end = self._span(window)
                goes_on = self._not_speech and start - self._not_speech[-1][1] < 0.02
                self._not_speech.append([self._not_speech.pop()[0] if goes_on else start, end])
            if window.text:
                apart = self.has_words and (window.spaced or self._was_spaced)
                seat.emit("text", " " * apart + window.text)
                self.has_words, self._was_spaced = True, window.spaced
                self._end_probability = window.end_probability
                self._seconds_in[window.language] += window.seconds
            if window.segments:
                seat.emit("segments", window.segments)
        seat.progress(self.seconds_done, self.seconds)
        return msr.Step.DONE if self._all_cut and not self._windows else msr.Step.MORE

    def diagnostics(self) -> dict[str, Any]:
        languages = sorted(self._seconds_in, key=lambda language: -self._seconds_in[language])
        return {
            "language": languages[0] if languages else self.language,
            **({"languages": languages} if len(languages) > 1 else {}),
            "audio_seconds": round(self.seconds, 2),
            "unreliable": sorted(self._unreliable),
            **({"not_speech": self._not_speech} if self._not_speech else {}),
            **({} if self._end_probability is None else {"end_probability": round(self._end_probability, 3)}),
        }


def compression_ratio(text: str) -> float:
    """As in OpenAI's API. It is high for a text that repeats itself."""
    return len(data := text.encode()) / len(zlib.compress(data))
