"""The token engine: each step decodes a token for every generation, and reads some of the new prompts."""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from time import perf_counter
from typing import cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from msr_llm._config import Sampling
from msr_llm._engine.backend import Backend, Feed, Speculating
from msr_llm._engine.draft import MOST_GUESSES, Draft
from msr_llm._engine.generation import Generation, Prompt
from msr_llm._engine.rows import Rows

_Plan = dict[Generation, Feed]


class TokenEngine:
    """From `open_engine`. It has up to `rows` generations at a time, and its calls come one at a time."""

    def __init__(
        self,
        backend: Backend,
        rows: int,
        max_seq: int,
        vocab: int,
        eos: Collection[int],
        draft: Draft | None = None,
        levels: int = 1,
        state: Tensor | None = None,
    ) -> None:
        """`state` is given if the backend has a tap, and is like one token's state in all but its values."""
        self.backend = backend.name
        """`native`, `cuda`, `torch` or `transformers`."""
        self._backend, self._draft, self._levels, self._state = backend, draft, levels, state
        self._max_seq, self._vocab, self._eos = max_seq, vocab, frozenset(eos)
        self._rows = Rows(backend, rows, self._eos)
        self._arrivals = itertools.count()

    def start(
        self,
        prompt: Prompt,
        sampling: Sampling,
        take: Callable[[int], bool],
        allowed: Callable[[], NDArray[np.int32] | None] | None = None,
    ) -> Generation:
        """`take` is given each token as it is drawn, and says whether to go on. An end token, `max_tokens`
        and `max_seq` end the generation too.

        `allowed` is asked before each draw. It gives None, or a bit for each token that may be chosen, lowest
        first, in `ceil(vocab / 32)` words.
        """
        if not 0 < (count := len(prompt.tokens)) < self._max_seq:
            raise ValueError(f"a prompt must have from 1 to {self._max_seq - 1} tokens, not {count}")
        if min(prompt.tokens) < 0 or max(prompt.tokens) >= self._vocab:
            raise ValueError(f"a prompt's tokens must be from 0 to {self._vocab - 1}")
        if prompt.embeds is not None and prompt.embeds.shape[1:-1] not in ((), (self._levels,)):
            raise ValueError(
                f"embeds has the shape {tuple(prompt.embeds.shape)}, but levels is {self._levels}"
            )
        if (run := max(map(len, prompt.together), default=0)) > (most := self._backend.longest_run):
            raise ValueError(f"a medium has {run} tokens that see each other, but this model takes {most}")
        limit = min(count + sampling.max_tokens, self._max_seq)
        states = None if self._state is None else self._state.new_empty(count, len(self._state))
        return Generation(next(self._arrivals), prompt, sampling, take, allowed, limit, states)

    def step(self, generations: Iterable[Generation]) -> None:
        """One pass of the model, for those that have not ended. Any that is left out is paused."""
        plan = self._feeds(self._rows.schedule([it for it in generations if not it.ended]))
        if not plan:
            return
        if self._draft is not None:
            self._add_guesses(plan, self._draft)
        tokens = iter(self._run(list(plan.values())))
        for generation, feed in plan.items():
            self._rows.advance(generation, len(feed.tokens))
            if feed.sample:
                self._take(generation, feed, next(tokens))

    def release(self, generation: Generation) -> None:
        """Every generation needs this, ended or not. What its row holds stays for later prompts."""
        generation.ended = True
        self._rows.release(generation)
        if self._draft is not None:
            self._draft.release(generation)

    def embed(self, tokens: Sequence[int]) -> Tensor:
        """A new tensor of the tokens' input embeddings, into which a caller can write its media."""
        return self._backend.embed(tokens)

    def close(self) -> None:
        self._backend.close()
        if self._draft is not None:
            self._draft.close()

    def _feeds(self, generations: Sequence[Generation]) -> _Plan:
        plan, most, multiple = {}, self._backend.max_feed_tokens, self._backend.reuse_multiple
        for generation in generations:
            try:
                plan[generation] = generation.next_feed(most, multiple)
            except ValueError as error:
                # One request's grammar must not fail its neighbours.
                generation.ended, generation.error = True, error
        return plan

    def _add_guesses(self, plan: _Plan, draft: Draft) -> None:
        """Guesses pay only while a pass is waiting for memory, and so has arithmetic to spare."""
        most = min(cast(Speculating, self._backend).cheap_tokens // len(plan) - 1, MOST_GUESSES)
        if most >= 1 and all(it.decoding for it in plan):
            guesses = draft.guess([it for it in plan if self._rows.spare(it, most)], most)
            for generation, tokens in guesses.items():
                plan[generation].guesses = tokens

    def _run(self, feeds: Sequence[Feed]) -> list[int]:
        start = perf_counter()
        tokens = self._backend.step(feeds)
        if self._draft is not None:
            count = sum(len(feed.tokens) + len(feed.guesses) for feed in feeds)
            self._draft.costs.note_pass(count, perf_counter() - start)
        return tokens

    def _take(self, generation: Generation, feed: Feed, token: int) -> None:
        """Every token is the model's own draw. A right guess only means that the next logits are at hand."""
        keys, right = generation.keys, 0
        try:
            while True:
                keys.append(token)
                if not generation.take(token) or token in self._eos or len(keys) == generation.limit:
                    generation.ended = True
                if right == len(feed.guesses) or token != feed.guesses[right] or generation.ended:
                    break
                right += 1
                self._rows.advance(generation, 1)
                token = cast(Speculating, self._backend).draw_after(feed.row, right, generation.mask())
        except ValueError as error:
            generation.ended, generation.error = True, error
        if feed.guesses and self._draft is not None:
            self._draft.note(generation, right)
            self._rows.settle(generation)
