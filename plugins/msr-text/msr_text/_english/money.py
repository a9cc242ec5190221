"""Prices: the sign is written first, and said last."""

from msr_text._english.numbers import amount
from msr_text._english.rules import (
    CURRENCY,
    END,
    NUMBER,
    START,
    Match,
    any_of,
    describes_a_noun,
    rule,
    spaced,
    table,
)
from msr_text._english.sums import is_in_a_sum

#: One, many, and the same of its hundredth.
_CURRENCIES = table(
    """$=dollar/dollars/cent/cents; USD=US dollar/US dollars/cent/cents; US$=US dollar/US dollars/cent/cents;
    €=euro/euros/cent/cents; EUR=euro/euros/cent/cents; £=pound/pounds/penny/pence;
    GBP=pound/pounds/penny/pence; ¥=yen/yen; JPY=yen/yen; CNY=yuan/yuan; ₹=rupee/rupees/paisa/paise;
    INR=rupee/rupees/paisa/paise; ₩=won/won; ₽=rouble/roubles; ₿=bitcoin/bitcoin; ¢=cent/cents;
    CHF=Swiss franc/Swiss francs; R$=real/reais/centavo/centavos;
    CAD=Canadian dollar/Canadian dollars/cent/cents; C$=Canadian dollar/Canadian dollars/cent/cents;
    AUD=Australian dollar/Australian dollars/cent/cents; A$=Australian dollar/Australian dollars/cent/cents;
    NZ$=New Zealand dollar/New Zealand dollars/cent/cents;
    HK$=Hong Kong dollar/Hong Kong dollars/cent/cents"""
)
_SCALES = table(
    "k=thousand; m=million; mm=million; mn=million; b=billion; bn=billion; t=trillion; tn=trillion"
)
_SIGN = rf"(?P<sign>{any_of(_CURRENCIES)})"
_SCALE = rf"(?P<scale>(?ai:{any_of(_SCALES)}| (?:bn|thousand|[mb]illion|trillion|lakh|crore))\b)?"


def _price(match: Match) -> str:
    one, many, *hundredth = _CURRENCIES[match["sign"]].split("/")
    if describes_a_noun(match):
        many = one
    number = amount(match["number"])
    whole, _, fraction = number.partition(".")
    if match["scale"]:
        scale = match["scale"].strip().lower()
        return spaced(match, f"{number} {_SCALES.get(scale, scale)} {many}")
    if not (hundredth and len(fraction) in (1, 2)):
        return spaced(match, f"{number} {one if number == '1' else many}")
    cents = int(fraction.ljust(2, "0"))
    parts = [f"{whole or 0} {one if whole == '1' else many}"] if whole.strip("0") or not cents else []
    if cents:
        parts.append(f"{cents} {hundredth[cents != 1]}")
    return spaced(match, " and ".join(parts))


def _from_to(match: Match) -> str:
    """The currency is said once: "five to ten dollars"."""
    low, high = (float(number.replace(",", "")) for number in (match[2], match[3]))
    if low >= high or is_in_a_sum(match):
        return match[0]
    has_cents = len(match[2].partition(".")[2]) == 2
    return f"{match[1] * has_cents}{amount(match[2])} to {match[1]}{match[3]}"


PRICE_RANGES = [rule(rf"(?<!\w)({CURRENCY})({NUMBER})(?:[-–]\1?| [-–] \1)({NUMBER})", _from_to)]

PRICES = [
    rule(rf"{START}(\d{{1,3}}),(\d\d)(?= ?€)", r"\1.\2"),
    rule(rf"({CURRENCY})[-−](?=\d)", r"minus \1"),
    # "$5 USD" and "$5 dollars" name it twice.
    rule(rf"\$({NUMBER}(?: [mb]illion)?) (?=USD|CAD|AUD|dollars?\b)", r"\1 "),
    rule(rf"(?<![^\W\d]){_SIGN} ?(?P<number>{NUMBER}){_SCALE}{END}", _price),
    rule(rf"{START}(?P<number>{NUMBER}){_SCALE} ?{_SIGN}(?!\w)", _price),
]
