"""Finds out whether a CUDA graph can hold a pass, without trying: a capture that fails spoils the stream."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from msr_llm._engine.backend import Unfit

# Beside views and elementwise ones. torch does not mark all that wait for the device, so we name the others.
_KNOWN = frozenset(
    """
    _to_copy copy clone detach lift_fresh _unsafe_view cat stack repeat roll flip constant_pad_nd tril triu
    empty empty_like empty_strided new_empty zeros zeros_like new_zeros ones ones_like new_ones full full_like
    new_full fill zero arange scalar_tensor embedding index index_select gather where masked_fill floor_divide
    mm addmm bmm baddbmm sum mean var var_mean amax amin max min cumsum linalg_vector_norm polar complex
    _softmax native_layer_norm _fused_rms_norm gelu silu softplus mish hardtanh leaky_relu rsub
    """.split()  # noqa: SIM905
)


class OnlyStaticOperators(TorchDispatchMode):
    """Within it, an operator that may wait for the device, or whose shape depends on values, is `Unfit`."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode, operators such as `item` come here before they are taken apart.
        with self:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        name = func.overloadpacket.__name__.removesuffix("_")
        if name == "_local_scalar_dense":
            raise Unfit("it reads a tensor's value in Python")
        known = name in _KNOWN or func.is_view or torch.Tag.pointwise in func.tags
        if not known or (name == "index" and any(_is_mask(index) for index in args[1])):
            raise Unfit(f"it uses the operator {name}, so the shape of a step may depend on its values")
        result = func(*args, **kwargs)
        tensors = [it for it in tree_leaves((args, kwargs, result)) if isinstance(it, Tensor)]
        # An elementwise operator takes a number on the host by value.
        by_value = torch.Tag.pointwise in func.tags and name not in ("where", "copy")
        devices = {it.device.type for it in tensors if it.dim() or not by_value}
        if len(devices) > 1 or (name == "lift_fresh" and devices != {"cpu"}):
            raise Unfit("it copies between the host and the device")
        return result


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)
