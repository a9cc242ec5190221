"""Attention to keys and values that never change: an encoder's own, or what a decoder hears of an encoder."""

import torch
import torch.nn.functional as F
from torch import Tensor

from msr_kernels._linear import is_built

_FP32 = torch.float32
_WIDEST = 512


class Context:
    """Keys and values, each `[positions, heads, width]`. On a CPU they are held in eight bits."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        if keys.dim() != 3 or not keys.numel() or (keys.shape, keys.device) != (values.shape, values.device):
            raise ValueError(
                "keys and values must be alike, and [positions, heads, width] with none of these 0, not "
                f"{list(keys.shape)} on {keys.device} and {list(values.shape)} on {values.device}"
            )
        self.positions, self._shape, self._device = len(keys), keys.shape[1:], keys.device
        self._floats = None
        if not (keys.is_cpu and keys.shape[2] <= _WIDEST and is_built()):
            self._floats = keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
            return
        from msr_kernels import cpu

        (heads, width), keys, values = self._shape, _rows(keys), _rows(values)
        memory = keys.new_empty((heads, cpu.context_bytes(self.positions, width)), dtype=torch.uint8)
        self._rounded, self._recall = (
            (cpu.instruction_sets()[0], self.positions, heads, width, memory),
            cpu.recall,
        )
        cpu.remember(self._rounded, keys, keys.stride(0), values, values.stride(0), torch.get_num_threads())

    def attend(self, queries: Tensor, bias: Tensor | None = None) -> Tensor:
        """From `[tokens, heads, width]` to the same. `bias` is `[positions]` or `[tokens, positions]`."""
        shape, dtype = queries.shape, queries.dtype
        if shape[1:] != self._shape or queries.device != self._device or not dtype.is_floating_point:
            raise ValueError(
                f"the queries must be floats of shape {['tokens', *self._shape]} on {self._device}, "
                f"not {dtype} of shape {list(shape)} on {queries.device}"
            )
        if bias is not None:
            bias = self._checked(bias, shape[0])
        if self._floats:
            mask = None if bias is None else bias.to(dtype)
            by_head = F.scaled_dot_product_attention(queries.transpose(0, 1)[None], *self._floats, mask)
            return by_head[0].transpose(0, 1).contiguous()
        queries, step, threads = (
            _rows(queries),
            0 if bias is None else bias.stride(0),
            torch.get_num_threads(),
        )
        out = queries.new_empty(shape)
        self._recall(self._rounded, queries, queries.stride(0), shape[0], bias, step, out, threads)
        return out if dtype is _FP32 else out.to(dtype)

    def _checked(self, bias: Tensor, tokens: int) -> Tensor:
        shapes = (self.positions,), (tokens, self.positions)
        if bias.shape not in shapes or bias.device != self._device or not bias.is_floating_point():
            raise ValueError(
                f"the bias must be floats of shape {list(shapes[0])} or {list(shapes[1])} on {self._device}, "
                f"not {bias.dtype} of shape {list(bias.shape)} on {bias.device}"
            )
        return bias.float().contiguous().expand(shapes[1])


def _rows(x: Tensor) -> Tensor:
    """In fp32, with each position's heads side by side."""
    if x.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("msr_kernels' attention is for inference only, and has no gradients")
    x = x if x.dtype is _FP32 else x.float()
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()
