"""An input's `template`: reading its text, and filling it in as a request's sources complete."""

from __future__ import annotations

import re
import threading
from typing import Any

import attrs

from .._outcomes import FinishReason
from .._seats.run import UNLIMITED, Receiver

_ITEM = "item"
_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
# Or Python's `{request:user.name}` and `{request:text!r}` would pass as the names of fields.
_SOURCE = re.compile(r"[\w-]+:[\w-]+")


@attrs.frozen
class Template:
    #: Plain texts, with one more than there are `names`, which stand between them.
    texts: tuple[str, ...]
    #: Each is a source or `item`.
    names: tuple[str, ...]
    #: What is wrong with its braces.
    faults: tuple[str, ...]

    @classmethod
    def read(cls, written: str) -> Template:
        texts, names, faults, at = [""], [], [], 0
        for match in _BRACES.finditer(written):
            texts[-1] += written[at : match.start()]
            at = match.end()
            if match[0] in ("{{", "}}"):
                texts[-1] += match[0][0]
            elif match[1] == _ITEM or _SOURCE.fullmatch(match[1] or ""):
                names.append(match[1])
                texts.append("")
            else:
                legal = "{stage:port}, {request:field} or {item}"
                faults.append(f"{match[0][:40]!r} is not {legal}; a plain brace is written {{{{ or }}}}")
        texts[-1] += written[at:]
        return cls(tuple(texts), tuple(names), tuple(faults))

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for name in self.names if name != _ITEM))

    @property
    def has_item(self) -> bool:
        return _ITEM in self.names


class Filling:
    """One request's use of a template. Once every source has completed, it gives its input one chunk.

    That is the text or, with `{item}`, the texts around the items. What a source says is only ever copied.
    """

    def __init__(self, template: Template, target: Receiver) -> None:
        self.target = target
        self._template = template
        self._said: dict[str, str] = {}
        # Sources may complete on several lanes at once.
        self._lock = threading.Lock()
        if not template.sources:
            self._fill()

    def part(self, source: str, is_listed: bool) -> Receiver:
        return _Part(self, source, "\n" if is_listed else "")

    def complete(self, source: str, text: str) -> None:
        with self._lock:
            is_new, self._said[source] = source not in self._said, text
            is_last = is_new and len(self._said) == len(self._template.sources)
        if is_last:
            self._fill()

    def _fill(self) -> None:
        template = self._template
        around = [template.texts[0]]
        for name, text in zip(template.names, template.texts[1:], strict=True):
            if name == _ITEM:
                around.append(text)
            else:
                around[-1] += self._said[name] + text
        self.target.put(tuple(around) if template.has_item else around[0])
        self.target.close(FinishReason.COMPLETED)


class _Part:
    """Receives one source."""

    def __init__(self, filling: Filling, source: str, separator: str) -> None:
        self._filling, self._source, self._separator = filling, source, separator
        self._chunks: list[str] = []

    def put(self, chunk: Any) -> None:
        self._chunks.append(chunk)

    def close(self, reason: FinishReason) -> None:
        if reason is FinishReason.COMPLETED:
            self._filling.complete(self._source, self._separator.join(self._chunks))

    def listens(self) -> bool:
        return self._filling.target.listens()

    def room(self) -> int:
        return UNLIMITED
