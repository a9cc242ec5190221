"""Leaves out the `<think>` section with which a reasoning model opens its reply."""

_OPEN, _CLOSE = "<think>", "</think>"
_MOST_SPACE = 1024


class ReasoningFilter:
    """Anywhere but at the start, the tag is a word like any other."""

    def __init__(self) -> None:
        self._held = ""
        self._inside = self._past = False

    def feed(self, text: str) -> str:
        if self._past:
            return text
        text, self._held = self._held + text, ""
        if not self._inside:
            start = text.lstrip()
            is_early = len(text) - len(start) <= _MOST_SPACE
            if is_early and _OPEN.startswith(start):
                self._held = text
                return ""
            self._inside = is_early and start.startswith(_OPEN)
        if self._inside:
            _, closed, after = text.partition(_CLOSE)
            if not closed:
                self._held = text[-len(_CLOSE) :]
                return ""
            text = after
        self._inside, self._past = False, True
        return text

    def end(self) -> str:
        """What was held back in case it began the section."""
        return "" if self._inside or self._held.strip() == _OPEN else self._held
