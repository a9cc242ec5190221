"""From what a user typed to a payload and sinks, and from what came out to JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from .._errors import RequestFailed, choices
from .._execution.response import Response
from .._kinds import kind_named
from .._media.audio import Audio
from .._media.image import load_image
from .._seats.channels import StreamChannel
from .._topology.overrides import toml_or_text
from .._topology.shape import REQUEST
from .._topology.wiring import CheckedTopology
from .console import UsageError

#: The kinds that go to files, with the suffix that a batch gives them.
MEDIA = {"audio": ".wav", "video": ".mp4"}
#: Too bulky to print unasked.
TENSORS = ("tokens", "embeds", "hidden", "codec", "image")


def typed_fields(checked: CheckedTopology, assignments: Iterable[str]) -> dict[str, Any]:
    """`FIELD=VALUE`, or `FIELD.KEY=VALUE` for one of a field's options."""
    fields: dict[str, Any] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise UsageError(f"--input {assignment}: expected FIELD=VALUE")
        field, _, key = name.strip().partition(".")
        value = toml_or_text(text)
        # `prompt=42` means the text, and `audio=1.5` the file.
        if not key and kind_of(checked, field) in ("text", "audio", "image") and not isinstance(value, str):
            value = text
        table = fields.setdefault(field, {}) if key else fields
        if not isinstance(table, dict) or (key or field) in table:
            raise UsageError(f"the field '{name}' is given twice")
        table[key or field] = value
    return fields


def kind_of(checked: CheckedTopology, field: str) -> str:
    kinds = checked.graph.fields
    if field not in kinds:
        raise UsageError(f"this topology has no field '{field}'; {choices(field, kinds)}")
    return kinds[field]


def payload_of(checked: CheckedTopology, fields: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Media fields name files, from `folder`."""
    payload = {}
    for field, value in fields.items():
        kind = kind_of(checked, field)
        if value is None:
            continue
        if kind in ("audio", "image"):
            if not isinstance(value, str):
                raise UsageError(f"the field '{field}' takes the path of an {kind} file, not {value!r}")
            value = (Audio.load if kind == "audio" else load_image)(folder / value)
        if kind == "images":
            if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
                raise UsageError(f"the field '{field}' takes a list of paths of image files, not {value!r}")
            value = [load_image(folder / name) for name in value]
        try:
            payload[f"{REQUEST}:{field}"] = kind_named(kind).check(value)
        except (TypeError, ValueError) as error:
            hint = f"; on the command line, write --input {field}.KEY=VALUE" if kind == "options" else ""
            raise UsageError(f"the field '{field}' takes kind '{kind}': {error}{hint}") from error
    return payload


def default_outputs(
    checked: CheckedTopology, payload: Mapping[str, Any], without: Iterable[str]
) -> list[str]:
    kinds, unwanted = checked.terminals, set(without)
    return [name for name in checked.graph.reachable(_supplied(payload)) if kinds[name] not in unwanted]


def unused(checked: CheckedTopology, response: Response, asked: Collection[str] | None) -> set[str]:
    """The optional terminals that gave nothing and that nobody named, which are not worth showing."""
    optional = {name for name in checked.terminals if f"terminals.{name}" in checked.config.optional}
    return optional.difference(response.timings.first_chunk, asked or ())


def check_outputs(checked: CheckedTopology, payload: Mapping[str, Any], outputs: Iterable[str]) -> None:
    for name in outputs:
        if name not in checked.terminals:
            raise UsageError(f"this topology has no terminal '{name}'; {choices(name, checked.terminals)}")
        checked.graph.resolve(_supplied(payload), [name])


def _supplied(payload: Mapping[str, Any]) -> list[str]:
    return [key.partition(":")[2] for key in payload]


def drain(channel: StreamChannel) -> list[Any]:
    """A finished channel's chunks, also those that came before a failure."""
    chunks = []
    try:
        for chunk in channel:
            chunks.append(chunk)
    except RequestFailed:
        pass  # The response carries the error.
    return chunks


def result_of(response: Response, outputs: Mapping[str, Any]) -> dict[str, Any]:
    return {"ok": response.ok, "error": response.error, "outputs": outputs} | attrs.asdict(response)


def plain(value: Any) -> Any:
    """For `json.dumps`: a value of a plugin's own kind, as far as JSON can show it."""
    import numpy as np
    import torch

    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    if attrs.has(type(value)):
        return attrs.asdict(value, recurse=False)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return dict(value) if isinstance(value, Mapping) else repr(value)
