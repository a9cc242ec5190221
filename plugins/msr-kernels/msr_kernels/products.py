"""The forms in which a matrix is held. Calling one multiplies in torch; the kernels read its weights."""

from typing import ClassVar

import attrs
import torch.nn.functional as F
from torch import Tensor

from msr_kernels.grouped import Fp4Linear, GroupedLinear


@attrs.frozen
class Linear:
    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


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


Product = Linear | SlicedLinear | GroupedLinear | Fp4Linear
