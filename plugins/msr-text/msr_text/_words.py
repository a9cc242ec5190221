"""Characters to words. In Chinese and Japanese a word is one character with the punctuation after it."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

LONGEST_WORD = 200
_WIDE_LETTER = re.compile("[\u3041-\u3096\u30a1-\u30fa\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af]")
_WIDE_OPENERS = "「『（【《〈“"
_WIDE_STOPS = "。！？，、；：｡"


class Word(NamedTuple):
    text: str
    """Empty for a line's end that follows white space."""
    gap: Literal["", " ", "\n", "\n\n"]
    """What separates it from the next word. Only the Markdown filter tells a paragraph's end."""


def spoken_size(text: str) -> int:
    """The length of `text` in Latin letters; an ideograph or a kana takes about as long to say as three."""
    return len(text) if text.isascii() else len(text) + 2 * len(_WIDE_LETTER.findall(text))


class WordReader:
    def __init__(self) -> None:
        self._text = ""
        self._has_letter = False
        self._stopped = False

    def feed(self, text: str) -> Iterator[Word]:
        for char in text:
            if char == "\n":
                yield self.take("\n")
            elif char.isspace():
                if self._text:
                    yield self.take(" ")
            else:
                if self._ends_before(char):
                    yield self.take("")
                self._text += char
                self._has_letter = self._has_letter or char.isalnum()
                self._stopped = self._stopped or char in _WIDE_STOPS or self._is_dash(char)

    def keep(self, text: str) -> Iterator[Word]:
        """Add `text`, spaces and all, to the word in progress."""
        if len(self._text) + len(text) > LONGEST_WORD:
            yield self.take("")
        self._text, self._stopped = self._text + text, False
        self._has_letter = self._has_letter or any(map(str.isalnum, text))

    def take(self, gap: Literal["", " ", "\n"]) -> Word:
        """End the word in progress."""
        word = Word(self._text, gap)
        self._text, self._has_letter, self._stopped = "", False, False
        return word

    def _is_dash(self, char: str) -> bool:
        return char == "—" and self._has_letter

    def _ends_before(self, char: str) -> bool:
        if len(self._text) >= LONGEST_WORD:
            return True
        if self._stopped:
            return char.isalnum() or char in _WIDE_OPENERS
        return self._has_letter and not char.isascii() and _WIDE_LETTER.match(char) is not None


def split_words(text: str, whole: re.Pattern[str] | None = None) -> list[Word]:
    """The words of a finished text. No word ends within a match of `whole`."""
    reader, at = WordReader(), 0
    words: list[Word] = []
    for span in whole.finditer(text) if whole else ():
        words += [*reader.feed(text[at : span.start()]), *reader.keep(span[0])]
        at = span.end()
    return [word for word in (*words, *reader.feed(text[at:]), reader.take("")) if word.text]
