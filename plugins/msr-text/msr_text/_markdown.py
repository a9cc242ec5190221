"""Takes Markdown's marks out of a stream of words, and keeps only the line ends that a reader would pause at.

A Markdown parser needs a whole block before it says anything, which is too late for speech.
"""

import html
import re
from collections.abc import Iterator
from html.entities import html5

from msr_text._math import MATH, is_in_block, is_in_formula
from msr_text._words import LONGEST_WORD, Word, split_words

_BREAK, _PARAGRAPH = Word("", "\n"), Word("", "\n\n")
# A shorter line was ended on purpose; a longer one may be wrapped prose.
_WRAPPED_LINE = 40
# How far to look for the end of a link's label or a code span, and of a link's address.
_LONGEST_SPAN = 160
_LONGEST_LINK = 2000

_FENCE = re.compile(r"(`{3,}|~{3,})[a-zA-Z0-9+#-]*")
_BLOCK_MARK = re.compile(r"#{1,6}|>+|[-+*•]|[-=*_]{3,}|\|[-:|]*")
_NUMBER = re.compile(r"\d{1,3}[.)]")
_BACKTICKS = re.compile(r"`+")
_INLINE = re.compile(
    f"(?P<formula>{MATH.pattern})"
    r"""
    | \\(?P<escaped>[\\`*_{}\[\]()<>\#+.!|~$-])
    | (?<!`)`++(?P<code>[^`]+)`+
    | !?\[(?P<label>[^\[\]]*)\]\((?:[^\s()]|\([^\s()]*\)){0,2000}+(?:\ "[^"]*")?\)
    | <(?P<address>https?://[^\s<>]+)>
    | (?P<entity>&(?:\#[0-9]{1,7}|\#[xX][0-9a-fA-F]{1,6}|[a-zA-Z][a-zA-Z0-9]{1,31});)
    | (?P<space><br\ ?/?>)
    | (?P<arithmetic>(?<=[a-zA-Z0-9])\*(?=[a-zA-Z0-9]) | (?<=\d)\*\*(?=\d) | (?<!\S)\*(?=\ )
        | (?<=\))\*(?=[\d(]) | (?<=\d)\*(?=\())
    | (?P<joint>(?<=[^\W_])_+(?=[a-zA-Z0-9]))
    | [*_`]+ | ~~+ | </?(?:b|i|u|em|strong|code|sub|sup)>
    """,
    re.VERBOSE,
)
_LINE_MARKS = re.compile(
    f"({MATH.pattern})"
    r"|^[ \t]{0,12}(?:(?:#{1,6}|>{1,6}|[-+*•]) +(?:\[[ xX]\] )?|`{3,}\w*$|[-=*_]{3,}$)",
    re.MULTILINE,
)


def _plain(mark: re.Match[str]) -> str:
    match mark.lastgroup:
        case None:
            return ""
        case "space":
            return " "
        case "entity":
            # `unescape` alone would also find "&not" in "&nothing;".
            return html.unescape(mark[0]) if mark[0][1] == "#" else html5.get(mark[0][1:], mark[0])
        case "label":
            return _INLINE.sub(_plain, mark["label"])
        case kept:
            return mark[kept]


def without_marks(text: str) -> str:
    """For a finished text, which may not have come through the filter."""
    return _INLINE.sub(_plain, _LINE_MARKS.sub(r"\1", text))


def _is_unfinished(text: str) -> bool:
    """Whether `text` stops inside what may be a link, a code span or a formula."""
    if is_in_formula(text):
        return True
    _, is_link, address = text.rpartition("](")
    if is_link and address.count("(") >= address.count(")"):
        return len(text) < _LONGEST_LINK
    return len(text) < _LONGEST_SPAN and (
        text.rfind("[") > text.rfind("]") or len(_BACKTICKS.findall(text)) % 2 == 1
    )


class MarkdownFilter:
    def __init__(self) -> None:
        self._fence = ""
        self._held = ""
        self._in_long_address = self._in_query = False
        self._start_line()

    def feed(self, word: Word) -> Iterator[Word]:
        if word.text:
            yield from self._read(word)
        if word.gap == "\n" and not (word.text and is_in_block(self._held)):
            yield from self._release()
            if not self._length or self._marks.startswith("#"):
                yield _PARAGRAPH
            elif self._fence or self._marks.startswith("|") or self._length < _WRAPPED_LINE:
                yield _BREAK
            self._start_line()

    def end(self) -> Iterator[Word]:
        yield from self._release()
        yield _BREAK

    def _start_line(self) -> None:
        self._marks = ""
        self._length = 0

    def _read(self, word: Word) -> Iterator[Word]:
        if not self._length:
            if self._take_fence(word.text):
                yield _BREAK
                # The word on a fence is a language's name, unless more follows: "```ls -l```".
                if word.gap != "\n":
                    yield from split_words(word.text.lstrip("`~") + word.gap)
                return
            if self._take_block_mark(word.text):
                yield _PARAGRAPH if word.text.startswith("#") else _BREAK
                return
            if word.text.startswith("|"):
                self._marks = "|"
            if self._marks == "|" or _NUMBER.fullmatch(word.text):
                yield _BREAK
        self._length += len(word.text) + len(word.gap)
        if self._fence:
            yield from self._read_code(word)
            return
        self._held += word.text + (" " if word.gap else "")
        if not _is_unfinished(self._held):
            yield from self._release()

    def _read_code(self, word: Word) -> list[Word]:
        code, closed, rest = word.text.partition(self._fence)
        if closed:
            self._fence = ""
        return split_words(code + rest + (" " if word.gap else ""))

    def _take_fence(self, text: str) -> bool:
        fence = _FENCE.fullmatch(text)
        if fence is None or not text.startswith(self._fence):
            return False
        self._fence = "" if self._fence else fence[1]
        return True

    def _take_block_mark(self, text: str) -> bool:
        if self._fence or not _BLOCK_MARK.fullmatch(text):
            return False
        self._marks = text
        return True

    def _release(self) -> Iterator[Word]:
        text, self._held = self._held, ""
        if self._marks.startswith("|"):
            text = text.replace("|", " ")
        closes_heading = self._marks.startswith("#") and not text.strip("# ")
        is_checkbox = self._marks in ("-", "*", "+") and text in ("[ ] ", "[x] ", "[X] ")
        if not (closes_heading or is_checkbox):
            yield from self._shortened(split_words(_INLINE.sub(_plain, text), whole=MATH))

    def _shortened(self, words: list[Word]) -> Iterator[Word]:
        """Without the rest of a long web address's query. A voice leaves that out, if it can tell it."""
        for word in words:
            goes_on = len(word.text) >= LONGEST_WORD and not word.gap
            was_in_query = self._in_query
            self._in_long_address = self._in_long_address or (goes_on and "://" in word.text[:20])
            self._in_query = self._in_long_address and (was_in_query or "?" in word.text or "#" in word.text)
            if not was_in_query:
                yield Word(word.text, " ") if self._in_query and goes_on else word
            if not goes_on:
                self._in_long_address = self._in_query = False
