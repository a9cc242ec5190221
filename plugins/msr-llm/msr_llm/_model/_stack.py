"""A Llama-style decoder without its embedding and head, and how it is read from a checkpoint."""

from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor

from msr_llm._model._layers import Attend, GatedMlp, Layer, Norm, Shape
from msr_llm._model._weights import Weights

Visit = Callable[[int, Tensor], None]
"""Given how many layers have run and the states so far, which it may change in place."""


@attrs.frozen
class Rotary:
    """Rotary positions. Dimension i of a head turns with dimension i + head_dim / 2."""

    frequencies: Tensor
    gain: float = 1.0
    axes: Tensor | None = None
    """Where a position has several axes: the one that each frequency turns with."""

    @classmethod
    def plain(cls, head_dim: int, theta: float) -> "Rotary":
        return cls(1.0 / theta ** (torch.arange(0, head_dim, 2).float() / head_dim))

    def to(self, device: torch.device) -> "Rotary":
        axes = None if self.axes is None else self.axes.to(device)
        return Rotary(self.frequencies.to(device), self.gain, axes)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, fp32 `[tokens, head_dim / 2]`, for `[tokens]` or `[tokens, axes]` positions."""
        if self.axes is not None and positions.dim() == 2:
            angles = positions.index_select(1, self.axes) * self.frequencies
        else:
            angles = positions[:, None] * self.frequencies
        return angles.cos() * self.gain, angles.sin() * self.gain


@attrs.frozen
class Stack:
    """The layers and the norm after them. It is read-only, so stages may share it."""

    shape: Shape
    layers: Sequence[Layer]
    norm: Norm
    rotary: Rotary

    def __call__(self, x: Tensor, positions: Tensor, attend: Attend, visit: Visit | None = None) -> Tensor:
        """In torch: input embeddings to the final states, after the norm."""
        cos, sin = (table.to(x.dtype) for table in self.rotary(positions))
        for depth, layer in enumerate(self.layers, 1):
            x = layer(x, cos, sin, attend)
            if visit is not None:
                visit(depth, x)
        return self.norm(x)


def read_mlp(weights: Weights, prefix: str, hidden: int, intermediate: int) -> GatedMlp:
    """From `gate_proj`, `up_proj` and `down_proj` under a prefix such as `model.layers.0.mlp.`."""
    gate_up = weights.linear({f"{prefix}{part}_proj": intermediate for part in ("gate", "up")}, hidden)
    return GatedMlp(gate_up, weights.linear({f"{prefix}down_proj": hidden}, intermediate))


def read_layer(
    weights: Weights,
    prefix: str,
    shape: Shape,
    index: int,
    *,
    head_norms: bool = False,
    mlp: Callable[[Tensor], Tensor] | None = None,
) -> Layer:
    """From Llama's names under a prefix such as `model.layers.0.`, with the attention's biases if it has any.

    `head_norms` is whether queries and keys are normalised. `mlp` replaces the usual feed-forward part.
    """
    hidden, attention = shape.hidden, f"{prefix}self_attn."
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    qkv = {f"{attention}q_proj": queries, f"{attention}k_proj": keys, f"{attention}v_proj": keys}

    def norm(name: str, size: int) -> Norm:
        return Norm(weights.read(f"{prefix}{name}.weight", size), shape.eps)

    return Layer(
        index=index,
        shape=shape,
        attention_norm=norm("input_layernorm", hidden),
        qkv=weights.linear(qkv, hidden, bias=f"{attention}q_proj.bias" in weights),
        q_norm=norm("self_attn.q_norm", shape.head_dim) if head_norms else None,
        k_norm=norm("self_attn.k_norm", shape.head_dim) if head_norms else None,
        out=weights.linear({f"{attention}o_proj": hidden}, queries, f"{attention}o_proj.bias" in weights),
        mlp_norm=norm("post_attention_layernorm", hidden),
        mlp=read_mlp(weights, f"{prefix}mlp.", hidden, shape.intermediate) if mlp is None else mlp,
    )
