"""Simple LaTeX as words. An unknown command is said by its name."""

import re

from msr_text._english.rules import Match, any_of, rule, spaced, table, words
from msr_text._english.sums import LETTER_A, SYMBOLS, power
from msr_text._math import MATH, inside

_COMMANDS = table(
    """times=times; cdot=times; div=÷; pm=±; mp=minus or plus; le=≤; leq=≤; ge=≥; geq=≥; ne=≠; neq=≠;
    approx=≈; lt=<; gt=>; equiv=is equivalent to; sim=is about; propto=is proportional to; infty=∞; to=→;
    rightarrow=→; Rightarrow=⇒; implies=⇒; iff=if and only if; sum=the sum;
    prod=the product; int=the integral; lim=the limit; sin=sine; cos=cosine; tan=tangent;
    ln=the natural log of; ldots=and so on; dots=and so on;
    cdots=and so on; circ=degrees; degree=degrees; cup=union; cap=intersect; subset=is a subset of;
    notin=is not in; forall=for all; exists=there exists; xi=ksi; varepsilon=epsilon; varphi=phi; nabla=del"""
)
_SILENT = words(
    """left right big Big bigg Bigg quad qquad displaystyle limits boxed mathbf mathit mathbb mathcal
    boldsymbol underline nonumber"""
)
_TEXT = words("text textbf textit mathrm operatorname mbox")
_ACCENTS = table("bar=bar; overline=bar; hat=hat; dot=dot; tilde=tilde")
_FRACTIONS = words("frac dfrac tfrac")
_WITH_LIMITS = words("sum prod int")
_GREEK = words("alpha beta gamma delta epsilon theta lambda mu pi rho sigma tau phi omega Delta Sigma Omega")
_MARKS = {"-": "minus", "*": "times", "/": "over", "<": "is less than", ">": "is greater than", "'": "prime"}
_MARKS |= {"!": "factorial", "a": LETTER_A, "A": LETTER_A, "\\\\": ",", "\\%": "%", "\\$": "$"}
_UNSAID = frozenset("&~|$[]()")
_TOKEN = re.compile(
    r"\\(?:begin|end)\{\w{1,20}\*?\}|\\[a-zA-Z]+|\\.|\d+(?:(?:\.|,(?=\d{3}\b))\d+)*|[^\W\d_]{4,}|\S"
)
_DEEPEST = 20


class _Formula:
    def __init__(self, source: str) -> None:
        # Last first, so that taking the next is cheap.
        self._tokens = list(_TOKEN.finditer(source.replace("{,}", ",")))[::-1]

    def read(self, until: str = "", depth: int = 0) -> str:
        said: list[str] = []
        while self._tokens and not self._take(until):
            is_call = self._next() == "(" and said[-1:] in (
                ["f"],
                ["g"],
                ["h"],
                ["sine"],
                ["cosine"],
                ["log"],
            )
            is_product = self._next() == "(" and bool(said) and re.search(r"[\d,]\Z", said[-1]) is not None
            said += ["of"] * is_call + ["times"] * is_product + [self._item(depth)]
        return " ".join(filter(None, said))

    def _next(self) -> str:
        return self._tokens[-1][0] if self._tokens else ""

    def _take(self, token: str) -> bool:
        return self._next() == token and bool(self._tokens.pop())

    def _item(self, depth: int) -> str:
        if not self._tokens:
            return ""
        token, depth = self._tokens.pop()[0], depth + 1
        if depth > _DEEPEST:
            return token.lstrip("\\") if token[-1].isalnum() else ""
        if token == "{":
            return self.read("}", depth)
        if token == "(":
            group = self.read(")", depth)
            # Pauses tell "x plus one, squared" from "x plus one squared".
            return f"{group}," if " " in group and self._tokens else group
        if token == "^":
            exponent = self._item(depth)
            return exponent if exponent in ("degrees", "prime") else power(exponent)
        if token == "_":
            return f"sub {self._item(depth)}"
        if token[0] == "\\" and token[1:].isalpha():
            return self._command(token[1:], depth)
        is_layout = token == "}" or token in _UNSAID or token[0] == "\\"
        return _MARKS.get(token, "" if is_layout else token)

    def _command(self, name: str, depth: int) -> str:
        if name in _FRACTIONS:
            if re.fullmatch(r"\d\d", self._next()):
                return " over ".join(self._tokens.pop()[0])
            top, bottom = self._item(depth), self._item(depth)
            return f"{top}, over {bottom}" if re.search(r"\+|minus|±", top[1:]) else f"{top} over {bottom}"
        if name == "sqrt":
            degree = self.read("]", depth) if self._take("[") else "2"
            root = {"2": "square", "3": "cube"}.get(degree, f"{degree}th")
            return f"the {root} root of {self._item(depth)}"
        if name in _TEXT and self._next() == "{":
            return self._words()
        if name in _ACCENTS:
            return f"{self._item(depth)} {_ACCENTS[name]}"
        if name == "binom":
            return f"{self._item(depth)} choose {self._item(depth)}"
        said = "" if name in _SILENT else _COMMANDS.get(name, name)
        if name == "lim" and self._take("_"):
            return f"{said} as {self._item(depth).replace('→', 'goes to')} of"
        if name in _WITH_LIMITS:
            said += f" from {self._item(depth)}" if self._take("_") else ""
            said += f" to {self._item(depth)} of" if self._take("^") else " of"
        return _MARKS.get(said) or SYMBOLS.get(said, said) if said != "→" else said

    def _words(self) -> str:
        opener = last = self._tokens.pop()
        while self._tokens and not self._take("}"):
            last = self._tokens.pop()
        return opener.string[opener.end() : last.end()].strip()


def _said(match: Match, source: str) -> str:
    said = re.sub(r" (?=[,.;:])|,(?= ?[,.])", "", _Formula(source).read())
    return spaced(match, said.replace("$ ", "$"))


_KNOWN = any_of([*_COMMANDS, *_SILENT, *_TEXT, *_FRACTIONS, *_GREEK, "sqrt"])
_GROUP = r"\{(?:[^{}]|\{[^{}]{0,80}\}){0,80}+\}"

FORMULAS = [
    rule(MATH.pattern, lambda match: _said(match, inside(match[0]))),
    # Models leave out the marks around a formula, and a long one comes in several pieces.
    rule(
        rf"(?<![:\\])\\{_KNOWN}(?![a-zA-Z\\])(?:\[\d\])?(?:[_^]?{_GROUP}|[_^]\w){{0,4}}"
        rf"|(?<=\w)[_^]{_GROUP}|\\(?:begin|end)\{{\w{{1,20}}\*?\}}",
        lambda match: _said(match, match[0]),
    ),
]
