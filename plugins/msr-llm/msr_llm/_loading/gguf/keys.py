"""A GGUF file's keys, each checked for its type as it is read."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import attrs

_T = TypeVar("_T")


@attrs.frozen
class Keys:
    """A key without a default must be there."""

    values: Mapping[str, Any]
    prefix: str = ""

    def under(self, prefix: str) -> "Keys":
        return Keys(self.values, self.prefix + prefix)

    def get(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        value = self.values.get(self.prefix + key, default)
        if value is None:
            raise ValueError(f"it lacks the key {self.prefix}{key}")
        if not isinstance(value, kind):
            raise ValueError(f"its key {self.prefix}{key} is not of the type {kind.__name__}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        if (value := self.get(key, int, default)) < 1:
            raise ValueError(f"its key {self.prefix}{key} is {value}, which is not a size")
        return value

    def number(self, key: str, default: float | None = None, low: float = 0, high: float = math.inf) -> float:
        """One that lies between the bounds, or is the default."""
        if (value := self.get(key, float, default)) != default and not low < value < high:
            raise ValueError(f"it is damaged: its key {self.prefix}{key} is {value:g}")
        return value

    def items(self, key: str, kind: type[_T], count: int | None = None) -> list[_T]:
        values = self.get(key, list)
        if not all(isinstance(value, kind) for value in values):
            raise ValueError(f"its key {self.prefix}{key} is not a list of {kind.__name__}")
        if count is not None and len(values) != count:
            raise ValueError(f"its key {self.prefix}{key} has {len(values)} items, and not {count}")
        return values
