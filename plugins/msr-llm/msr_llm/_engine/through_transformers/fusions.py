"""Fewer operators for norms and rotary positions, which would take a third of a step on a GPU.

Models share names for these but not formulas, so each is tried against ours before it is replaced.
"""

import copy
import inspect
import types
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from msr_kernels.norm import rms_norm
from msr_llm._model.layers import Norm

_TURN = "apply_rotary_pos_emb"
_Turn = Callable[..., tuple[Tensor, Tensor]]


def fuse(model: nn.Module, undo: ExitStack) -> None:
    for module in model.modules():
        if forward := _fused_norm(module) or _with_our_turn(module):
            module.forward = forward
            undo.callback(delattr, module, "forward")


def _agree(theirs: Callable[[], Any], ours: Callable[[], Any]) -> bool:
    try:
        torch.testing.assert_close(theirs(), ours(), rtol=1e-4, atol=1e-5)
    except Exception:
        return False
    return True


def _samples(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _fused_norm(module: Any) -> Callable[[Tensor], Tensor] | None:
    weight = module._parameters.get("weight")
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if weight is None or weight.dim() != 1 or not isinstance(eps, float):
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    twin = copy.deepcopy(module).to("cpu", torch.float32)
    twin.weight.data = _samples(len(weight))
    # With a mean that a layer norm would take away, and so small in one line that the epsilon shows.
    x = (_samples(3, 1, len(weight)) + 1) * torch.tensor([eps**0.5, 1, 1000])[:, None, None]
    fits = (it for it in (0.0, 1.0) if _agree(partial(twin, x), partial(Norm(twin.weight, eps, it), x)))
    if (offset := next(fits, None)) is None:
        return None
    if weight.dtype == torch.float32:
        ours = rms_norm(weight + offset, eps)
    elif weight.is_cuda:
        from msr_kernels.cuda.norm import normed

        ours = partial(normed, weight=weight.data, eps=eps, offset=offset)
    else:
        return None
    theirs, dtype, width = module.forward, weight.dtype, len(weight)
    return lambda x: ours(x) if x.dtype is dtype and x.shape[-1] == width else theirs(x)


def _with_our_turn(module: nn.Module) -> Callable[..., Any] | None:
    """The module's own `forward`, in which one name means our function. No other model sees the change."""
    forward = inspect.unwrap(type(module).forward)
    if _TURN not in forward.__code__.co_names or (theirs := forward.__globals__.get(_TURN)) is None:
        return None
    given = _samples(3, 4, 1, 16), _samples(3, 2, 1, 16), *_samples(2, 3, 1, 16)
    if not _agree(partial(theirs, *given), partial(_turned, *given)):
        return None
    names = forward.__globals__ | {_TURN: partial(_either_turn, theirs)}
    changed = types.FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    changed.__kwdefaults__ = forward.__kwdefaults__
    return types.MethodType(changed, module)


def _either_turn(theirs: _Turn, *given: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """Ours only in the form that was tried."""
    if len(given) == 4 and not options:
        q, k, cos, _ = given
        if q.dim() == 4 and cos.shape[1:] == q.shape[2:] == k.shape[2:] and q.dtype is k.dtype:
            return _turned(*given)
    return theirs(*given, **options)


def _turned(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Four kernels in place of ten or twelve."""
    both = torch.cat([q, k], 1)
    out = torch.mul(both, cos[:, None], out=torch.empty_like(both))
    (low, high), (out_low, out_high), (sin_low, sin_high) = (
        x.chunk(2, -1) for x in (both, out, sin[:, None])
    )
    out_low.addcmul_(high, sin_low, value=-1)
    out_high.addcmul_(low, sin_high)
    q, k = out.split_with_sizes([q.shape[1], k.shape[1]], 1)
    return q, k
