"""The forms in which a matrix is held. Calling one multiplies in torch; the kernels read its weights."""

from typing import ClassVar

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from msr_kernels.grouped import GroupedLinear


@attrs.frozen
class Linear:
    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


@attrs.frozen
class Int8Linear:
    """Int8 weights with a scale for each output."""

    weight: Tensor
    scale: Tensor
    bias: Tensor | None = None

    @classmethod
    def quantize(cls, weight: Tensor, bias: Tensor | None) -> "Int8Linear":
        scale = (weight.abs().amax(1).float() / 127).clamp_min(1e-30)
        return cls((weight / scale[:, None]).round_().to(torch.int8), scale, bias)

    def __call__(self, x: Tensor) -> Tensor:
        # torch's int8 kernel is for a few rows of whole vectors; more rows repay converting the weights.
        if x.is_cpu and len(x) <= 16 and x.shape[1] % 32 == 0:
            ones = torch.ones_like(self.scale, dtype=torch.bfloat16)
            product = torch._weight_int8pack_mm(x.bfloat16().contiguous(), self.weight, ones)
        else:
            product = F.linear(x, self.weight.to(x.dtype))
        y = (product * self.scale).to(x.dtype)
        return y if self.bias is None else y + self.bias


@attrs.frozen
class SlicedLinear:
    """Stored as `[inputs / SLICE, outputs, SLICE]`, so that a GPU's tile is one run of memory."""

    SLICE: ClassVar[int] = 64
    weight: Tensor
    bias: Tensor | None = None

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None) -> "SlicedLinear":
        return cls(weight.unflatten(1, (-1, cls.SLICE)).transpose(0, 1).contiguous(), bias)

    @property
    def outputs(self) -> int:
        return self.weight.shape[1]

    @property
    def inputs(self) -> int:
        return len(self.weight) * self.SLICE

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.transpose(0, 1).flatten(1), self.bias)


Product = Linear | SlicedLinear | Int8Linear | GroupedLinear
