"""One request's progress, from reading its prompt to the end of its reply."""

import attrs
from torch import Tensor

from msr_llm._backend import Feed
from msr_llm._chat.reader import Reader
from msr_llm._config import Sampling


@attrs.define(eq=False)
class Reply:
    arrival: int
    sampling: Sampling
    prompt: list[int]
    reader: Reader
    keys: list[int]
    """The prompt as the prefix cache knows it."""
    embeds: Tensor | None = None
    """The whole prompt's input embeddings, if it has an image."""
    row: int | None = None
    position: int = 0
    last: int = 0

    @property
    def unread(self) -> int:
        return max(len(self.prompt) - self.position, 0)

    def next_feed(self, row: int, most_tokens: int) -> Feed:
        start = self.position
        if not self.unread:
            return Feed(row, start, [self.last], allowed=self.reader.allowed())
        end = start + most_tokens
        embeds = None if self.embeds is None else self.embeds[start:end]
        if end < len(self.prompt):
            return Feed(row, start, self.prompt[start:end], sample=False, embeds=embeds)
        return Feed(row, start, self.prompt[start:], embeds=embeds, allowed=self.reader.allowed())
