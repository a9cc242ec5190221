"""Keeps a key from being written twice in one object. A grammar can do so only for the keys that it names."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_QUOTE, _BACKSLASH, _COMMA, _OPEN, _OPEN_ARRAY = b'"\\,{['


class Quotes:
    """A vocabulary's tokens that hold a quotation mark, since only those can finish a key."""

    def __init__(self, tokens: Iterable[bytes]) -> None:
        self._sorted = sorted((text, token) for token, text in enumerate(tokens) if _QUOTE in text)
        self._around: dict[bytes, list[tuple[bytes, int]]] = {}
        for text, token in self._sorted:
            for inner in text.split(b'"')[1:-1]:
                self._around.setdefault(inner, []).append((text, token))

    def starting(self, start: bytes) -> Iterator[tuple[bytes, int]]:
        later = range(bisect.bisect_left(self._sorted, (start, 0)), len(self._sorted))
        return itertools.takewhile(lambda it: it[0].startswith(start), map(self._sorted.__getitem__, later))

    def around(self, key: bytes) -> list[tuple[bytes, int]]:
        """Those that hold all of a key, with both its marks."""
        return self._around.get(key, [])


class _Place(NamedTuple):
    """A place in JSON."""

    keys: frozenset[bytes] | None = None
    """Those of the innermost object so far, or None in an array."""
    outer: "_Place | None" = None
    at_key: bool = False
    string: bytes | None = None
    """Within a string. It holds the text so far only if that is a key."""
    escaped: bool = False


class KeyGuard:
    """One reply's."""

    def __init__(self, quotes: Quotes) -> None:
        self._quotes, self._place = quotes, _Place()
        self._whole: set[tuple[bytes, int]] = set()

    def take(self, text: bytes) -> None:
        self._place, finished = _after(self._place, text)
        self._whole.update(token for key, _ in finished for token in self._quotes.around(key))

    def barred(self) -> list[int]:
        """The tokens that would finish a key that its object has already."""
        place, suspects = self._place, list(self._whole)
        if place.at_key and (start := place.string) is not None:
            for key in place.keys or ():
                if key.startswith(start):
                    suspects += self._quotes.starting(key[len(start) :] + b'"')
        return [token for text, token in suspects if any(again for _, again in _after(place, text)[1])]


def _after(place: _Place, text: bytes) -> tuple[_Place, list[tuple[bytes, bool]]]:
    """The place after a text, and each key that the text finishes, with whether it is a repeat."""
    keys, outer, at_key, string, escaped = place
    finished = []
    for byte in text:
        if string is not None and (escaped or byte != _QUOTE):
            string, escaped = string + bytes([byte] * at_key), byte == _BACKSLASH and not escaped
        elif string is not None:
            if at_key and keys is not None:
                finished.append((string, string in keys))
                keys |= {string}
            string, at_key = None, False
        elif byte == _QUOTE:
            string = b""
        elif byte in (_OPEN, _OPEN_ARRAY):
            outer, keys, at_key = _Place(keys, outer), frozenset() if byte == _OPEN else None, byte == _OPEN
        elif byte in b"}]" and outer is not None:
            keys, outer, at_key = outer.keys, outer.outer, False
        elif byte == _COMMA:
            at_key = keys is not None
    return _Place(keys, outer, at_key, string, escaped), finished
