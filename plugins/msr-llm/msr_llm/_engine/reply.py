"""One request's progress, from reading its prompt to the end of its reply."""

import attrs
from torch import Tensor

from msr_llm._chat.reader import Reader
from msr_llm._config import Sampling
from msr_llm._engine.backend import Feed


@attrs.define(eq=False)
class Reply:
    arrival: int
    sampling: Sampling
    prompt: list[int]
    reader: Reader
    limit: int
    """The most tokens of prompt and reply together."""
    keys: list[int]
    """The prompt and the reply so far, as the prefix cache knows them: their tokens, but for images."""
    embeds: Tensor | None = None
    """The whole prompt's input embeddings, if it has an image."""
    row: int | None = None
    position: int = 0
    cached: int = 0
    has_room: bool = False
    """Whether its row holds its start, and has room for the rest. It loses that if the cache runs out."""

    @property
    def unread(self) -> int:
        return len(self.keys) - self.position

    @property
    def decoding(self) -> bool:
        return self.has_room and self.unread == 1 and self.position >= len(self.prompt)

    def next_feed(self, row: int, most_tokens: int) -> Feed:
        start, end = self.position, self.position + most_tokens
        if start < len(self.prompt):
            tokens, embeds = self.prompt[start:end], None if self.embeds is None else self.embeds[start:end]
        else:
            tokens, embeds = self.keys[start:end], None
        if len(tokens) < self.unread:
            return Feed(row, start, tokens, sample=False, embeds=embeds)
        return Feed(row, start, tokens, embeds=embeds, allowed=self.reader.allowed())
