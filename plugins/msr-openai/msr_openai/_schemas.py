"""JSON schemas: which of them OpenAI will enforce, and whether an answer fits one."""

import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import jsonschema  # type: ignore[import-untyped]
import pydantic_core
import referencing

from msr_openai._server import BadAnswer, BadSchema

_STRICT_KEYWORDS = {
    *("type", "title", "description", "enum", "const", "anyOf", "$ref", "$defs", "$schema"),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_STRICT_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
# Below OpenAI's limits on names, enum values and characters, however a schema is made up.
_STRICT_CHARACTERS, _STRICT_ENUM_VALUES, _STRICT_DEPTH = 15_000, 1000, 10
_CHECK_SECONDS = 2.0

_Errors = Iterator[jsonschema.ValidationError]
_Keyword = Callable[[Any, Any, Any, Any], Any]


def can_be_strict(schema: dict[str, Any]) -> bool:
    """OpenAI refuses `strict` unless each object requires all of its keys and allows no other."""
    if schema.get("type") != "object" or "anyOf" in schema or len(json.dumps(schema)) > _STRICT_CHARACTERS:
        return False
    parts, enum_values = [(schema, 0)], 0
    for part, depth in parts:
        if not isinstance(part, dict) or depth > _STRICT_DEPTH or not _is_strict_itself(part):
            return False
        inner = [*part.get("properties", {}).values(), *([part["items"]] if "items" in part else [])]
        parts += [(one, depth + 1) for one in inner]
        parts += [(one, depth) for one in [*part.get("anyOf", ()), *part.get("$defs", {}).values()]]
        enum_values += len(part.get("enum", ()))
    return enum_values <= _STRICT_ENUM_VALUES


def _is_strict_itself(part: dict[str, Any]) -> bool:
    shapes = {"properties": dict, "$defs": dict, "anyOf": list, "enum": list, "required": list}
    if part.keys() - _STRICT_KEYWORDS or any(not isinstance(part.get(k, t()), t) for k, t in shapes.items()):
        return False
    if "$ref" in part:
        return len(part) == 1
    types = part["type"] if isinstance(part.get("type"), list) else [part.get("type")]
    if "object" in types:
        required = sorted(map(str, part.get("required", ())))
        closed = part.get("additionalProperties") is False
        return closed and "properties" in part and required == sorted(part["properties"])
    if "array" in types:
        return "items" in part
    return ("type" in part or "anyOf" in part) and part.get("format", "date") in _STRICT_FORMATS


def check_fit(text: str, schema: dict[str, Any], what: str) -> None:
    """Raises BadAnswer. `what` names the text, as in "a reply"."""
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except ValueError as error:
        raise BadAnswer(f"sent {what} that is not JSON: {error}") from None
    try:
        misfit = next(_Checker(schema).errors(value), None)
    except BaseException as error:  # A malformed schema makes it raise anything, a panic from Rust too.
        raise BadSchema(f"sent {what} whose schema is malformed, or too hard to check: {error}") from None
    if misfit is not None:
        raise BadAnswer(f"sent {what} that does not fit its schema, at {misfit.json_path}: {misfit.message}")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"it holds {name}")


class _Checker:
    """jsonschema with a time limit, since a client's references may fork without end."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._deadline = time.monotonic() + _CHECK_SECONDS
        self._patterns: dict[str, pydantic_core.SchemaValidator] = {}
        draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        text = json.dumps(schema)
        if '"unevaluatedProperties"' in text and '"patternProperties"' in text:
            # The library would match these patterns itself, with no time limit.
            raise ValueError("it has both unevaluatedProperties and patternProperties")
        own: dict[str, _Keyword] = {
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
        }
        keywords = {name: self._timed(check) for name, check in {**draft.VALIDATORS, **own}.items()}
        # At a `$schema`, the library would go back to its own keywords. The empty registry fetches nothing.
        plain = json.loads(text, object_hook=_without_dialect)
        self.errors = jsonschema.validators.extend(draft, keywords)(
            plain, registry=referencing.Registry()
        ).iter_errors

    def _check_time(self) -> None:
        if time.monotonic() >= self._deadline:
            raise TimeoutError(f"it takes over {_CHECK_SECONDS:g} s")

    def _timed(self, check: _Keyword) -> _Keyword:
        def timed(*arguments: Any) -> Any:
            self._check_time()
            return check(*arguments)

        return timed

    def _matches(self, pattern: str, text: str) -> bool:
        """With Rust's engine, since Python's own may backtrack for ever, and no other thread could run."""
        self._check_time()
        if pattern not in self._patterns:
            self._patterns[pattern] = pydantic_core.SchemaValidator({"type": "str", "pattern": pattern})
        return self._patterns[pattern].isinstance_python(text)

    def _pattern(self, _: Any, pattern: str, value: Any, __: Any) -> _Errors:
        if isinstance(value, str) and not self._matches(pattern, value):
            yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")

    def _pattern_properties(self, validator: Any, patterns: dict[str, Any], value: Any, _: Any) -> _Errors:
        for key in value if isinstance(value, dict) else ():
            for pattern, schema in patterns.items():
                if self._matches(pattern, key):
                    yield from validator.descend(value[key], schema, path=key)

    def _additional_properties(self, validator: Any, schema: Any, value: Any, parent: Any) -> _Errors:
        named, patterns = parent.get("properties", ()), parent.get("patternProperties", ())
        for key in value if isinstance(value, dict) else ():
            if key in named or any(self._matches(pattern, key) for pattern in patterns):
                continue
            if schema is False:
                yield jsonschema.ValidationError(f"the key {key!r} is not allowed")
            else:
                yield from validator.descend(value[key], schema, path=key)


def _without_dialect(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key != "$schema" or not isinstance(value, str)}
