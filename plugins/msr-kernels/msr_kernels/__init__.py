"""Quick arithmetic for any model."""

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch import Tensor, nn

    from msr_kernels._linear import Projection
    from msr_kernels.blocks import Blocks

__all__ = ["accelerate", "linear"]
_Module = TypeVar("_Module", bound="nn.Module")


def linear(
    weight: "Tensor | Blocks", bias: "Tensor | None" = None, *, precision: str = "auto"
) -> "Projection":
    """A callable that gives `F.linear(x, weight, bias)`, on the weight's device, in our quickest code.

    `precision` is int8, int4, bf16 or fp32. `auto` is int8 on a CPU and bf16 on a GPU. Blocks keep their own
    values unless it is bf16 or fp32.
    """
    from msr_kernels._linear import projection

    return projection(weight, bias, precision)


def accelerate(module: _Module, *, precision: str = "auto") -> _Module:
    """Gives each `nn.Linear` of the module such a product in place of its weights, and returns the module."""
    from msr_kernels import _accelerate

    _accelerate.accelerate(module, precision)
    return module
