"""Turns tokens into text as they come: whole characters only, and never any part of a stop string."""

from collections.abc import Sequence

from tokenizers import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = ()) -> None:
        self.stopped = False
        self._tokenizer, self._stop = tokenizer, stop
        # A token's text depends on the one before it, so the last decoded ones stay as context.
        self._tokens: list[int] = []
        self._context = 0
        self._given = 0
        self._held = ""

    def push(self, token: int, may_stop: bool = True) -> str:
        """The text that this token makes certain, often empty. Sets `stopped` at a stop string."""
        fresh = self._decode(token)
        text = self._held + fresh
        if may_stop:
            # Only a match that ends in the new text counts: an earlier one came while stopping was barred.
            found = [text.find(stop, max(len(self._held) - len(stop) + 1, 0)) for stop in self._stop]
            if starts := [start for start in found if start >= 0]:
                self.stopped, self._held = True, ""
                return text[: min(starts)]
        certain = min((_possible_start(text, stop) for stop in self._stop), default=len(text))
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """At the reply's end, the text that was held back in case it began a stop string."""
        held, self._held = self._held, ""
        return held

    def _decode(self, token: int) -> str:
        self._tokens.append(token)
        text: str = self._tokenizer.decode(self._tokens)
        whole = text.rstrip(_UNFINISHED)
        fresh = whole[self._given :]
        self._given += len(fresh)
        if fresh and whole == text and (context := self._tokenizer.decode(self._tokens[self._context :])):
            del self._tokens[: self._context]
            self._context, self._given = len(self._tokens), len(context)
        return fresh


def _possible_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that could grow into `stop` starts."""
    starts = range(max(len(text) - len(stop) + 1, 0), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))
