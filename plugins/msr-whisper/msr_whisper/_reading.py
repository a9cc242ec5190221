"""The decoding of one window."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from msr_vad.transcriber import FRAMES_PER_SECOND, Span, Window, compression_ratio
from msr_whisper._alignment import align, focus
from msr_whisper._choosing import Chooser
from msr_whisper._decoder import Choice
from msr_whisper._encoder import thin_padding
from msr_whisper._inspection import attention_to_sound, language_scores, token_scores
from msr_whisper._language import find_change, language_of
from msr_whisper._model import Model
from msr_whisper._options import Options
from msr_whisper._rows import Answer, Feed, Rows, Scores
from msr_whisper._segments import Segment, Timing, stopped_after, stretches_of
from msr_whisper._vocabulary import UNSPACED

#: Scripts such as Burmese take several tokens a letter; English takes about four a second.
_TOKENS_PER_SECOND = 50
#: A long prompt is read in several steps, so that other requests do not wait for all of it.
_TOKENS_PER_STEP = 32
#: Prose compresses to no less than about half.
_LOOP_COMPRESSION = 2.4
_DRIFT_FRAMES = 150
_NO_SPEECH = 0.6
_SURE_OF_LANGUAGE = 0.6
_UNSURE_LOG_PROBABILITY = -1.0
#: Words in what the detector took for music need this log probability each, and this much from the sound.
_SUNG_LOG_PROBABILITY = -1.2
_EVIDENCE = 12.0


class Reading:
    """The first step asks if there is speech, and in which language. Then come the opening and the words."""

    def __init__(
        self,
        model: Model,
        rows: Rows,
        row: int,
        window: Window,
        options: Options,
        language: str | None,
        in_full: bool,
    ) -> None:
        """`language` is the recording's so far. `in_full` keeps all of the window's padding."""
        self.window = window
        self.language = language
        self.row = row
        thinned = None
        if model.thins and not in_full:
            thinned = thin_padding(window.frames // 2, model.shape.max_source_positions)
        self.thinned = thinned is not None
        #: What is left of the encoder's work; None once decoding can begin.
        self.encoding: Iterator[int] | None = rows.encode(row, window.power, thinned)
        #: It gave up short of the window's end: in a loop, out of tokens, or unsure of the language.
        self.stuck = False
        #: The frame at which another language begins. If there is one, nothing has been read.
        self.change: int | None = None
        self._model, self._rows, self._options = model, rows, options
        self._vocabulary = model.vocabulary
        plain = not (options.timestamps or options.temperature)
        self._chooser = None if plain else Chooser(model.vocabulary, options)
        self._opening: list[int] = []
        self._written: list[int] = []
        self._position = 0
        self._limit = 20 + int(window.seconds * _TOKENS_PER_SECOND)
        self._no_speech = 0.0
        self._log_probability = 0.0
        # From the last token of text on.
        self._end_log_probability = 0.0

    @property
    def spaced(self) -> bool:
        """Whether its text has spaces between the words."""
        return self._options.task == "translate" or self.language not in UNSPACED

    @property
    def end_probability(self) -> float:
        return math.exp(self._end_log_probability)

    def text(self) -> str:
        """The words; none if the model doubts both that there is speech and what it wrote."""
        words = self._words()
        unsure = self.stuck or self._log_probability / (len(words) + 1) < _UNSURE_LOG_PROBABILITY
        text = self._vocabulary.text(words)
        return "" if (self._no_speech > _NO_SPEECH and unsure) or not any(map(str.isalnum, text)) else text

    def is_grounded(self) -> bool:
        """Whether its words come from the sound. Those that Whisper makes up for music fit any part of it."""
        words, frames = self._words(), self.window.frames
        if not words or self._log_probability / (len(words) + 1) < _SUNG_LOG_PROBABILITY:
            return False
        # With no prompt and no times, which would lend the words or take from them a likelihood of their own.
        opening = self._vocabulary.opening(self.language or "", self._options.task, [], timed=False)
        heard, tokens = self._rows.heard(self.row), opening + words

        def likelihood(span: Span) -> float:
            return float(token_scores(self._model, heard, frames, span, tokens)[-len(words) :].sum())

        whole = likelihood((0, frames))
        ends = (0, frames // 4), (3 * frames // 4, frames)
        return any(whole - likelihood(span) >= _EVIDENCE for span in ends)

    def segments(self, duration: float) -> tuple[list[Segment], int | None]:
        """And the frame from which the window is yet to be read, if any. `duration` is the recording's."""
        window, ends, rest = self.window, None, None
        stretches = stretches_of(self._written, window.frames, self._vocabulary.first_time)
        last = stopped_after(stretches, len(self._written), window)
        if last or self._options.timestamps == "word":
            tokens, heard = self._opening + self._written, self._rows.heard(self.row)
            attention = attention_to_sound(self._model, heard, window.frames, tokens)[:, len(self._opening) :]
            ends = [2 * position for position in align(attention)]
            if last and 2 * focus(attention[:, last.last - 2 : last.last]) < last.end + _DRIFT_FRAMES:
                stretches, rest = stretches[: stretches.index(last) + 1], last.end
            elif last:
                # The model did go on, but wrote times that lag. Reading the rest would give its words twice.
                stretches = [s._replace(start=ends[s.first - 1], end=ends[s.last - 1]) for s in stretches]
        limit = min(duration, window.start + (rest or window.frames) / FRAMES_PER_SECOND)
        word_ends = ends if self._options.timestamps == "word" else None
        timing = Timing(self._vocabulary, window, self._written, word_ends, self.spaced)
        measures = self._measures()
        return [segment | measures for segment in timing.segments(stretches, limit)], rest

    def _measures(self) -> Segment:
        """Those of the window, by the names of OpenAI's API."""
        assert self._chooser is not None
        return {
            "temperature": self._options.temperature,
            "avg_logprob": self._chooser.mean_log_probability,
            "compression_ratio": compression_ratio(self._vocabulary.text(self._words())),
            "no_speech_prob": self._no_speech,
        }

    def feed(self) -> Feed:
        position = self._position
        if not self._opening:
            return Feed(self.row, [self._vocabulary.start], 0, Choice.ALL)
        if self._written:
            return Feed(self.row, self._written[-1:], position, Choice.ALL if self._chooser else Choice.WORD)
        tokens = self._opening[position : position + _TOKENS_PER_STEP]
        if position + len(tokens) < len(self._opening):
            return Feed(self.row, tokens, position, None)
        return Feed(self.row, tokens, position, Choice.ALL if self._chooser else Choice.FIRST_WORD)

    def take(self, answer: Answer) -> bool:
        """Takes the answer to `feed()`, and says whether the reading is over."""
        if not self._opening:
            self._begin(answer.scores)
            return self.stuck or self.change is not None
        self._position += len(self.feed().tokens)
        if self._position < len(self._opening):
            return False
        token, log_probability = answer.token, answer.log_probability
        if self._chooser:
            token = self._chooser.choose(answer.scores, self._written)
            log_probability = float(answer.scores[token]) if token <= self._vocabulary.end else 0.0
        self._log_probability += log_probability
        if token < self._vocabulary.end:
            self._end_log_probability = 0.0
        self._end_log_probability += log_probability
        if token == self._vocabulary.end:
            self.stuck = self._loops()
            return True
        self._written.append(token)
        full = (
            len(self._written) > self._limit or self._position >= self._model.shape.max_target_positions - 1
        )
        self.stuck = full or (len(self._written) % 16 == 0 and self._loops())
        return self.stuck

    def _begin(self, scores: Scores) -> None:
        options = self._options
        self._no_speech = math.exp(scores[self._vocabulary.no_speech])
        self.language = options.language or self._detect(scores)
        self._opening = self._vocabulary.opening(
            self.language, options.task, options.prompt, bool(options.timestamps)
        )
        # The token just read is the opening's first, unless a prompt comes before it.
        self._position = 0 if options.prompt else 1

    def _detect(self, scores: Scores) -> str:
        codes, known = self._options.languages, list(self._vocabulary.languages)
        tokens = [self._vocabulary.languages[code] for code in codes]
        probabilities = np.exp(scores[tokens] - np.logaddexp.reduce(scores[tokens]))
        best = language_of(self.window, probabilities, codes.index(self.language) if self.language else None)
        if self.window.not_speech:
            return codes[best]

        def scores_of(spans: Sequence[Span]) -> Scores:
            of_all = language_scores(self._model, self._rows.heard(self.row), self.window.frames, spans)
            possible: Scores = of_all[:, [known.index(code) for code in codes]] + np.float32(1e-30)
            possible /= possible.sum(1, keepdims=True)
            return possible

        self.change = find_change(self.window, scores_of)
        # A wrong language spoils every word, so a close call is left to the whole padding.
        close = codes[best] != self.language and probabilities[best] < _SURE_OF_LANGUAGE
        self.stuck = self.thinned and close and self._no_speech <= _NO_SPEECH and self.change is None
        return codes[best]

    def _words(self) -> list[int]:
        return [token for token in self._written if token < self._vocabulary.end]

    def _loops(self) -> bool:
        return compression_ratio(self._vocabulary.text(self._words()[-96:])) > _LOOP_COMPRESSION
