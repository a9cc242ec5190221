"""A decoder without its embedding and head, and how it is read from a checkpoint."""

from collections.abc import Callable, Mapping, Sequence

import attrs
import torch
from torch import Tensor

from msr_kernels.products import Product
from msr_llm._model.layers import Activation, Attend, GatedMlp, Layer, Norm, Rotary, Shape
from msr_llm._model.states import Carry, StateLayer, one_text
from msr_llm._model.weights import Weights

Visit = Callable[[int, Tensor], None]
"""Given how many layers have run and the states so far, which it may change in place."""


@attrs.frozen
class LayerInputs:
    """An input of its own for each layer's `InputGate`, from a table and from the token's embedding."""

    table: Tensor
    """From `weights.embedding`: `[vocab, layers * width]`."""
    product: Product
    norm: Norm
    """Of each layer's part of the product."""
    table_gain: float = 1.0
    product_gain: float = 1.0
    gain: float = 1.0
    """Multiplies the sum of the two."""
    stand_ins: Mapping[int, int] = attrs.field(factory=dict)
    """The tokens that take another's line of the table, as a picture's do."""

    def __call__(self, x: Tensor, tokens: Tensor) -> Tensor:
        """`[tokens, layers, width]`."""
        lines = tokens
        for token, other in self.stand_ins.items():
            lines = lines.masked_fill(tokens == token, other)
        shape = len(x), -1, len(self.norm.weight)
        listed = (self.table[lines].float() * self.table_gain).to(x.dtype).view(shape)
        return (self.norm((self.product(x) * self.product_gain).view(shape)) + listed) * self.gain


@attrs.frozen
class Stack:
    """The layers and the norm after them. It is read-only, so stages may share it."""

    shape: Shape
    layers: Sequence[Layer | StateLayer]
    norm: Norm
    rotary: Rotary
    inputs: LayerInputs | None = None

    @property
    def rotaries(self) -> list[Rotary]:
        """Each layer's."""
        return [_own_rotary(layer) or self.rotary for layer in self.layers]

    def reaching(self, max_seq: int, device: torch.device) -> "Stack":
        """With the rotaries for a cache of this length, on the device."""
        return self.with_rotaries(lambda it: it.reaching(max_seq).to(device))

    def with_rotaries(self, change: Callable[[Rotary], Rotary]) -> "Stack":
        """Layers that shared a rotary still do, and a subclass of any part stays one."""
        changed = {it: change(it) for it in {self.rotary, *self.rotaries}}
        layers = [
            it if isinstance(it, StateLayer) or not it.rotary else attrs.evolve(it, rotary=changed[it.rotary])
            for it in self.layers
        ]
        return attrs.evolve(self, layers=layers, rotary=changed[self.rotary])

    def __call__(
        self,
        x: Tensor,
        positions: Tensor,
        attend: Attend,
        visit: Visit | None = None,
        *,
        tokens: Tensor | None = None,
        carry: Carry = one_text,
    ) -> Tensor:
        """In torch: input embeddings to the final states, after the norm. `inputs` needs the `tokens`."""
        turns = {it: [table.to(x.dtype) for table in it(positions)] for it in set(self.rotaries)}
        inputs = None
        if self.inputs is not None:
            if tokens is None:
                raise ValueError("a stack with LayerInputs needs the tokens, and not only their embeddings")
            inputs = self.inputs(x, tokens)
        for index, (layer, rotary) in enumerate(zip(self.layers, self.rotaries, strict=True)):
            cos, sin = turns[rotary]
            if isinstance(layer, StateLayer):
                x = layer(x, carry)
            else:
                x = layer(x, cos, sin, attend, *(() if inputs is None else (inputs[:, index],)))
            if visit is not None:
                visit(index + 1, x)
        return self.norm(x)


def _own_rotary(layer: Layer | StateLayer) -> Rotary | None:
    return None if isinstance(layer, StateLayer) else layer.rotary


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
