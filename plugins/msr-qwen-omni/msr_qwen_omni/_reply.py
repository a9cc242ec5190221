"""The thinker's reply to one request: its text and reasoning, and the tokens that are to be spoken."""

from collections.abc import Collection

from tokenizers import Tokenizer

from msr_llm.parts import Reader


class Reply:
    def __init__(self, tokenizer: Tokenizer, reader: Reader, eos: Collection[int]) -> None:
        self.reader, self._tokenizer, self._eos = reader, tokenizer, eos
        # A token waits for as long as the reader holds its text back.
        self._waiting: list[int] = []
        self._unspoken = ""

    def take(self, token: int) -> tuple[list[tuple[str, str]], list[int]]:
        """Counts a sampled token. Gives the chunks that may now be sent, with their ports, and the tokens."""
        chunks = self.reader.take(token)
        ended = self.reader.stop_reason
        self._unspoken += "".join(text for port, text in chunks if port == "text")
        # As in transformers, the token that was never fed back is not spoken.
        if token not in self._eos and ended != "length":
            self._waiting.append(token)
        if any(port == "reasoning" for port, _ in chunks):
            self._waiting = []
        written = self._tokenizer.decode(self._waiting)
        # The reader gives no character that is unfinished at the end.
        whole = written.rstrip("\N{REPLACEMENT CHARACTER}") if ended else written
        if self._unspoken in (written, whole) or (ended == "length" and self._unspoken.startswith(whole)):
            spoken = self._waiting
        elif self._unspoken and (ended or not written.startswith(self._unspoken)):
            # The text is not all that the tokens say: it lacks a stop string, a loop or a tag.
            spoken = self._tokenizer.encode(self._unspoken, add_special_tokens=False).ids
        else:
            return chunks, []
        self._waiting, self._unspoken = [], ""
        return chunks, spoken
