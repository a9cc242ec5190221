"""Abbreviations, and Roman numerals: Edward the third, but chapter nine."""

import re

from msr_text._english.numbers import ordinal
from msr_text._english.rules import (
    Match,
    after,
    any_of,
    before,
    full_stop,
    rule,
    table,
    word_after,
    word_before,
    words,
)

_TITLES = table(
    """Mr=Mister; Mrs=Missus; Ms=Miz; Dr=Doctor; Prof=Professor; St=Saint; Mt=Mount; Ft=Fort; Gen=General;
    Col=Colonel; Capt=Captain; Lt=Lieutenant; Sgt=Sergeant; Rev=Reverend; Gov=Governor; Sen=Senator;
    Rep=Representative; Pres=President"""
)
_AFTER_A_NAME = table(
    """St=Street; Dr=Drive; Ave=Avenue; Blvd=Boulevard; Rd=Road; Ln=Lane; Jr=Junior; Sr=Senior;
    Ltd=Limited; Corp=Corporation"""
)
_BEFORE_A_NUMBER = table(
    """no=number; nos=numbers; fig=figure; eq=equation; vol=volume; ch=chapter; p=page; pp=pages;
    apt=apartment; ext=extension; ca=circa; tel=telephone"""
)
_ANYWHERE = table(
    """e.g.=for example; i.e.=that is; etc.=et cetera; vs.=versus; vs=versus; approx.=approximately;
    dept.=department; w/o=without; and/or=and or"""
)
_COUNTED = words(
    """chapter part act scene book volume section article title appendix annex schedule table figure plate
    canto psalm phase stage type class grade level tier category division episode round war bowl mark"""
)
_RULERS = words(
    """Alexander Alfonso Amenhotep Benedict Boniface Carlos Catherine Charles Christian Clement Constantine
    Cleopatra Cyrus Darius David Edward Elizabeth Felipe Ferdinand Francis Frederick George Gregory Gustav
    Harald Harold Henry Innocent Isabella Ivan James John Justinian Leo Leopold Louis Malcolm Margrethe Mary
    Mehmed Murad Napoleon Nicholas Olaf Otto Paul Pedro Peter Philip Pius Ptolemy Rama Rameses Ramesses Ramses
    Richard Robert Selim Sixtus Suleiman Thutmose Urban Victor Wilhelm William Xerxes"""
)
_RANKS = re.compile(
    r"\b(?:King|Queen|Pope|Emperor|Empress|Tsar|Czar|Prince|Duke|Sultan|Pharaoh|Kaiser) (?:[A-Z]\w+ )?\Z"
)
_CLAUSE_START = re.compile(r"(?:\A|[.,!?:\n]\W*)\Z")
_NOT_AFTER_THE_PRONOUN = words("of is has in begins ends covers describes introduces reigned ruled died")
_ROMAN = r"(?=[IVXLC])C{0,3}(?:XC|XL|L?X{0,3})(?:IX|IV|V?I{0,3})(?<=[IVXLC])(?![\w/&+#]|-[^\W\dIVX]|\.\w)"
_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100}


def _value(numeral: str) -> int:
    values = [_VALUES[letter] for letter in numeral]
    return sum(
        -value if value < later else value for value, later in zip(values, [*values[1:], 0], strict=True)
    )


def _is_one(match: Match, is_ranked: bool) -> bool:
    """Whether an "I" after a name or a label is a numeral, which it is not in "tell Henry I came"."""
    name, following = match[1], word_after(match)
    if re.match(r"['’](?!s\b)", after(match)) or not name.istitle():
        return name == "war" and word_before(match) == "world"
    if re.match(r"\. [A-Z]", after(match)) and name in _RULERS and not is_ranked:
        return False
    if is_ranked or name == "War" or not following or following in _NOT_AFTER_THE_PRONOUN:
        return True
    if name not in _RULERS:
        return name != "Mark"
    is_subject = following == "was" and _CLAUSE_START.search(before(match)) is not None
    return is_subject or word_before(match) in ("of", "under", "by")


def _numeral(match: Match) -> str:
    name, numeral = match[1], match[2]
    is_ranked = name.istitle() and _RANKS.search(before(match)) is not None
    is_ruler, is_counted = is_ranked or name in _RULERS, name.lower() in _COUNTED
    if not (is_ruler or is_counted):
        # "John Smith III" is a son, and "Rocky III" a film.
        is_son = numeral == "III" and name.istitle() and re.search(r"\b[A-Z][a-z]*\.? \Z", before(match))
        return f"{name} the third" if is_son else match[0]
    if numeral == "I" and not _is_one(match, is_ranked):
        return match[0]
    is_initial = len(numeral) == 1 and is_ruler and not is_ranked and re.match(r"\. [A-Z]", after(match))
    if (
        is_initial
        or numeral in ("C", "L", "XL")
        or match[0] == "Malcolm X"
        or (numeral == "X" and name.islower())
    ):
        return match[0]
    return f"{name} the {ordinal(_value(numeral))}" if is_ruler else f"{name} {_value(numeral)}"


def _lone_numeral(match: Match) -> str:
    is_numbered = (
        re.search(r"\b[A-Z]\w{3,} \Z|\d,? (?:and |to |or )?\Z", before(match)) or after(match)[:1] == "."
    )
    is_drip = word_after(match) in ("drip", "fluids", "line", "bag", "therapy") or word_before(match) == "an"
    if match[0] == "IV" and (is_drip or not is_numbered):
        return "I-V"
    return "-".join(match[0]) if set(match[0]) == {"X"} else str(_value(match[0]))


def _after_a_name(match: Match) -> str:
    """Main St. is a street, and St. Louis a saint."""
    name = re.search(r"(\S+ )?(?:[A-Z][\w']*|\d+(?:st|nd|rd|th)),? \Z", before(match))
    if name is None:
        return match[0]
    if match[1] in _TITLES:
        has_house_number = re.search(r"\b\d{1,5} (?:[A-Z0-9][\w.]* ){1,3}\Z", before(match))
        is_title = match[1] == "Dr" and word_after(match).istitle()
        if not has_house_number and (is_title or not name[1] or name[1][-2] in ".!?"):
            return match[0]
    return _AFTER_A_NAME[match[1]] + full_stop(match)


def _anywhere(match: Match) -> str:
    return _ANYWHERE[match[0].lower()] + (full_stop(match) if match[0] in ("etc.", "dept.") else "")


ABBREVIATIONS = [
    rule(rf"(?<= )({any_of(_AFTER_A_NAME)})\b\.?", _after_a_name),
    rule(rf"\b({any_of(_TITLES)})\.(?= [A-Z])", lambda match: _TITLES[match[1]]),
    rule(r"\b(Mrs?|Ms|Dr|St)\b(?:\.(?= )|(?= [A-Z]))", lambda match: _TITLES[match[1]]),
    rule(
        rf"(?<![\w.])(?<!\d )(?!no\.)(?ai:({any_of(_BEFORE_A_NUMBER)}))\. ?(?=\d|[IVX]{{2}})",
        lambda match: f"{_BEFORE_A_NUMBER[match[1].lower()]} ",
    ),
    rule(rf"(?<![\w.])(?!VS\b)(?ai:{any_of(_ANYWHERE)})(?!\w)", _anywhere),
]

NUMERALS = [
    rule(r"\bWW(II|I)\b", lambda match: f"World War {len(match[1])}"),
    rule(rf"\b([^\W\d]{{2,30}}+) ({_ROMAN})", _numeral),
    rule(rf"(?<![\w/])(?=[IVX]{{2,}}+\b){_ROMAN}", _lone_numeral),
]
