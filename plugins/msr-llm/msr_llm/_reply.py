"""One request's progress, from reading its prompt to the end of its reply."""

import hashlib
from typing import Literal

import attrs
import torch
from torch import Tensor

from msr_llm._backend import Backend, Feed
from msr_llm._config import Sampling
from msr_llm._detokenizer import Detokenizer


@attrs.define(eq=False)
class Reply:
    arrival: int
    sampling: Sampling
    prompt: list[int]
    text: Detokenizer
    limit: int
    """The most tokens that `max_tokens` and `max_seq` allow."""
    keys: list[int]
    """The prompt as the prefix cache knows it."""
    embeds: Tensor | None = None
    """The whole prompt's input embeddings, if it has an image."""
    row: int | None = None
    position: int = 0
    count: int = 0
    last: int = 0
    stop_reason: Literal["stop", "length", "empty_input"] | None = None

    @property
    def unread(self) -> int:
        return max(len(self.prompt) - self.position, 0)

    def place_image(self, image: Tensor, image_token: int, backend: Backend) -> None:
        """Puts the image's embeddings, in order, where the prompt has the image token."""
        embeds = backend.embed(self.prompt)
        places = [index for index, token in enumerate(self.prompt) if token == image_token]
        if image.shape != (len(places), embeds.shape[1]):
            raise ValueError(
                f"image_embeds has the shape {tuple(image.shape)}, but image_text has {len(places)} image "
                f"tokens and the model's width is {embeds.shape[1]}"
            )
        values = image.to("cpu", torch.float32).contiguous()
        if not values.isfinite().all():
            raise ValueError("image_embeds holds values that are not finite")
        embeds[places] = image.to(embeds.device, embeds.dtype)
        self.embeds = embeds
        name = -1 - int.from_bytes(hashlib.sha256(values.numpy().data).digest())
        self.keys = [name if token == image_token else token for token in self.prompt]

    def next_feed(self, row: int, most_tokens: int) -> Feed:
        start = self.position
        if not self.unread:
            return Feed(row, start, [self.last])
        end = start + most_tokens
        embeds = None if self.embeds is None else self.embeds[start:end]
        return Feed(row, start, self.prompt[start:end], sample=end >= len(self.prompt), embeds=embeds)

    def take(self, token: int, eos: frozenset[int]) -> str:
        """Counts a sampled token, and gives the text that may now be sent."""
        self.last = token
        self.count += 1
        text = "" if token in eos else self.text.push(token, self.count >= self.sampling.min_tokens)
        if token in eos or self.text.stopped:
            self.stop_reason = "stop"
        elif self.count >= self.limit:
            self.stop_reason = "length"
        return text + self.text.flush() if self.stop_reason else text
