"""Taking NumPy arrays wherever a tensor is meant."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def as_tensor(value: Any) -> torch.Tensor:
    import numpy as np
    import torch

    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, np.ndarray):
        # torch takes neither negative strides nor read-only memory.
        return torch.from_numpy(np.require(value, requirements=["C", "W"]))
    raise TypeError(f"expected a torch tensor or a NumPy array, got {type(value).__name__}")


def as_pixels(value: Any, axes: tuple[str, ...]) -> torch.Tensor:
    import torch

    pixels = as_tensor(value)
    if pixels.dtype != torch.uint8 or pixels.ndim != len(axes) + 1 or pixels.shape[-1] != 3:
        raise ValueError(f"expected uint8 [{', '.join(axes)}, 3], got {pixels.dtype} {list(pixels.shape)}")
    return pixels.cpu()
