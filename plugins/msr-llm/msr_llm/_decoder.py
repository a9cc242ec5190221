"""The decoder in stock torch operators. Weights are read-only; the cache is the caller's."""

from collections.abc import Callable, Sequence

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from msr_llm._checkpoint import Checkpoint, LayerWeights, Shape
from msr_llm._config import Precision

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""A layer's index and its queries, keys and values, `[tokens, heads, head_dim]`, to the attended values."""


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
class Norm:
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)).to(x.dtype)


@attrs.frozen
class GatedMlp:
    gate_up: Linear | Int8Linear
    down: Linear | Int8Linear

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


@attrs.frozen
class Layer:
    index: int
    shape: Shape
    attention_norm: Norm
    qkv: Linear | Int8Linear
    q_norm: Norm | None
    k_norm: Norm | None
    out: Linear | Int8Linear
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
    low, high = x.chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


class Decoder:
    def __init__(self, checkpoint: Checkpoint, precision: Precision, device: torch.device) -> None:
        self.shape, self.device, self._int8 = checkpoint.shape, device, precision == "int8"
        wide = precision == "fp32" or (self._int8 and device.type == "cpu")
        self.dtype = torch.float32 if wide else torch.bfloat16
        embedding = checkpoint.embedding()
        self.embedding = embedding.to(device) if self._int8 else self._place(embedding)
        self.layers = [self._layer(index, checkpoint.layer(index)) for index in range(self.shape.layers)]
        self.norm = self._norm(checkpoint.final_norm())
        self.head = self._linear(self.embedding if checkpoint.tied else checkpoint.head())

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self.embedding[torch.tensor(tokens, device=self.device)].to(self.dtype)

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        """Input embeddings to the last layer's hidden states."""
        for layer in self.layers:
            x = layer(x, cos, sin, attend)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(self.norm(hidden)).float()

    def _place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype)

    def _norm(self, weight: Tensor) -> Norm:
        return Norm(self._place(weight), self.shape.eps)

    def _linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear | Int8Linear:
        bias = None if bias is None else self._place(bias)
        if self._int8:
            return Int8Linear.quantize(weight.to(self.device), bias)
        return Linear(self._place(weight), bias)

    def _layer(self, index: int, weights: LayerWeights) -> Layer:
        return Layer(
            index=index,
            shape=self.shape,
            attention_norm=self._norm(weights.attention_norm),
            qkv=self._linear(weights.qkv, weights.qkv_bias),
            q_norm=None if weights.q_norm is None else self._norm(weights.q_norm),
            k_norm=None if weights.k_norm is None else self._norm(weights.k_norm),
            out=self._linear(weights.out, weights.out_bias),
            mlp_norm=self._norm(weights.mlp_norm),
            mlp=GatedMlp(self._linear(weights.gate_up), self._linear(weights.down)),
        )
