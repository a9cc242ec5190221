"""Strings, numbers and the patterns of keys: the parts of a schema that llguidance is given as they are.

Each is tried alone first, on a vocabulary of bytes, so that one that cannot be enforced spoils no other.
"""

import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

LIMITS = LLParserLimits(verbose_errors=False, initial_lexer_fuel=10_000_000)
#: Or llguidance spells out all the text that must follow, which a short pattern can make endless.
HEADER = '%llguidance {"no_forcing": true}'
# Nothing bounds the time that llguidance takes to read a pattern, and to ignore case is far slower.
MAX_PATTERN, MAX_CASELESS_PATTERN = 2000, 200
#: Any other format, like pydantic's "path", is a note to the reader that validators ignore too.
FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_UPPER, _LOWER = ("maximum", "exclusiveMaximum"), ("minimum", "exclusiveMinimum")
KEYWORDS = {
    "string": ("format", "minLength", "maxLength", "pattern"),
    "number": (*_LOWER, *_UPPER, "multipleOf"),
}
#: No reply is this long, and llguidance counts in 32 bits.
ENDLESS = 10**9
# A model that means "\u00fc" would otherwise be led to a control character.
_OPTIONS = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}

Scalar = dict[str, Any]


def scalar(kind: str, limits: Iterable[tuple[str, Any]] = ()) -> Scalar:
    parts = [{keyword: _in_range(keyword, limit)} for keyword, limit in limits]
    return {"type": kind, "allOf": parts} if parts else {"type": kind}


def rule_for(scalars: Sequence[Scalar]) -> str:
    return "%json " + json.dumps({"anyOf": scalars, "x-guidance": _OPTIONS})


def too_long(pattern: str) -> str:
    """Why a pattern is not even tried, or nothing."""
    limit = MAX_CASELESS_PATTERN if re.search(r"\(\?[a-zA-Z]*i", pattern) else MAX_PATTERN
    return f"it has {len(pattern)} characters, and the limit is {limit}" if len(pattern) > limit else ""


def keys_matching(patterns: Mapping[str, bool], taken: Iterable[str]) -> str:
    """A terminal for the keys that are not `taken`, and that each pattern matches or does not."""
    # Each key has one spelling, or an escape could pass for another key.
    letters = r'/[^"\\\x00-\x1f]*/' if patterns else r'/([^"\\\x00-\x1f]|\\["\\bfnrt])*/'
    terms = [letters, *("~" * (not found) + _search(pattern) for pattern, found in patterns.items())]
    if names := " | ".join(json.dumps(json.dumps(name, ensure_ascii=False)[1:-1]) for name in taken if name):
        terms.append(f"~({names})")
    if "" in taken:
        terms.append("/(?s:.+)/")
    return rf'"\"" ({" & ".join(terms)}) "\""'


def reason(matcher: LLMatcher) -> str:
    """What llguidance says, without its place in, or its advice on, a grammar that the user never saw."""
    error = matcher.get_error()
    if "regex parse error" in error and (cause := re.search(r"^error: (.*)", error, re.MULTILINE)):
        return cause[1][:300]
    noise = r"^at \d+\(\d+\): (failed to compile JSON schema: )?|; (consider|try) .*"
    return re.sub(noise, "", error.partition("\n")[0])[:300]


class Trial:
    """A scalar, or a terminal, alone in a grammar."""

    def __init__(self, part: Scalar | str) -> None:
        rule = f"KEY\nKEY: {part}" if isinstance(part, str) else f"%json {json.dumps(part)}"
        self._matcher = LLMatcher(_bytes(), f"{HEADER}\nstart: {rule}", log_level=0, limits=LIMITS)
        self._matcher.compute_bitmask()
        #: Why it cannot be used, or nothing.
        self.fault = reason(self._matcher) if self._matcher.is_error() else ""
        self.nothing_fits = self.fault.startswith("Unsatisfiable")

    def takes(self, value: object) -> bool:
        matcher, text = self._matcher.deep_copy(), list(json.dumps(value, ensure_ascii=False).encode())
        return matcher.try_consume_tokens(text) == len(text) and matcher.is_accepting()


@functools.cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])


def _in_range(keyword: str, limit: Any) -> Any:
    """Draws in a limit that llguidance would round, or could not hold, like the largest float."""
    if keyword == "maxLength":
        return min(limit, ENDLESS)
    if keyword in _UPPER + _LOWER and abs(limit) > 2**53:
        return min(limit - 4096, 9e18) if keyword in _UPPER else max(limit + 4096, -9e18)
    return limit


def _search(pattern: str) -> str:
    """A schema's pattern may match anywhere in the text, and a terminal must match all of it."""
    cuts, depth = [-1], 0
    for sign in re.finditer(r"\\.|\[(?:\\.|[^\\\]])*\]|[()|]", pattern):
        depth += (sign[0] == "(") - (sign[0] == ")")
        if sign[0] == "|" and not depth:
            cuts.append(sign.start())
    branches = (pattern[start + 1 : end] for start, end in zip(cuts, [*cuts[1:], None], strict=True))
    whole = (
        ("" if it.startswith("^") else "(?s:.*)") + it + ("" if _ends_text(it) else "(?s:.*)")
        for it in branches
    )
    return f"/{regex_to_lark('|'.join(whole), 'dw')}/"


def _ends_text(pattern: str) -> bool:
    return re.sub(r"\\.", "_", pattern).endswith("$")
