"""Rows of keys and values, which transformers sees as a batch that is padded on the left."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

# What models and versions of transformers call the state that one pass hands to the next.
_STATES = ("cache", "past_key_values", "cache_params", "state")


def arguments(model: Any) -> frozenset[str]:
    return frozenset(inspect.signature(model.forward).parameters)


def state_name(model: Any) -> str:
    for name in _STATES:
        if name in arguments(model):
            return name
    raise ValueError("it keeps no cache from one token to the next")


def empty_cache_at(model: Any, length: int) -> Cache:
    """For one pass: it says that it holds `length` positions, and gives back only what it is given."""
    layers: list[Any] = [_Layer(lambda _, new: new, length) for _ in DynamicCache(config=model.config).layers]
    return Cache(layers=layers)


class RowCache:
    """Every row keeps all its positions, so any prefix can be reused. Sliding windows come from the mask."""

    def __init__(self, layers: int, rows: int, max_seq: int, device: torch.device) -> None:
        self._layers, self._rows, self._max_seq, self._device = layers, rows, max_seq, device
        # Made when a layer first writes, since only the model knows its heads and their widths.
        self._stores: dict[tuple[int, str], Tensor] = {}

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        for store in self._stores.values():
            store[target, :, :length] = store[source, :, :length]

    def inputs(self, rows: Sequence[int], starts: Sequence[int], count: int) -> dict[str, Any]:
        """The arguments of a pass that appends `count` tokens to each row. Several rows take only one."""
        past = max(starts)
        ends = torch.tensor(starts, device=self._device)[:, None] + count
        places = ends + torch.arange(-past - count, 0, device=self._device)
        # Padding repeats a row's first position: a mask would not hide a value that is not a number.
        lines, shown = torch.tensor(rows, device=self._device)[:, None], places.clamp_min(0)

        def append(layer: int, part: str, new: Tensor) -> Tensor:
            if (layer, part) not in self._stores:
                self._stores[layer, part] = new.new_empty(
                    self._rows, new.shape[1], self._max_seq, new.shape[3]
                )
            store = self._stores[layer, part]
            store[lines, :, places[:, past:]] = new.transpose(1, 2)
            if len(rows) == 1:
                return store[rows[0], None, :, : past + count]
            return store[lines, :, shown].transpose(1, 2)

        layers: list[Any] = [_Layer(partial(append, index), past) for index in range(self._layers)]
        return {
            "state": Cache(layers=layers),
            "attention_mask": (places >= 0).long(),
            "position_ids": places[:, past:],
        }


class _Layer(DynamicLayer):
    """One layer of the cache, for one pass."""

    def __init__(self, append: Callable[[str, Tensor], Tensor], length: int) -> None:
        DynamicLayer.__init__(self)
        self._append, self._length = append, length

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self._length += key_states.shape[2]
        return self._append("keys", key_states), self._append("values", value_states)

    def get_seq_length(self) -> int:
        return self._length
