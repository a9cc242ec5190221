"""How a family says where a GGUF file keeps its tensors and its settings."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import attrs
from torch import Tensor

_T = TypeVar("_T")
Restore = Callable[[Tensor], Tensor]


@attrs.frozen
class Keys:
    """A file's keys, each checked for its type as it is read. One without a default must be there."""

    values: Mapping[str, Any]
    prefix: str = ""
    tensors: Collection[str] = ()
    """The names of the file's tensors, for a setting that no key has."""
    controls: Mapping[str, int] = attrs.field(factory=dict)
    """The id of each of its control tokens and other added tokens, by the token's text."""

    def under(self, prefix: str) -> "Keys":
        return attrs.evolve(self, prefix=self.prefix + prefix)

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

    def sizes(self, key: str, layers: int, default: int | None = None) -> list[int]:
        """Each layer's, from one size or a list. A list has 0 for a layer that lacks the part."""
        if not isinstance(self.values.get(self.prefix + key), list):
            return [self.size(key, default)] * layers
        if min(sizes := self.items(key, int, layers)) < 0 or not any(sizes):
            raise ValueError(f"its key {self.prefix}{key} is not a list of sizes")
        return sizes

    def pattern(self, key: str, layers: int, period: int) -> list[bool]:
        """Which layers are of the common kind. The key has a list, or a period whose last layer is not."""
        if isinstance(self.values.get(self.prefix + key), list):
            return self.items(key, bool, layers)
        return [(index + 1) % self.size(key, period) != 0 for index in range(layers)]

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

    tensors: Mapping[str, str | tuple[str, ...]] = attrs.field(factory=dict)
    """From a name in a layer of the file, such as `attn_qkv`, to the checkpoint's, `self_attn.qkv_proj`.

    A whole name, such as `ssm_dt.bias`, stands for a whole name. `{}` is the number of an expert. Several are
    those whose outputs the file has joined, of which all but the first must be equally large.
    """
    settings: Callable[[Keys, Mapping[str, Any]], Mapping[str, Any]] = lambda keys, usual: {}
    """Given the keys under the architecture's name and the usual settings: those to add or replace."""
    paired: bool = False
    """The file has moved the outputs of `q_proj` and `k_proj` that turn together next to each other."""
    norm_offset: float = 0.0
    """What the file has added to the weights of each norm."""
    strips_after: tuple[str, ...] = ()
    """The control tokens that take up the white space after them, which no key says."""
    outer: Mapping[str, str] = attrs.field(factory=dict)
    """As `tensors`, for those outside the layers."""
    restore: Mapping[str, Restore] = attrs.field(factory=dict)
    """By a whole name in the file: what undoes the converter's change to it, in place of `norm_offset`."""
    with_experts: str | None = None
    """The model type that reads a file of this architecture if it has experts."""

    @staticmethod
    def experts(
        router: str = "mlp.gate",
        prefix: str = "mlp.experts.",
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> dict[str, str | tuple[str, ...]]:
        """The `tensors` of a mixture. `prefix` and `names` are as in `weights.experts`, within a layer."""
        gate, up, down = (f"{prefix}{{}}.{name}" for name in names)
        return {
            "ffn_gate_inp": router,
            "ffn_gate_exps": gate,
            "ffn_up_exps": up,
            "ffn_gate_up_exps": (gate, up),
            "ffn_down_exps": down,
        }
