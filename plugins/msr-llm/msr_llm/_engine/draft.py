"""A small model that guesses a reply's next tokens, so that the large one can check several in a pass."""

import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from time import perf_counter

import attrs

from msr_llm._engine.backend import Feed, Speculating
from msr_llm._engine.generation import Generation
from msr_llm._engine.rows import common_length

MOST_GUESSES = 5
_FREE_MISSES, _LONGEST_REST = 3, 32
_RECENT = 16
# With a draft, a token takes about this share of a pass, and so a right guess saves that much.
_SAVING = 0.55
# The chance of a guess that is yet to be made.
_USUAL_CHANCE = 0.75


@attrs.define
class _Luck:
    misses: int = 0
    """Rounds in a row whose first guess was wrong, or too unsure to be checked."""
    rest: int = 0
    """Steps to go without guessing."""


class Draft:
    """It keeps each reply in the same row as the large model does."""

    def __init__(self, backend: Speculating, max_seq: int, vocab: int) -> None:
        """`vocab` counts the tokens that both models have."""
        self._backend, self._max_seq, self._vocab = backend, max_seq, vocab
        self.costs = Costs()
        self._held: dict[int, list[int]] = {}
        self._luck: dict[Generation, _Luck] = {}

    def guess(self, replies: Sequence[Generation], most: int) -> dict[Generation, list[int]]:
        """Up to `most` tokens for each reply."""
        guesses: dict[Generation, list[int]] = {
            reply: [] for reply in replies if self._takes_part(reply, most)
        }
        chances, tokens = dict.fromkeys(guesses, 1.0), len(replies)
        feeds = {reply: self._catch_up(reply, len(guesses)) for reply in guesses}
        count, rows = len(replies), [reply.row for reply in replies]
        while answers := self._ask(feeds, rows):
            feeds = {}
            for reply, (token, chance) in answers.items():
                row, made = reply.row, guesses[reply]
                chances[reply] *= chance
                if token < self._vocab and self.costs.worth_checking(chances[reply], tokens, count):
                    made.append(token)
                    tokens += 1
                    room = min(most, reply.limit - len(reply.keys) - 1)
                    if len(made) < room and self.costs.worth_making(chances[reply], tokens, count):
                        feeds[reply] = Feed(row, len(self._held[row]), [token])
                elif not made:
                    self.note(reply, 0)
        return guesses

    def note(self, reply: Generation, right: int) -> None:
        """Told how many guesses were right, it rests for longer and longer while none are."""
        luck = self._luck[reply]
        luck.misses = 0 if right else luck.misses + 1
        if luck.misses > _FREE_MISSES:
            luck.rest = min(2 ** (luck.misses - _FREE_MISSES), _LONGEST_REST)

    def release(self, reply: Generation) -> None:
        self._luck.pop(reply, None)

    def close(self) -> None:
        self._backend.close()

    def _takes_part(self, reply: Generation, most: int) -> bool:
        luck = self._luck.setdefault(reply, _Luck())
        luck.rest -= 1
        fits = len(reply.keys) + 1 < reply.limit and len(reply.keys) + most <= self._max_seq
        return luck.rest < 0 and fits and reply.prompt.embeds is None

    def _ask(
        self, feeds: Mapping[Generation, Feed], guessing: Collection[int]
    ) -> dict[Generation, tuple[int, float]]:
        if not (fed := {reply: feed for reply, feed in feeds.items() if self._make_room(feed, guessing)}):
            return {}
        start = perf_counter()
        answers = self._backend.likeliest(list(fed.values()))
        self.costs.note_guess(perf_counter() - start)
        for feed in fed.values():
            self._held[feed.row] += feed.tokens
        return dict(zip((reply for reply, feed in fed.items() if feed.sample), answers, strict=True))

    def _make_room(self, feed: Feed, guessing: Collection[int]) -> bool:
        while not self._backend.reserve(feed.row, feed.start, feed.start + len(feed.tokens)):
            if (idle := next((row for row in self._held if row not in guessing), None)) is None:
                return False
            del self._held[idle]
            self._backend.keep(idle, 0)
        return True

    def _catch_up(self, reply: Generation, sharing: int) -> Feed:
        """A long prompt is read a piece in each step, so that the reply never stalls for it."""
        row, tokens, backend = reply.row, reply.keys, self._backend
        held = self._held.setdefault(row, [])
        start = backend.reusable(row, min(common_length(held, tokens), len(tokens) - 1))
        del held[start:]
        end = start + min(backend.prompt_tokens_per_step // sharing, backend.max_feed_tokens)
        marks = [reply.prompt_end - 1]
        if backend.keeps_states:
            # Its state cannot be taken back past wrong guesses, so the next round goes on from before them.
            marks += [*reply.prompt.marks, len(tokens)]
            end = min([end, *(mark for mark in reply.prompt.marks if mark > start)])
        # It may lack the large model's last control tokens. Any other in their place only spoils guesses.
        piece = [token if token < self._vocab else 0 for token in tokens[start:end]]
        backend.keep(row, start)
        backend.mark(row, marks)
        return Feed(row, start, piece, sample=end >= len(tokens))


class Costs:
    """Whether a guess is worth its time, by what passes have taken on this machine.

    A pass takes the longer of two times: that to read the weights, and that of its tokens' arithmetic.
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
