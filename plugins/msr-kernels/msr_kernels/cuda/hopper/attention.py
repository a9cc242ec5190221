"""Launches `attention.cu`."""

import functools

import torch
from torch import Tensor

from msr_kernels.cuda.attention import LEAST_SPLIT, PAGE, SPLITS, programs_sharing, softmax_scale
from msr_kernels.cuda.hopper.kernel import Kernel
from msr_kernels.cuda.tiles import card_of
from msr_llm._model.layers import Layer, Shape


def takes(shape: Shape) -> bool:
    return shape.head_dim in (64, 128) and shape.heads <= 8 * shape.kv_heads


class StepAttention:
    """`rotate_and_store` and `TokenAttention` in one, over pages."""

    def __init__(self, shape: Shape, max_tokens: int, rope: tuple[Tensor, Tensor], pages: Tensor) -> None:
        self._shape, self._rope, self._pages = shape, rope, pages
        self._splits = pages.new_empty(
            max_tokens, SPLITS, shape.heads, shape.head_dim + 2, dtype=torch.float32
        )
        self._arrived = pages.new_zeros(max_tokens, shape.kv_heads)

    def __call__(
        self,
        layer: Layer,
        qkv: Tensor,
        keys: Tensor,
        values: Tensor,
        out: Tensor,
        rows: Tensor,
        positions: Tensor,
        rows_repeat: bool,
    ) -> None:
        """`qkv` is fp32 `[parts, tokens, width]`. `rows_repeat` says that a row may have several tokens."""
        shape, count, width = self._shape, len(rows), self._pages.shape[1]
        norms = [norm.weight if norm else None for norm in (layer.q_norm, layer.k_norm)]
        # A multiprocessor holds three programs with deep rings, or four with shallow ones.
        slots = 4 if count * shape.kv_heads <= 3 * card_of(qkv.device).processors else 3
        kernel = _kernel(qkv.device, shape, len(qkv), layer.q_norm is not None, slots)
        buffers = (
            qkv,
            *self._rope,
            *norms,
            rows,
            positions,
            self._pages,
            keys,
            values,
            self._splits,
            self._arrived,
        )
        numbers = float(shape.eps), softmax_scale(shape.head_dim)
        if rows_repeat:
            kernel((shape.kv_heads, count, 1), *buffers, None, width, False, *numbers)
        sharing = programs_sharing(count, shape.kv_heads, width * PAGE.value)
        kernel((shape.kv_heads, count, sharing), *buffers, out, width, rows_repeat, *numbers)


@functools.cache
def _kernel(device: torch.device, shape: Shape, parts: int, head_norms: bool, slots: int) -> Kernel:
    macros = {
        "DIM": shape.head_dim,
        "GROUP": shape.heads // shape.kv_heads,
        "PARTS": parts,
        "HEAD_NORMS": int(head_norms),
        "SLOTS": slots,
        "PAGE": PAGE.value,
        "SPLITS": SPLITS,
        "LEAST_SPLIT": LEAST_SPLIT,
    }
    return Kernel("attention", macros, 128, slots * PAGE.value * 2 * shape.head_dim)
