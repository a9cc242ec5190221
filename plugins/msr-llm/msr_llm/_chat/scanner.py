"""Finds given strings in text that comes in pieces."""

import bisect
import re
from collections.abc import Sequence
from typing import NamedTuple


class Scanned(NamedTuple):
    before: str
    """Text that is certain to be no part of a match."""
    match: str = ""
    after: str = ""


class Scanner:
    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self._held = strings, ""

    def push(self, fresh: str, may_match: bool = True) -> Scanned:
        if not self._strings:
            return Scanned(fresh)
        text = self._held + fresh
        if may_match:
            # Only a match that ends in the new text counts: an earlier one came while matching was barred.
            found = [(text.find(s, max(len(self._held) - len(s) + 1, 0)), s) for s in self._strings]
            if matches := [(start, string) for start, string in found if start >= 0]:
                start, string = min(matches)
                self._held = ""
                return Scanned(text[:start], string, text[start + len(string) :])
        certain = min(_possible_start(text, string) for string in self._strings)
        self._held = text[certain:]
        return Scanned(text[:certain])

    def flush(self) -> str:
        """The text that was held back in case it began a match."""
        held, self._held = self._held, ""
        return held


class LooseScanner(Scanner):
    """Takes no notice of white space, within a match or just before it. It gives the string that matched."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._given = {"".join(string.split()): string for string in strings}
        super().__init__(sorted(self._given))
        self._first = re.compile("|".join({r"\s*" + re.escape(it[0]) for it in self._given}))

    def push(self, fresh: str, may_match: bool = True) -> Scanned:
        if not self._strings:
            return Scanned(fresh)
        text, self._held = self._held + fresh, ""
        for first in self._first.finditer(text):
            start, seen = first.start(), ""
            for end in range(first.end() - 1, len(text)):
                seen += text[end].strip()
                if may_match and seen in self._given:
                    return Scanned(text[:start], self._given[seen], text[end + 1 :])
                index = bisect.bisect_left(self._strings, seen)
                if index == len(self._strings) or not self._strings[index].startswith(seen):
                    break
            else:
                self._held = text[start:]
                return Scanned(text[:start])
        return Scanned(text)


def _possible_start(text: str, string: str) -> int:
    """Where the longest end of `text` that could grow into `string` starts."""
    start = text.find(string[0], max(len(text) - len(string) + 1, 0))
    while start >= 0 and not string.startswith(text[start:]):
        start = text.find(string[0], start + 1)
    return len(text) if start < 0 else start
