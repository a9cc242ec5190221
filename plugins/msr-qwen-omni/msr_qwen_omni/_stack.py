"""The thinker, the talker and the code predictor, each described as one of msr-llm's stacks."""

from typing import Any

import attrs
import torch

from msr_llm.parts import (
    Experts,
    GatedMlp,
    Layer,
    Linear,
    Mixture,
    Norm,
    Rotary,
    Shape,
    SharedExpert,
    Stack,
    read_layer,
    read_mlp,
)
from msr_qwen_omni._checkpoint import Weights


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

    def layer(index: int) -> Layer:
        own = f"{prefix}layers.{index}."
        mixture = None if f"{own}mlp.down_proj.weight" in weights else _mixture(weights, config, f"{own}mlp.")
        return read_layer(weights, own, shape, index, head_norms=True, mlp=mixture)

    return Stack(
        shape=shape,
        layers=[layer(index) for index in range(shape.layers)],
        norm=Norm(weights.read(f"{prefix}norm.weight", shape.hidden), shape.eps),
        rotary=_rotary(config.rope_parameters, shape.head_dim).to(weights.device),
    )


def _rotary(rope: dict[str, Any], head_dim: int) -> Rotary:
    """The frequencies take turns among time, an image's rows and its columns."""
    axes = torch.zeros(head_dim // 2, dtype=torch.long)
    for axis in (1, 2):
        axes[axis : 3 * rope.get("mrope_section", (24, 20, 20))[axis] : 3] = axis
    return attrs.evolve(Rotary.plain(head_dim, rope["rope_theta"]), axes=axes)


def _mixture(weights: Weights, config: Any, prefix: str) -> Mixture:
    count, inner, hidden = config.num_experts, config.moe_intermediate_size, config.hidden_size
    shared = None
    if (gate := f"{prefix}shared_expert_gate.weight") in weights:
        expert = read_mlp(weights, f"{prefix}shared_expert.", hidden, config.shared_expert_intermediate_size)
        shared = SharedExpert(expert, weights.read(gate, 1, hidden))
    return Mixture(
        router=weights.read(f"{prefix}gate.weight", count, hidden),
        experts=_experts(weights, f"{prefix}experts.", count, hidden, inner),
        chosen=config.num_experts_per_tok,
        normalise=config.norm_topk_prob,
        shared=shared,
    )


def _experts(weights: Weights, prefix: str, count: int, hidden: int, inner: int) -> Experts:
    gate_up = weights.stacked(prefix, ("gate", "up"), count, inner, hidden)
    down = weights.stacked(prefix, ("down",), count, hidden, inner)
    return Experts([GatedMlp(Linear(gate_up[n]), Linear(down[n])) for n in range(count)])
