"""How a family says where a GGUF file keeps its tensors and its settings."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import attrs

_T = TypeVar("_T")


@attrs.frozen
class Keys:
    """A file's keys, each checked for its type as it is read. One without a default must be there."""

    values: Mapping[str, Any]
    prefix: str = ""

    def under(self, prefix: str) -> "Keys":
        return Keys(self.values, self.prefix + prefix)

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.values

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


@attrs.frozen
class Gguf:
    """What a family's GGUF files have beyond the usual tensors and keys."""

    tensors: Mapping[str, str] = attrs.field(factory=dict)
    """From a name in a layer of the file, such as `attn_qkv`, to the checkpoint's, `self_attn.qkv_proj`."""
    settings: Callable[[Keys, Mapping[str, Any]], Mapping[str, Any]] = lambda keys, usual: {}
    """Given the keys under the architecture's name and the usual settings: those to add or replace."""
    paired: bool = False
    """The file has moved the outputs of `q_proj` and `k_proj` that turn together next to each other."""
    norm_offset: float = 0.0
    """What the file has added to the weights of each norm."""
    strips_after: tuple[str, ...] = ()
    """The control tokens that take up the white space after them, which no key says."""
