"""Reads a JSON schema as the shapes that a value may take. What has such a shape fits the schema.

llguidance reads schemas too, but it fixes the order of keys, takes all of a schema or none, and overflows its
stack on a deep one. So references and combinations are worked out here, within limits.
"""

import itertools
import json
import reprlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from msr_llm._chat import scalars
from msr_llm._chat.scalars import ENDLESS, Scalar, Trial
from msr_llm._chat.values import Array, Object, Value, prune

MAX_SCHEMA_CHARACTERS = 1_000_000
MAX_DEPTH = 100
MAX_CASES = 1000
#: Of the processor's time, for all of a request's schemas. They bound what no count does.
MAX_SECONDS, SECONDS_PER_TOOL = 2, 0.01
#: A rule has 64 bits to note the keys that were written, and needs 8 of them to count keys.
MAX_COUNTED_KEYS, MAX_COUNT = 56, 255
TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"

_KINDS = ("null", "boolean", "integer", "number", "string", "array", "object")
#: The keywords that no grammar of ours enforces, and the kind of value that each is about.
_UNENFORCED = {
    "array": ("uniqueItems", "contains", "unevaluatedItems"),
    "object": ("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    "any": ("not", "if", "$dynamicRef", "$recursiveRef"),
}


def _is(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and value >= 0 and value % 1 == 0


def _is_types(value: Any) -> bool:
    return all(it in _KINDS for it in (value if isinstance(value, list) else [value]))


#: The keywords that say something of a value itself, and what each must hold.
_OWN: dict[str, Callable[[Any], bool]] = {
    "type": _is_types,
    "required": lambda value: isinstance(value, list) and all(isinstance(it, str) for it in value),
    "items": _is(dict, bool, list),
    "prefixItems": _is(list),
    **dict.fromkeys(("pattern", "format"), _is(str)),
    **dict.fromkeys(("properties", "patternProperties"), _is(dict)),
    **dict.fromkeys(("additionalProperties", "additionalItems", "propertyNames"), _is(dict, bool)),
    **dict.fromkeys(("minimum", "maximum", "multipleOf"), _is(int, float)),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), _is(int, float, bool)),
    **{end + it: _is_count for end in ("min", "max") for it in ("Length", "Items", "Properties")},
    **dict.fromkeys(_UNENFORCED["array"] + _UNENFORCED["object"], lambda _: True),
}
_COMBINING = {"$ref": _is(str), **dict.fromkeys(("allOf", "anyOf", "oneOf", "enum"), _is(list))}


class Budget:
    """The time that one request may take to make its grammars."""

    def __init__(self, tools: int) -> None:
        self._seconds = MAX_SECONDS + SECONDS_PER_TOOL * tools
        self._end = time.thread_time() + self._seconds

    def check(self) -> None:
        if time.thread_time() > self._end:
            raise ValueError(f"it is too complex: its grammar was not ready in {self._seconds:.0f} seconds")


def as_json(schema: Mapping[str, Any]) -> str:
    """Raises ValueError."""
    try:
        text = json.dumps(schema, default=dict, allow_nan=False, ensure_ascii=False)
        text.encode()
    except (TypeError, ValueError) as error:
        raise ValueError(f"it is not plain JSON: {error}") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"it has {len(text)} characters, and the limit is {MAX_SCHEMA_CHARACTERS}")
    return text


def read_schema(text: str, budget: Budget, lapse: Callable[[str], None]) -> Value:
    """Raises ValueError past a limit. `lapse` is told of each part that is left out, and may raise."""
    try:
        return _Reading(json.loads(text), budget, lapse).read()
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


#: A schema's own keywords, with no reference or choice among them. Its `enum` is a set of scalars.
_Part = dict[str, Any]
#: The parts that all hold, by their numbers. A schema is a list of cases, of which one must hold.
_Case = tuple[int, ...]


class _Reading:
    def __init__(self, root: Any, budget: Budget, lapse: Callable[[str], None]) -> None:
        self._root, self._budget, self._lapse = root, budget, lapse
        self._addresses = _Addresses(root)
        self._parts: list[_Part] = []
        # By identity, so each is kept alive. Its cases are None while they are being worked out.
        self._known: dict[int, tuple[Any, list[_Case] | None]] = {}
        self._values: dict[frozenset[_Case], Value] = {}
        self._unfilled: deque[tuple[Value, list[_Case]]] = deque()
        self._one_ofs: list[list[list[_Case]]] = []
        self._trials: dict[str, Trial] = {}
        self._emptiness = ""

    def read(self) -> Value:
        root = self._value([self._root])
        while self._unfilled:
            value, cases = self._unfilled.popleft()
            for case in cases:
                self._fill(value, [self._parts[it] for it in case])
        # Last, since a branch may hold the choice that it is a branch of.
        while self._one_ofs:
            if not self._exclusive(self._one_ofs.pop()):
                self._lapse("a value could fit two branches of its oneOf; use anyOf")
        prune(list(self._values.values()), self._budget.check)
        if not root:
            self._lapse(f"no value fits it{self._emptiness}")
        return root

    def _cases(self, schema: Any, depth: int = 0) -> list[_Case]:
        self._budget.check()
        if not isinstance(schema, dict):
            if not isinstance(schema, bool):
                self._lapse(f"{reprlib.repr(schema)} is not a schema")
            return [] if schema is False else [()]
        if depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        if id(schema) not in self._known:
            self._known[id(schema)] = schema, None
            self._known[id(schema)] = schema, self._expand(schema, depth + 1)
        if (cases := self._known[id(schema)][1]) is None:
            self._lapse("a $ref leads back to itself, with no object or array between")
        return [()] if cases is None else cases

    def _expand(self, schema: dict[str, Any], depth: int) -> list[_Case]:
        if schema.get("not") in ({}, True):
            return []
        self._leave_out([schema], "any")
        cases, given = [self._case(self._own(schema))], self._well_formed(schema, _COMBINING)
        for other in [*self._target(schema, given.get("$ref")), *given.get("allOf", ())]:
            cases = self._both(cases, self._cases(other, depth))
        if "const" in schema:
            cases = self._both(cases, self._constants([schema["const"]], depth))
        if "enum" in given:
            cases = self._both(cases, self._constants(given["enum"], depth))
        for keyword in ("anyOf", "oneOf"):
            if keyword in given:
                branches = [self._cases(it, depth) for it in given[keyword]]
                if keyword == "oneOf":
                    self._one_ofs.append([self._both(cases, branch) for branch in branches])
                cases = self._both(cases, list(dict.fromkeys(itertools.chain(*branches))))
        return cases

    def _own(self, schema: dict[str, Any]) -> _Part:
        part = self._well_formed(schema, _OWN)
        if part.get("format") not in scalars.FORMATS:
            part.pop("format", None)
        if fault := scalars.too_long(part.get("pattern", "")):
            self._lapse(f"the pattern {reprlib.repr(part.pop('pattern'))} cannot be enforced: {fault}")
        for pattern in part.get("patternProperties", ()):
            if fault := scalars.too_long(pattern) or self._keys({pattern: True}).fault:
                self._lapse(f"the pattern {reprlib.repr(pattern)} cannot be enforced: {fault}")
                part |= {"patternProperties": {}, "additionalProperties": True}
        # The older drafts' ways to say these things.
        if isinstance(part.get("items"), list):
            part |= {"prefixItems": part["items"], "items": part.get("additionalItems", True)}
        for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(part.get(exclusive), bool) and part.pop(exclusive) and bound in part:
                part[exclusive] = part.pop(bound)
        return part

    def _well_formed(self, schema: dict[str, Any], checks: Mapping[str, Callable[[Any], bool]]) -> _Part:
        part = {}
        for keyword, value in schema.items():
            if keyword in checks and checks[keyword](value):
                part[keyword] = int(value) if checks[keyword] is _is_count else value
            elif keyword in checks:
                self._lapse(f"its {keyword} cannot be {reprlib.repr(value)}")
        return part

    def _leave_out(self, parts: Sequence[_Part], kind: str) -> None:
        for part, keyword in itertools.product(parts, _UNENFORCED[kind]):
            if keyword in part and (keyword != "uniqueItems" or part[keyword]):
                self._lapse(f"its keyword {keyword!r} cannot be enforced")

    def _target(self, schema: dict[str, Any], reference: str | None) -> list[Any]:
        if reference is None:
            return []
        try:
            return [self._addresses.find(schema, reference)]
        except (LookupError, TypeError, ValueError):
            self._lapse(f"its $ref {reference[:200]!r} leads to nothing within the schema")
            return []

    def _case(self, part: _Part) -> _Case:
        self._parts.append(part)
        return (len(self._parts) - 1,) if part else ()

    def _constants(self, values: list[Any], depth: int) -> list[_Case]:
        plain = {(_kind(it), it): None for it in values if not isinstance(it, list | dict)}
        cases = [self._case({"enum": plain})] if plain else []
        for value in values:
            if isinstance(value, list):
                items = {"prefixItems": [{"const": it} for it in value], "items": False}
                cases += self._cases({"type": "array", "minItems": len(value), **items}, depth)
            elif isinstance(value, dict):
                keys = {key: {"const": it} for key, it in value.items()}
                members = {"properties": keys, "additionalProperties": False}
                cases += self._cases({"type": "object", "required": list(value), **members}, depth)
        return cases

    def _both(self, cases: list[_Case], others: list[_Case]) -> list[_Case]:
        self._budget.check()
        if min(len(cases), len(others)) > 1 and len(cases) * len(others) > MAX_CASES:
            self._lapse(f"its choices multiply to more than {MAX_CASES} cases")
            return cases
        both = dict.fromkeys(tuple(sorted({*one, *other})) for one in cases for other in others)
        if any(len(case) > MAX_DEPTH for case in both):
            raise ValueError(f"it puts more than {MAX_DEPTH} schemas on one value")
        return list(both)

    def _all_of(self, schemas: Iterable[Any]) -> list[_Case]:
        cases: list[_Case] = [()]
        for schema in schemas:
            cases = self._both(cases, self._cases(schema))
        return cases

    def _value(self, schemas: Iterable[Any]) -> Value:
        """Of what fits all these. It is filled in later, since it may hold itself."""
        cases = self._all_of(schemas)
        if (value := self._values.get(frozenset(cases))) is None:
            value = self._values[frozenset(cases)] = Value()
            self._unfilled.append((value, cases))
        return value

    def _fill(self, value: Value, parts: list[_Part]) -> None:
        self._budget.check()
        kinds = _kinds(parts)
        shapes = {kind: self._scalar(kind, parts) for kind in _KINDS[:5] if kind in kinds}
        if (constants := _enum(parts)) is not None:
            fitting = (it for kind, it in constants if (shape := shapes.get(kind)) and self._fits(shape, it))
            value.literals += [json.dumps(it, ensure_ascii=False) for it in fitting]
            return
        if "number" in shapes:
            del shapes["integer"]
        value.scalars += filter(None, shapes.values())
        if "array" in kinds:
            value.arrays.append(self._array(parts))
        if "object" in kinds and (members := self._object(parts)):
            value.objects.append(members)

    def _scalar(self, kind: str, parts: list[_Part]) -> Scalar | None:
        keywords = scalars.KEYWORDS.get("number" if kind == "integer" else kind, ())
        limits = [(keyword, part[keyword]) for keyword in keywords for part in parts if keyword in part]
        if limits and (trial := self._trial(scalars.scalar(kind, limits))).fault:
            if trial.nothing_fits:
                self._emptiness = ": " + trial.fault
                return None
            wanted, limits = limits, []
            for keyword, limit in wanted:
                if fault := self._trial(scalars.scalar(kind, [*limits, (keyword, limit)])).fault:
                    self._lapse(f"the {keyword} {reprlib.repr(limit)} cannot be enforced: {fault}")
                else:
                    limits.append((keyword, limit))
        return scalars.scalar(kind, limits)

    def _array(self, parts: list[_Part]) -> Array:
        self._leave_out(parts, "array")

        def item(index: int) -> Value:
            lists = ((part.get("prefixItems", ()), part.get("items", True)) for part in parts)
            return self._value(first[index] if index < len(first) else rest for first, rest in lists)

        count = max((len(part.get("prefixItems", ())) for part in parts), default=0)
        return Array([item(index) for index in range(count)], item(count), *_bounds(parts, "Items"))

    def _object(self, parts: list[_Part]) -> Object | None:
        self._leave_out(parts, "object")
        required = dict.fromkeys(key for part in parts for key in part.get("required", ()))
        names = dict.fromkeys(key for part in parts for key in part.get("properties", ())) | required
        least, most = _bounds(parts, "Properties")
        # Unless the schema asks for other keys it gets none, or a small model goes on to invent them.
        is_open = (
            not any("properties" in part or part.get("patternProperties") for part in parts)
            or any(part.get("additionalProperties", False) is not False for part in parts)
            or least > len(names)
        )
        spellings = [part["propertyNames"] for part in parts if "propertyNames" in part]
        key = Value()
        for case in self._all_of(spellings):
            self._fill(key, [{"type": "string"}, *(self._parts[it] for it in case)])
        listed = dict.fromkeys(map(json.loads, key.literals))
        named = {
            name: self._value(self._schemas_of(name, parts))
            for name in (names | listed if is_open else names)
            if name in listed or any(self._fits(it, name) for it in key.scalars)
        }
        if not required.keys() <= named.keys() or most < max(least, len(required)):
            return None
        others = self._other_keys(parts, [*names, *listed], key.scalars, is_open)
        least, most = max(least - len(required), 0), most if most == ENDLESS else most - len(required)
        if not others and most >= len(named) - len(required):
            most = ENDLESS
        # Such keys may run out. One is then written twice, and counts as one.
        if least > 1 and others and (spellings or any(part.get("patternProperties") for part in parts)):
            self._lapse("its minProperties cannot be enforced beside patternProperties or propertyNames")
        if (least or most < ENDLESS) and (len(named) > MAX_COUNTED_KEYS or least > MAX_COUNT):
            self._lapse(f"its number of keys cannot be enforced with over {MAX_COUNTED_KEYS} of them")
            least, most = 0, ENDLESS
        return Object(named, frozenset(required), others, least, most)

    def _other_keys(
        self, parts: list[_Part], taken: list[str], spellings: list[Scalar], is_open: bool
    ) -> list[tuple[str | Value, Value]]:
        """Those that match one of the patterns, for each, and those that match none."""
        patterns = dict.fromkeys(it for part in parts for it in part.get("patternProperties", ()))
        others: list[tuple[str | Value, Value]] = []
        for found in [*patterns, *[None] * is_open] if spellings else ():
            matches = {it: it == found for it in patterns}
            schemas = _member_schemas(parts, None, matches.__getitem__)
            if False in schemas or (patterns and self._keys(matches, taken).fault):
                continue
            key: str | Value = scalars.keys_matching(matches, taken)
            if scalars.scalar("string") not in spellings:
                if taken or patterns:
                    self._lapse("its propertyNames cannot be enforced beside names or patterns of keys")
                else:
                    key = Value(scalars=spellings)
            others.append((key, self._value(schemas)))
        return others

    def _schemas_of(self, name: str, parts: list[_Part]) -> list[Any]:
        def matches(pattern: str) -> bool:
            return self._fits(scalars.scalar("string", [("pattern", pattern)]), name)

        return _member_schemas(parts, name, matches)

    def _exclusive(self, branches: list[list[_Case]]) -> bool:
        """Whether it is plain that no value fits two of these."""
        constants: dict[tuple[str, Any], int] = {}
        cases = [
            (n, [self._parts[it] for it in case]) for n, branch in enumerate(branches) for case in branch
        ]
        for number, parts in cases:
            if (own := _enum(parts)) is not None:
                apart = all(constants.setdefault(it, number) == number for it in own)
            else:
                apart = all(self._apart(parts, others) for n, others in cases if n != number)
            if not apart:
                return False
        return True

    def _apart(self, one: list[_Part], other: list[_Part], depth: int = 0) -> bool:
        """By their types, their constants, or a key that one of them requires."""
        self._budget.check()
        shared = _kinds(one + other)
        if (constants := _enum(one + other)) is not None:
            return not any(kind in shared for kind, _ in constants)
        if shared != {"object"} or depth > 2:
            return not shared
        for name in (name for part in one + other for name in part.get("required", ())):
            cases = self._all_of(self._schemas_of(name, one + other))
            if all(self._apart([self._parts[it] for it in case], [], depth + 1) for case in cases):
                return True
        return False

    def _fits(self, shape: Scalar, value: object) -> bool:
        return "allOf" not in shape or self._trial(shape).takes(value)

    def _keys(self, patterns: Mapping[str, bool], taken: Sequence[str] = ()) -> Trial:
        return self._trial(scalars.in_quotes(scalars.keys_matching(patterns, taken)))

    def _trial(self, part: Scalar | str) -> Trial:
        self._budget.check()
        if (text := json.dumps(part)) not in self._trials:
            self._trials[text] = Trial(part)
        return self._trials[text]


class _Addresses:
    """What a `$ref` may lead to: the schema's own parts, by pointer, `$anchor` or `$id`."""

    def __init__(self, root: Any) -> None:
        self._named: dict[str, Any] = {"": root}
        self._bases: dict[int, str] = {}
        waiting = [(root, "")]
        while waiting:
            node, base = waiting.pop()
            if isinstance(node, dict):
                if isinstance(name := node.get("$id"), str):
                    base, anchor = urldefrag(_joined(base, name))
                    self._named[f"{base}#{anchor}" if anchor else base] = node
                if isinstance(name := node.get("$anchor"), str):
                    self._named[f"{base}#{name}"] = node
                self._bases[id(node)] = base
            children = node.values() if isinstance(node, dict) else node
            waiting += [(it, base) for it in children if isinstance(it, dict | list)]

    def find(self, schema: dict[str, Any], reference: str) -> Any:
        base, fragment = urldefrag(_joined(self._bases[id(schema)], reference))
        if fragment and not fragment.startswith("/"):
            return self._named[f"{base}#{fragment}"]
        node = self._named[base]
        for step in unquote(fragment).split("/")[1:]:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        return node


def _joined(base: str, reference: str) -> str:
    # urljoin knows no base like "urn:".
    return base + reference if reference.startswith("#") else urljoin(base, reference)


def _kind(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return {type(None): "null", bool: "boolean", int: "integer", str: "string"}[type(value)]


def _kinds(parts: list[_Part]) -> set[str]:
    kinds = set(_KINDS)
    for given in (part["type"] for part in parts if "type" in part):
        names = given if isinstance(given, list) else [given]
        kinds &= {*names, "integer"} if "number" in names else set(names)
    return kinds


def _enum(parts: list[_Part]) -> list[tuple[str, Any]] | None:
    enums = [part["enum"] for part in parts if "enum" in part]
    return [it for it in min(enums, key=len) if all(it in enum for enum in enums)] if enums else None


def _bounds(parts: list[_Part], what: str) -> tuple[int, int]:
    least = max((part.get("min" + what, 0) for part in parts), default=0)
    return min(least, ENDLESS), min([ENDLESS, *(part.get("max" + what, ENDLESS) for part in parts)])


def _member_schemas(parts: list[_Part], name: str | None, matches: Callable[[str], bool]) -> list[Any]:
    schemas = []
    for part in parts:
        own = [schema for pattern, schema in part.get("patternProperties", {}).items() if matches(pattern)]
        if name in part.get("properties", ()):
            own.append(part["properties"][name])
        schemas += own or [part.get("additionalProperties", True)]
    return schemas
