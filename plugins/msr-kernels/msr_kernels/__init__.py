"""Quick arithmetic for any model."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from msr_kernels._linear import Projection
    from msr_kernels.blocks import Blocks

__all__ = ["accelerate", "converted", "linear"]
_Module = TypeVar("_Module", bound="nn.Module")


def linear(
    weight: "Tensor | Blocks",
    bias: "Tensor | None" = None,
    *,
    precision: str = "auto",
    device: "torch.device | str | None" = None,
) -> "Projection":
    """A callable that gives `F.linear(x, weight, bias)`, on the weight's device, in our quickest code.

    `precision` is int8, int4, bf16 or fp32. `auto` is int8 on a CPU and bf16 on a GPU. Blocks keep their own
    values unless it is bf16 or fp32. They have no device, so `device` may name one.
    """
    from msr_kernels._linear import projection

    return projection(weight, bias, precision, device)


def accelerate(module: _Module, *, precision: str = "auto") -> _Module:
    """Gives each `nn.Linear` of the module such a product in place of its weights, and returns the module."""
    from msr_kernels import _accelerate

    _accelerate.accelerate(module, precision)
    return module


def converted(
    source: Path, files: Iterable[Path], form: str, version: object, make: Callable[[], Mapping[str, Any]]
) -> dict[str, Any]:
    """What `make` gives by name, from the cache of converted models: products, tensors and NumPy arrays.

    It is made again when one of `files` or the `version` has changed. `source` and `form` name the entry.
    Products and arrays are mapped, and must not be written to. Tensors are copies.
    """
    from msr_kernels._linear import is_built

    if not is_built():
        return dict(make())
    from msr_kernels import _converted

    return _converted.converted(source, files, form, version, make)
