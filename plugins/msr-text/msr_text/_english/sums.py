"""Signs, operators, powers and ranges. A dash is a minus, a "to" or a pause, by what stands around it."""

import re
import unicodedata

from msr_text._english.rules import (
    CURRENCY,
    NUMBER,
    START,
    Match,
    after,
    any_of,
    before,
    is_plural,
    rule,
    spaced,
    table,
    word_before,
    words,
)

#: eSpeak takes a lone "a" for the article.
LETTER_A = "eigh"
SYMBOLS = table(
    """≤=is less than or equal to; ≥=is greater than or equal to; ≠=is not equal to; ≈=is approximately;
    ±=plus or minus; +/-=plus or minus; ÷=divided by; −=minus; √=the square root of; ∞=infinity; π=pi; →=to;
    ⇒=implies; ∑=the sum of; ∫=the integral of; ∈=in"""
)
SYMBOLS |= {"<=": SYMBOLS["≤"], ">=": SYMBOLS["≥"], "!=": SYMBOLS["≠"], "->": "to", "==": "equals"}

_VARIABLE = r"(?<![^\W\d])(?<!['’])[a-z](?![^\W\d²³])"
_TERMS = rf"(?:[-+−–*/×÷^()\d ²³$€£%]|[.,](?=\d)|{_VARIABLE})"
_SUM_GOES_ON = re.compile(rf"{_TERMS}{{0,50}}?(?:=|equals\b|times \d|[+*÷] ?[\d(])")
_SUM_SO_FAR = re.compile(
    rf"(?:[\w)] ?[+*÷]|\d times |= |\b[xyz]=|"
    rf"\b(?i:what is|what's|calculate|compute|solve|evaluate)\b){_TERMS}{{0,30}}\Z"
)
_LABELS = words("step day week chapter part phase level option item question page section lesson stage")
_SUFFIX = r"(?:[^\W\d]{1,4}|%|°[CF]?| ?(?i:[ap]\.m\.|[ap]m))?"
_OPERAND_ENDS = rf"(?:(?<=[\d)²³%])|(?<={_VARIABLE}))"
_OPERAND = rf"(?:[-−(]{{0,2}}{CURRENCY}?\.?\d|\(?{_VARIABLE})"
_SPACED_SIGNS = {"<": "is less than", ">": "is greater than"}


def is_in_a_sum(match: Match) -> bool:
    return bool(_SUM_GOES_ON.match(after(match)) or _SUM_SO_FAR.search(before(match)))


def power(exponent: str) -> str:
    return {"2": "squared", "3": "cubed"}.get(exponent) or f"to the power of {exponent}"


def _raised(match: Match) -> str:
    exponent = unicodedata.normalize("NFKC", match[0]).strip("^(){}")
    return spaced(match, power(re.sub("[-−]", "minus ", exponent)))


def _between_numbers(match: Match) -> str:
    left, suffix, dash, right = match["left"], match["suffix"], match["dash"], match["right"]
    is_spaced = dash != dash.strip()
    is_label = word_before(match) in _LABELS or re.match(CURRENCY, after(match))
    if is_spaced and is_label and not (is_in_a_sum(match) or re.search(rf"{CURRENCY}\Z", before(match))):
        return f"{left}{suffix}, "
    goes_down = float(left.replace(",", "")) >= float(right.replace(",", ""))
    # "9:30 - 5:00" and "1939 - 45" go down as written, and are ranges all the same.
    is_bare = not (
        suffix or before(match).endswith(":") or len(left) == 4 or after(match)[len(right) :][:1] == ":"
    )
    is_minus = is_in_a_sum(match) or (is_spaced and goes_down and is_bare and not _is_counted(match, right))
    return f"{left}{suffix} {'minus' if is_minus else 'to'} "


def _is_counted(match: Match, right: str) -> bool:
    following = re.match(r" (\w+)", after(match)[len(right) :])
    return following is not None and is_plural(following[1])


def _by_a_variable(match: Match) -> str:
    around = f"{before(match)[-4:]}\0{after(match)[:2]}"
    is_plain = re.search(r"\d [b-z]\0" if match[0] == "-" else r"\b[b-z]\0\d|\d\0[-−(]", around)
    return " minus " if is_plain or is_in_a_sum(match) else match[0]


def _coefficient(match: Match) -> str:
    is_term = re.match(r"[-+=^²³]| [-+=] ", after(match)) or is_in_a_sum(match)
    is_range = re.match(rf"-{NUMBER}x", after(match)) and not is_in_a_sum(match)
    return f"{match[1]} {match[2]}" if is_term and not is_range else match[0]


def _times(match: Match) -> str:
    """A room is 3 by 4, and 3 times 4 is 12."""
    is_product = (
        match[0].strip() in "*·" or is_in_a_sum(match) or re.match(r"10(?:\^|[⁰-⁹⁻¹²³])", after(match))
    )
    is_size = not is_product and (match[0] == match[0].strip() or re.match(rf"{NUMBER} ?[a-z]", after(match)))
    return " by " if is_size and not re.match(rf"{NUMBER} is\b", after(match)) else " times "


def _compared(match: Match) -> str:
    follows_operand = re.search(rf"{_OPERAND_ENDS} ?\Z", before(match)) is not None
    said = _SPACED_SIGNS[match[0]]
    return spaced(match, said if follows_operand else said.removeprefix("is "))


DASHES = [
    rule(rf"{START}({NUMBER})[eE]([-+]?)(\d{{1,3}})\b", r"\1 times 10^\2\3"),
    rule(r"(?<=[\d)])(?:(?<!\b0)x(?=\d)|(?: x | ?[×·] ?|\*| \* )(?=[-−(]{0,2}\.?\d))", _times),
    rule(rf"{START}({NUMBER})([a-cnxyz])(?![^\W²³])", _coefficient),
    rule(
        rf"{START}(?P<left>{NUMBER})(?P<suffix>{_SUFFIX})(?P<dash>[-–]| [-–] )"
        rf"(?={CURRENCY}?(?P<right>{NUMBER})(?!/\d))",
        _between_numbers,
    ),
    rule(r"(?<=/\d)[-–](?=\d/\d)", lambda match: " minus " if is_in_a_sum(match) else " to "),
    rule(rf"{_OPERAND_ENDS}(?:[-–]| [-–] )(?={_OPERAND})", _by_a_variable),
    rule(
        rf"(?<![^\s(\[{{=:,;<>≤≥≈~*/×÷+\"“'])[-–](?={CURRENCY}?\.?\d|[¼-¾∞π√])",
        lambda match: "minus " if before(match)[-1:] != ":" else " minus ",
    ),
    rule(rf"(?:(?<==)|(?<== ))-(?={_VARIABLE}|\()", "minus "),
]

SIGNS = [
    rule(r"(?<=[\d)])\*\*(?=\d)", "^"),
    rule(
        rf"(?:(?<=[\d)π])|(?<={_VARIABLE})|(?<=mc))"
        rf"(?:⁻?[⁰¹²³⁴-⁹ⁿ]{{1,9}}|\^[-+]?(?:{NUMBER}|[a-z]\b)|\^[({{]-?\w{{1,9}}[)}}])",
        _raised,
    ),
    rule(any_of(SYMBOLS), lambda match: spaced(match, SYMBOLS[match[0]])),
    rule(rf"{_OPERAND_ENDS}(?:\*| \* )(?={_OPERAND})| ?× ?(?=\w)", " times "),
    rule(rf"{_OPERAND_ENDS} / (?={_OPERAND})", " divided by "),
    rule(rf"(?<![<>=-])[<>](?= ?(?:minus |{CURRENCY})?\.?\d)|(?<= )[<>](?= {_VARIABLE})", _compared),
    rule(r"(?<![=!<>])=(?!=)", lambda match: spaced(match, "equals")),
    rule(r"(?<!\+)\+(?!\+)", lambda match: spaced(match, "plus")),
    rule(r"\ba(?= (?:equals|squared|cubed|plus (?:\d|[a-z]\b)))", LETTER_A),
    rule(r"(?<![\w/])~ ?(?=\.?\d|minus )", "about "),
    rule(r"(?<![\w&])#(?=\d{1,5}\b)", "number "),
    rule(
        rf"{START}({NUMBER})[x×](?= [a-z]{{2}}|[.,!]|\Z)(?! (?:plus|minus|equals|squared|cubed)\b)",
        r"\1 times",
    ),
    rule(rf"{START}({NUMBER})[kK]\b", r"\1 K"),
    rule(r"(?<=\d):(?=\d)", " to "),
]
