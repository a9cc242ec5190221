"""A small model that guesses a reply's next tokens, so that the large one can check several in a pass."""

from collections.abc import Mapping, Sequence

import attrs
import numpy as np
from tokenizers import Tokenizer

from msr_llm._backend import Feed, Speculating
from msr_llm._load import Found
from msr_llm._prefix import common_length
from msr_llm._reply import Reply

# A further guess is not worth its cost once the draft gives those before it less of a chance than this.
_LEAST_CHANCE = 0.15
_FREE_MISSES, _LONGEST_REST = 3, 32


def check_vocabulary(draft: Found, tokenizer: Tokenizer) -> None:
    file = draft.folder / "tokenizer.json"
    if not file.is_file():
        raise ValueError(f"the draft has no tokenizer.json in {draft.folder}")
    ours, theirs = (
        it.get_vocab(with_added_tokens=False) for it in (tokenizer, Tokenizer.from_file(str(file)))
    )
    # A family's sizes, or two files of one model, may differ in a few control tokens at the end.
    if different := sum(ours.get(text) != n for text, n in theirs.items() if n < len(ours)):
        raise ValueError(f"the draft must have the model's vocabulary, but {different} of its tokens differ")


@attrs.define
class _Luck:
    misses: int = 0
    """Rounds in a row whose first guess was wrong."""
    rest: int = 0
    """Steps to go without guessing."""


class Draft:
    """It keeps each reply in the same row as the large model does."""

    def __init__(self, model: Found, backend: Speculating, vocab: int) -> None:
        self._backend, self._max_seq, self._vocab = backend, model.max_seq, min(vocab, model.vocab)
        self._held: dict[int, list[int]] = {}
        self._luck: dict[Reply, _Luck] = {}

    def guess(self, replies: Mapping[Reply, int], most: int) -> dict[Reply, list[int]]:
        """Up to `most` tokens for each reply, which is given with its row."""
        guesses: dict[Reply, list[int]] = {reply: [] for reply in replies if self._takes_part(reply, most)}
        chances = dict.fromkeys(guesses, 1.0)
        feeds = {reply: self._catch_up(replies[reply], reply.keys, len(guesses)) for reply in guesses}
        while feeds:
            answers = iter(self._backend.forward(list(feeds.values())))
            fed, feeds = feeds, {}
            for reply, feed in fed.items():
                self._held[feed.row] += feed.tokens
                if not feed.sample:
                    continue
                logits = next(answers).numpy()[: self._vocab]
                guesses[reply].append(token := int(logits.argmax()))
                chances[reply] /= float(np.exp(logits - logits[token]).sum())
                room = min(most, reply.limit - len(reply.keys) - 1)
                if len(guesses[reply]) < room and chances[reply] >= _LEAST_CHANCE:
                    feeds[reply] = Feed(feed.row, len(self._held[feed.row]), [token])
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
