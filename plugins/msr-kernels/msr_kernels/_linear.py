"""`linear`: chooses the code for a matrix, a device and a precision, and checks each call."""

import functools
import importlib
import logging
from collections.abc import Callable
from typing import Any, NoReturn

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from msr_kernels.blocks import Blocks
from msr_kernels.cuda.needs import kernels_run_on
from msr_kernels.grouped import GroupedLinear, grouped
from msr_kernels.products import Linear, SlicedLinear

_log = logging.getLogger("msr_kernels")
PRECISIONS = ("auto", "int8", "int4", "bf16", "fp32")
_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
# The inputs whose weights are read back at once.
_COLUMNS = 1024
# The weights that become floats at once without the C code, which stay in the cache until they are read.
_WIDENED = 2**18

#: From inputs of any float type and a bias, to outputs of the inputs' type.
Multiply = Callable[[Tensor, Tensor | None], Tensor]


@attrs.frozen(eq=False)
class Projection:
    """What `linear` gives. It never changes, so threads may share it."""

    multiply: Multiply = attrs.field(repr=False)
    outputs: int
    inputs: int
    device: torch.device
    precision: str
    bias: Tensor | None = attrs.field(default=None, repr=False)

    def __call__(self, x: Tensor) -> Tensor:
        return self.apply(x, self.bias)

    def apply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """With a bias that `check_bias` has passed, in place of its own."""
        if type(x) is not Tensor or x.is_nested or x.layout is not torch.strided or torch._C._is_tracing():
            _check_dense(x)
        if not (x.dim() and x.shape[-1] == self.inputs and x.is_floating_point() and x.device == self.device):
            raise ValueError(
                f"this product takes floats of shape [..., {self.inputs}] on {self.device}, "
                f"not {x.dtype} of shape {list(x.shape)} on {x.device}"
            )
        if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
            y: Tensor = _NoGradient.apply(self.multiply, x, bias)  # type: ignore[no-untyped-call]
            return y
        return self.multiply(x, bias)

    def check_bias(self, bias: Tensor) -> None:
        if bias.shape != (self.outputs,) or bias.device != self.device or not bias.is_floating_point():
            raise ValueError(
                f"the bias must be floats of shape [{self.outputs}] on {self.device}, "
                f"not {bias.dtype} of shape {list(bias.shape)} on {bias.device}"
            )

    def widened(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weights as they were rounded, `[outputs, inputs]`."""
        weight = torch.empty(self.outputs, self.inputs, dtype=dtype, device=self.device)
        # A product with the identity reads them out of any layout.
        for first in range(0, self.inputs, _COLUMNS):
            ones = torch.zeros(min(_COLUMNS, self.inputs - first), self.inputs, device=self.device)
            ones.diagonal(first).fill_(1)
            weight[:, first : first + _COLUMNS] = self.multiply(ones, None).T
        return weight


def _check_dense(x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"this product takes a tensor, not {type(x).__name__}")
    # The kernels read memory, which a stand-in has not, and a trace would leave them out.
    stands_in = type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if x.is_nested or x.layout is not torch.strided or stands_in or torch._C._is_tracing():
        raise TypeError("this product takes a dense tensor, not a sparse, nested or traced one")


class _NoGradient(torch.autograd.Function):
    """Lets a model be called outside `inference_mode`, as many are, and refuses only to train it."""

    @staticmethod
    def forward(ctx: Any, multiply: Multiply, x: Tensor, bias: Tensor | None) -> Tensor:
        # Not as a view, to which torch would allow no change in place.
        return multiply(x, bias).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("msr_kernels' products are for inference only, and have no gradients")


def resolved(precision: str, device: torch.device) -> str:
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    return precision if precision != "auto" else "int8" if device.type == "cpu" else "bf16"


def projection(
    weight: Tensor | Blocks,
    bias: Tensor | None,
    precision: str,
    target: torch.device | str | None = None,
    stock: bool = False,
) -> Projection:
    """`stock` keeps floats in torch's product, which is quicker to launch than ours outside a CUDA graph."""
    if isinstance(weight, Blocks):
        device = torch.device("cpu") if bias is None else bias.device
        outputs, inputs = len(weight), weight.inputs
        precision = "int8" if precision == "auto" else precision
    else:
        _check_weight(weight)
        weight, device, (outputs, inputs) = weight.detach(), weight.device, weight.shape
    if target is not None:
        # A tensor's device has its number, which `cuda` alone has not.
        device = torch.empty(0, device=target).device
        bias = None if bias is None else bias.to(device)
    precision = resolved(precision, device)
    made = Projection(_multiplier(weight, device, precision, stock), outputs, inputs, device, precision)
    if bias is None:
        return made
    made.check_bias(bias)
    return attrs.evolve(made, bias=bias.detach().to(_sum_dtype(device, precision)))


def _check_weight(weight: object) -> None:
    if not isinstance(weight, Tensor):
        raise TypeError(f"the weight must be a tensor or Blocks, not {type(weight).__name__}")
    if weight.dim() != 2 or not weight.is_floating_point():
        raise ValueError(
            "the weight must be floats of shape [outputs, inputs], "
            f"not {weight.dtype} of shape {list(weight.shape)}"
        )
    if weight.is_meta:
        raise ValueError("the weight is on the meta device, and has no values yet")


def check_finite(weight: Tensor, precision: str, name: str = "the weight") -> None:
    precision = resolved(precision, weight.device)
    if precision not in _DTYPES and weight.numel() and not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"{name} has values that are not finite, which {precision} cannot hold")


def _sum_dtype(device: torch.device, precision: str) -> torch.dtype:
    return _DTYPES.get(precision, torch.float32 if device.type == "cpu" else torch.bfloat16)


def _multiplier(weight: Tensor | Blocks, device: torch.device, precision: str, stock: bool) -> Multiply:
    empty = isinstance(weight, Tensor) and not weight.numel()
    if precision in _DTYPES or empty:
        floats = _floats(weight).to(device, _sum_dtype(device, precision))
        if stock or empty or not kernels_run_on(device, floats.dtype):
            return Floats(floats)
        fits = floats.shape[1] % SlicedLinear.SLICE == 0
        return _OnGpu(SlicedLinear.of(floats, None) if fits else Linear(floats.contiguous()), True)
    if isinstance(weight, Tensor):
        check_finite(weight, precision)
    bits = 4 if precision == "int4" else 8
    if device.type != "cpu":
        inputs = weight.inputs if isinstance(weight, Blocks) else weight.shape[1]
        product = GroupedLinear.of(grouped(weight, bits, device), inputs)
        return _OnGpu(product, kernels_run_on(device, torch.bfloat16))
    if is_built():
        from msr_kernels._packed import Packed

        return Packed.of(weight if isinstance(weight, Blocks) else weight.cpu(), bits)
    return Portable.of(_floats(weight).to(device, torch.float32))


def _floats(weight: Tensor | Blocks) -> Tensor:
    return weight.widened() if isinstance(weight, Blocks) else weight


@functools.cache
def is_built() -> bool:
    try:
        importlib.import_module("msr_kernels._packed")
    except ImportError:
        _log.warning("msr-kernels was installed without a working C compiler, so its products are slower")
        return False
    return True


@attrs.frozen
class Floats:
    weight: Tensor

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        dtype = self.weight.dtype
        if x.dtype is dtype and (bias is None or bias.dtype is dtype):
            return F.linear(x, self.weight, bias)
        return F.linear(x.to(dtype), self.weight, None if bias is None else bias.to(dtype)).to(x.dtype)


@attrs.frozen
class Portable:
    """Without the C code: int8 weights, with a scale for each output."""

    weight: Tensor
    scale: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> "Portable":
        scale = (weight.abs().amax(1) / 127).clamp_min(1e-30)
        return cls((weight / scale[:, None]).round_().to(torch.int8), scale)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        # Not torch's int8 kernel, which would round a few tokens otherwise than many.
        wide, runs = x.float(), self.weight.split(max(_WIDENED // x.shape[-1], 64))
        y = torch.cat([F.linear(wide, rows.float()) for rows in runs], -1) * self.scale
        return (y if bias is None else y + bias).to(x.dtype)


@attrs.frozen
class _OnGpu:
    product: Linear | SlicedLinear | GroupedLinear
    in_kernels: bool

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        product = self.product
        if bias is not None:
            product = attrs.evolve(product, bias=bias.bfloat16().contiguous())
        if not (self.in_kernels and x.numel()):
            return product(x.bfloat16()).to(x.dtype)
        from msr_kernels.cuda.product import multiplied

        # Triton launches on the current card, whichever holds the tensors.
        with torch.cuda.device(x.device):
            return multiplied(x, product)
