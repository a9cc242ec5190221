"""Units after a number, and fractions."""

import re
import unicodedata

from msr_text._english.numbers import amount, ordinal
from msr_text._english.rules import (
    END,
    NUMBER,
    START,
    Match,
    after,
    any_of,
    describes_a_noun,
    full_stop,
    rule,
    spaced,
    table,
    word_after,
    word_before,
    words,
)
from msr_text._english.sums import is_in_a_sum

#: A "+" stands where the plural has its "s".
_UNITS = table(
    """km=kilometre+; m=metre+; cm=centimetre+; mm=millimetre+; µm=micrometre+; μm=micrometre+; nm=nanometre+;
    mi=mile+; yd=yard+; ft=foot; in=inch; ha=hectare+; kg=kilogram+; g=gram+; mg=milligram+; µg=microgram+;
    μg=microgram+; mcg=microgram+; lb=pound+; lbs=pound+; oz=ounce+; fl oz=fluid ounce+; L=litre+; l=litre+;
    dL=decilitre+; cl=centilitre+; mL=millilitre+; ml=millilitre+; gal=gallon+; qt=quart+; tsp=teaspoon+;
    tbsp=tablespoon+; Tbsp=tablespoon+; h=hour+; hr=hour+; hrs=hour+; min=minute+; mins=minute+; s=second+;
    sec=second+; secs=second+; ms=millisecond+; µs=microsecond+; μs=microsecond+; ns=nanosecond+; yr=year+;
    yrs=year+; mo=month+; mph=mile+ per hour; kph=kilometre+ per hour; mpg=mile+ per gallon;
    rpm=revolution+ per minute; bpm=beat+ per minute; fps=frame+ per second; ppm=part+ per million;
    °C=degree+ Celsius; ° C=degree+ Celsius; ℃=degree+ Celsius; °F=degree+ Fahrenheit; ° F=degree+ Fahrenheit;
    ℉=degree+ Fahrenheit; °N=degree+ north; °S=degree+ south; °E=degree+ east; °W=degree+ west; °=degree+;
    %=percent; ‰=per mille; W=watt+; kW=kilowatt+; MW=megawatt+; GW=gigawatt+; Wh=watt hour+;
    kWh=kilowatt hour+; MWh=megawatt hour+; V=volt+; mV=millivolt+; kV=kilovolt+; mA=milliamp+;
    mAh=milliamp hour+; Ω=ohm+; kΩ=kilo-ohm+; Hz=hertz; kHz=kilohertz; MHz=megahertz; GHz=gigahertz;
    dB=decibel+; J=joule+; kJ=kilojoule+; cal=calorie+; kcal=kilocalorie+; N=newton+; Pa=pascal+;
    kPa=kilopascal+; hPa=hectopascal+; MPa=megapascal+; psi=pound+ per square inch; hp=horsepower;
    mmHg=millimetre+ of mercury; mol=mole+; mmol=millimole+; kB=kilobyte+; KB=kilobyte+; MB=megabyte+;
    GB=gigabyte+; TB=terabyte+; KiB=kibibyte+; MiB=mebibyte+; GiB=gibibyte+; kbps=kilobit+ per second;
    Mbps=megabit+ per second; Gbps=gigabit+ per second; px=pixel+"""
)
_ODD_PLURALS = {"foot": "feet", "inch": "inches"}
_PER = words("second minute hour day night week month year person unit item mile litre liter gallon share")
# "in" is a word far more often than a unit.
_NAME = any_of([name for name in _UNITS if name != "in"])
_INCHES = r"(?<=\d)in|in(?=\.,? [a-z]| ?[x×] ?\d|[²³])|(?<=sq )in|(?<=sq\. )in"
_POWER = r"(?:[²³]|\^[23]|(?<=m)[23])?"
UNIT = rf"(?:(?:sq|cu)\.? )?(?:{_NAME}|{_INCHES}){_POWER}(?![\w'’&]|[.-][^\W\d]\b)"
_PARTS = re.compile(r"(?:(sq|cu)\.? )?(.+?)\^?([²³23]?)")
_MEASURES = words("cup teaspoon tablespoon pound ounce inch mile hour litre liter pint gallon acre")
_NAMED_FRACTIONS = {2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 16, 32, 64, 100}
_SAID_AS_A_PAIR = words("24/7 9/11 50/50 20/20")


def _unit(written: str, plural: bool, is_divisor: bool = False) -> str:
    parts = _PARTS.fullmatch(written)
    assert parts is not None
    name = _UNITS[parts[2]]
    name = _ODD_PLURALS.get(name, name).replace("+", "s") if plural else name.replace("+", "")
    if not (power := parts[1] or parts[3]):
        return name
    is_square = power in ("sq", "²", "2")
    if is_divisor and name == "second":
        return f"{name} {'squared' if is_square else 'cubed'}"
    return f"{'square' if is_square else 'cubic'} {name}"


def _measure(match: Match) -> str:
    number, gap, unit = match["number"], match["gap"], match["unit"]
    is_decade = unit == "s" and not gap and re.fullmatch(r"(?:1\d|20)\d0|[1-9]0", number)
    # "12 W Main Street" has no watts, and "2m + 3" no metres.
    is_letter = len(unit) == 1 and unit.isalpha() and not match["per"]
    if is_decade or (
        is_letter and ((unit in "NW" and re.match(r" [A-Z]|-\d", after(match))) or is_in_a_sum(match))
    ):
        return match[0]
    said = _unit(unit, number != "1" and gap != "-" and not describes_a_noun(match))
    if match["per"]:
        said += f" per {_unit(match['per'], False, is_divisor=True)}"
    return spaced(match, f"{amount(number)} {said}") + full_stop(match)


def _named(top: int, bottom: int) -> str:
    name = {2: "half", 4: "quarter", 100: "hundredth"}.get(bottom) or ordinal(bottom)
    return f"{top} {name}{'s' * (top != 1)}"


def _fraction(match: Match) -> str:
    whole, top, bottom, unit = match["whole"], int(match["top"]), int(match["bottom"]), match["unit"]
    measure = match["measure"] or (unit and _unit(unit, False))
    is_part = bool(whole or measure or word_after(match) == "of" or is_in_a_sum(match))
    is_score = bottom in (10, 100) or word_after(match) == "stars" or top == bottom
    if not (is_part and 0 < top < bottom) and (is_score or top > bottom or bottom not in _NAMED_FRACTIONS):
        return _not_a_fraction(match, top, bottom)
    said = _named(top, bottom) if bottom in _NAMED_FRACTIONS else f"{top} over {bottom}"
    if whole:
        said = f"{amount(whole)} and {re.sub(r'^1 (?=[hq]|third)', 'a ', said)}"
        measure = match["measure"] or (unit and _unit(unit, True))
        return f"{said} {measure}" if measure else said
    if not measure:
        return said
    if unit in ("%", "‰"):
        return f"{said} {measure}"
    article = "an" if measure.startswith(("a", "i", "ou", "hour")) else "a"
    return f"{'half' if said == '1 half' else said + ' of'} {article} {measure.removesuffix('s')}"


def _not_a_fraction(match: Match, top: int, bottom: int) -> str:
    start, end = match.start("top") - match.start(), match.end("bottom") - match.start()
    if f"{top}/{bottom}" in _SAID_AS_A_PAIR or 1900 <= top <= 2099:
        joint = " "
    else:
        is_score = top <= bottom and (
            word_before(match) in ("scored", "rated") or bottom in (5, 10, 100, top)
        )
        joint = " out of " if is_score and not is_in_a_sum(match) else " over "
    return f"{match[0][:start]}{top}{joint}{bottom}{match[0][end:]}"


def _as_figures(match: Match) -> str:
    figures = unicodedata.normalize("NFKC", match[0]).replace("⁄", "/")
    return f" {figures}" if match.string[match.start() - 1 : match.start()].isdecimal() else figures


def _height(match: Match) -> str:
    return f"{match[1]} foot {match[2]}"


def _per(match: Match) -> str:
    return f" per {match[1] or _unit(match[2], False, is_divisor=True)}"


FRACTIONS = [
    rule("[¼-¾⅐-⅞⁄]", lambda match: "/" if match[0] == "⁄" else _as_figures(match)),
    rule(
        rf"{START}(?<![/,])(?:(?P<whole>\d{{1,3}})[ -](?=\d\d?/))?(?P<top>\d{{1,9}})/(?P<bottom>\d{{1,9}})"
        rf"(?:(?:ths?|rds?)\b|[ -](?P<measure>{any_of(_MEASURES)}(?:e?s)?)\b| ?(?P<unit>{UNIT})|{END})"
        r"(?![/,]\d)",
        _fraction,
    ),
]

UNITS = [
    rule(rf"{START}(\d)['′’] ?(1[01]|\d)(?:[\"″”]|'')", _height),
    rule(rf"{START}({NUMBER})(?:″|[\"”](?= (?:long|wide|tall|high|deep|thick)\b))", r"\1in"),
    rule(rf"{START}({NUMBER})['′’](?= (?:long|wide|tall|high|deep)\b)", r"\1 ft"),
    rule(r"(?<=\dh)(?=\d\d?m)", " "),
    rule(r"(?<=\dh )(\d\d?)m\b", r"\1 min"),
    rule(
        rf"{START}(?P<number>{NUMBER})(?P<gap>[ -]?)(?P<unit>{UNIT})(?:/(?P<per>{UNIT}))?"
        r"(?:(?:(?<=ft|lb|oz|in|sp|hr|mi)|(?<=lbs|hrs|sec))\.)?",
        _measure,
    ),
    rule(rf"(?<=[\ds])/(?:({any_of(_PER)})\b|(?=\w\w|h\b)({UNIT}))", _per),
    rule(r"\bkm/h\b", "kilometres per hour"),
    rule(r"°[CF]\b|[℃℉]", lambda match: spaced(match, _unit(match[0], True))),
]
