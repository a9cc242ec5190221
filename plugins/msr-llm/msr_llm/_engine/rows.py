"""Who takes part in a step: each generation needs a row of the cache, and room in it.

A row outlasts its generation, so that a later prompt starts where an earlier text agrees with it.
"""

import itertools
import operator
from collections.abc import Collection, Iterable, Sequence

from torch import Tensor

from msr_llm._engine.backend import Backend, Paged
from msr_llm._engine.generation import Generation, Prompt

# Reading this many tokens again costs about as much as the pass that a further cut in a prompt would add.
_CLOSE = 16


class Rows:
    """When a paged cache is full, what ended requests left goes first, and then the newest generations.

    Such a one keeps its row, and so its sampler, and reads its text again when there is room. The oldest
    never makes way for a newer one, none is let in while another waits for room, and one alone always fits.
    So all of them end.
    """

    def __init__(self, backend: Backend, count: int, eos: frozenset[int]) -> None:
        self._backend, self._eos = backend, eos
        self._paged = backend if isinstance(backend, Paged) else None
        self._prefixes = PrefixCache(backend, count)
        self._seated: set[Generation] = set()

    def schedule(self, generations: Iterable[Generation]) -> list[Generation]:
        """Those that have room for their next feeds: all that decode, and some that read a prompt."""
        running = sorted(generations, key=operator.attrgetter("arrival"))
        # One that its caller has paused may be the one that holds the room.
        return self._choose(running, ()) or self._choose(running, self._seated.difference(running))

    def spare(self, generation: Generation, count: int) -> bool:
        """Makes room for some more tokens, if that costs no other generation anything."""
        return self._reserve(generation, min(len(generation.keys) + count, generation.limit), ())

    def advance(self, generation: Generation, count: int) -> None:
        """Notes that the generation's row holds `count` more of its positions."""
        start = generation.position
        generation.position += count
        if start < generation.prompt_end or self._backend.reuse_multiple == 1:
            self._prefixes.extend(generation.row, generation.keys[start : start + count])

    def settle(self, generation: Generation) -> None:
        """After a pass with guesses: gives back the states after the wrong ones."""
        if self._paged is not None and self._paged.keeps_states:
            self._paged.keep(generation.row, generation.position)

    def release(self, generation: Generation) -> None:
        if generation in self._seated:
            self._seated.remove(generation)
            self._prefixes.release(generation.row)

    def _choose(self, running: Sequence[Generation], paused: Collection[Generation]) -> list[Generation]:
        chosen, readers, is_full = [], [], False
        for it in running:
            if not it.decoding:
                readers.append(it)
            elif self._grow(it, paused):
                chosen.append(it)
            else:
                is_full = True
        # The oldest prompt goes first so that none starves, then the shortest, which are soonest answered.
        tokens_left = self._backend.prompt_tokens_per_step
        for it in readers[:1] + sorted(readers[1:], key=operator.attrgetter("unread")):
            if tokens_left <= 0:
                break
            if self._grow(it, paused) if it.has_room else not is_full and self._admit(it, paused):
                chosen.append(it)
                tokens_left -= (
                    it.feed_end(self._backend.max_feed_tokens, self._backend.reuse_multiple) - it.position
                )
            else:
                is_full = True
        # A window's pages are taken a piece at a time, so a reader may have taken a chosen one's.
        return [it for it in chosen if it.has_room] if readers else chosen

    def _admit(self, generation: Generation, paused: Collection[Generation]) -> bool:
        """Finds room for its text so far, at the cost only of the paused."""
        # Only now, so that requests that arrive together share what the first of them read.
        if generation in self._seated:
            self._prefixes.refill(generation)
        else:
            self._prefixes.claim(generation)
            self._seated.add(generation)
            tokens, constrained = generation.prompt.tokens, generation.allowed is not None
            self._backend.begin(generation.row, tokens, generation.sampling, self._eos, constrained)
        generation.has_room = self._reserve(generation, len(generation.keys), paused)
        if not generation.has_room:
            self._empty(generation)
        elif len(generation.keys) == generation.prompt_end:
            generation.cached_tokens = generation.position
        return generation.has_room

    def _grow(self, generation: Generation, paused: Collection[Generation]) -> bool:
        """Finds room for its next feed, at the cost of newer generations and of the paused."""
        end = len(generation.keys)
        if self._paged is None or self._paged.reserve(generation.row, generation.position, end):
            return True
        others = [it for it in self._seated if it.arrival > generation.arrival or it in paused]
        return self._reserve(generation, end, others)

    def _reserve(self, generation: Generation, end: int, others: Iterable[Generation]) -> bool:
        others = sorted((it for it in others if it.has_room), key=operator.attrgetter("arrival"))
        while self._paged is not None and not self._paged.reserve(generation.row, generation.position, end):
            if not self._prefixes.forget_oldest():
                if not others:
                    return False
                self._empty(others.pop())
        return True

    def _empty(self, generation: Generation) -> None:
        generation.position, generation.has_room = 0, False
        self._prefixes.forget(generation.row)


class PrefixCache:
    """Remembers the keys that each row holds, and finds the furthest place from which a prompt can go on.

    Not every place will do, since a layer with a window has given back what lies behind it, and a state
    cannot be taken back. So a row is marked where later prompts are likely to part from it: at its prompt's
    end, where it parted itself, and where the prompt says.
    """

    def __init__(self, backend: Backend, rows: int) -> None:
        self._backend = backend
        self._paged = backend if isinstance(backend, Paged) else None
        self._keys: list[list[int]] = [[] for _ in range(rows)]
        self._states: list[Tensor | None] = [None] * rows
        # Rows are chosen here rather than by a seat's slot, so that a new conversation evicts the oldest.
        self._free = list(range(rows))

    def claim(self, generation: Generation) -> None:
        """Gives it a row, and the position up to which that row now holds its prompt."""
        if not self._free:
            raise RuntimeError(f"all {len(self._keys)} rows are taken: release a generation that has ended")
        source, length, shared = self._best(generation.prompt, generation.keys)
        # Going on in place saves a copy, but is not worth the loss of another conversation.
        in_place = source in self._free and 4 * shared[source] >= 3 * len(self._keys[source])
        generation.row = source if in_place else self._free[0]
        self._free.remove(generation.row)
        self._fill(generation, source, length, max(shared))

    def refill(self, generation: Generation) -> None:
        """The same in its own row, which has been emptied."""
        # Another's prompt may hold this reply's text, but then with other bits.
        end = None if self._backend.reuse_multiple == 1 else generation.prompt_end + 1
        source, length, shared = self._best(generation.prompt, generation.keys[:end])
        self._fill(generation, source, length, max(shared))

    def extend(self, row: int, keys: Sequence[int]) -> None:
        self._keys[row] += keys

    def release(self, row: int) -> None:
        self._free.append(row)
        self._cut(row, len(self._keys[row]))

    def forget(self, row: int) -> None:
        self._cut(row, 0)

    def forget_oldest(self) -> bool:
        """Empties the free row that was used longest ago, unless all are empty."""
        row = next((row for row in self._free if self._keys[row]), None)
        if row is not None:
            self.forget(row)
        return row is not None

    def _best(self, prompt: Prompt, keys: Sequence[int]) -> tuple[int, int, list[int]]:
        """The row to go on from and at what length, and how far each row agrees with the keys."""
        shared = [common_length(held, keys) for held in self._keys]
        ranked = sorted(range(len(shared)), key=lambda row: (shared[row], row in self._free), reverse=True)
        best, longest = ranked[0], 0
        for row in ranked:
            # The last position is always computed, for its logits.
            if (length := self._aligned(prompt, min(shared[row], len(keys) - 1))) <= longest:
                break
            while self._paged is not None and (held := self._paged.reusable(row, length)) < length:
                length = self._aligned(prompt, held)
            if length > longest:
                best, longest = row, length
        return best, longest, shared

    def _fill(self, generation: Generation, source: int, length: int, parting: int) -> None:
        row, states, held_states = generation.row, generation.states, self._states[source]
        if row != source:
            self.forget(row)
            if length:
                self._backend.copy_prefix(source, row, length)
        if states is not None and held_states is not None and held_states is not states:
            states[:length] = held_states[:length]
        self._keys[row], self._states[row], generation.position = generation.keys[:length], states, length
        if self._paged is not None:
            self._paged.keep(row, length)
            self._mark(self._paged, generation, parting)

    def _mark(self, backend: Paged, generation: Generation, parting: int) -> None:
        prompt, last = generation.prompt, generation.prompt_end - 1
        marks = [self._aligned(prompt, min(it, last)) for it in (parting, last, *sorted(prompt.marks))]
        backend.mark(generation.row, marks)
        if backend.keeps_states:
            generation.stops = stops = marks[2:]
            for mark in marks[:2]:
                if not any(0 <= mark - it < _CLOSE for it in (generation.position, *stops)):
                    stops.append(mark)

    def _cut(self, row: int, length: int) -> None:
        del self._keys[row][length:]
        if self._paged is not None:
            self._paged.keep(row, length)

    def _aligned(self, prompt: Prompt, length: int) -> int:
        return prompt.cut_before(length, self._backend.reuse_multiple)


def common_length(held: Sequence[int], keys: Sequence[int]) -> int:
    # All in C: with many rows, a Python loop over each would hold up a GPU's step.
    different = itertools.compress(itertools.count(), map(operator.ne, held, keys))
    return next(different, min(len(held), len(keys)))
