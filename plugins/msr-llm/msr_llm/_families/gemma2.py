"""Gemma 2: norms before and after each half of a layer, a window in every other one, and soft caps."""

from collections.abc import Mapping
from typing import Any

import attrs

from msr_llm.parts import Family, Gguf, Keys, Layer, Unsupported, Weights


def gemma_settings(keys: Keys, usual: Mapping[str, Any], period: int, layers_of_27b: int) -> dict[str, Any]:
    """What the files of each Gemma have. The last layer of each `period` has no window."""
    layers = usual["num_hidden_layers"]
    slides = keys.pattern("attention.sliding_window_pattern", layers, period)
    # No key has this. As in llama.cpp, the one model that differs is known by its depth.
    even_share = usual["hidden_size"] / usual["num_attention_heads"]
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "layer_types": ["sliding_attention" if it else "full_attention" for it in slides],
        "query_pre_attn_scalar": even_share if layers == layers_of_27b else usual["head_dim"],
    }


def _from_gguf(keys: Keys, usual: Mapping[str, Any]) -> dict[str, Any]:
    return gemma_settings(keys, usual, period=2, layers_of_27b=46) | {
        "sliding_window": keys.size("attention.sliding_window", 4096),
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30.0),
    }


GGUF = Gguf(
    {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
    _from_gguf,
    norm_offset=1.0,
)


class Gemma2(Family):
    gguf = GGUF
    norm_offset = 1.0

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        if self.settings.get("use_bidirectional_attention"):
            raise Unsupported("use_bidirectional_attention is not supported")
        self.embedding_gain = self.shape.hidden**0.5
        self.scale = self.positive("query_pre_attn_scalar") ** -0.5
        self.cap, self.logit_cap = (
            None if self.settings.get(key) is None else self.positive(key)
            for key in ("attn_logit_softcapping", "final_logit_softcapping")
        )

    def layer(self, weights: Weights, index: int) -> Layer:
        usual, prefix = super().layer(weights, index), self.prefix(weights, index)
        return attrs.evolve(
            usual,
            scale=self.scale,
            cap=self.cap,
            # Here `post_attention_layernorm` is what its name says.
            after_attention=usual.mlp_norm,
            mlp_norm=self.norm(weights, f"{prefix}pre_feedforward_layernorm"),
            after_mlp=self.norm(weights, f"{prefix}post_feedforward_layernorm"),
        )
