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

All are `[tokens, heads, head_dim]`, with `kv_heads` for `k` and `v`. The options are those of a `Layer`,
which also passes any `sinks` and `sees_ahead`. With None for `k` and `v`, that layer's cache is only read.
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
class Clamped:
    """An activation that holds the gate below `limit`, and what it gates within it. That gains one."""

    slope: float
    limit: float

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        gate = gate.clamp(max=self.limit)
        return gate * (gate * self.slope).sigmoid() * (up.clamp(-self.limit, self.limit) + 1)


_NAMED = attrs.validators.in_(tuple(_ACTIVATIONS))


@attrs.frozen
class GatedMlp:
    gate_up: Product
    down: Product
    activation: Activation | Clamped = attrs.field(
        default="silu", validator=attrs.validators.or_(attrs.validators.instance_of(Clamped), _NAMED)
    )

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        if isinstance(self.activation, Clamped):
            return self.down(self.activation(gate, up))
        return self.down(_ACTIVATIONS[self.activation](gate) * up)


@attrs.frozen
class InputGate:
    """A third part of a layer, in which the stream gates the layer's own input from `LayerInputs`."""

    gate: Product
    down: Product
    norm: Norm
    activation: Activation = attrs.field(default="silu", validator=_NAMED)

    def __call__(self, x: Tensor, own: Tensor) -> Tensor:
        return self.norm(self.down(_ACTIVATIONS[self.activation](self.gate(x)) * own))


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
    sinks: Tensor | None = None
    """`[heads]`: a score that takes its share of each head's softmax, and has no value."""
    gated: bool = False
    """In `qkv` each query head is followed by a gate of its width, whose sigmoid multiplies its result."""
    v_norm: Norm | None = None
    values_are_keys: bool = False
    """`qkv` has no values. They are the keys, before those are normalised or turned."""
    shares: int | None = None
    """An earlier layer of the same heads and window, whose cache it reads. `qkv` then has only queries."""
    sees_ahead: bool = False
    """The tokens of one picture see each other, and not only those before them."""
    input_gate: InputGate | None = None
    stream_gain: float = 1.0
    """Multiplies the whole stream, at the layer's end."""

    def __attrs_post_init__(self) -> None:
        if self.shares is None and (self.q_norm is None) != (self.k_norm is None):
            raise ValueError(f"layer {self.index} must have both q_norm and k_norm, or neither")

    @property
    def qkv_heads(self) -> tuple[int, int, int]:
        """How many heads' widths of `qkv` are queries with any gates, keys, and values."""
        keys = self.shape.kv_heads if self.shares is None else 0
        return self.shape.heads * (1 + self.gated), keys, 0 if self.values_are_keys else keys

    def __call__(
        self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend, own: Tensor | None = None
    ) -> Tensor:
        """`x` is `[tokens, hidden]`, of any sequences; `cos` and `sin` are from its `Rotary`."""
        attended = self._attended(self.attention_norm(x), cos, sin, attend)
        x = self._added(x, self.out(attended.flatten(1)), self.after_attention)
        x = self._added(x, self.mlp(self.mlp_norm(x)), self.after_mlp)
        if self.input_gate is not None:
            assert own is not None
            x = x + self.input_gate(x, own)
        return x if self.stream_gain == 1 else x * self.stream_gain

    def _attended(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        q, k, v = self.qkv(x).view(len(x), -1, self.shape.head_dim).split(self.qkv_heads, dim=1)
        q, gate = (q[:, ::2], q[:, 1::2]) if self.gated else (q, None)
        q = rotate(_normed(q, self.q_norm), cos, sin)
        # Only those that are set, since the caller may have bound others to `attend`.
        options = {"window": self.window, "scale": self.scale, "cap": self.cap, "sinks": self.sinks}
        given = {name: value for name, value in options.items() if value is not None}
        if self.sees_ahead:
            given["sees_ahead"] = True
        if self.shares is None:
            v = _normed(k if self.values_are_keys else v, self.v_norm)
            attended = attend(self.index, q, rotate(_normed(k, self.k_norm), cos, sin), v, **given)
        else:
            attended = attend(self.shares, q, None, None, **given)
        return attended if gate is None else attended * gate.sigmoid()

    def _added(self, x: Tensor, update: Tensor, norm: Norm | None) -> Tensor:
        return x.add(_normed(update, norm), alpha=self.gain)


def _normed(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else norm(x)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns `[tokens, heads, head_dim]` by a `Rotary`'s cosines and sines."""
    half = cos.shape[-1]
    low, high, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def capped(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else torch.tanh(x / cap) * cap
