"""What a voice should say for a piece of text."""

import re
import unicodedata

from msr_text._markdown import without_marks
from msr_text._math import MATH, inside
from msr_text._reasoning import ReasoningFilter
from msr_text._scripts import foreign_words

_EMOJI = (
    "\U0001f000-\U0001faff\u2600-\u266c\u2670-\u27bf\u2b00-\u2bff\u231a\u231b\u2328\u23cf\u23e9-\u23fa"
    "\u25a0-\u25ff\u2934\u2935\u21a9\u21aa\u3030\u303d\u3297\u3299\u2122\u00ae\u2022"
)
# Joiners and tags build one emoji from several.
_EMOJI_RUN = (
    f"(?:[{_EMOJI}]|[\u2139\u2194-\u2199\u24c2\u00a9]\ufe0f)[{_EMOJI}\u200d\ufe0f\U000e0020-\U000e007f]*"
)
_LEFT_OUT = re.compile(f" ?{_EMOJI_RUN}(?: ?{_EMOJI_RUN})*+ ?")
# eSpeak knows only the plain forms of digits in other scripts, and of circled, wide and mathematical letters.
_OTHER_DIGIT = re.compile(r"(?![0-9])\d")
_STYLED = re.compile("[\u2460-\u2473\uff21-\uff3a\uff41-\uff5a\U0001d400-\U0001d7cb]")
_RARE_ACCENTED = re.compile("[\u1e00-\u1ef9]")
_COMMAS = re.compile(",,+")
_ELLIPSIS = re.compile(r" ?(?:\.{3,}+|…++|\.(?: \.)++) ?")
_INVISIBLE = re.compile("[\ufe0e\ufe0f\u20e3\u200b\u00ad\ufeff]")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[\u00a0\u2009\u202f](?=\d{3}\b)")
_STRAY_MATH_MARKS = re.compile(r"\\[()\[\]]|(?<!\$)\$\$(?!\$)")
_LOOKALIKES = str.maketrans({"\u2010": "-", "\u2011": "-", "\u2012": "-", "‼": "!", "⁉": "?", "\u2126": "Ω"})


def spoken_form(text: str, language: str) -> str:
    """`text` as a person would say it in `language`, a tag such as "en-US", "en_GB" or "de".

    In English, numbers, dates, prices, units, addresses and formulas become words. In every language, emoji,
    Markdown's marks, an opening `<think>` section and words in a script that it cannot say are left out.
    """
    return " ".join(phrases_and_unsaid(text, language)[0])


def phrases_and_unsaid(text: str, language: str) -> tuple[list[str], list[str]]:
    """The spoken form, parted at its ellipses; and the words that are left out for their script."""
    base, _, region = language.lower().replace("_", "-").partition("-")
    reasoning = ReasoningFilter()
    text = without_marks(reasoning.feed(text) + reasoning.end())
    text = _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), text)
    text = _STYLED.sub(lambda letter: unicodedata.normalize("NFKC", letter[0]), text)
    foreign = foreign_words(base)
    unsaid = foreign.findall(text)
    # Such a word leaves the same pause as an emoji.
    text = _LEFT_OUT.sub(_pause, foreign.sub("\N{WHITE SQUARE}", text))
    text = _INVISIBLE.sub("", _COMMAS.sub(",", text)).translate(_LOOKALIKES)
    if base == "en":
        # Not at import, which `msr check` waits for.
        from msr_text._english import in_words

        text = _RARE_ACCENTED.sub(lambda letter: unicodedata.normalize("NFD", letter[0])[0], text)
        text = _THOUSANDS_SPACE.sub(",", text)
        text = in_words(re.sub(r"[^\S\n]+", " ", text), american=region.startswith("us"))
    else:
        text = MATH.sub(lambda formula: inside(formula[0]), text)
    return _ELLIPSIS.sub(_hesitation, _STRAY_MATH_MARKS.sub("", text)).split("…"), unsaid


def _hesitation(dots: re.Match[str]) -> str:
    """eSpeak makes no pause for an ellipsis, and joins the words around it. One within a sentence stays."""
    left, right = _neighbours(dots)
    if left in '(["“‘\n' or (right and right in ",;:!?"):
        return ""
    if left in ",;:!?":
        return "…"
    return "." if right in ')]"”’\n' else ",…"


def _neighbours(match: re.Match[str]) -> tuple[str, str]:
    text, (start, end) = match.string, match.span()
    return text[max(start - 1, 0) : start], text[end : end + 1]


def _pause(gap: re.Match[str]) -> str:
    """What stands for something unsaid: between two words, a short pause."""
    left, right = _neighbours(gap)
    if not left or not right or right in ".,;:!?)":
        return ""
    return ", " if left.isalnum() and right.isalnum() and gap[0].strip() not in "™®" else " "
