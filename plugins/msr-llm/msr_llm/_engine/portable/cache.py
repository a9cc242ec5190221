"""Keys and values for the torch decoder, and attention over them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from msr_llm._model.layers import Shape, capped


class Span(NamedTuple):
    """Consecutive tokens of a pass that belong to one row of the cache."""

    row: int
    start: int
    length: int


class KvCache:
    def __init__(
        self, shape: Shape, rows: int, max_seq: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        size = (shape.layers, rows, shape.kv_heads, max_seq, shape.head_dim)
        self.keys = torch.empty(size, dtype=dtype, device=device)
        self.values = torch.empty(size, dtype=dtype, device=device)

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        for cache in (self.keys, self.values):
            cache[:, target, :, :length] = cache[:, source, :, :length]

    def attend(
        self,
        spans: Sequence[Span],
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int | None = None,
        scale: float | None = None,
        cap: float | None = None,
    ) -> Tensor:
        """Stores and attends, each span over its own length. Tokens after the last span are padding."""
        out = torch.zeros_like(q)
        # In bf16, a GPU's attention is very slow for each length that it has not seen, and all are new here.
        dtype = torch.float32 if q.is_cuda else q.dtype
        first = 0
        for row, start, length in spans:
            own, end = slice(first, first + length), start + length
            keys, values = self.keys[layer, row, :, :end], self.values[layer, row, :, :end]
            keys[:, start:] = k[own].transpose(0, 1)
            values[:, start:] = v[own].transpose(0, 1)
            mask = q.new_ones(length, end, dtype=torch.bool).tril_(start) if length > 1 else None
            if window is not None and end > window:
                mask = q.new_ones(length, end, dtype=torch.bool).tril_(start).triu_(start - window + 1)
            queries, keys, values = (x[None].to(dtype) for x in (q[own].transpose(0, 1), keys, values))
            mixed = _attention(queries, keys, values, mask, scale, cap)
            out[own] = mixed[0].transpose(0, 1)
            first += length
        return out


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, cap: float | None
) -> Tensor:
    if cap is None:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    groups = q.float().unflatten(1, (k.shape[1], -1))
    scores = capped(groups @ k.float()[:, :, None].mT * (scale or q.shape[-1] ** -0.5), cap)
    if mask is not None:
        scores.masked_fill_(~mask, -torch.inf)
    return (scores.softmax(-1) @ v.float()[:, :, None]).flatten(1, 2)
