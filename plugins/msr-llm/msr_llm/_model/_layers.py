"""The parts of a layer. Calling them runs them in torch; the C and Triton back ends read their weights."""

from collections.abc import Callable
from typing import ClassVar, Protocol, runtime_checkable

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from msr_llm._model._grouped import GroupedLinear

Attend = Callable[..., Tensor]
"""`attend(layer, q, k, v, window=None)` caches `k` and `v`, and gives each token's causal attention.

All are `[tokens, heads, head_dim]`, with `kv_heads` for `k` and `v`. Scores are divided by the root of
`head_dim`. With a `window`, a token sees that many positions, its own included.
"""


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
class Linear:
    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


@attrs.frozen
class Int8Linear:
    """Int8 weights with a scale for each output."""

    weight: Tensor
    scale: Tensor
    bias: Tensor | None = None

    @classmethod
    def quantize(cls, weight: Tensor, bias: Tensor | None) -> "Int8Linear":
        scale = (weight.abs().amax(1).float() / 127).clamp_min(1e-30)
        return cls((weight / scale[:, None]).round_().to(torch.int8), scale, bias)

    def __call__(self, x: Tensor) -> Tensor:
        # torch's int8 kernel is for a few rows of whole vectors; more rows repay converting the weights.
        if x.is_cpu and len(x) <= 16 and x.shape[1] % 32 == 0:
            ones = torch.ones_like(self.scale, dtype=torch.bfloat16)
            product = torch._weight_int8pack_mm(x.bfloat16().contiguous(), self.weight, ones)
        else:
            product = F.linear(x, self.weight.to(x.dtype))
        y = (product * self.scale).to(x.dtype)
        return y if self.bias is None else y + self.bias


@attrs.frozen
class SlicedLinear:
    """Stored as `[inputs / SLICE, outputs, SLICE]`, so that a GPU's tile is one run of memory."""

    SLICE: ClassVar[int] = 64
    weight: Tensor
    bias: Tensor | None = None

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None) -> "SlicedLinear":
        return cls(weight.unflatten(1, (-1, cls.SLICE)).transpose(0, 1).contiguous(), bias)

    @property
    def outputs(self) -> int:
        return self.weight.shape[1]

    @property
    def inputs(self) -> int:
        return len(self.weight) * self.SLICE

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.transpose(0, 1).flatten(1), self.bias)


Product = Linear | SlicedLinear | Int8Linear | GroupedLinear


@attrs.frozen
class Norm:
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)).to(x.dtype)


@attrs.frozen
class GatedMlp:
    gate_up: Product
    down: Product

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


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
    attention_norm: Norm
    qkv: Product
    q_norm: Norm | None
    k_norm: Norm | None
    out: Product
    mlp_norm: Norm
    mlp: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        """`x` is `[tokens, hidden]`, of any sequences; `cos` and `sin` are `[tokens, head_dim / 2]`."""
        shape = self.shape
        heads = self.qkv(self.attention_norm(x)).view(len(x), -1, shape.head_dim)
        q, k, v = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        x = x + self.out(attend(self.index, rotate(q, cos, sin), rotate(k, cos, sin), v).flatten(1))
        return x + self.mlp(self.mlp_norm(x))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns `[tokens, heads, head_dim]` by a `Rotary`'s cosines and sines."""
    low, high = x.chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
