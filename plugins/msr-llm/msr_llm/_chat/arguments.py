"""A call's arguments where they are not JSON: their grammar, and how they are written and read."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from msr_llm._chat.lark import Lark, Signs, literal
from msr_llm._chat.marks import CODES, has_code, loosely, split
from msr_llm._chat.scalars import ANY_TEXT, Scalar, Trial, in_quotes, rule_for, unquoted
from msr_llm._chat.values import Object, Value
from msr_llm._model.replies import Arguments

_IN_PYTHON = {"true": "True", "false": "False", "null": "None"}
_IN_JSON = {python: word for word, python in _IN_PYTHON.items()}
_WORDS = {"boolean": ("true", "false"), "null": ("null",)}
_PYTHON_QUOTES = ('"', "'")
#: A key that needs no quotes. A key that the schema does not name must be one.
_KEY_LETTER = r"""[^\x00-\x20"'\\<>=:,(){}\[\]]"""
_BARE_KEY = f"{_KEY_LETTER}+(?: {_KEY_LETTER}+)*"
#: The same, in a text with codes.
_CODED_KEY = _BARE_KEY.replace("[^", f"[^{CODES}")
_ESCAPE = r"""\\(["'\\\/bfnrt]|u[0-9a-fA-F]{4})"""
_PYTHON_STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""


def _marks_strings(notation: Arguments) -> bool:
    return notation.quote not in ("", *_PYTHON_QUOTES)


def _apart(value: Value) -> tuple[Value, Value]:
    """Its strings, and all else."""
    strings = Value(
        [it for it in value.literals if it.startswith('"')],
        [it for it in value.scalars if it["type"] == "string"],
    )
    return strings, attrs.evolve(
        value,
        literals=[it for it in value.literals if not it.startswith('"')],
        scalars=[it for it in value.scalars if it["type"] != "string"],
    )


class ArgumentsLark(Lark):
    """Values are written in the notation, or as in Python, which for us takes in JSON."""

    def __init__(self, controls: Mapping[str, int], notation: Arguments) -> None:
        super().__init__(controls)
        self._notation = notation

    def arguments(self, value: Value) -> str:
        comma = self.spaced(self._notation.separator)
        signs = Signs("", '""', comma and f"GAP? {comma}", self._argument)
        return self.rule([self._object(shape, 1, signs) for shape in value.objects])

    def _argument(self, key: str | Value, is_named: bool, value: Value, depth: int) -> str:
        notation = self._notation
        head = f"GAP? {self.spaced(notation.before_key)} {self._bare_key(key, is_named)}"
        if notation.quote:
            mark, end = self.spaced(notation.after_key), self.spaced(notation.after_value)
            return f"{head} {mark} GAP? {self.value(value, depth)} {end}"

        def before_value(mark: str) -> str:
            return f"{self.spaced(mark)} {self._exactly(mark[len(mark.rstrip()) :])}"

        (strings, others), end, choices = _apart(value), notation.after_value, []
        if strings:
            mark = before_value(notation.after_string_key or notation.after_key)
            choices.append(f"{mark} {self._as_it_is(strings, end)}")
        if others:
            shape = self.value(others if strings else value, depth)
            choices.append(f"{before_value(notation.after_key)} {shape} {self._exactly(end)}")
        return f"{head} {self.rule(choices)}"

    def _bare_key(self, key: str | Value, is_named: bool) -> str:
        if isinstance(key, str) and is_named:
            return literal(key)
        spellings = key if isinstance(key, str) else " | ".join(map(unquoted, key.scalars))
        return self._shared(f"({spellings}) & /{_BARE_KEY}/", is_terminal=True)

    def _key(self, key: str | Value, is_named: bool, depth: int) -> str:
        name = Value([json.dumps(key, ensure_ascii=False)]) if is_named else None
        if not _marks_strings(self._notation):
            if name is not None:
                return self.rule(self._strings(name))
            single = f'"\'" {self._bare_key(key, False)} "\'"' if isinstance(key, str) else None
            return self.rule(filter(None, [super()._key(key, is_named, depth), single]))
        if name is not None and not re.fullmatch(_BARE_KEY, str(key)):
            return self.rule(self._strings(name))
        return self._bare_key(key, is_named)

    def _scalars(self, value: Value) -> list[str]:
        strings, others = _apart(value)
        words = [*others.literals, *(word for it in others.scalars for word in _WORDS.get(it["type"], ()))]
        others.literals += [_IN_PYTHON[word] for word in words if word in _IN_PYTHON]
        return super()._scalars(others) + (self._strings(strings) if strings else [])

    def _strings(self, strings: Value) -> list[str]:
        if _marks_strings(self._notation):
            quote = self._notation.quote
            return [f"{self._exactly(quote)} {self._as_it_is(strings, quote)}"]
        if _is_free(strings.scalars):
            free = (rf"/{it}([^{it}\\]|{_ESCAPE})*{it}/" for it in _PYTHON_QUOTES)
            return [self._shared(" | ".join(free), is_terminal=True)]
        # Limits count characters and not escapes, so a string that needs one must be JSON's.
        single = f'"\'" (({_spellings(strings)}) & /[^\'\\\\]*/) "\'"'
        choices = [self._shared(" | ".join([single, *map(literal, strings.literals)]), is_terminal=True)]
        return choices + ([self._shared(rule_for(strings.scalars))] if strings.scalars else [])

    def _as_it_is(self, strings: Value, end: str) -> str:
        """With the mark that ends it. As one terminal, since the lexer would never leave the string."""
        text, *rest = split(end, self._controls)
        whole = f"({_spellings(strings)}) {literal(text) if text else ''}"
        if not rest:
            whole = f"({whole}) & ~({ANY_TEXT} {literal(end)} /(?s:.+)/)"
        return f"{self._shared(whole, is_terminal=True)} {self._exactly(''.join(rest))}"

    def _exactly(self, text: str) -> str:
        parts = enumerate(split(text, self._controls))
        return " ".join(f"<[{self._controls[it]}]>" if n % 2 else literal(it) for n, it in parts if it)


def _is_free(scalars: Sequence[Scalar]) -> bool:
    return {"type": "string"} in scalars


def _spellings(strings: Value) -> str:
    if _is_free(strings.scalars):
        return ANY_TEXT
    return " | ".join(
        [*map(unquoted, strings.scalars), *(literal(json.loads(it)) for it in strings.literals)]
    )


def write_arguments(notation: Arguments, arguments: Mapping[str, Any]) -> str:
    def write(value: Any) -> str:
        if not notation.quote:
            return json.dumps(value, ensure_ascii=False)
        marks, comma = _marks_strings(notation), notation.separator or ", "
        if isinstance(value, Mapping):
            keys = (it if marks and re.fullmatch(_BARE_KEY, it) else write(it) for it in value)
            colon = ":" if marks else ": "
            return (
                "{"
                + comma.join(k + colon + write(v) for k, v in zip(keys, value.values(), strict=True))
                + "}"
            )
        if isinstance(value, list | tuple):
            return f"[{comma.join(map(write, value))}]"
        if isinstance(value, str) and marks:
            return notation.quote + value + notation.quote
        text = json.dumps(value, ensure_ascii=False)
        return text if marks else _IN_PYTHON.get(text, text)

    def after_key(value: Any) -> str:
        if isinstance(value, str) and not notation.quote:
            return (notation.after_string_key or notation.after_key) + value
        return notation.after_key + write(value)

    pairs = (
        notation.before_key + key + after_key(it) + notation.after_value for key, it in arguments.items()
    )
    return notation.separator.join(pairs)


def read_arguments(notation: Arguments, text: str, start: int, value: Value) -> tuple[str, int]:
    """As a JSON object, and where they end. The grammar has held the text to the notation and the value."""
    readings = [(shape, _read(notation, text, start, shape)) for shape in value.objects]
    whole = sorted(((shape, it) for shape, it in readings if it), key=lambda it: -it[1][1])
    if not whole:
        raise ValueError("the model's call cannot be read: a string in it holds the mark that ends it")
    # Whether 12 is a number or a string may hang on which of a schema's choices the other arguments fit.
    fitting = (it for shape, it in whole if len(whole) > 1 and _fits(Value(objects=[shape]), it[0]))
    return next(fitting, whole[0][1])


def _read(notation: Arguments, text: str, at: int, shape: Object) -> tuple[str, int] | None:
    def exact_end(mark: str) -> str:
        return loosely(mark) + (r"\s*" if notation.quote else re.escape(mark[len(mark.rstrip()) :]))

    keys = [*map(re.escape, sorted(shape.named, key=len, reverse=True)), *[_CODED_KEY] * bool(shape.others)]
    marks = exact_end(notation.after_key)
    if notation.after_string_key:
        marks += f"|(?P<string>{exact_end(notation.after_string_key)})"
    before = loosely(notation.before_key) or r"\s*"
    head = re.compile(f"(?:{loosely(notation.separator)})?{before}(?P<key>{'|'.join(keys)})(?:{marks})")
    members: dict[str, str] = {}
    while keys and (found := head.match(text, at)):
        if notation.quote:
            read = _as_json(notation, text, found.end())
        elif (value := _value_of(shape, found["key"])) is None:
            return None
        else:
            if notation.after_string_key:
                value = _apart(value)[found["string"] is None]
            read = _read_bare(notation, text, found.end(), value)
        if read is None or not (end := re.compile(loosely(notation.after_value)).match(text, read[1])):
            return None
        members[json.dumps(found["key"], ensure_ascii=False)], at = read[0], end.end()
    return "{" + ", ".join(f"{key}: {it}" for key, it in members.items()) + "}", at


def _value_of(shape: Object, name: str) -> Value | None:
    if name in shape.named:
        return shape.named[name]
    for key, value in shape.others:
        if len(shape.others) == 1 or (isinstance(key, str) and Trial(in_quotes(key)).takes(name)):
            return value
    return None


def _read_bare(notation: Arguments, text: str, start: int, value: Value) -> tuple[str, int] | None:
    """Where the schema allows a string and something else, it is the other thing if it can be."""
    strings, others = _apart(value)
    if not strings:
        return _as_json(notation, text, start)
    if (end := text.find(notation.after_value, start)) < 0:
        return None
    string = json.dumps(text[start:end], ensure_ascii=False)
    if others and not text[start].isspace() and string not in strings.literals:
        other = _as_json(notation, text[:end] if _is_free(strings.scalars) else text, start)
        if other and text.startswith(notation.after_value, other[1]) and _fits(others, other[0]):
            return other
    return string, end


def _as_json(notation: Arguments, text: str, at: int) -> tuple[str, int] | None:
    """One value and its end, piece by piece: Python's own readers give up on a deep one."""
    if marks := _marks_strings(notation):
        quote = re.escape(notation.quote)
        strings = rf"{quote}(?P<string>.*?){quote}|(?P<key>{_CODED_KEY})(?=\s*:)"
    else:
        strings = f"(?P<string>{_PYTHON_STRING})"
    piece = re.compile(rf"\s*(?:{strings}|(?P<word>[\w.+-]+)|(?P<sign>[][{{}},:]))", re.DOTALL)
    written, depth, follows_word = [], 0, False
    while found := piece.match(text, at):
        kind, at = found.lastgroup, found.end()
        own = found[kind or 0]
        if kind == "sign":
            depth += (own in "[{") - (own in "]}")
            written.append(own + " " * (own in ",:"))
        elif kind == "word":
            written.append(" " * follows_word + _IN_JSON.get(own, own))
        elif marks:
            written.append(json.dumps(own, ensure_ascii=False))
        else:
            written.append('"' + re.sub(r'\\.|["\x00-\x1f]', _escaped, own[1:-1], flags=re.DOTALL) + '"')
        if depth <= 0:
            return "".join(written), at
        follows_word = kind == "word"
    return None


def _escaped(found: re.Match[str]) -> str:
    if found[0].startswith("\\"):
        return "'" if found[0] == "\\'" else found[0]
    return json.dumps(found[0])[1:-1]


def _fits(value: Value, text: str) -> bool:
    lark = Lark({})
    return not has_code(text) and Trial(lark.text(lark.value(value)), is_grammar=True).takes_text(text)
