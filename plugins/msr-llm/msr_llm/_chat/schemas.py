"""Makes a JSON schema ready for llguidance. What fits the result also fits the original."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

MAX_SCHEMA_CHARACTERS = 1_000_000
# Any other format, like pydantic's "path", is a note to the reader that validators ignore too.
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# With free white space, a small model can write it for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_TABLES = ("properties", "patternProperties", "$defs", "definitions")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLES = ("items", "additionalProperties")


def prepared(schema: Mapping[str, Any]) -> str:
    """Raises ValueError."""
    try:
        text = json.dumps(schema, default=dict, allow_nan=False)
        if len(text) > MAX_SCHEMA_CHARACTERS:
            raise ValueError(f"it has {len(text)} characters, and the limit is {MAX_SCHEMA_CHARACTERS}")
        copy = json.loads(text)
        parts = list(_schemas_in(copy))
    except (TypeError, RecursionError) as error:
        raise ValueError(f"it is not plain JSON: {error}") from None
    closable = not any(map(_combines_objects, parts))
    for part in parts:
        if part.get("format") not in _FORMATS:
            part.pop("format", None)
        # Or a small model goes on to invent keys.
        if closable and _names_all_its_keys(part):
            part.setdefault("additionalProperties", False)
    return json.dumps(copy | {"x-guidance": _SPACING})


def _schemas_in(schema: Any) -> Iterator[dict[str, Any]]:
    if not isinstance(schema, dict):
        return
    yield schema
    for key, value in schema.items():
        if key in _TABLES and isinstance(value, dict):
            value = list(value.values())
        elif key in _SINGLES:
            value = [value]
        elif key not in _LISTS or not isinstance(value, list):
            continue
        for child in value:
            yield from _schemas_in(child)


def _combines_objects(schema: dict[str, Any]) -> bool:
    """Whether one object's keys may be named in several places."""
    sources = [key for key in ("properties", "$ref", "anyOf", "oneOf", "allOf") if key in schema]
    return len(sources) > 1 or (isinstance(parts := schema.get("allOf"), list) and len(parts) > 1)


def _names_all_its_keys(schema: dict[str, Any]) -> bool:
    named, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(named, dict) or not isinstance(required, list) or "minProperties" in schema:
        return False
    return all(isinstance(key, str) and key in named for key in required)
