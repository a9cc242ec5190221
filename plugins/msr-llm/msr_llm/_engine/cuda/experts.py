"""A stack's mixtures as kernel launches: four each, and a few more for a shared expert."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from msr_kernels.cuda.experts import Bank, Groups, Routing, join, multiply_in, multiply_out, route
from msr_kernels.cuda.product import multiply
from msr_kernels.cuda.tiles import MAX_PARTS, parts_for, size_of
from msr_kernels.products import Linear
from msr_llm._model.experts import Mixture
from msr_llm._model.layers import GatedMlp


class _Prepared(NamedTuple):
    mixture: Mixture
    router: Linear
    routing: Routing
    gate_up: Bank
    down: Bank
    sizes: Tensor


class FusedMixtures:
    """Each under its layer's place in the stack. They share their buffers, so a result lasts one call."""

    def __init__(self, mixtures: Mapping[int, Mixture], max_tokens: int, max_decoded: int) -> None:
        every = list(mixtures.values())
        hidden, zeros = every[0].router.shape[1], partial(torch.zeros, device=every[0].router.device)
        experts, chosen = max(len(it.router) for it in every), max(it.chosen for it in every)
        # Lines that are aligned alike, or Triton would compile its kernels for each alignment.
        self._sizes = zeros(len(every), experts + -experts % 4, dtype=torch.int32)
        self._layers = {
            place: _prepared(it, sizes)
            for (place, it), sizes in zip(mixtures.items(), self._sizes, strict=True)
        }
        scores = max(len(it.router.weight) for it in self._layers.values())
        inner = max(size_of(it.experts.mlps[0].down)[1] for it in every)
        self._scores = zeros(max(max_tokens, MAX_PARTS * max_decoded) * scores, dtype=torch.float32)
        self._members = zeros(experts, max_tokens, dtype=torch.int32)
        self._shares = zeros((chosen + 1) * max_tokens, dtype=torch.float32)
        self._inner, self._parts = (
            zeros(chosen * max_tokens * n, dtype=torch.bfloat16) for n in (inner, hidden)
        )
        self._scaled = zeros(max_tokens, hidden, dtype=torch.bfloat16)
        self._joined = zeros(max_tokens, hidden, dtype=torch.float32)

    def begin(self) -> None:
        """At the start of each pass."""
        # Not `zero_`, which is no kernel, so that the next launch could not overlap it.
        self._sizes.fill_(0)

    def __call__(
        self, place: int, x: Tensor, rows: Tensor, decoding: bool, dense: Callable[[GatedMlp, Tensor], Tensor]
    ) -> Tensor:
        """`[tokens, hidden]`, or parts to be summed. `dense` runs a shared expert."""
        mixture, router, routing, gate_up, down, sizes = self._layers[place]
        (count, hidden), chosen, shared = x.shape, mixture.chosen, mixture.shared
        scores = _view(self._scores, parts_for(router) if decoding else 1, count, len(router.weight))
        groups = Groups(sizes, self._members, _view(self._shares, chosen + 1, count))
        inner = _view(self._inner, chosen, count, size_of(down.products[0])[1])
        parts = _view(self._parts, chosen, count, hidden)
        multiply(x, router, scores)
        route(scores, rows, routing, groups)
        multiply_in(
            self._times(x, mixture.before), gate_up, groups, inner, mixture.experts.mlps[0].activation
        )
        multiply_out(inner, down, groups, parts)
        if shared is None and mixture.after is None:
            return parts
        beside = None if shared is None else dense(shared.mlp, self._times(x, shared.before))
        gates = groups.shares[-1] if routing.has_gate else None
        join(parts, mixture.after, beside, shared.after if shared else None, gates, self._joined[:count])
        return self._joined[:count]

    def _times(self, x: Tensor, gains: Tensor | None) -> Tensor:
        return x if gains is None else torch.mul(x, gains, out=self._scaled[: len(x)])


def _prepared(mixture: Mixture, sizes: Tensor) -> _Prepared:
    """A shared expert's gate becomes one more line of the router, which is filled up to whole tiles."""
    gate, mlps, bias = (
        mixture.shared.gate if mixture.shared else None,
        mixture.experts.mlps,
        mixture.router_bias,
    )
    lines = torch.cat([it.bfloat16() for it in (mixture.router, gate) if it is not None])
    lines = F.pad(lines, (0, 0, 0, -len(lines) % 64))
    router = Linear(lines, None if bias is None else F.pad(bias.bfloat16(), (0, len(lines) - len(bias))))
    routing = Routing(len(mlps), mixture.chosen, mixture.normalise, mixture.gains, gate is not None)
    banks = Bank.of([it.gate_up for it in mlps]), Bank.of([it.down for it in mlps])
    return _Prepared(mixture, router, routing, *banks, sizes)


def _view(buffer: Tensor, *size: int) -> Tensor:
    return buffer[: torch.Size(size).numel()].view(size)
