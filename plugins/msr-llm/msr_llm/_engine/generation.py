"""What one request gives the engine, and its progress from the prompt's first token to the reply's last."""

import hashlib
from collections.abc import Callable, Sequence

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from msr_llm._config import Sampling
from msr_llm._engine.backend import Feed


@attrs.frozen
class Prompt:
    """Tokens, of which some may stand for media, such as an image."""

    tokens: Sequence[int]
    embeds: Tensor | None = None
    """The inputs, in place of the tokens' own: `[tokens, hidden]`, or `[tokens, levels, hidden]`."""
    media: Sequence[Sequence[int]] | None = None
    """The places of each medium. Elsewhere `embeds` must be the tokens' own. By default all is one medium."""
    positions: Tensor | None = None
    """For a `Rotary` with axes: `[tokens, axes]`, on the host. The tokens and media must determine them."""
    together: Sequence[range] = ()
    """Runs of media's places, in order. In a layer that `sees_ahead`, the tokens of each see each other."""
    marks: Sequence[int] = ()
    """The lengths at which later prompts are likely to part from it. A model's states are kept there."""

    def __attrs_post_init__(self) -> None:
        count = len(self.tokens)
        for name, given in (("embeds", self.embeds), ("positions", self.positions)):
            if given is not None and len(given) != count:
                raise ValueError(f"the prompt has {count} tokens, but {len(given)} {name}")
        if self.positions is not None and ((self.positions < 0) | (self.positions >= count)).any():
            raise ValueError(f"the positions of a prompt of {count} tokens must be from 0 to {count - 1}")
        if not all(0 <= mark <= count for mark in self.marks):
            raise ValueError(f"the marks of a prompt of {count} tokens must be from 0 to {count}")
        bounds = [0, *(bound for run in self.together for bound in (run.start, run.stop)), count]
        if bounds != sorted(bounds) or not all(run and run.step == 1 for run in self.together):
            raise ValueError(f"together must be runs of the prompt's {count} places, in order and not empty")
        if self.together and self.embeds is None:
            raise ValueError("together is for media, but the prompt has no embeds")

    def keys(self) -> list[int]:
        """The prompt as the prefix cache knows it: its tokens, and for a medium a number that names it.

        Each medium has a name of its own, so that a later one does not spoil the cache of those before it.
        """
        keys = list(self.tokens)
        if self.embeds is None:
            return keys
        for places in map(list, [range(len(keys))] if self.media is None else self.media):
            content = hashlib.sha256()
            for values in (self.embeds, self.positions):
                if values is not None:
                    content.update(values[places].cpu().contiguous().view(torch.uint8).numpy().data)
            name = -1 - int.from_bytes(content.digest())
            for place in places:
                keys[place] = name
        for run in self.together:
            # Its first place depends on all of them.
            whole = repr(keys[run.start : run.stop])
            keys[run.start] = -1 - int.from_bytes(hashlib.sha256(whole.encode()).digest())
        return keys

    def cut_before(self, length: int, multiple: int) -> int:
        """The last place up to `length` at which a feed may end: a bound of a run, or a multiple in none."""
        cut = length - length % multiple
        for run in self.together:
            if run.start < length:
                cut = run.start if length < run.stop else max(cut, run.stop)
        return cut


@attrs.define(eq=False)
class Generation:
    """From `TokenEngine.start`. Its caller may read `ended`, `error`, `cached_tokens` and `states`."""

    arrival: int
    prompt: Prompt
    sampling: Sampling
    take: Callable[[int], bool]
    allowed: Callable[[], NDArray[np.int32] | None] | None
    limit: int
    """The most tokens of prompt and reply together."""
    states: Tensor | None
    """With a `tap`: the prompt's states at that depth, reused or not. They are whole by the first token."""
    ended: bool = False
    error: ValueError | None = None
    """What `take` or `allowed` raised, which ended it."""
    cached_tokens: int = 0
    """How much of the prompt did not have to be read."""
    row: int = -1
    position: int = 0
    has_room: bool = False
    """Whether its row holds its start. It loses that if the cache runs out."""
    stops: Sequence[int] = ()
    """The lengths at which a feed ends, so that the state there can be kept."""
    keys: list[int] = attrs.field(init=False)
    """The prompt's keys, and then the reply's tokens so far."""
    prompt_end: int = attrs.field(init=False)
    _shift: int = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.keys, self.prompt_end = self.prompt.keys(), len(self.prompt.tokens)
        positions = self.prompt.positions
        self._shift = 0 if positions is None else int(positions.max()) + 1 - self.prompt_end

    @property
    def unread(self) -> int:
        return len(self.keys) - self.position

    @property
    def decoding(self) -> bool:
        return self.has_room and self.prompt_end <= self.position == len(self.keys) - 1

    def mask(self) -> NDArray[np.int32] | None:
        return None if self.allowed is None else self.allowed()

    def feed_end(self, most_tokens: int, multiple: int) -> int:
        """Where the next feed ends. A run is a feed of its own, however long."""
        start = self.position
        if start >= self.prompt_end:
            return min(start + most_tokens, len(self.keys))
        ends = [start - start % multiple + most_tokens, self.prompt_end, *self.stops]
        for run in self.prompt.together:
            if run.start == start:
                return run.stop
            ends.append(run.start)
        return min(end for end in ends if end > start)

    def next_feed(self, most_tokens: int, multiple: int) -> Feed:
        start = self.position
        if start < self.prompt_end:
            prompt, piece = self.prompt, slice(start, self.feed_end(most_tokens, multiple))
            feed = Feed(self.row, start, prompt.tokens[piece], shift=self._shift)
            feed.embeds, feed.positions, feed.states = (
                None if it is None else it[piece] for it in (prompt.embeds, prompt.positions, self.states)
            )
            feed.together = [run for run in prompt.together if run.start == start]
        else:
            feed = Feed(self.row, start, self.keys[start : start + most_tokens], shift=self._shift)
        if start + len(feed.tokens) < len(self.keys):
            feed.sample = False
        elif self.allowed is not None:
            feed.allowed = self.allowed()
        return feed
