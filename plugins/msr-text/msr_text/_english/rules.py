"""What the rules have in common. A rule is a pattern, and what to say for a match of it.

Every repetition in a pattern is bounded or starts at a word's edge, and a rule looks only a few words around
its match. That keeps the cost linear in the text's length.
"""

import re
from collections.abc import Callable

Match = re.Match[str]
Rule = tuple[re.Pattern[str], str | Callable[[Match], str]]

#: Not within a word such as "MP3", or after a decimal point.
START = r"(?<![\w.])"
NUMBER = r"(?:(?:\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d{1,30}+)(?:\.\d{1,30}+)?+|\.\d{1,30}+)"
END = r"(?!\w|\.\d)"
CURRENCY = "[$€£¥₹₩₽₿]"

_REACH = 60
_LAST_WORD = re.compile(r"(?<![^\W\d_])([^\W\d_]+)[.:]? ?\Z")
_NEXT_WORD = re.compile(r"[ -]([^\W\d_]{1,30})")
_NO_PLURALS = "was is has as his its this us plus minus equals times marks sees seems thus does perhaps"
_ODD_PLURALS = "people men women children feet staff fish sheep cattle police personnel"


def rule(pattern: str, say: str | Callable[[Match], str]) -> Rule:
    return re.compile(pattern), say


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def table(text: str) -> dict[str, str]:
    """From "key=some words; key=more words"."""
    return dict(entry.strip().split("=", 1) for entry in text.split(";"))


def any_of(names: "frozenset[str] | dict[str, str] | list[str]") -> str:
    return f"(?:{'|'.join(map(re.escape, sorted(names, key=lambda name: (-len(name), name))))})"


def before(match: Match) -> str:
    return match.string[max(0, match.start() - _REACH) : match.start()]


def after(match: Match) -> str:
    return match.string[match.end() : match.end() + _REACH]


def word_before(match: Match) -> str:
    found = _LAST_WORD.search(before(match))
    return found[1].lower() if found else ""


def word_after(match: Match) -> str:
    found = _NEXT_WORD.match(after(match))
    return found[1] if found else ""


def is_plural(word: str) -> bool:
    if word.endswith("s") and word.islower():
        return word not in _NO_PLURALS.split() and not word.endswith(("ss", "is", "us"))
    return word in _ODD_PLURALS.split()


def describes_a_noun(match: Match) -> bool:
    """As in "a 5 kg bag" or "a $10 note", where the unit is said in the singular."""
    return word_before(match) in ("a", "an") and bool(word_after(match))


def spaced(match: Match, said: str) -> str:
    """`said`, with a space on each side where it would touch a word."""
    left, right = before(match)[-1:], after(match)[:1]
    opens = bool(left) and not left.isspace() and left not in "([{\"“‘'"
    closes = bool(right) and not right.isspace() and right not in ")]}\"”’',;:!?"
    stays_joined = re.match(r"\.(?!\d)|[-/][^\W\d]", after(match))
    return " " * opens + said + " " * (closes and not stays_joined)


def full_stop(match: Match) -> str:
    """The dot that ends an abbreviation, if it ends the sentence too."""
    ends_sentence = re.match(r"[\"”')]*(?:\s*\Z|\s+[A-Z][a-z]*\b)", after(match))
    return "." if match[0].endswith(".") and ends_sentence else ""
