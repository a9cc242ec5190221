"""From what a user typed to a payload and sinks."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from .._errors import RequestFailed, choices
from .._execution.executor import checked_field
from .._kinds import kind_named
from .._media.audio import Audio
from .._media.image import load_image
from .._seats.channels import StreamChannel
from .._topology.overrides import toml_or_text
from .._topology.shape import REQUEST
from .._topology.wiring import CheckedTopology
from .console import UsageError
from .pipes import DASH, StandardInput

#: The kinds that go to files, with the suffix that a batch gives them.
MEDIA = {"audio": ".wav", "video": ".mp4"}
#: Too bulky to print unasked.
TENSORS = ("tokens", "embeds", "hidden", "codec", "image", "images")
#: Never plain text.
_STRUCTURED = ("messages", "options", "tools", "images", "segments")


def typed_fields(
    checked: CheckedTopology,
    assignments: Iterable[str],
    flags: Mapping[str, str | None],
    stdin: StandardInput,
) -> dict[str, Any]:
    """`FIELD=VALUE`, or `FIELD.KEY=VALUE` for one of a field's options; and the fields that have flags."""
    fields: dict[str, Any] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise UsageError(f"--input {assignment}: expected FIELD=VALUE")
        field, _, key = name.strip().partition(".")
        kind = kind_of(checked, field)
        table = fields.setdefault(field, {}) if key else fields
        if not isinstance(table, dict) or (key or field) in table:
            raise UsageError(f"the field '{name}' is given twice")
        if key:
            table[key] = _parsed(field, text, must_parse=False)
        elif text == DASH:
            table[field] = _piped(field, kind, stdin)
        elif text.lstrip().startswith("[") and checked.graph.is_listed(f"{REQUEST}:{field}"):
            table[field] = _parsed(field, text, must_parse=True)
        elif kind in ("text", "audio", "image"):
            # `prompt=42` means the text, and `audio=1.5` the file.
            table[field] = value if isinstance(value := toml_or_text(text), str) else text
        else:
            table[field] = _parsed(field, text, must_parse=kind in _STRUCTURED)
    for field, given in flags.items():
        if given is not None and field in fields:
            raise UsageError(f"the field '{field}' is given twice")
        if given is not None:
            fields[field] = _piped(field, kind_of(checked, field), stdin) if given == DASH else given
    return fields


def _piped(field: str, kind: str, stdin: StandardInput) -> Any:
    if kind in ("audio", "image"):
        return stdin.read(field)
    text = stdin.text(field)
    return text if kind == "text" else _parsed(field, text, must_parse=kind in _STRUCTURED)


def _parsed(field: str, text: str, *, must_parse: bool) -> Any:
    """A list or an object in JSON, or else any TOML value, or else the text itself."""
    if not text.lstrip().startswith(("[", "{")):
        return toml_or_text(text)
    try:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            if (value := toml_or_text(text)) is text and must_parse:
                where = f"line {error.lineno}, column {error.colno}"
                raise UsageError(f"the field '{field}' is not valid JSON at {where}: {error.msg}") from error
            return value
    except (RecursionError, ValueError) as error:
        raise UsageError(f"the field '{field}' is nested too deeply, or has too long a number") from error


def kind_of(checked: CheckedTopology, field: str) -> str:
    kinds = checked.graph.fields
    if field not in kinds:
        raise UsageError(f"this topology has no field '{field}'; {choices(field, kinds)}")
    return kinds[field]


def payload_of(checked: CheckedTopology, fields: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Media fields name files, from `folder`, or are the bytes of one."""
    payload = {}
    for field, value in fields.items():
        kind = kind_of(checked, field)
        if value is None:
            continue
        key = f"{REQUEST}:{field}"
        if kind in ("audio", "image"):
            if isinstance(value, list) and checked.graph.is_listed(key):
                value = [_loaded(field, kind, item, folder) for item in value]
            else:
                value = _loaded(field, kind, value, folder)
        if kind == "images":
            if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
                raise UsageError(f"the field '{field}' takes a list of paths of image files, not {value!r}")
            value = [load_image(folder / name) for name in value]
        try:
            payload[key] = checked_field(kind_named(kind), value, listed=checked.graph.is_listed(key))
        except (TypeError, ValueError) as error:
            hint = f"; on the command line, write --input {field}.KEY=VALUE" if kind == "options" else ""
            raise UsageError(f"the field '{field}' takes kind '{kind}': {error}{hint}") from error
    return payload


def _loaded(field: str, kind: str, value: Any, folder: Path) -> Any:
    if not isinstance(value, str | bytes):
        raise UsageError(f"the field '{field}' takes the path of an {kind} file, not {value!r}")
    return (Audio.load if kind == "audio" else load_image)(
        value if isinstance(value, bytes) else folder / value
    )


def default_outputs(
    checked: CheckedTopology, payload: Mapping[str, Any], without: Iterable[str]
) -> list[str]:
    kinds, unwanted = checked.terminals, set(without)
    return [name for name in checked.graph.reachable(_supplied(payload)) if kinds[name] not in unwanted]


def check_outputs(checked: CheckedTopology, payload: Collection[str], outputs: Iterable[str]) -> None:
    for name in outputs:
        if name not in checked.terminals:
            raise UsageError(f"this topology has no terminal '{name}'; {choices(name, checked.terminals)}")
        checked.graph.resolve(_supplied(payload), [name])


def _supplied(payload: Iterable[str]) -> list[str]:
    return [key.removeprefix(f"{REQUEST}:") for key in payload]


def drain(channel: StreamChannel) -> list[Any]:
    """A finished channel's chunks, also those that came before a failure."""
    chunks = []
    try:
        for chunk in channel:
            chunks.append(chunk)
    except RequestFailed:
        pass  # The response carries the error.
    return chunks
