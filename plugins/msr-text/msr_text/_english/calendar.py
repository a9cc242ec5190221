"""Dates, times of day, years and decades."""

import re

from msr_text._english.numbers import tens, year
from msr_text._english.rules import (
    END,
    START,
    Match,
    Rule,
    after,
    any_of,
    before,
    full_stop,
    is_plural,
    rule,
    word_after,
    word_before,
    words,
)

_MONTHS: list[str] = re.findall(
    r"\w+", "January February March April May June July August September October November December"
)
_DAYS: list[str] = re.findall(r"\w+", "Monday Tuesday Wednesday Thursday Friday Saturday Sunday")
_IN_FULL = {name[:3]: name for name in _MONTHS + _DAYS}
_MONTH = rf"(?:{any_of(_MONTHS)}\b|(?:Sept|{any_of([name[:3] for name in _MONTHS if name != 'May'])})\b\.?)"
_WEEKDAY = rf"(?:{any_of(_DAYS)}\b|(?:Tues|Thurs|{any_of([name[:3] for name in _DAYS])})\b\.?)"
_DAY = r"(3[01]|[12]\d|0?[1-9])(?:st|nd|rd|th)?"
_DAYS_FROM_TO = rf"{_DAY}(?:(?:-| ?– ?| to ){_DAY})?"
_HALF_OF_DAY = r"(?i:([ap])(?:\.m\b\.?|m\b))"
_ERA = r"(?:BCE?|AD|CE|B\.C\.(?:E\.)?|A\.D\.)(?!\w)"

_BEFORE_A_YEAR = words("in since until till year circa c ad during early late mid before after born died")
_BEFORE_A_YEAR |= {month.lower() for month in _MONTHS}
_MAYBE_BEFORE_A_YEAR = words("from by between of around")
_ARITHMETIC = words("plus minus times equals over divided than")
_BEFORE_A_RATIO = words("ratio odds scale score")
_YEARS_SO_FAR = re.compile(r"\b(?:[Ff]rom|[Bb]etween|[Ii]n) 1\d{3} (?:to|and|or) \Z|\(1\d{3} to \Z")


def _date(match: Match, year_written: str, month: int, day: int) -> str:
    if not (1 <= month <= 12 and 1 <= day <= 31):
        return match[0]
    said = f"{_MONTHS[month - 1]} {day}th"
    if not year_written:
        return said
    return f"{said}, {year(int(year_written)) if len(year_written) == 4 else _minutes(year_written)}"


def _iso_date(match: Match) -> str:
    said = _date(match, match[1], int(match[3]), int(match[4]))
    return said + ", at " if match[5] and said != match[0] else said


def _days(first: str, last: str | None, article: str = "") -> str:
    return f"{int(first)}th" + (f" to {article}{int(last)}th" if last else "")


def _month_first(match: Match) -> str:
    # In "In May 20 people came", the number is no day.
    if is_plural(word_after(match)) and word_before(match) != "on":
        return match[0]
    said = f"{_IN_FULL[match[1][:3]]} {_days(match[2], match[3])}"
    return f"{said}, {year(int(match[4]))}" if match[4] else said


def _day_first(match: Match) -> str:
    article = "" if word_before(match) == "the" else "the "
    said = f"{article}{_days(match[1], match[2], 'the ')} of {_IN_FULL[match[3][:3]]}"
    return f"{said} {year(int(match[4]))}" if match[4] else said + full_stop(match)


def _minutes(written: str) -> str:
    return f"oh {int(written)}" if written.startswith("0") else written


def _time(match: Match) -> str:
    hour, minutes, seconds, half = int(match[1]), match[2] or "00", match[3], match[4]
    if not half and {word_before(match), word_after(match)} & _BEFORE_A_RATIO:
        return match[0]
    if minutes != "00":
        said = f"{hour} {_minutes(minutes)}"
    elif half:
        said = str(hour)
    else:
        said = "midnight" if hour in (0, 24) else f"{hour} hundred" if hour > 12 else f"{hour} o'clock"
    if seconds and int(seconds):
        said += f" and {int(seconds)} second{'s' * (int(seconds) != 1)}"
    if half:
        said += f" {half.upper()}M{full_stop(match)}"
    return said + " UTC" * match[0].endswith("Z")


def _is_year(match: Match) -> bool:
    number, previous, following = int(match[0]), word_before(match), word_after(match)
    if previous in _ARITHMETIC or following in _ARITHMETIC:
        return False
    if previous in _BEFORE_A_YEAR or _YEARS_SO_FAR.search(before(match)):
        # "In 1874 workers built it" has a year, and "in 1500 cases" hardly.
        return not (is_plural(following) and number < 1700)
    if is_plural(following):
        return previous == "the" and number >= 1900
    if previous in _MAYBE_BEFORE_A_YEAR or re.match(r" to 1\d{3}\b", after(match)):
        return True
    return number >= (1900 if previous in ("is", "are") else 1500)


def _era(match: Match) -> str:
    said = year(int(match[1])) if len(match[1]) == 4 else match[1]
    return f"{said} {'-'.join(match[2].replace('.', ''))}{full_stop(match)}"


def _in_full(match: Match) -> str:
    return _IN_FULL[match[0][:3]]


def date_rules(american: bool) -> list[Rule]:
    def in_figures(match: Match) -> str:
        first, second = int(match[1]), int(match[3])
        month_first = second > 12 or (american and match[2] != "." and first <= 12)
        month, day = (first, second) if month_first else (second, first)
        return _date(match, match[4], month, day)

    return [
        rule(rf"{START}([12]\d{{3}})([-/])(\d\d)\2(\d\d)(?:(T)(?=\d\d:)|{END}(?!-\d))", _iso_date),
        rule(rf"{START}(?<![-/])(\d\d?)([-/.])(\d\d?)\2([12]\d{{3}}){END}", in_figures),
        rule(rf"{START}(?<!/)(\d\d?)(/)(\d\d?)/(\d\d){END}(?!/)", in_figures),
        rule(r"(?:(?<=\b[Oo]n )|(?<=\bdue ))(\d\d?)(/)(\d\d?)()(?![\w/]|\.\d| of\b| cup)", in_figures),
        rule(rf"\b({_WEEKDAY}) ?[-–] ?({_WEEKDAY})", lambda m: _span(m) + full_stop(m)),
        rule(rf"\b({_MONTH}) ?[-–] ?({_MONTH})", lambda m: _span(m) + full_stop(m)),
        rule(rf"\b{_WEEKDAY}(?=,? (?:{_MONTH} \d|\d\d?(?:st|nd|rd|th)? {_MONTH}))", _in_full),
        rule(rf"(?<=\d) ?[-–] ?(?={_MONTH} \d)", " to "),
        rule(
            rf"{START}(?<![:,$€£]){_DAYS_FROM_TO} (?:of )?({_MONTH})(?! \d\d?\b)(?:,? ([12]\d{{3}})\b)?",
            _day_first,
        ),
        rule(rf"\b({_MONTH}) {_DAYS_FROM_TO}{END}(?![:,]\d|%)(?:,? ([12]\d{{3}})\b)?", _month_first),
        rule(rf"\b{_MONTH}(?= [12]\d{{3}}\b)", _in_full),
    ]


def _span(match: Match) -> str:
    return f"{_IN_FULL[match[1][:3]]} to {_IN_FULL[match[2][:3]]}"


TIMES = [
    rule(rf"{START}(?<![:$€£])(1[0-2]|0?[1-9])(?:[:.]([0-5]\d)(?::([0-5]\d))?)? ?{_HALF_OF_DAY}", _time),
    rule(rf"{START}(?<!\d:)(2[0-4]|[01]?\d):([0-5]\d)(?::([0-5]\d)(?:\.0+)?)?()Z?{END}(?!:\d)", _time),
    rule(r"\b(o'clock) o['’]clock", r"\1"),
]

YEARS = [
    rule(rf"{START}['’]?((?:1\d|20)\d0|[1-9]0)['’]?s\b", lambda match: tens(int(match[1]))),
    rule(rf"{START}(?<!,)(\d{{1,4}}) ?({_ERA})", _era),
    rule(r"\b(?:AD|A\.D\.)(?= \d)", "A-D"),
    rule(
        rf"{START}(?:1\d|20)\d\d{END}",
        lambda match: year(int(match[0])) if _is_year(match) else match[0],
    ),
]
