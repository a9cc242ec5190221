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
_UPPER, _LOWER = ("maximum", "exclusiveMaximum"), ("minimum", "exclusiveMinimum")
KEYWORDS = {
    "string": ("format", "minLength", "maxLength", "pattern"),
    "number": (*_LOWER, *_UPPER, "multipleOf"),
}
#: No reply is this long, and llguidance counts in 32 bits.
ENDLESS = 10**9
# A model that means "\u00fc" would otherwise be led to a control character.
_OPTIONS = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
ANY_TEXT = "/(?s:.*)/"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([0-9]{{4}}-({_DAY})|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL, _ATOM = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?", "[A-Za-z0-9_%+'-]+"
_BYTE, _HEX = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])", "[0-9A-Fa-f]"
_GROUP, _IN_URI = f"{_HEX}{{1,4}}", rf"([A-Za-z0-9._~!$&'()*+,;=:@\/?-]|%{_HEX}{{2}})*"


def _groups(least: int, most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{{max(least - 1, 0)},{most - 1}}}){'?' * (not least)}" if most else ""


#: llguidance has these only within JSON's quotes. Any other format, like pydantic's "path", is a note to the
#: reader that validators ignore too.
FORMATS = {
    "date-time": f"{_DATE}T{_TIME}",
    "time": _TIME,
    "date": _DATE,
    "duration": f"P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_IN_URI}(#{_IN_URI})?",
}

Scalar = dict[str, Any]


def scalar(kind: str, limits: Iterable[tuple[str, Any]] = ()) -> Scalar:
    parts = [{keyword: _in_range(keyword, limit)} for keyword, limit in limits]
    return {"type": kind, "allOf": parts} if parts else {"type": kind}


def rule_for(scalars: Sequence[Scalar]) -> str:
    return "%json " + json.dumps({"anyOf": scalars, "x-guidance": _OPTIONS})


def unquoted(string: Scalar) -> str:
    """A terminal for such a string as it is, with no quotes and no escapes."""
    terms = [ANY_TEXT]
    for keyword, limit in (it for part in string.get("allOf", ()) for it in part.items()):
        if keyword == "pattern":
            terms.append(_search(limit))
        elif keyword == "format":
            terms.append(f"/{FORMATS[limit]}/")
        elif limit < ENDLESS:
            terms.append(f"/(?s:.{{{limit},}})/" if keyword == "minLength" else f"/(?s:.{{0,{limit}}})/")
    return f"({' & '.join(terms)})"


def in_quotes(terminal: str) -> str:
    return rf'"\"" ({terminal}) "\""'


def too_long(pattern: str) -> str:
    """Why a pattern is not even tried, or nothing."""
    limit = MAX_CASELESS_PATTERN if re.search(r"\(\?[a-zA-Z]*i", pattern) else MAX_PATTERN
    return f"it has {len(pattern)} characters, and the limit is {limit}" if len(pattern) > limit else ""


def keys_matching(patterns: Mapping[str, bool], taken: Iterable[str]) -> str:
    """A terminal for the keys that are not `taken`, and that each pattern matches or does not, unquoted."""
    # Each key has one spelling, or an escape could pass for another key.
    letters = r'/[^"\\\x00-\x1f]*/' if patterns else r'/([^"\\\x00-\x1f]|\\["\\bfnrt])*/'
    terms = [letters, *("~" * (not found) + _search(pattern) for pattern, found in patterns.items())]
    if names := " | ".join(json.dumps(json.dumps(name, ensure_ascii=False)[1:-1]) for name in taken if name):
        terms.append(f"~({names})")
    if "" in taken:
        terms.append("/(?s:.+)/")
    return " & ".join(terms)


def reason(matcher: LLMatcher) -> str:
    """What llguidance says, without its place in, or its advice on, a grammar that the user never saw."""
    error = matcher.get_error()
    if "regex parse error" in error and (cause := re.search(r"^error: (.*)", error, re.MULTILINE)):
        return cause[1][:300]
    noise = r"^at \d+\(\d+\): (failed to compile JSON schema: )?|; (consider|try) .*"
    return re.sub(noise, "", error.partition("\n")[0])[:300]


class Trial:
    """A scalar or a terminal alone in a grammar, or a whole grammar."""

    def __init__(self, part: Scalar | str, *, is_grammar: bool = False) -> None:
        rule = f"KEY\nKEY: {part}" if isinstance(part, str) else f"%json {json.dumps(part)}"
        grammar = str(part) if is_grammar else f"{HEADER}\nstart: {rule}"
        self._matcher = LLMatcher(_bytes(), grammar, log_level=0, limits=LIMITS)
        self._matcher.compute_bitmask()
        #: Why it cannot be used, or nothing.
        self.fault = reason(self._matcher) if self._matcher.is_error() else ""
        self.nothing_fits = self.fault.startswith("Unsatisfiable")

    def takes(self, value: object) -> bool:
        return self.takes_text(json.dumps(value, ensure_ascii=False))

    def takes_text(self, text: str) -> bool:
        matcher, tokens = self._matcher.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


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
