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

    def __attrs_post_init__(self) -> None:
        count = len(self.tokens)
        for name, given in (("embeds", self.embeds), ("positions", self.positions)):
            if given is not None and len(given) != count:
                raise ValueError(f"the prompt has {count} tokens, but {len(given)} {name}")
        if self.positions is not None and ((self.positions < 0) | (self.positions >= count)).any():
            raise ValueError(f"the positions of a prompt of {count} tokens must be from 0 to {count - 1}")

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
        return keys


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

    def next_feed(self, most_tokens: int) -> Feed:
        start, prompt = self.position, self.prompt
        piece = slice(start, start + most_tokens)
        if start < self.prompt_end:
            feed = Feed(self.row, start, prompt.tokens[piece], shift=self._shift)
            feed.embeds, feed.positions, feed.states = (
                None if it is None else it[piece] for it in (prompt.embeds, prompt.positions, self.states)
            )
        else:
            feed = Feed(self.row, start, self.keys[piece], shift=self._shift)
        if start + len(feed.tokens) < len(self.keys):
            feed.sample = False
        elif self.allowed is not None:
            feed.allowed = self.allowed()
        return feed
