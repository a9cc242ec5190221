"""The thinker's reply to one request: its text, and the tokens of it that are to be spoken."""

from collections.abc import Collection
from typing import Literal

from tokenizers import Tokenizer

from msr_llm.parts import Detokenizer, Sampling


class Reply:
    def __init__(self, tokenizer: Tokenizer, sampling: Sampling, eos: Collection[int], room: int) -> None:
        self.count = 0
        self.stop_reason: Literal["stop", "length", "empty_input"] | None = None
        self._tokenizer, self._eos = tokenizer, eos
        self._least, self._most = sampling.min_tokens, min(sampling.max_tokens, room)
        self._text = Detokenizer(tokenizer, sampling.stop)
        # A token that may turn out to begin a stop string waits, like its text.
        self._waiting: list[int] = []
        self._unspoken = ""

    def take(self, token: int) -> tuple[str, list[int]]:
        """Counts a sampled token, and gives the text and the tokens that may now be sent."""
        self.count += 1
        if token in self._eos:
            self.stop_reason = "stop"
            return self._text.flush(), self._waiting
        text = self._text.push(token, self.count >= self._least)
        self._unspoken += text
        if self._text.stopped:
            self.stop_reason = "stop"
            return text, self._tokenizer.encode(self._unspoken, add_special_tokens=False).ids
        if self.count >= self._most:
            # As in transformers, the token that was never fed back is not spoken.
            self.stop_reason = "length"
            return text + self._text.flush(), self._waiting
        self._waiting.append(token)
        if self._tokenizer.decode(self._waiting) != self._unspoken:
            return text, []
        spoken, self._waiting, self._unspoken = self._waiting, [], ""
        return text, spoken
