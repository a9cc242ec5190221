"""The marks that lay out a reply: their pieces, and how a control token is told from its spelling."""

import re
from collections.abc import Collection, Iterable, Mapping

from msr_llm._model.replies import ThoughtMarks

#: For a template that shows no others. Reasoning that is left in the text always has these.
THINK = ThoughtMarks("<think>", "</think>")
MARKER = re.compile(r"<[^<>]+>|\[/?[A-Z][A-Z_ ]*\]")
ID, NAME = "{id}", "{name}"
_PIECE = re.compile(rf'{MARKER.pattern}|"\w+"|[\w<|>]+|\S')
#: No text that a tokenizer gives holds a lone surrogate.
CODES = "\ud900-\udfff"
_CODE = re.compile(f"[{CODES}]")


def pieces(part: str) -> list[str]:
    """The markers, words and signs of a part of a format. White space between them is free."""
    return _PIECE.findall(part)


def split(text: str, controls: Collection[str]) -> list[str]:
    """Plain text and control tokens, in turns."""
    found = sorted((control for control in controls if control in text), key=len, reverse=True)
    return re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]


def squeezed(text: str) -> str:
    return "".join(text.split())


def loosely(text: str) -> str:
    """A pattern for the text with any white space before and within it."""
    return "".join(rf"\s*{re.escape(letter)}" for letter in squeezed(text))


def after(text: str, mark: str) -> str | None:
    """What follows the mark, if the text begins with it."""
    found = re.match(loosely(mark), text)
    return text[found.end() :] if found else None


def may_become(text: str, mark: str) -> bool:
    """Whether the text is the start of the mark, and not yet all of it."""
    text, mark = squeezed(text), squeezed(mark)
    return text != mark and mark.startswith(text)


def has_code(text: str) -> bool:
    return _CODE.search(text) is not None


def without_codes(text: str) -> str:
    return _CODE.sub("", text)


class Codes:
    """Gives each control token among some marks one character, so that text which spells it is not it."""

    def __init__(self, controls: Mapping[str, int], marks: Iterable[str]) -> None:
        used = sorted({control for mark in marks for control in split(mark, controls)[1::2]})
        self._codes = {control: chr(ord(CODES[0]) + index) for index, control in enumerate(used)}
        self._spellings = {ord(code): control for control, code in self._codes.items()}
        self.of_token = {controls[control]: code for control, code in self._codes.items()}

    def coded(self, mark: str) -> str:
        return "".join(self._codes.get(part, part) for part in split(mark, self._codes))

    def spelt(self, text: str) -> str:
        return text.translate(self._spellings)
