"""English as a person would say it."""

import functools

from msr_text._english import addresses, calendar, capitals, latex, money, names, numbers, sums, units
from msr_text._english.rules import Rule


@functools.cache
def _rules(american: bool) -> list[Rule]:
    """The most particular come first: 2031-03-09 is a date before it is a code or a range."""
    return [
        *latex.FORMULAS,
        *capitals.SENTENCES,
        *addresses.WEB,
        *calendar.date_rules(american),
        *names.ABBREVIATIONS,
        *addresses.CODES,
        *names.NUMERALS,
        *money.PRICE_RANGES,
        *sums.DASHES,
        *calendar.TIMES,
        *money.PRICES,
        *units.FRACTIONS,
        *units.UNITS,
        *sums.SIGNS,
        *calendar.YEARS,
        *numbers.number_rules(american),
    ]


def in_words(text: str, american: bool) -> str:
    for pattern, say in _rules(american):
        text = pattern.sub(say, text)
    return text
