"""Which of a request's windows are being read, and what becomes of each reading."""

from typing import Any
from weakref import WeakSet

import msr_framework as msr
from msr_vad import transcriber
from msr_vad.transcriber import Window
from msr_whisper._options import Options
from msr_whisper._reading import Reading

#: A shorter window is not halved again: its halves would hold pieces of words.
_SHORTEST_RETRY = 3.0


class Transcript(transcriber.Transcript):
    """Until there are words, windows go one at a time: the first settle the language, and are waited for.

    A later window has to make a strong case for another language.
    """

    def __init__(self, audio: msr.Audio, options: Options, bands: int, vad: bool) -> None:
        super().__init__(audio, options.language, vad=vad, bands=bands, timed=bool(options.timestamps))
        self.options = options
        self.readings: list[Reading] = []
        #: Those to be read again with all their padding.
        self.in_full: WeakSet[Window] = WeakSet()

    def waiting(self) -> Window | None:
        """The first window that is yet to be read."""
        taken = [reading.window for reading in self.readings]
        return next((window for window in self.unread() if window not in taken), None)

    def cut_one(self) -> None:
        """Keeps one window ready to be read."""
        if self.waiting() is None:
            self.cut()

    def settle(self, reading: Reading) -> None:
        """Takes a reading's words. If it got stuck, its window is read again: in full, and then in halves."""
        self.readings.remove(reading)
        window = reading.window
        if window.not_speech and not reading.is_grounded():
            window.text = ""
        elif reading.change is not None:
            self.replace(window, window.split(reading.change))
        elif reading.stuck and reading.thinned:
            self.in_full.add(window)
        elif reading.stuck and window.seconds >= _SHORTEST_RETRY:
            self.replace(window, window.halves())
        elif reading.stuck and window.not_speech:
            window.text = ""
        else:
            self._accept(reading)

    def _accept(self, reading: Reading) -> None:
        window, text = reading.window, reading.text()
        if reading.stuck:
            self.doubt(window, "the model was stuck")
        if text and self.options.timestamps:
            segments, rest = reading.segments(self.seconds)
            if rest is not None:
                self.replace(window, parts := window.split(rest))
                window = parts[0]
            window.segments = segments
            text = (" " * reading.spaced).join(segment["text"] for segment in segments)
        window.text, window.language, window.spaced = text, reading.language, reading.spaced
        window.end_probability = reading.end_probability
        if text and self.language is None:
            self.language = reading.language

    def diagnostics(self) -> dict[str, Any]:
        return super().diagnostics() | self.options.left_out
