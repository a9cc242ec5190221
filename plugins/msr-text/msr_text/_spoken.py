"""What a voice should say for a piece of text."""

import re

from msr_text._markdown import without_marks
from msr_text._math import MATH, inside
from msr_text._reasoning import ReasoningFilter

_EMOJI = (
    "\U0001f000-\U0001faff\u2600-\u266c\u2670-\u27bf\u2b00-\u2bff\u231a\u231b\u2328\u23cf\u23e9-\u23fa"
    "\u25a0-\u25ff\u2934\u2935\u21a9\u21aa\u3030\u303d\u3297\u3299\u2122\u00ae\u2022"
)
# Joiners and tags build one emoji from several.
_EMOJI_RUN = (
    f"(?:[{_EMOJI}]|[\u2139\u2194-\u2199\u24c2\u00a9]\ufe0f)[{_EMOJI}\u200d\ufe0f\U000e0020-\U000e007f]*"
)
# For a voice of another language, eSpeak says "Chinese letter" or the like for each of these.
_SCRIPTS = {
    "\u3005\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af": ("zh", "cmn", "yue", "hak", "ja"),
    "\u3041-\u30ff": ("ja",),
}
_FOREIGN_TO_ENGLISH = "\u0590-\u06ff\u0e00-\u0eff"
_INVISIBLE = re.compile("[\ufe0e\ufe0f\u20e3\u200b\u00ad\ufeff]")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[\u00a0\u2009\u202f](?=\d{3}\b)")
_STRAY_MATH_MARKS = re.compile(r"\\[()\[\]]|(?<!\$)\$\$(?!\$)")
_LOOKALIKES = str.maketrans({"\u2010": "-", "\u2011": "-", "\u2012": "-", "‼": "!", "⁉": "?", "\u2126": "Ω"})


def spoken_form(text: str, language: str) -> str:
    """`text` as a person would say it in `language`, a tag such as "en-US", "en_GB" or "de".

    In English, numbers, dates, prices, units, addresses and formulas become words. In every language, emoji,
    Markdown's marks and an opening `<think>` section are left out.
    """
    base, _, region = language.lower().replace("_", "-").partition("-")
    reasoning = ReasoningFilter()
    text = without_marks(reasoning.feed(text) + reasoning.end())
    unsaid = "".join(script for script, languages in _SCRIPTS.items() if base not in languages)
    unsaid += _FOREIGN_TO_ENGLISH if base == "en" else ""
    run = f"{_EMOJI_RUN}|[{unsaid}]+" if unsaid else _EMOJI_RUN
    text = re.sub(f" ?(?:{run})(?: ?(?:{run}))*+ ?", _pause, text)
    text = _INVISIBLE.sub("", text).translate(_LOOKALIKES)
    if base == "en":
        # Not at import, which `msr check` waits for.
        from msr_text._english import in_words

        text = _THOUSANDS_SPACE.sub(",", text)
        text = in_words(re.sub(r"[^\S\n]+", " ", text), american=region.startswith("us"))
    else:
        text = MATH.sub(lambda formula: inside(formula[0]), text)
    return _STRAY_MATH_MARKS.sub("", text)


def _pause(gap: re.Match[str]) -> str:
    """What stands for something unsaid: between two words, a short pause."""
    left, right = gap.string[max(gap.start() - 1, 0) : gap.start()], gap.string[gap.end() : gap.end() + 1]
    if not left or not right or right in ".,;:!?)":
        return ""
    return ", " if left.isalnum() and right.isalnum() and gap[0].strip() not in "™®" else " "
