"""LFM2's dense models. Most layers have a short convolution in attention's place."""

from collections.abc import Mapping
from typing import Any

from msr_llm.parts import (
    Arguments,
    CallFormat,
    Family,
    GatedMlp,
    Gguf,
    Keys,
    Layer,
    Norm,
    ShortConv,
    StateLayer,
    Weights,
    read_linear,
)

_TENSORS = {
    "attn_norm": "operator_norm",
    "attn_output": "self_attn.out_proj",
    "ffn_norm": "ffn_norm",
    **{f"attn_{it}_norm": f"self_attn.{it}_layernorm" for it in "qk"},
    **{f"shortconv.{it}": f"conv.{it}" for it in ("conv", "in_proj", "out_proj")},
    **{f"ffn_{it}": f"feed_forward.w{n}" for n, it in enumerate(("gate", "down", "up"), 1)},
}


def _from_gguf(keys: Keys, usual: Mapping[str, Any]) -> dict[str, Any]:
    heads = keys.sizes("attention.head_count_kv", usual["num_hidden_layers"])
    return {
        "layer_types": ["full_attention" if it else "conv" for it in heads],
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "norm_eps": usual["rms_norm_eps"],
    }


class Lfm2(Family):
    gguf = Gguf(_TENSORS, _from_gguf, outer={"token_embd_norm": "embedding_norm"})
    # The earlier templates list the tools, but write no calls.
    call_format = CallFormat(
        "<|tool_call_start|>[",
        "(",
        "), ",
        ")]<|tool_call_end|>",
        Arguments(after_key="=", separator=", ", quote='"'),
    )

    def usual(self, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        inner = settings["intermediate_size"]
        if settings.get("block_auto_adjust_ff_dim"):
            inner = 2 * inner // 3
            if (multiplier := settings["block_ffn_dim_multiplier"]) is not None:
                inner = int(multiplier * inner)
                inner += -inner % max(settings["block_multiple_of"], 1)
        return {**settings, "intermediate_size": inner, "rms_norm_eps": settings["norm_eps"]}

    def layer(self, weights: Weights, index: int) -> Layer:
        shape, prefix = self.shape, self.prefix(weights, index)
        own = f"{prefix}self_attn."
        return Layer(
            index=index,
            shape=shape,
            attention_norm=self.norm(weights, f"{prefix}operator_norm"),
            qkv=self.qkv(weights, own),
            q_norm=self.norm(weights, f"{own}q_layernorm", shape.head_dim),
            k_norm=self.norm(weights, f"{own}k_layernorm", shape.head_dim),
            out=weights.linear({f"{own}out_proj": shape.hidden}, shape.heads * shape.head_dim),
            mlp_norm=self.norm(weights, f"{prefix}ffn_norm"),
            mlp=self.feed_forward(weights, index),
        )

    def state_layer(self, weights: Weights, index: int) -> StateLayer | None:
        if self.layer_types[index] != "conv":
            return None
        hidden, prefix = self.shape.hidden, self.prefix(weights, index)
        own = f"{prefix}conv."
        mixer = ShortConv(
            read_linear(weights, {f"{own}in_proj": 3 * hidden}, hidden),
            weights.floats(f"{own}conv.weight", hidden, 1, self.size("conv_L_cache"))[:, 0],
            read_linear(weights, {f"{own}out_proj": hidden}, hidden),
            weights.floats(f"{own}conv.bias", hidden) if f"{own}conv.bias" in weights else None,
        )
        norm, mlp_norm = (self.norm(weights, f"{prefix}{it}_norm") for it in ("operator", "ffn"))
        return StateLayer(index, norm, mixer, mlp_norm, self.feed_forward(weights, index))

    def feed_forward(self, weights: Weights, index: int) -> GatedMlp:
        hidden, inner = self.shape.hidden, self.shape.intermediate
        own = f"{self.prefix(weights, index)}feed_forward."
        gate_up = weights.linear({f"{own}w1": inner, f"{own}w3": inner}, hidden)
        return GatedMlp(gate_up, weights.linear({f"{own}w2": hidden}, inner))

    def final_norm(self, weights: Weights) -> Norm:
        self.check_depth(weights, "operator_norm")
        return self.norm(weights, f"{self.prefix(weights)}embedding_norm")
