"""Choosing a token under the rules for timestamps, or by chance. The plain greedy choice is the decoder's."""

import statistics

import numpy as np

from msr_whisper._options import Options
from msr_whisper._rows import Scores
from msr_whisper._vocabulary import Vocabulary


class Chooser:
    def __init__(self, vocabulary: Vocabulary, options: Options) -> None:
        self._vocabulary, self._options = vocabulary, options
        self._random = np.random.default_rng()
        self._log_probabilities: list[float] = []

    @property
    def mean_log_probability(self) -> float:
        """Of its choices, each among the tokens that were allowed."""
        return statistics.fmean(self._log_probabilities)

    def choose(self, scores: Scores, written: list[int]) -> int:
        vocabulary, allowed = self._vocabulary, scores.copy()
        allowed[vocabulary.end + 1 : vocabulary.first_time] = -np.inf
        allowed[vocabulary.never] = -np.inf
        if not written:
            allowed[vocabulary.never_first] = -np.inf
        if self._options.timestamps:
            self._keep_times_in_order(allowed, written)
        else:
            allowed[vocabulary.first_time :] = -np.inf
        # The best score after Gumbel noise is a draw from the softmax.
        temperature = self._options.temperature
        drawn = allowed + temperature * self._random.gumbel(size=len(allowed)) if temperature else allowed
        token, best = int(drawn.argmax()), allowed.max()
        self._log_probabilities.append(float(allowed[token] - best - np.log(np.exp(allowed - best).sum())))
        return token

    def _keep_times_in_order(self, scores: Scores, written: list[int]) -> None:
        """A segment is a time, some text, and a later time. The next begins no earlier than that."""
        vocabulary, first = self._vocabulary, self._vocabulary.first_time
        if not written:
            scores[:first] = scores[first + vocabulary.latest_first_time + 1 :] = -np.inf
            return
        latest = max(written)
        if written[-1] < first:
            scores[first : latest + 1] = -np.inf
        elif len(written) == 1 or written[-2] >= first:
            scores[first:] = -np.inf
        else:
            scores[: vocabulary.end] = scores[first:latest] = -np.inf
        # Neighbouring times share their probability, so they compete with the words as one.
        if np.exp(scores[first:]).sum() > np.exp(scores[:first].max()):
            scores[:first] = -np.inf
