"""A finished request as one JSON object: what `msr run --json` prints, and what the server answers."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import attrs

from .._seats.request import Response
from .._topology.wiring import CheckedTopology


def result_of(response: Response, outputs: Mapping[str, Any]) -> dict[str, Any]:
    """`outputs` beside the response's own fields."""
    return {"ok": response.ok, "error": response.error, "outputs": outputs} | attrs.asdict(response)


def unused(checked: CheckedTopology, response: Response, asked: Collection[str] | None) -> set[str]:
    """The optional terminals that gave nothing and that nobody named, which are not worth showing."""
    optional = {name for name in checked.terminals if f"terminals.{name}" in checked.config.optional}
    return optional.difference(response.timings.first_chunk, asked or ())


def plain_value(value: Any) -> Any:
    """For `default` in `json.dumps`: a tensor or a value of a plugin's kind, as far as JSON can show it."""
    import numpy as np
    import torch

    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    if attrs.has(type(value)):
        return attrs.asdict(value, recurse=False)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return dict(value) if isinstance(value, Mapping) else repr(value)
