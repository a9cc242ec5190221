"""Whether a guess is worth its time, by what passes have taken on this machine."""

import math
from collections import deque

_RECENT = 16
# With a draft, a token takes about this share of a pass, and so a right guess saves that much.
_SAVING = 0.55
# The chance of a guess that is yet to be made.
_USUAL_CHANCE = 0.75


class Costs:
    """A pass takes the longer of two times: that to read the weights, and that of its tokens' arithmetic.

    Each is taken to be the least that was seen, since the machine's other work only ever adds to them.
    """

    def __init__(self) -> None:
        self._token = math.inf
        self._passes: deque[float] = deque(maxlen=_RECENT)
        self._guesses: deque[float] = deque(maxlen=_RECENT)

    def note_pass(self, tokens: int, seconds: float) -> None:
        self._token = min(self._token, seconds / tokens)
        self._passes.append(seconds)

    def note_guess(self, seconds: float) -> None:
        self._guesses.append(seconds)

    def worth_checking(self, chance: float, tokens: int, replies: int) -> bool:
        """A guess that has been made, for a pass that has these tokens of these replies so far."""
        return self._gain(chance, tokens, replies) > 0

    def worth_making(self, chance: float, tokens: int, replies: int) -> bool:
        """A further guess, after those that have this chance of all being right."""
        return self._gain(chance * _USUAL_CHANCE, tokens, replies) > min(self._guesses) / replies

    def _gain(self, chance: float, tokens: int, replies: int) -> float:
        least = min(self._passes)
        extra = max(least, (tokens + 1) * self._token) - max(least, tokens * self._token)
        return chance * _SAVING * least / replies - extra
