"""A decoder without its embedding and head, and how it is read from a checkpoint."""

from collections.abc import Callable, Mapping, Sequence

import attrs
import torch
from torch import Tensor

from msr_kernels.products import Product
from msr_llm._model.layers import Activation, Attend, GatedMlp, Layer, Norm, Rotary, Shape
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
        """With the rotaries for a cache of this length, on the device."""
        return self.with_rotaries(lambda it: it.reaching(max_seq).to(device))

    def with_rotaries(self, change: Callable[[Rotary], Rotary]) -> "Stack":
        """Layers that shared a rotary still do, and a subclass of any part stays one."""
        changed = {it: change(it) for it in {self.rotary, *self.rotaries}}
        layers = [attrs.evolve(it, rotary=changed[it.rotary]) if it.rotary else it for it in self.layers]
        return attrs.evolve(self, layers=layers, rotary=changed[self.rotary])

    def __call__(self, x: Tensor, positions: Tensor, attend: Attend, visit: Visit | None = None) -> Tensor:
        """In torch: input embeddings to the final states, after the norm."""
        turns = {it: [table.to(x.dtype) for table in it(positions)] for it in set(self.rotaries)}
        for depth, (layer, rotary) in enumerate(zip(self.layers, self.rotaries, strict=True), 1):
            cos, sin = turns[rotary]
            x = layer(x, cos, sin, attend)
            if visit is not None:
                visit(depth, x)
        return self.norm(x)


def read_linear(weights: Weights, outputs: Mapping[str, int], inputs: int) -> Product:
    """As `weights.linear`, with biases if the checkpoint has any."""
    return weights.linear(outputs, inputs, any(f"{name}.bias" in weights for name in outputs))


def read_qkv(weights: Weights, prefix: str, shape: Shape) -> Product:
    """From `q_proj`, `k_proj` and `v_proj` under a prefix such as `model.layers.0.self_attn.`."""
    heads = {"q": shape.heads, "k": shape.kv_heads, "v": shape.kv_heads}
    outputs = {f"{prefix}{part}_proj": count * shape.head_dim for part, count in heads.items()}
    return read_linear(weights, outputs, shape.hidden)


def read_mlp(
    weights: Weights, prefix: str, hidden: int, intermediate: int, activation: Activation = "silu"
) -> GatedMlp:
    """From `gate_proj`, `up_proj` and `down_proj` under a prefix such as `model.layers.0.mlp.`."""
    gate_up = read_linear(weights, {f"{prefix}{part}_proj": intermediate for part in ("gate", "up")}, hidden)
    return GatedMlp(gate_up, read_linear(weights, {f"{prefix}down_proj": hidden}, intermediate), activation)


def read_layer(
    weights: Weights,
    prefix: str,
    shape: Shape,
    index: int,
    *,
    head_norms: bool = False,
    norm_offset: float = 0.0,
    qkv: Product | None = None,
    mlp: Callable[[Tensor], Tensor] | None = None,
) -> Layer:
    """From the usual names under a prefix such as `model.layers.0.`, with whatever biases there are.

    `head_norms` is whether queries and keys are normalised. `qkv` and `mlp` replace the usual parts.
    """
    hidden, attention = shape.hidden, f"{prefix}self_attn."

    def norm(name: str, size: int) -> Norm:
        return Norm(weights.read(f"{prefix}{name}.weight", size), shape.eps, norm_offset)

    return Layer(
        index=index,
        shape=shape,
        attention_norm=norm("input_layernorm", hidden),
        qkv=read_qkv(weights, attention, shape) if qkv is None else qkv,
        q_norm=norm("self_attn.q_norm", shape.head_dim) if head_norms else None,
        k_norm=norm("self_attn.k_norm", shape.head_dim) if head_norms else None,
        out=read_linear(weights, {f"{attention}o_proj": hidden}, shape.heads * shape.head_dim),
        mlp_norm=norm("post_attention_layernorm", hidden),
        mlp=read_mlp(weights, f"{prefix}mlp.", hidden, shape.intermediate) if mlp is None else mlp,
    )
