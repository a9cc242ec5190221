"""A Llama-style decoder without its embedding and head, and how it is read from a checkpoint."""

from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor

from msr_llm._model.layers import Attend, GatedMlp, Layer, Norm, Rotary, Shape
from msr_llm._model.weights import Weights

Visit = Callable[[int, Tensor], None]
"""Given how many layers have run and the states so far, which it may change in place."""


@attrs.frozen
class Stack:
    """The layers and the norm after them. It is read-only, so stages may share it."""

    shape: Shape
    layers: Sequence[Layer]
    norm: Norm
    rotary: Rotary

    @property
    def rotaries(self) -> list[Rotary]:
        """Each layer's."""
        return [layer.rotary or self.rotary for layer in self.layers]

    def reaching(self, max_seq: int, device: torch.device) -> "Stack":
        """With the rotaries for a cache of this length, on the device. Layers that shared one still do."""
        placed = {it: it.reaching(max_seq).to(device) for it in {self.rotary, *self.rotaries}}
        layers = [attrs.evolve(it, rotary=it.rotary and placed[it.rotary]) for it in self.layers]
        return Stack(self.shape, layers, self.norm, placed[self.rotary])

    def __call__(self, x: Tensor, positions: Tensor, attend: Attend, visit: Visit | None = None) -> Tensor:
        """In torch: input embeddings to the final states, after the norm."""
        turns = {it: [table.to(x.dtype) for table in it(positions)] for it in set(self.rotaries)}
        for depth, (layer, rotary) in enumerate(zip(self.layers, self.rotaries, strict=True), 1):
            cos, sin = turns[rotary]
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
