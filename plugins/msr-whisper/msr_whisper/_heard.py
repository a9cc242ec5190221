"""An encoded window, as the decoder attends to it: in floats, or in eight bits."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from msr_kernels.attention import Context
from msr_whisper._encoder import Encoder, Thinned


class HeardFloats(NamedTuple):
    #: `[layers, keys and values, heads, positions, width]`
    layers: Tensor
    #: For each position, if the padding was thinned.
    bias: Tensor | None

    @property
    def positions(self) -> int:
        return self.layers.shape[3]

    def pair(self, layer: int) -> Tensor:
        """`[keys and values, heads, positions, width]`"""
        return self.layers[layer]

    def attend(self, layer: int, queries: Tensor, bias: Tensor | None) -> Tensor:
        """From `[tokens, heads * width]` to the same."""
        keys, values = self.layers[layer]
        if queries.is_cuda:
            return mix(attention_weights(queries, keys, bias), values)
        mask = None if bias is None else torch.atleast_2d(bias)
        mixed = F.scaled_dot_product_attention(
            by_head(queries, len(keys))[None], keys[None], values[None], mask
        )
        return mixed[0].transpose(0, 1).flatten(1)


class HeardRounded:
    """In eight bits, because each step of the decoder waits for all of it to come from memory."""

    def __init__(self, encoder: Encoder, heads: int, thinned: Thinned | None) -> None:
        self._encoder, self._heads, self._thinned = encoder, heads, thinned
        self._states = torch.empty(0)
        self._contexts: list[Context] = []
        self.bias = thinned.bias if thinned else None

    def encode(self, mel: Tensor, layers: int) -> Iterator[int]:
        self._states = yield from self._encoder.states(mel, self._thinned)
        for layer in range(layers):
            self._contexts.append(Context(*self._encoder.project(layer, self._states)))
            yield self.positions // 8

    @property
    def positions(self) -> int:
        return len(self._states)

    def pair(self, layer: int) -> Tensor:
        # Only times need the floats, which are quicker made again than kept for every window.
        return self._encoder.project(layer, self._states).transpose(1, 2)

    def attend(self, layer: int, queries: Tensor, bias: Tensor | None) -> Tensor:
        return self._contexts[layer].attend(queries.unflatten(1, (self._heads, -1)), bias).flatten(1)


Heard = HeardFloats | HeardRounded


def by_head(x: Tensor, heads: int) -> Tensor:
    return x.reshape(len(x), heads, -1).transpose(0, 1)


def attention_weights(queries: Tensor, keys: Tensor, bias: Tensor | None) -> Tensor:
    products: Tensor = (by_head(queries, len(keys)) * keys.shape[-1] ** -0.5 @ keys.mT).float()
    return (products if bias is None else products + bias).softmax(-1)


def mix(weights: Tensor, values: Tensor) -> Tensor:
    return (weights.to(values.dtype) @ values).transpose(0, 1).flatten(1)
