"""Qwen3.5 and its successors, dense and with experts. Most layers have a delta rule in attention's place."""

from collections.abc import Mapping
from typing import Any

import attrs

from msr_llm._families.qwen3_vision import Qwen3Vision
from msr_llm._families.qwen3_vl import Qwen3Vl, picture_settings
from msr_llm.parts import (
    DeltaRule,
    Gguf,
    Keys,
    Layer,
    Mixture,
    Norm,
    Product,
    SharedExpert,
    StateLayer,
    Unsupported,
    Weights,
    read_linear,
    read_mlp,
)

_QKV, _Z, _B, _A = (f"linear_attn.in_proj_{it}" for it in ("qkv", "z", "b", "a"))
_TENSORS: dict[str, str | tuple[str, ...]] = {
    "post_attention_norm": "post_attention_layernorm",
    **{"attn_qkv": _QKV, "attn_gate": _Z, "attn_qkv_gate": (_QKV, _Z)},
    **{"ssm_beta": _B, "ssm_alpha": _A, "ssm_beta_alpha": (_B, _A)},
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_SHARED = {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{it}_shexp": f"mlp.shared_expert.{it}_proj" for it in ("gate", "up", "down")},
}


def _from_gguf(keys: Keys, usual: Mapping[str, Any]) -> dict[str, Any]:
    listed, heads = "attention.recurrent_layers", keys.size("ssm.time_step_rank")
    linear = keys.pattern(
        listed if listed in keys else "full_attention_interval", keys.size("block_count"), 4
    )
    kinds = ["linear_attention" if it else "full_attention" for it in linear]
    shared = keys.size("expert_shared_feed_forward_length", usual["intermediate_size"])
    return picture_settings(keys, usual) | {
        "layer_types": kinds[: usual["num_hidden_layers"]],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // heads,
        "shared_expert_intermediate_size": shared,
        # The converter reorders them, which cannot be undone in `out_proj`'s blocks.
        "tiled_value_heads": True,
    }


_GGUF = Gguf(
    _TENSORS,
    _from_gguf,
    norm_offset=1.0,
    restore={"ssm_a": lambda decay: decay.neg().log(), "ssm_norm.weight": lambda weight: weight},
)


class Qwen35(Qwen3Vl):
    gguf = _GGUF
    vision = Qwen3Vision
    norm_offset = 1.0
    partial_rotary = True
    sections = (11, 11, 10)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        # Its encoder's settings may still name further levels, which the model does not have.
        self.image_levels = 1
        if self.activation != "silu":
            raise Unsupported(f"a delta rule with the activation {self.activation!r} is not supported")

    def layer(self, weights: Weights, index: int) -> Layer:
        return attrs.evolve(super().layer(weights, index), gated=True)

    def qkv(self, weights: Weights, prefix: str) -> Product:
        shape = self.shape
        heads = {"q": 2 * shape.heads, "k": shape.kv_heads, "v": shape.kv_heads}
        outputs = {f"{prefix}{part}_proj": count * shape.head_dim for part, count in heads.items()}
        return read_linear(weights, outputs, shape.hidden)

    def state_layer(self, weights: Weights, index: int) -> StateLayer | None:
        if self.layer_types[index] != "linear_attention":
            return None
        prefix = self.prefix(weights, index)
        return StateLayer(
            index,
            self.norm(weights, f"{prefix}input_layernorm"),
            self._delta_rule(weights, f"{prefix}linear_attn."),
            self.norm(weights, f"{prefix}post_attention_layernorm"),
            self.feed_forward(weights, index),
        )

    def _delta_rule(self, weights: Weights, prefix: str) -> DeltaRule:
        key_heads, key_dim = self.size("linear_num_key_heads"), self.size("linear_key_head_dim")
        heads, value_dim = self.size("linear_num_value_heads"), self.size("linear_value_head_dim")
        hidden, values = self.shape.hidden, heads * value_dim
        channels = 2 * key_heads * key_dim + values
        outputs = {"qkv": channels, "z": values, "b": heads, "a": heads}
        taps = weights.floats(f"{prefix}conv1d.weight", channels, 1, self.size("linear_conv_kernel_dim"))
        return DeltaRule(
            into=weights.linear({f"{prefix}in_proj_{part}": size for part, size in outputs.items()}, hidden),
            taps=taps[:, 0],
            decay=-weights.floats(f"{prefix}A_log", heads).exp(),
            step_bias=weights.floats(f"{prefix}dt_bias", heads),
            # The one norm that has no offset.
            norm=Norm(weights.read(f"{prefix}norm.weight", value_dim), self.shape.eps),
            out=weights.linear({f"{prefix}out_proj": hidden}, values),
            key_heads=key_heads,
            key_dim=key_dim,
            value_heads=heads,
            value_dim=value_dim,
            tiled=bool(self.settings.get("tiled_value_heads")),
        )


class Qwen35Moe(Qwen35):
    gguf = attrs.evolve(_GGUF, tensors={**_TENSORS, **_SHARED, **Gguf.experts()})

    def usual(self, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**settings, "intermediate_size": settings["shared_expert_intermediate_size"]}

    def mlp(self, weights: Weights, prefix: str) -> Mixture:
        hidden = self.shape.hidden
        shared = SharedExpert(
            read_mlp(weights, f"{prefix}shared_expert.", hidden, self.shape.intermediate),
            gate=weights.read(f"{prefix}shared_expert_gate.weight", 1, hidden),
        )
        return attrs.evolve(self.mixture(weights, prefix), shared=shared)
