"""Finds LaTeX formulas, which the splitter keeps whole and a voice reads out."""

import re

#: With its marks, a formula is no longer than a word may be.
_LONGEST = 190
# As in Pandoc, a single "$" has no space on its inner side and no digit on its outer one. That spares prices.
MATH = re.compile(
    rf"""(?x:
      \\\( .{{1,{_LONGEST}}}? \\\)
    | \\\[ (?s:.){{1,{_LONGEST}}}? \\\]
    | \$\$ [^$]{{1,{_LONGEST}}} \$\$
    | (?<![\w\\$]) \$ (?![\s,.;:)]|\d[\d,.]*+\s[^\W\d]{{2}})
      (?:[^$\n]|(?<=\\)\$){{1,{_LONGEST}}}+ (?<![\s(/]) \$ (?![\w$])
    )"""
)
_OPEN_BLOCK = re.compile(r"\\\[|(?<!\$)\$\$(?![$.,])")
_OPEN_INLINE = re.compile(r"\\\(|(?<![\w\\$])\$(?![\s,.;:)$])[^$]*\Z")
# "$5 is" and "$5." are prices, while "$5 + x$" and "$5x = 1$" are formulas.
_PRICE = re.compile(r"\$\d(?:\S*[.,;:!?)] |\S* [^\W\d_]{2})")


def inside(formula: str) -> str:
    width = 2 if formula.startswith(("\\", "$$")) else 1
    return formula[width:-width]


def is_in_block(text: str) -> bool:
    """Whether `text` stops inside a displayed formula, which may go on in the next line."""
    return len(text) < _LONGEST and _OPEN_BLOCK.search(MATH.sub("", text)) is not None


def is_in_formula(text: str) -> bool:
    if len(text) >= _LONGEST or not ("$" in text or "\\" in text):
        return False
    opened = _OPEN_INLINE.search(MATH.sub("", text))
    return is_in_block(text) or (opened is not None and not _PRICE.match(opened[0]))
