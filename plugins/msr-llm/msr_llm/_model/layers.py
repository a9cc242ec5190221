"""The parts of a layer. Calling them runs them in torch; the C and Triton back ends read their weights."""

from collections.abc import Callable
from functools import partial
from typing import Literal, Protocol, runtime_checkable

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from msr_kernels.products import Product

Attend = Callable[..., Tensor]
"""`attend(layer, q, k, v, window=None, scale=None, cap=None)` caches `k` and `v`, and gives causal attention.

All are `[tokens, heads, head_dim]`, with `kv_heads` for `k` and `v`. The options are those of a `Layer`.
"""
Activation = Literal["silu", "gelu", "gelu_tanh"]
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


@attrs.frozen
class Shape:
    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float


@attrs.frozen
class Norm:
    """RMS norm, whose result is multiplied by `weight + offset`."""

    weight: Tensor
    eps: float
    offset: float = 0.0

    def __call__(self, x: Tensor) -> Tensor:
        wide = x.float()
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        if self.offset:
            # In bf16, the sum would lose most of a small weight.
            return (normed * (self.weight.float() + self.offset)).to(x.dtype)
        return self.weight * normed.to(x.dtype)


@attrs.frozen(eq=False)
class Rotary:
    """Rotary positions. With n frequencies, dimension i of a head turns with dimension i + n.

    Dimensions from 2n on stay as they are, so a layer with no frequencies knows no positions.
    """

    frequencies: Tensor
    gain: float = 1.0
    axes: Tensor | None = None
    """Where a position has several axes: the one that each frequency turns with."""
    far: tuple[int, Tensor] | None = None
    """A length, and the frequencies for a cache that is longer."""

    @classmethod
    def plain(cls, head_dim: int, theta: float) -> "Rotary":
        return cls(1.0 / theta ** (torch.arange(0, head_dim, 2).float() / head_dim))

    def reaching(self, max_seq: int) -> "Rotary":
        """One set of frequencies serves all lengths, since cached keys cannot be turned again."""
        far = self.far[1] if self.far is not None and max_seq > self.far[0] else None
        return attrs.evolve(self, frequencies=self.frequencies if far is None else far, far=None)

    def to(self, device: torch.device) -> "Rotary":
        axes = None if self.axes is None else self.axes.to(device)
        return attrs.evolve(self, frequencies=self.frequencies.to(device), axes=axes)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, fp32 `[tokens, frequencies]`, for `[tokens]` or `[tokens, axes]` positions."""
        if self.axes is not None and positions.dim() == 2:
            angles = positions.index_select(1, self.axes) * self.frequencies
        else:
            angles = positions[:, None] * self.frequencies
        return angles.cos() * self.gain, angles.sin() * self.gain


@attrs.frozen
class GatedMlp:
    gate_up: Product
    down: Product
    activation: Activation = attrs.field(default="silu", validator=attrs.validators.in_(tuple(_ACTIVATIONS)))

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(_ACTIVATIONS[self.activation](gate) * up)


@runtime_checkable
class SteppedMlp(Protocol):
    """A feed-forward part with a second form for a GPU's decoding steps, where a CUDA graph must hold it."""

    def __call__(self, x: Tensor) -> Tensor: ...

    def step(self, x: Tensor, rows: Tensor) -> Tensor:
        """`[tokens, hidden]`, or `[parts, tokens, hidden]` to be summed. A negative row marks padding."""


@attrs.frozen
class Layer:
    index: int
    shape: Shape
    """Its heads and their width may differ from other layers'."""
    attention_norm: Norm
    qkv: Product
    q_norm: Norm | None
    k_norm: Norm | None
    out: Product
    mlp_norm: Norm
    mlp: Callable[[Tensor], Tensor]
    window: int | None = None
    """A token sees this many positions, its own included, and the cache need hold no more."""
    rotary: Rotary | None = None
    """In place of the stack's."""
    scale: float | None = None
    """Multiplies the scores, in place of one over the root of `head_dim`."""
    cap: float | None = None
    """A soft cap on the scaled scores."""
    after_attention: Norm | None = None
    after_mlp: Norm | None = None
    gain: float = 1.0
    """Multiplies what each half adds to the stream, after any norm."""

    def __attrs_post_init__(self) -> None:
        if (self.q_norm is None) != (self.k_norm is None):
            raise ValueError(f"layer {self.index} must have both q_norm and k_norm, or neither")

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        """`x` is `[tokens, hidden]`, of any sequences; `cos` and `sin` are from its `Rotary`."""
        shape = self.shape
        heads = self.qkv(self.attention_norm(x)).view(len(x), -1, shape.head_dim)
        q, k, v = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        # Only those that are set, since the caller may have bound others to `attend`.
        options = {"window": self.window, "scale": self.scale, "cap": self.cap}
        given = {name: value for name, value in options.items() if value is not None}
        attended = attend(self.index, rotate(q, cos, sin), rotate(k, cos, sin), v, **given)
        x = self._added(x, self.out(attended.flatten(1)), self.after_attention)
        return self._added(x, self.mlp(self.mlp_norm(x)), self.after_mlp)

    def _added(self, x: Tensor, update: Tensor, norm: Norm | None) -> Tensor:
        return x.add(update if norm is None else norm(update), alpha=self.gain)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns `[tokens, heads, head_dim]` by a `Rotary`'s cosines and sines."""
    half = cos.shape[-1]
    low, high, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def capped(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else torch.tanh(x / cap) * cap
