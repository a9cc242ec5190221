"""Writes llguidance's grammar for JSON of given shapes, with free white space and keys in any order."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from msr_llm._chat.marks import pieces, split
from msr_llm._chat.scalars import ENDLESS, HEADER, in_quotes, rule_for
from msr_llm._chat.schemas import MAX_COUNT, MAX_COUNTED_KEYS, MAX_DEPTH, TOO_DEEP
from msr_llm._chat.values import Array, Object, Value

MAX_GRAMMAR_CHARACTERS = 2_000_000
# White space is bounded, or a small model can write it for ever. No line breaks before a comma: a model that
# may not close its object yet would break the line as if to close it, and be lost. GAP is for what stands
# around the JSON, where nothing is nested deeply.
_TERMINALS = r"""
WS: /([ \t]{0,2}\r?\n){1,2}[ \t]{0,64}|[ \t]{1,4}/
GAP: /([ \t]{0,2}\r?\n){1,2}[ \t]{0,8}|[ \t]{1,4}/
COMMA: /[ \t]{0,2},/ WS?
COLON: /[ \t]{0,2}:/ WS?
OPEN_ARRAY: "[" WS?
CLOSE_ARRAY: WS? "]"
OPEN: "{" WS?
CLOSE: WS? "}"
"""
_BITS = 64
_COUNT = f"[{MAX_COUNTED_KEYS}:{_BITS}]"


def literal(text: str) -> str:
    return json.dumps(text)


class Signs(NamedTuple):
    """How an object is written, as parts of a rule."""

    open: str
    close: str
    comma: str
    pair: Callable[[str | Value, bool, Value, int], str]
    """From a key, whether that is its name or else its shape, its value and the depth."""


class Lark:
    """One grammar's rules. Its methods raise ValueError past a limit.

    llguidance follows the rules by recursion, from left to right. They are written in that same order, so the
    depth that is counted here bounds its stack.
    """

    def __init__(self, controls: Mapping[str, int]) -> None:
        """`controls` are the tokens that a grammar can name only by their number."""
        self._controls = controls
        self._lines: list[str] = []
        self._names: dict[Value | str, str] = {}
        self._count = self._size = 0
        #: Whether some object may have keys that the grammar does not name.
        self.is_open = False

    def text(self, start: str) -> str:
        return "\n".join([HEADER, f"start: {start}", *self._lines, _TERMINALS])

    def rule(self, choices: Iterable[str], name: str = "") -> str:
        name = name or self._new_name()
        self._lines.append(f"{name}: " + "\n | ".join(choices))
        self._size += len(self._lines[-1])
        if self._size > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(f"it is too large: the grammar has over {MAX_GRAMMAR_CHARACTERS} characters")
        return name

    def value(self, value: Value, depth: int = 0) -> str:
        if value not in self._names:
            if depth > MAX_DEPTH:
                raise ValueError(TOO_DEEP)
            name = self._names[value] = self._new_name()
            choices, signs = self._scalars(value), Signs("OPEN", "CLOSE", "COMMA", self._pair)
            choices += [self._array(shape, depth + 1) for shape in value.arrays]
            choices += [self._object(shape, depth + 1, signs) for shape in value.objects]
            self.rule(choices, name)
        return self._names[value]

    def spaced(self, mark: str) -> str:
        """With free white space within it."""
        rules: list[str] = []
        for index, part in enumerate(split(mark, self._controls)):
            rules += [f"<[{self._controls[part]}]>"] if index % 2 else map(literal, pieces(part))
        return " GAP? ".join(rules)

    def _scalars(self, value: Value) -> list[str]:
        choices = [self._shared(rule_for(value.scalars))] if value.scalars else []
        if value.literals:
            choices.append(self._shared(" | ".join(map(literal, value.literals)), is_terminal=True))
        return choices

    def _pair(self, key: str | Value, is_named: bool, value: Value, depth: int) -> str:
        return f"{self._key(key, is_named, depth)} COLON {self.value(value, depth)}"

    def _key(self, key: str | Value, is_named: bool, depth: int) -> str:
        if isinstance(key, Value):
            return self.value(key, depth)
        if is_named:
            return literal(json.dumps(key, ensure_ascii=False))
        return self._shared(in_quotes(key), is_terminal=True)

    def _new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def _shared(self, body: str, is_terminal: bool = False) -> str:
        if body not in self._names:
            name = self._new_name()
            self._names[body] = self.rule([body], name.upper() if is_terminal else name)
        return self._names[body]

    def _array(self, shape: Array, depth: int) -> str:
        count = len(shape.first) + (shape.most > len(shape.first))
        # Each item that may be left out nests the rest of the array one deeper.
        if depth + count - shape.least > MAX_DEPTH + 1:
            raise ValueError(TOO_DEEP)
        items = [
            self.value(item, depth + max(index - shape.least, 0))
            for index, item in enumerate([*shape.first, shape.rest][:count])
        ]
        if shape.most > count:
            most = "" if shape.most == ENDLESS else shape.most - count
            items[-1] += f" (COMMA {items[-1]}){{{max(shape.least - count, 0)},{most}}}"
        items[1:] = [f"COMMA {item}" for item in items[1:]]
        optional = ""
        for item in reversed(items[shape.least :]):
            optional = self.rule([f"{item} {optional}"]) + "?"
        return f"OPEN_ARRAY {' '.join(items[: shape.least])} {optional} CLOSE_ARRAY"

    def _object(self, shape: Object, depth: int, signs: Signs) -> str:
        """A rule's parameter has a bit for each key that was written. More keys come group after group."""
        pairs = [signs.pair(key, False, value, depth) for key, value in shape.others]
        self.is_open |= bool(pairs)
        other, names = self.rule(pairs) if pairs else "", list(shape.named)
        starts = [] if shape.required or shape.least else [signs.close]
        if shape.least or shape.most < ENDLESS:
            if names or other:
                starts.append(self._counted(shape, other, depth, signs) + "::0")
            return f"{signs.open} {self.rule(starts)}"
        others = f"({signs.comma} {other})*" if other else ""
        groups = [names[start : start + _BITS] for start in range(0, len(names), _BITS)]
        members = [self._new_name() for _ in groups]
        for index, group in enumerate(groups):
            after, is_last = self._new_name(), index == len(groups) - 1
            keys, has_required = self._keys(shape, group, depth + index, signs)
            choices = [f"{pair} {others} {after}::set_bit({n}) %if bit_clear({n})" for n, pair in keys]
            ends = [f"{signs.comma} {members[index]}::_" + f" %if not({_all_set(len(group))})" * is_last]
            if not is_last:
                choices.append(f"{members[index + 1]}::0 %if {has_required}")
            if shape.required.isdisjoint(names[(index + 1) * _BITS :]):
                ends.append(f"{signs.close} %if {has_required}")
            self.rule(choices, members[index] + "::_")
            self.rule(ends, after + "::_")
        if other:
            ends = starts + [f"{signs.comma} {it}::0" for it in members[:1]]
            starts += [f"{other} {others} {end}" for end in ends]
        return f"{signs.open} " + self.rule(starts + [f"{it}::0" for it in members[:1]])

    def _counted(self, shape: Object, other: str, depth: int, signs: Signs) -> str:
        """The members of an object that bounds their number. The parameter's top bits count them."""
        member, count, after = (self._new_name() for _ in range(3))
        keys, has_required = self._keys(shape, list(shape.named), depth, signs)
        has_room = "true" if shape.most == ENDLESS else f"lt({_COUNT}, {min(shape.most, MAX_COUNT)})"
        choices = [f"{other} {count}::_ %if {has_room}"] if other else []
        for n, pair in keys:
            if n < len(shape.required):
                choices.append(f"{pair} {after}::set_bit({n}) %if bit_clear({n})")
            else:
                choices.append(f"{pair} {count}::set_bit({n}) %if and(bit_clear({n}), {has_room})")
        has_more = has_room if other else f"and({has_room}, not({_all_set(len(keys))}))"
        ends = [
            f"{signs.comma} {member}::_ %if or(not({has_required}), {has_more})",
            f"{signs.close} %if and({has_required}, ge({_COUNT}, {shape.least}))",
        ]
        self.rule(choices, member + "::_")
        # With one choice and no condition, llguidance would take the rule for an alias and count nothing.
        full = f"is_ones({_COUNT})"
        self.rule([f"{after}::incr({_COUNT}) %if not({full})", f"{after}::_ %if {full}"], count + "::_")
        self.rule(ends, after + "::_")
        return member

    def _keys(
        self, shape: Object, names: Sequence[str], depth: int, signs: Signs
    ) -> tuple[list[tuple[int, str]], str]:
        """Each key with its value and its bit, and the condition that the required ones were written."""
        if depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        pairs = [
            signs.pair(name, True, shape.named[name], depth)
            for name in sorted(names, key=lambda name: name not in shape.required)
        ]
        return list(enumerate(pairs)), _all_set(len(shape.required.intersection(names)))


def _all_set(bits: int) -> str:
    return f"is_ones([0:{bits}])" if bits else "true"
