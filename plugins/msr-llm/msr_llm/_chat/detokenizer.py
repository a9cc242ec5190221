"""Turns tokens into text as they come: whole characters only."""

from tokenizers import Tokenizer

# What a tokenizer gives for an unfinished character. A model may also mean it, and spells it in one of these
# ways: as it is, in byte-level letters, or in byte tokens.
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_SPELLINGS = (_REPLACEMENT, _REPLACEMENT.encode().decode("latin-1"), "<0xEF><0xBF><0xBD>")


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # A token's text depends on the one before it, so the last decoded ones stay as context.
        self._tokens: list[int] = []
        self._context = 0
        self._given = 0

    def push(self, token: int) -> str:
        """The text that this token makes certain, often empty."""
        self._tokens.append(token)
        text: str = self._tokenizer.decode(self._tokens)
        whole = text if text.endswith(_REPLACEMENT) and self._is_meant() else text.rstrip(_REPLACEMENT)
        fresh = whole[self._given :]
        self._given += len(fresh)
        if fresh and whole == text and (context := self._tokenizer.decode(self._tokens[self._context :])):
            del self._tokens[: self._context]
            self._context, self._given = len(self._tokens), len(context)
        return fresh

    def _is_meant(self) -> bool:
        pieces = (self._tokenizer.id_to_token(token) or "" for token in self._tokens[-3:])
        return "".join(pieces).endswith(_SPELLINGS)
