"""`accelerate`: gives a module's linear layers our products, and leaves the rest of it as it was.

A layer stays the same object, so its hooks and whatever refers to it keep working. Its `weight` becomes a
tensor that stands for the rounded weights, since models read that too: its dtype, its shape, even its values.
"""

import copy
import functools
import logging
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_any_only, tree_map_only

from msr_kernels._linear import Projection, check_finite, projection, resolved

_log = logging.getLogger("msr_kernels")
_aten = torch.ops.aten


class _ReadOnly(Tensor):
    """Stands for `floats`, which are a copy of a product's weights. A change to them would be lost."""

    floats: Tensor

    @classmethod
    def _of(cls, floats: Tensor) -> "_ReadOnly":
        self = cls._blank(floats.shape, floats.stride(), dtype=floats.dtype, device=floats.device)
        self.floats = floats
        return self

    @classmethod
    def _blank(cls, *layout: Any, **kind: Any) -> Self:
        # A view shares its base's version counter, which a tensor made in inference mode cannot.
        with torch.inference_mode(False):
            return Tensor._make_wrapper_subclass(cls, *layout, **kind)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having this keeps torch's own transformer layers off their fused path, which reads the values."""
        if func == Tensor.data.__set__ and args[0] is not args[1]:  # type: ignore[attr-defined]
            _refuse_change()
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            args = args[0].clone(), *args[1:]
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is _aten.detach.default and isinstance(args[0], Rounded):
            return copy.copy(args[0])
        for place, argument in enumerate(func._schema.arguments):
            given = args[place] if place < len(args) else kwargs.get(argument.name)
            written = argument.alias_info and argument.alias_info.is_write
            if written and tree_any_only(_ReadOnly, lambda _: True, given):
                _refuse_change()
        args, kwargs = tree_map_only(_ReadOnly, lambda tensor: tensor.floats, (args, kwargs))
        result = func(*args, **kwargs)
        return tree_map_only(Tensor, _ReadOnly._of, result) if func.is_view else result


class Rounded(_ReadOnly):
    """A layer's weight, whose values are in a product. They are widened only if something reads them."""

    product: Projection
    #: Its shape is `[inputs, outputs]`.
    transposed: bool
    _kept: list[Tensor]

    @classmethod
    def of(cls, product: Projection, dtype: torch.dtype, transposed: bool) -> "Rounded":
        shape = (product.inputs, product.outputs) if transposed else (product.outputs, product.inputs)
        self = cls._blank(shape, dtype=dtype, device=product.device)
        self.product, self.transposed, self._kept = product, transposed, []
        # How torch marks a tensor of another class as a parameter.
        self._is_param = True
        return self

    def widened(self) -> Tensor:
        weight = self.product.widened(self.dtype)
        return weight.T.contiguous() if self.transposed else weight

    @property
    def floats(self) -> Tensor:  # type: ignore[override]
        """Kept, since a model that reads the values once does so at every call."""
        if not self._kept:
            with torch.inference_mode(False):
                self._kept.append(self.widened())
        return self._kept[0]

    def __copy__(self) -> "Rounded":
        same = Rounded.of(self.product, self.dtype, self.transposed)
        same._kept = self._kept
        return same

    def __deepcopy__(self, memo: Any) -> "Rounded":
        return copy.copy(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Rounded({self.product.precision}, shape={list(self.shape)}, dtype={self.dtype})"


def _refuse_change() -> NoReturn:
    raise RuntimeError("the weights of an accelerated layer cannot be changed: change them before accelerate")


class Accelerated(nn.Module):
    """Goes before a layer's own class."""

    def forward(self, input: Tensor) -> Tensor:
        weight: Tensor | None = self._parameters["weight"]
        bias = self._parameters["bias"]
        if type(weight) is not Rounded:
            # It has been given another since, as tying weights does.
            return super().forward(input)  # type: ignore[no-any-return]
        if bias is not None:
            weight.product.check_bias(bias)
        return weight.product.apply(input, bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """What `to`, `half`, `cuda` and their like call."""
        weight: Any = self._parameters["weight"]
        if type(weight) is not Rounded:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        probe, product = fn(torch.empty(0, dtype=weight.dtype, device=weight.device)), weight.product
        if probe.device != product.device:
            product = projection(product.widened(), None, product.precision, probe.device, stock=True)
        self._parameters["weight"] = None
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            weight = Rounded.of(product, probe.dtype, weight.transposed)
        finally:
            self._parameters["weight"] = weight
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if isinstance(weight := destination[f"{prefix}weight"], Rounded) and not keep_vars:
            destination[f"{prefix}weight"] = weight.widened()


@functools.cache
def _accelerated(kind: type) -> type:
    return type(f"Accelerated{kind.__name__}", (Accelerated, kind), {})


def accelerate(module: nn.Module, precision: str) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(module).__name__}")
    resolved(precision, torch.device("cpu"))
    # Layers that share a weight share its product. All are checked before any is changed.
    users: dict[tuple[int, bool], list[nn.Module]] = {}
    # It hands the weight of its output layer to one operator, and never calls the layer.
    uncalled = {id(part.out_proj) for part in module.modules() if isinstance(part, nn.MultiheadAttention)}
    for name, layer in module.named_modules():
        weight, transposed = layer._parameters.get("weight"), _is_transposed(layer)
        if isinstance(weight, Rounded):
            if precision not in ("auto", weight.product.precision):
                raise ValueError(
                    f"{name or 'the layer'} is accelerated in {weight.product.precision} already, and its "
                    f"floats are gone: load the model again for {precision}"
                )
        elif transposed or isinstance(layer, nn.Linear):
            if id(layer) in uncalled or not _is_plain(layer, transposed):
                _log.info(
                    "%s, a %s, multiplies in its own way, and is left as it is", name, type(layer).__name__
                )
            elif layer.weight.is_meta:
                raise ValueError(f"the weight of {name or 'the layer'} is on the meta device: load it first")
            else:
                check_finite(layer.weight, precision, f"the weight of {name or 'the layer'}")
                users.setdefault((id(weight), transposed), []).append(layer)
    del weight
    for (_, transposed), layers in users.items():
        _round(layers, transposed, precision)


def _is_transposed(layer: nn.Module) -> bool:
    """GPT-2's kind of linear layer, which names its inputs `nx` and its outputs `nf`."""
    weight, sizes = layer._parameters.get("weight"), vars(layer)
    return weight is not None and {"nx", "nf"} <= sizes.keys() and weight.shape == (sizes["nx"], sizes["nf"])


def _is_plain(layer: nn.Module, transposed: bool) -> bool:
    """Whether all that it does is to multiply by an ordinary weight and add a bias."""
    kind = type(layer).__bases__[1] if isinstance(layer, Accelerated) else type(layer)
    stock = (
        kind.__bases__ == (nn.Module,) if transposed else getattr(kind, "forward", None) is nn.Linear.forward
    )
    parameters = layer._parameters
    return (
        stock
        and "forward" not in vars(layer)
        and "bias" in parameters
        and type(parameters.get("weight")) is nn.Parameter
        and layer.weight.is_floating_point()  # type: ignore[operator]
    )


def _round(layers: list[nn.Module], transposed: bool, precision: str) -> None:
    weight: Any = layers[0].weight
    if weight.dtype is {"fp32": torch.float32, "bf16": torch.bfloat16}.get(
        resolved(precision, weight.device)
    ):
        # Its product would be torch's, which it has.
        return
    rounded: Any = Rounded.of(
        projection(weight.T if transposed else weight, None, precision, stock=True), weight.dtype, transposed
    )
    for layer in layers:
        if not isinstance(layer, Accelerated):
            layer.__class__ = _accelerated(type(layer))  # type: ignore[arg-type]
        layer._parameters["weight"] = rounded
