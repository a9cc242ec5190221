"""A decoder's weights as msr-llm's layers. The thinker, the talker and the code predictor each have one."""

from typing import Any

import attrs
import torch
from torch import Tensor

from msr_llm.parts import GatedMlp, Layer, Linear, Norm, Shape
from msr_qwen_omni._checkpoint import Weights
from msr_qwen_omni._experts import Mixture, SharedExpert


@attrs.frozen
class Stack:
    shape: Shape
    layers: list[Layer]
    norm: Norm
    frequencies: Tensor
    axes: Tensor
    """The axis of a position that each frequency turns with."""

    def turns(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines for `[tokens, 3]` positions."""
        angles = positions.index_select(1, self.axes) * self.frequencies
        return angles.cos(), angles.sin()


def check_supported(settings: dict[str, Any]) -> None:
    supported = {
        "hidden_act": "silu",
        "attention_bias": False,
        "sliding_window": None,
        "rope_type": "default",
    }
    for key, value in supported.items():
        if (found := (settings | settings["rope_parameters"])[key]) != value:
            raise ValueError(f"{key} = {found!r} is not supported; only {value!r} is")


def read_stack(weights: Weights, config: Any, prefix: str) -> Stack:
    settings = config.to_dict()
    check_supported(settings)
    shape = Shape(
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=settings.get("head_dim") or config.hidden_size // config.num_attention_heads,
        eps=config.rms_norm_eps,
    )
    rope, width = config.rope_parameters, shape.head_dim
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2).float() / width)
    axes = torch.zeros(width // 2, dtype=torch.long)
    for axis in (1, 2):
        axes[axis : 3 * rope.get("mrope_section", (24, 20, 20))[axis] : 3] = axis
    return Stack(
        shape=shape,
        layers=[_layer(weights, config, shape, n, f"{prefix}layers.{n}.") for n in range(shape.layers)],
        norm=Norm(weights.read(f"{prefix}norm.weight", shape.hidden), shape.eps),
        frequencies=frequencies.to(weights.device),
        axes=axes.to(weights.device),
    )


def _layer(weights: Weights, config: Any, shape: Shape, index: int, prefix: str) -> Layer:
    def read(name: str, *size: int) -> Tensor:
        return weights.read(f"{prefix}{name}.weight", *size)

    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    qkv = {"q": queries, "k": keys, "v": keys}
    dense = f"{prefix}mlp.down_proj.weight" in weights
    return Layer(
        index=index,
        shape=shape,
        attention_norm=Norm(read("input_layernorm", shape.hidden), shape.eps),
        qkv=Linear(torch.cat([read(f"self_attn.{x}_proj", size, shape.hidden) for x, size in qkv.items()])),
        q_norm=Norm(read("self_attn.q_norm", shape.head_dim), shape.eps),
        k_norm=Norm(read("self_attn.k_norm", shape.head_dim), shape.eps),
        out=Linear(read("self_attn.o_proj", shape.hidden, queries)),
        mlp_norm=Norm(read("post_attention_layernorm", shape.hidden), shape.eps),
        mlp=_gated(weights, f"{prefix}mlp.", shape.intermediate, shape.hidden)
        if dense
        else _mixture(weights, config, f"{prefix}mlp."),
    )


def _gated(weights: Weights, prefix: str, inner: int, hidden: int) -> GatedMlp:
    gate_up = torch.cat([weights.read(f"{prefix}{x}_proj.weight", inner, hidden) for x in ("gate", "up")])
    return GatedMlp(Linear(gate_up), Linear(weights.read(f"{prefix}down_proj.weight", hidden, inner)))


def _mixture(weights: Weights, config: Any, prefix: str) -> Mixture:
    count, inner, hidden = config.num_experts, config.moe_intermediate_size, config.hidden_size
    shared = None
    if (gate := f"{prefix}shared_expert_gate.weight") in weights:
        expert = _gated(weights, f"{prefix}shared_expert.", config.shared_expert_intermediate_size, hidden)
        shared = SharedExpert(expert, weights.read(gate, 1, hidden))
    return Mixture(
        router=weights.read(f"{prefix}gate.weight", count, hidden),
        gate_up=weights.experts(f"{prefix}experts.", ("gate", "up"), count, inner, hidden),
        down=weights.experts(f"{prefix}experts.", ("down",), count, hidden, inner),
        chosen=config.num_experts_per_tok,
        normalise=config.norm_topk_prob,
        shared=shared,
    )
