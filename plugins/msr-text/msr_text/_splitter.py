"""Characters to words, words to plain words, plain words to pieces.

Each of the three takes one item at a time and holds back a bounded number of them. So the pieces cannot
depend on how the text was chunked, and the cost is linear in its length.
"""

import io
from collections.abc import Iterable

from msr_text._markdown import MarkdownFilter
from msr_text._pieces import Cutter
from msr_text._reasoning import ReasoningFilter
from msr_text._words import Word, WordReader


class Splitter:
    def __init__(self, hurried: bool = True) -> None:
        """If `hurried`, the first pieces are short."""
        self._newlines = io.IncrementalNewlineDecoder(None, translate=True)
        self._reasoning = ReasoningFilter()
        self._reader = WordReader()
        self._markdown = MarkdownFilter()
        self._cutter = Cutter(hurried)

    def feed(self, text: str) -> list[str]:
        """The pieces that `text` completes."""
        text = self._newlines.decode(text).replace("\N{BYTE ORDER MARK}", "")
        return self._cut(self._plain(self._reader.feed(self._reasoning.feed(text))))

    def end(self) -> list[str]:
        """The remaining pieces, once the text is over."""
        rest = self._reasoning.feed(self._newlines.decode("", final=True)) + self._reasoning.end()
        words = [*self._reader.feed(rest), self._reader.take("")]
        return self._cut([*self._plain(words), *self._markdown.end()])

    def _plain(self, words: Iterable[Word]) -> Iterable[Word]:
        return (plain for word in words for plain in self._markdown.feed(word))

    def _cut(self, words: Iterable[Word]) -> list[str]:
        return [piece for word in words for piece in self._cutter.feed(word)]
