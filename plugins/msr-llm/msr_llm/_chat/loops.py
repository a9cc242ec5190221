"""Notices a reply that is plainly repeating itself, and keeps the repeats from being sent."""

import os
import re

#: A loop is at least this many copies of a text in a row, with this many characters in all.
COPIES, CHARACTERS = 4, 400
LONGEST_PERIOD = 2000
# Past this many characters and two copies, further repeats wait until it is clear whether they are a loop.
_SUSPECT = 100
_CLUE = 16
# A looping list still counts up, so its numbers are left out of the comparison.
_NUMBER = re.compile(r"(?<=\n)[ \t]*\d+[.)] ")
_MAY_BECOME_NUMBER = re.compile(r"\n[ \t]*(?:\d+[.)]?)?\Z")
_SENTENCE_END = re.compile(r"[.!?](?=\s)|(?=\n)")


class LoopGuard:
    """Follows one guess at the period at a time, so that a token costs next to nothing."""

    def __init__(self) -> None:
        self.looping = False
        self._seen = self._line_start = self._held = ""
        self._period = 0
        #: How many of the last characters equal those one period before them.
        self._matched = 0
        self._since_search = 0

    def push(self, text: str, may_end: bool) -> str:
        """The text that may now be sent. Sets `looping`, only if `may_end`, when the reply should end."""
        self._follow(self._without_numbers(text))
        self._held += text
        period, span = self._period, self._period + self._matched
        if not (may_end and period and span >= max(2 * period, _SUSPECT)):
            return self.flush()
        if span < max(COPIES * period, CHARACTERS):
            return ""
        self.looping = True
        held = self.flush()
        end = _SENTENCE_END.search(held, 0, period + 1)
        return held[: end.end()] if end else ""

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _without_numbers(self, text: str) -> str:
        text, self._line_start = self._line_start + text, ""
        if "\n" in text:
            text = _NUMBER.sub("", text)
            if (unsure := _MAY_BECOME_NUMBER.search(text)) and len(unsure[0]) < _CLUE:
                text, self._line_start = text[: unsure.start()], unsure[0]
        return text

    def _follow(self, fresh: str) -> None:
        seen = self._seen = self._seen + fresh
        if self._period and seen.endswith(fresh, 0, -self._period):
            self._matched += len(fresh)
            return
        self._period = self._matched = 0
        self._since_search += len(fresh)
        if self._since_search < _CLUE:
            return
        self._since_search = 0
        seen = self._seen = seen[-COPIES * LONGEST_PERIOD :]
        if (earlier := seen.rfind(seen[-_CLUE:], -LONGEST_PERIOD - _CLUE, -1)) >= 0:
            self._period = len(seen) - _CLUE - earlier
            backwards = [seen[::-1], seen[: -self._period][::-1]]
            self._matched = len(os.path.commonprefix(backwards))  # noqa: RUF071 - these are no paths
