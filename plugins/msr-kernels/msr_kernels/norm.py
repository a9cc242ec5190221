"""The RMS norm in one call. On a CPU torch takes several operators, whose cost shows at a single token."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from msr_kernels._linear import is_built


def rms_norm(weight: Tensor, eps: float) -> Callable[[Tensor], Tensor]:
    """Over the last dimension, for inference. It is in C for fp32 on a CPU, and in torch for all else."""
    in_torch = partial(F.rms_norm, normalized_shape=weight.shape, weight=weight, eps=eps)
    if not (weight.is_cpu and weight.dtype is torch.float32 and weight.dim() == 1 and is_built()):
        return in_torch
    from msr_kernels import cpu

    best, width, weight = cpu.instruction_sets()[0], len(weight), weight.contiguous()

    def in_c(x: Tensor) -> Tensor:
        if not (x.is_cpu and x.dtype is torch.float32 and x.shape[-1] == width and x.is_contiguous()):
            return in_torch(x)
        cpu.norm(best, x, x.numel() // width, width, weight, eps, y := torch.empty_like(x))
        return y

    return in_torch if width % cpu.PANEL else in_c
