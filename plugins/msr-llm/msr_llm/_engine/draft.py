"""A small model that guesses a reply's next tokens, so that the large one can check several in a pass."""

from collections.abc import Collection, Mapping, Sequence
from time import perf_counter
from typing import cast

import attrs
from tokenizers import Tokenizer

import msr_framework as msr
from msr_llm._engine.backend import Feed, Speculating
from msr_llm._engine.draft_costs import Costs
from msr_llm._engine.prefix import common_length
from msr_llm._engine.reply import Reply
from msr_llm._loading.load import Found, find_draft
from msr_llm._loading.vocabulary import read_vocabulary

_FREE_MISSES, _LONGEST_REST = 3, 32
MOST_GUESSES = 5
# No backend has guesses checked for more replies at once.
_MOST_REPLIES = 8


def open_draft(ctx: msr.StageContext, model: Found, tokenizer: Tokenizer) -> "Draft":
    useful = _MOST_REPLIES * model.max_seq
    config = attrs.evolve(ctx.config, cache_tokens=min(useful, ctx.config.cache_tokens or useful))
    small = find_draft(attrs.evolve(ctx, config=config), model)
    _check_vocabulary(small, tokenizer)
    if not (choice := small.choose_backend()).own_kernels:
        raise ValueError("the draft must be of a family and a width that msr-llm's own kernels run")
    return Draft(small, cast(Speculating, choice.open()), model.vocab)


def _check_vocabulary(draft: Found, tokenizer: Tokenizer) -> None:
    ours, theirs = (
        it.get_vocab(with_added_tokens=False) for it in (tokenizer, read_vocabulary(draft.folder).tokenizer)
    )
    # A family's sizes, or two files of one model, may differ in a few control tokens at the end.
    if different := sum(ours.get(text) != n for text, n in theirs.items() if n < len(ours)):
        raise ValueError(f"the draft must have the model's vocabulary, but {different} of its tokens differ")


@attrs.define
class _Luck:
    misses: int = 0
    """Rounds in a row whose first guess was wrong, or too unsure to be checked."""
    rest: int = 0
    """Steps to go without guessing."""


class Draft:
    """It keeps each reply in the same row as the large model does."""

    def __init__(self, model: Found, backend: Speculating, vocab: int) -> None:
        self._backend, self._max_seq, self._vocab = backend, model.max_seq, min(vocab, model.vocab)
        self.costs = Costs()
        self._held: dict[int, list[int]] = {}
        self._luck: dict[Reply, _Luck] = {}

    def guess(self, replies: Mapping[Reply, int], most: int) -> dict[Reply, list[int]]:
        """Up to `most` tokens for each reply, which is given with its row."""
        guesses: dict[Reply, list[int]] = {reply: [] for reply in replies if self._takes_part(reply, most)}
        chances, tokens = dict.fromkeys(guesses, 1.0), len(replies)
        feeds = {reply: self._catch_up(replies[reply], reply.keys, len(guesses)) for reply in guesses}
        count = len(replies)
        while answers := self._ask(feeds, replies.values()):
            feeds = {}
            for reply, (token, chance) in answers.items():
                row, made = replies[reply], guesses[reply]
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

    def note(self, reply: Reply, right: int) -> None:
        """Told how many guesses were right, it rests for longer and longer while none are."""
        luck = self._luck[reply]
        luck.misses = 0 if right else luck.misses + 1
        if luck.misses > _FREE_MISSES:
            luck.rest = min(2 ** (luck.misses - _FREE_MISSES), _LONGEST_REST)

    def release(self, reply: Reply) -> None:
        self._luck.pop(reply, None)

    def close(self) -> None:
        self._backend.close()

    def _takes_part(self, reply: Reply, most: int) -> bool:
        luck = self._luck.setdefault(reply, _Luck())
        luck.rest -= 1
        fits = len(reply.keys) + 1 < reply.limit and len(reply.keys) + most <= self._max_seq
        return luck.rest < 0 and fits and reply.embeds is None

    def _ask(self, feeds: Mapping[Reply, Feed], guessing: Collection[int]) -> dict[Reply, tuple[int, float]]:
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

    def _catch_up(self, row: int, tokens: Sequence[int], sharing: int) -> Feed:
        """A long prompt is read a piece in each step, so that the reply never stalls for it."""
        held = self._held.setdefault(row, [])
        start = min(common_length(held, tokens), len(tokens) - 1)
        del held[start:]
        end = start + self._backend.prompt_tokens_per_step // sharing
        # It may lack the large model's last control tokens. Any other in their place only spoils guesses.
        piece = [token if token < self._vocab else 0 for token in tokens[start:end]]
        self._backend.keep(row, start)
        return Feed(row, start, piece, sample=end >= len(tokens))
