"""Web and mail addresses, phone numbers, and other numbers that are names and not amounts."""

import re
from urllib.parse import unquote

from msr_text._english.numbers import amount, digits
from msr_text._english.rules import END, START, Match, after, before, is_plural, rule, word_after
from msr_text._english.sums import is_in_a_sum
from msr_text._english.units import UNIT

_LABEL = r"[^\W_][\w-]{0,62}+"
_ENDINGS = "com|org|net|edu|gov|io|ai|dev|app|info|co|uk|de|fr|eu|ca|au"
# It stops before the punctuation that ends its sentence, or a bracket that it did not open.
_REST = r"(?:[^\s<>\"()]|\([^\s()]{0,80}\))*(?<![.,;:!?'’”\]])"
_MARKS = {".": "dot", "/": "slash", "@": "at", "-": "dash", "_": "underscore", "+": "plus", ":": "colon"}
_ABOUT_PHONES = re.compile(r"(?i)\b(?:call|(?:tele)?phone|tel|dial|fax|ring|mobile|hotline|number)\b")
_UNIT_NEXT = re.compile(rf" ?{UNIT}")


def _spelled_out(name: str) -> str:
    said = re.sub(r"[./@_+:-]", lambda mark: f" {_MARKS[mark[0]]} ", name)
    # eSpeak would make words of these.
    said = re.sub(r"(?<=dot )(?:io|ai|uk|eu|au|ca|de)\b", lambda end: "-".join(end[0].upper()), said)
    return " ".join(said.split())


def _web_address(match: Match) -> str:
    """As one would pass it on: with no scheme, "www", query or fragment."""
    address = re.sub(r"(?i)\A(?:\w+://)?(?:www\.)?|[?#].*", "", match[0]).rstrip("/")
    host, slash, path = address.partition("/")
    return _spelled_out(host + slash + re.sub(r"[^\w./]|_", " ", unquote(path)))


def _in_groups(number: str) -> str:
    return "plus " * number.startswith("+") + ", ".join(map(digits, re.findall(r"\d+", number)))


def _local_number(match: Match) -> str:
    """555-0142 is a phone's, and 500-1000 a range."""
    is_counted = is_plural(word_after(match)) or _UNIT_NEXT.match(after(match))
    is_named = match[1].startswith("0") or _ABOUT_PHONES.search(before(match)[-30:])
    looks_like_one = not (is_counted or is_in_a_sum(match)) and (is_named or int(match[1]) % 50)
    return _in_groups(match[0]) if looks_like_one else match[0]


def _phone(match: Match) -> str:
    is_phone = sum(map(str.isdecimal, match[0])) >= 8 and not is_in_a_sum(match)
    return _in_groups(match[0]) if is_phone else match[0]


def _dotted(match: Match) -> str:
    parts = [digits(part) if part.startswith("0") else amount(part) for part in match[2].split(".")]
    joint = " dot " if len(parts) == 4 and not match[1] else " point "
    return "version " * bool(match[1]) + joint.join(parts)


WEB = [
    rule(
        rf"(?<![\w.+-])[\w.+-]{{1,64}}+@{_LABEL}(?:\.{_LABEL}){{1,5}}", lambda match: _spelled_out(match[0])
    ),
    rule(rf"(?i)\b(?:(?:https?|ftp)://|www\.)\w{_REST}", _web_address),
    rule(rf"(?<![\w.@/-])(?:{_LABEL}\.){{1,5}}(?:{_ENDINGS})(?![\w-]|\.\w)(?:/{_REST})?", _web_address),
]

CODES = [
    # "12 000" is one amount.
    rule(
        rf"{START}(?<![+\d] )(?<!\+)[1-9]\d{{0,2}}(?: \d{{3}}){{0,4}} \d00{END}(?! \d)",
        lambda match: match[0].replace(" ", ",") if "000" in match[0] or len(match[0]) > 7 else match[0],
    ),
    rule(rf"{START}\+\d{{1,14}}+(?:[ .-]?\(\d{{1,4}}\) ?\d{{1,8}}+|[ .-]\d{{1,8}}+){{0,6}}{END}", _phone),
    rule(rf"{START}(?:1[ .-])?(?:\(\d{{3}}\) ?|\d{{3}}[.-])\d{{3}}[ .-]\d{{4}}(?![\w-])", _phone),
    rule(rf"{START}(?<!\d[,:])\(?0\d{{1,4}}\)?(?:[ -]\d{{2,8}}+){{1,4}}{END}(?!:\d)", _phone),
    rule(rf"{START}(?<![-,$€£])\d{{3}}-(\d{{4}}){END}(?!-\d|%)", _local_number),
    rule(
        rf"{START}(?<!\d-)\d{{1,10}}+(?:-\d{{1,10}}+){{2,9}}{END}",
        lambda match: match[0] if is_in_a_sum(match) else _in_groups(match[0]),
    ),
    rule(rf"{START}(v)(\d{{1,4}}(?:\.\d{{1,5}}){{1,3}}){END}", _dotted),
    rule(rf"{START}()(\d{{1,4}}(?:\.\d{{1,5}}){{2,3}}){END}", _dotted),
]
