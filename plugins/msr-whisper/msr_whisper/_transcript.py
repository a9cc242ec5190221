"""One request's way through its windows."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msr_framework as msr
from msr_whisper._options import Options
from msr_whisper._reading import Reading
from msr_whisper._windows import Window, cut_windows

_log = logging.getLogger(__name__)

#: A shorter window is not halved again: its halves would hold pieces of words.
_SHORTEST_RETRY = 3.0


class Transcript:
    def __init__(self, audio: msr.Audio, options: Options, bands: int, vad: bool) -> None:
        self.options = options
        self.seconds = audio.duration
        self.seconds_done = 0.0
        #: That of the first words. A later window has to make a strong case for another.
        self.language = options.language
        self.readings: list[Reading] = []
        #: Until there are words, windows go one at a time: the first settle the language, and are waited for.
        self.has_words = False
        self._uncut = cut_windows(audio, bands, vad=vad, timed=bool(options.timestamps))
        self._all_cut = False
        #: Cut, and not yet sent; in order.
        self._windows: list[Window] = []
        self._was_spaced = False
        self._seconds_in: defaultdict[str | None, float] = defaultdict(float)
        self._unreliable: list[list[float]] = []
        self._not_speech: list[list[float]] = []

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
        if window.not_speech and not reading.is_grounded():
            window.text = ""
        elif reading.change is not None:
            self._replace(window, window.split(reading.change))
        elif reading.stuck and reading.thinned:
            window.may_thin = False
        elif reading.stuck and window.seconds >= _SHORTEST_RETRY:
            self._replace(window, window.halves())
        elif reading.stuck and window.not_speech:
            window.text = ""
        else:
            self._accept(reading)

    def _accept(self, reading: Reading) -> None:
        window, text = reading.window, reading.text()
        if reading.stuck:
            self._unreliable.append(span := self._span(window))
            _log.warning("the transcript from %.1f s to %.1f s is unreliable: the model was stuck", *span)
        if text and self.options.timestamps:
            segments, rest = reading.segments(self.seconds)
            if rest is not None:
                self._replace(window, parts := window.split(rest))
                window = parts[0]
            window.segments = segments
            text = (" " * reading.spaced).join(segment["text"] for segment in segments)
        window.text, window.language, window.spaced = text, reading.language, reading.spaced
        if text and self.language is None:
            self.language = reading.language

    def _replace(self, window: Window, parts: list[Window]) -> None:
        at = self._windows.index(window)
        self._windows[at : at + 1] = parts

    def _span(self, window: Window) -> list[float]:
        return [round(window.start, 2), round(min(window.start + window.seconds, self.seconds), 2)]

    def chunks(self) -> Iterator[tuple[str, Any]]:
        """What has become ready, in order, each with its port."""
        while self._windows and self._windows[0].text is not None:
            window = self._windows.pop(0)
            self.seconds_done = min(window.start + window.seconds, self.seconds)
            if window.not_speech and not window.text:
                start, end = self._span(window)
                goes_on = self._not_speech and start - self._not_speech[-1][1] < 0.02
                self._not_speech.append([self._not_speech.pop()[0] if goes_on else start, end])
            if window.text:
                yield "text", " " * (self.has_words and (window.spaced or self._was_spaced)) + window.text
                self.has_words, self._was_spaced = True, window.spaced
                self._seconds_in[window.language] += window.seconds
            if window.segments:
                yield "segments", window.segments

    def diagnostics(self) -> dict[str, Any]:
        languages = sorted(self._seconds_in, key=lambda language: -self._seconds_in[language])
        return {
            "language": languages[0] if languages else self.language,
            **({"languages": languages} if len(languages) > 1 else {}),
            "audio_seconds": round(self.seconds, 2),
            "unreliable": sorted(self._unreliable),
            **self.options.left_out,
            **({"not_speech": self._not_speech} if self._not_speech else {}),
        }
