"""The greedy decoding of one window."""

import math
import zlib
from collections.abc import Iterator

from msr_whisper._decoder import Choice
from msr_whisper._encoder import thin_padding
from msr_whisper._model import Model
from msr_whisper._rows import Answer, Feed, Rows
from msr_whisper._windows import Window

#: Scripts such as Burmese take several tokens a letter; English takes about four a second.
_TOKENS_PER_SECOND = 50
#: Prose compresses to no less than about half.
_LOOP_COMPRESSION = 2.4
_NO_SPEECH = 0.6
_SURE_OF_LANGUAGE = 0.6
_UNSURE_LOG_PROBABILITY = -1.0


class Reading:
    def __init__(self, model: Model, rows: Rows, row: int, window: Window, language: str | None) -> None:
        self.window = window
        self.language = language
        self.row = row
        thinned = None
        if model.thins and window.may_thin:
            thinned = thin_padding(window.power.shape[1] // 2, model.shape.max_source_positions)
        self.thinned = thinned is not None
        #: What is left of the encoder's work; None once decoding can begin.
        self.encoding: Iterator[int] | None = rows.encode(row, window.power, thinned)
        #: It gave up short of the window's end: in a loop, out of tokens, or unsure of the language.
        self.stuck = False
        self._vocabulary = model.vocabulary
        self._prompt = self._vocabulary.prompt(language or "en")
        self._words: list[int] = []
        self._position = 0
        self._limit = min(model.shape.max_target_positions - 1, 24 + int(window.seconds * _TOKENS_PER_SECOND))
        self._no_speech = 0.0
        self._log_probability = 0.0

    def text(self) -> str:
        """The words; none if the model doubts both that there is speech and what it wrote."""
        unsure = self.stuck or self._log_probability / (len(self._words) + 1) < _UNSURE_LOG_PROBABILITY
        text = self._vocabulary.text(self._words)
        return "" if (self._no_speech > _NO_SPEECH and unsure) or not any(map(str.isalnum, text)) else text

    def feed(self) -> Feed:
        position, last = self._position, len(self._prompt) - 1
        if position > last:
            return Feed(self.row, self._words[-1], position, Choice.WORD)
        choice = Choice.FIRST_WORD if position == last else Choice.LANGUAGE if position == 0 else None
        return Feed(self.row, self._prompt[position], position, choice)

    def take(self, answer: Answer) -> bool:
        """Takes the answer to `feed()`, and says whether the reading is over."""
        self._position += 1
        if self._position == 1:
            self._no_speech = math.exp(answer.log_no_speech)
            if self.language is None:
                self._detect(answer)
        if self._position < len(self._prompt):
            return self.stuck
        self._log_probability += answer.log_probability
        if answer.token == self._vocabulary.end:
            self.stuck = self._loops()
            return True
        self._words.append(answer.token)
        self.stuck = self._position >= self._limit or (len(self._words) % 16 == 0 and self._loops())
        return self.stuck

    def _detect(self, answer: Answer) -> None:
        self.language = self._vocabulary.language_of(answer.token)
        self._prompt = self._vocabulary.prompt(self.language)
        # A wrong language spoils every word, so a close call is left to the whole padding.
        close = math.exp(answer.log_probability) < _SURE_OF_LANGUAGE * (1 - self._no_speech)
        self.stuck = self.thinned and close and self._no_speech <= _NO_SPEECH

    def _loops(self) -> bool:
        recent = self._vocabulary.text(self._words[-96:]).encode()
        return len(recent) > _LOOP_COMPRESSION * len(zlib.compress(recent))
