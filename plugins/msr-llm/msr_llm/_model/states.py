"""Layers that keep a state of fixed size for each request, in place of keys and values."""

from collections.abc import Callable
from typing import Protocol

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from msr_kernels.products import Product
from msr_llm._model.layers import Norm


class Mixer(Protocol):
    """What stands in attention's place. Only `advance` may let one token affect another."""

    @property
    def into(self) -> Product: ...

    @property
    def out(self) -> Product: ...

    @property
    def state_size(self) -> int:
        """How many fp32 numbers a request keeps. A text starts with zeros."""

    def advance(self, y: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """From `into`'s result for one request's next tokens to `out`'s input, and a new state."""


Carry = Callable[[int, Mixer, Tensor], Tensor]
"""`carry(layer, mixer, y)` advances each request of a pass from its own state, and keeps the new ones."""


def one_text(layer: int, mixer: Mixer, y: Tensor) -> Tensor:
    """The `Carry` for a pass that holds one whole text."""
    return mixer.advance(y, y.new_zeros(mixer.state_size, dtype=torch.float32))[0]


@attrs.frozen
class ShortConv:
    """A convolution between two gates. `into` gives the first gate, the second, and what they gate."""

    into: Product
    taps: Tensor
    """`[channels, taps]`. The last is for the token itself."""
    out: Product
    bias: Tensor | None = None

    @property
    def state_size(self) -> int:
        return self.taps[:, 1:].numel()

    def advance(self, y: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        first, second, x = y.float().chunk(3, dim=-1)
        mixed, state = _convolved(first * x, self.taps, state)
        return (second * (mixed if self.bias is None else mixed + self.bias)).to(y.dtype), state


@attrs.frozen
class DeltaRule:
    """Gated DeltaNet: each value head has a matrix that fades, and learns each token's value for its key.

    `into` gives the queries, keys and values, which pass through a convolution and SiLU; then the result's
    gates; and then for each value head the strength of its update, and its time step.
    """

    into: Product
    taps: Tensor
    """`[channels, taps]`, as in `ShortConv`."""
    decay: Tensor
    """`[value_heads]`, below zero: the log of what a matrix keeps, for each unit of time."""
    step_bias: Tensor
    """`[value_heads]`: is added to the time step, before softplus."""
    norm: Norm
    """Of each head's result, before its gate."""
    out: Product
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    tiled: bool = False
    """Value head h has key head `h % key_heads`. Otherwise neighbours share one."""

    def __attrs_post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError(f"{self.value_heads} value heads cannot share {self.key_heads} key heads")

    @property
    def state_size(self) -> int:
        return self.taps[:, 1:].numel() + self.value_heads * self.key_dim * self.value_dim

    def advance(self, y: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        count, heads, held = len(y), self.value_heads, self.taps[:, 1:].numel()
        x, gates, strengths, steps = y.float().split(
            [len(self.taps), heads * self.value_dim, heads, heads], 1
        )
        x, recent = _convolved(x, self.taps, state[:held])
        qk, v = F.silu(x).split([2 * self.key_heads * self.key_dim, heads * self.value_dim], 1)
        qk = qk.view(count, 2, self.key_heads, self.key_dim)
        own = torch.arange(heads, device=y.device)
        own = own % self.key_heads if self.tiled else own // (heads // self.key_heads)
        q, k = (qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6))[:, :, own].unbind(1)
        v, strengths = v.view(count, heads, -1), strengths.sigmoid()[..., None]
        kept = (self.decay * F.softplus(steps + self.step_bias)).exp()[..., None, None]
        matrices, results = state[held:].view(heads, self.key_dim, -1).clone(), torch.empty_like(v)
        for n in range(count):
            matrices *= kept[n]
            news = (v[n] - (k[n, :, None] @ matrices)[:, 0]) * strengths[n]
            matrices.addcmul_(k[n, :, :, None], news[:, None])
            results[n] = (q[n, :, None] @ matrices)[:, 0]
        results = self.norm(results * self.key_dim**-0.5).flatten(1) * F.silu(gates)
        return results.to(y.dtype), torch.cat([recent, matrices.flatten()])


def _convolved(x: Tensor, taps: Tensor, recent: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel by itself. `recent` is the inputs before these, oldest first."""
    whole = torch.cat([recent.view(-1, x.shape[1]), x])
    return (whole.unfold(0, taps.shape[1], 1) * taps).sum(-1), whole[len(x) :].flatten()


@attrs.frozen
class StateLayer:
    """A layer with a `Mixer` in attention's place."""

    index: int
    norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor, carry: Carry = one_text) -> Tensor:
        x = x + self.mixer.out(carry(self.index, self.mixer, self.mixer.into(self.norm(x))))
        return x + self.mlp(self.mlp_norm(x))
