"""Numbers as words. These rules come last: the others leave an amount in digits."""

import functools
import re

from unicode_rbnf import RbnfEngine

from msr_text._english.rules import END, NUMBER, START, Match, Rule, before, rule, word_before, words

_MOST_DIGITS = 18
# Without commas, a number this long is more likely an account's than an amount.
_LONG_CODE = 10
_BEFORE_A_CODE = words("code pin zip postcode ext extension id isbn call dial otp passcode")
_STATE = re.compile(r", [A-Z]{2} \Z")
_ENGINE = RbnfEngine.for_language("en")


@functools.lru_cache(maxsize=4096)
def _spelled(number: int, ruleset: str) -> str:
    return _ENGINE.format_number(number, ruleset_names=[f"spellout-{ruleset}"]).text.replace("-", " ")


def digits(text: str) -> str:
    return " ".join(_spelled(int(digit), "cardinal") for digit in text if digit.isdecimal())


def amount(number: str) -> str:
    """Written so that no later rule takes it for a year or a code."""
    whole, point, fraction = number.partition(".")
    return f"{int(whole):,}{point}{fraction}" if whole.isdecimal() else number


def year(number: int) -> str:
    # Those like 2005 are said as amounts, which differ between countries.
    return amount(str(number)) if number % 1000 < 10 else _spelled(number, "numbering-year")


def ordinal(number: int) -> str:
    return _spelled(number, "ordinal")


def tens(number: int) -> str:
    """A decade or an age: "sixties", "nineteen hundreds"."""
    said = _spelled(number, "numbering-year")
    return said[:-1] + "ies" if said.endswith("y") else said + "s"


def _is_code(match: Match) -> bool:
    written = match[0]
    if not written.isdecimal():
        return False
    if written.startswith("0") or (len(written) >= _LONG_CODE and not written.endswith("000")):
        return True
    is_zip_code = len(written) == 5 and _STATE.search(before(match)) is not None
    is_round = written.endswith("00")
    return is_zip_code or (len(written) >= 3 and not is_round and word_before(match) in _BEFORE_A_CODE)


def number_rules(american: bool) -> list[Rule]:
    # Elsewhere than in America it is "one hundred and five".
    style = "" if american else "-verbose"

    def cardinal(match: Match) -> str:
        if _is_code(match):
            return digits(match[0])
        whole, point, fraction = match[0].replace(",", "").partition(".")
        is_sayable = 0 < len(whole) <= _MOST_DIGITS
        said = _spelled(int(whole), f"cardinal{style}") if is_sayable else digits(whole)
        return f"{said} point {digits(fraction)}".lstrip() if point else said

    return [
        rule(
            rf"{START}(\d{{1,3}}(?:,\d{{3}}){{1,3}}|\d{{1,12}})(?i:st|nd|rd|th)(s?)\b",
            lambda match: _spelled(int(match[1].replace(",", "")), f"ordinal{style}") + match[2],
        ),
        rule(rf"{START}{NUMBER}{END}", cardinal),
    ]
