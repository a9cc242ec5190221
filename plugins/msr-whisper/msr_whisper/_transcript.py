"""One request's way through its windows."""

import logging
from collections.abc import Iterator
from typing import Any

import msr_framework as msr
from msr_whisper._reading import Reading
from msr_whisper._vocabulary import UNSPACED
from msr_whisper._windows import Window, cut_windows

_log = logging.getLogger(__name__)

#: A shorter window is not halved again: its halves would hold pieces of words.
_SHORTEST_RETRY = 3.0


class Transcript:
    def __init__(self, audio: msr.Audio, language: str | None, bands: int) -> None:
        self.seconds = audio.duration
        self.seconds_done = 0.0
        self.language = language
        self.readings: list[Reading] = []
        #: Until there are words, windows go one at a time: the first settle the language, and are waited for.
        self.has_words = False
        self._uncut = cut_windows(audio, bands)
        self._all_cut = False
        #: Cut, and not yet sent; in order.
        self._windows: list[Window] = []
        self._unreliable: list[list[float]] = []

    @property
    def done(self) -> bool:
        return self._all_cut and not self._windows

    def waiting(self) -> Window | None:
        """The first window that is yet to be read."""
        taken = [reading.window for reading in self.readings]
        return next((w for w in self._windows if w.text is None and w not in taken), None)

    def cut_one(self) -> None:
        """Keeps one window ready to be read."""
        if self.waiting() is None and not self._all_cut:
            window = next(self._uncut, None)
            self._all_cut = window is None
            self._windows += [window] if window else []

    def settle(self, reading: Reading) -> None:
        """Takes a reading's words. If it got stuck, its window is read again: in full, and then in halves."""
        self.readings.remove(reading)
        window = reading.window
        if reading.stuck and reading.thinned:
            window.may_thin = False
            return
        if reading.stuck and window.seconds >= _SHORTEST_RETRY:
            at = self._windows.index(window)
            self._windows[at : at + 1] = window.halves()
            return
        if reading.stuck:
            span = [round(window.start, 2), round(min(window.start + window.seconds, self.seconds), 2)]
            self._unreliable.append(span)
            _log.warning("the transcript from %.1f s to %.1f s is unreliable: the model was stuck", *span)
        window.text = reading.text()
        if window.text:
            self.language = reading.language

    def pieces(self) -> Iterator[str]:
        """The text that has become ready, in order."""
        while self._windows and self._windows[0].text is not None:
            window = self._windows.pop(0)
            self.seconds_done = min(window.start + window.seconds, self.seconds)
            if window.text:
                yield (" " if self.has_words and self.language not in UNSPACED else "") + window.text
                self.has_words = True

    def diagnostics(self) -> dict[str, Any]:
        return {
            "language": self.language,
            "audio_seconds": round(self.seconds, 2),
            "unreliable": sorted(self._unreliable),
        }
