"""gpt-oss: experts with biases and a clamped activation, and a sink in each head's attention."""

from collections.abc import Mapping
from typing import Any

import attrs

from msr_llm.parts import CallFormat, Clamped, Family, Gguf, Keys, Layer, Mixture, ThoughtMarks, Weights

_TENSORS = {"post_attention_norm": "post_attention_layernorm", "attn_sinks.weight": "self_attn.sinks"}


def _from_gguf(keys: Keys, usual: Mapping[str, Any]) -> dict[str, Any]:
    slides = keys.pattern("attention.sliding_window_pattern", usual["num_hidden_layers"], 2)
    # The first files lack the key.
    truncate = keys.get("rope.scaling.yarn_truncate", bool, False)
    return {
        "layer_types": ["sliding_attention" if it else "full_attention" for it in slides],
        "sliding_window": keys.size("attention.sliding_window"),
        "rope_parameters": usual["rope_parameters"] | {"truncate": truncate},
    }


class GptOss(Family):
    gguf = Gguf({**_TENSORS, **Gguf.experts("mlp.router")}, _from_gguf)
    interleaved_experts = True
    thought_marks = ThoughtMarks(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        again="<|start|>assistant",
        answer="<|channel|>final<|message|>",
    )
    # The template names the tool before the channel, and the model mostly after it.
    call_format = CallFormat(
        " to=functions.",
        "<|channel|>commentary json<|message|>",
        None,
        "<|call|>",
        other_openings=("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions."),
        other_betweens=(
            "<|channel|>commentary <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
            " <|constrain|>json<|message|>",
            " json<|message|>",
            " code<|message|>",
            "<|message|>",
        ),
    )

    def layer(self, weights: Weights, index: int) -> Layer:
        sinks = weights.floats(f"{self.prefix(weights, index)}self_attn.sinks", self.shape.heads)
        return attrs.evolve(super().layer(weights, index), sinks=sinks)

    def mlp(self, weights: Weights, prefix: str) -> Mixture:
        slope, limit = (
            self.positive(key) if key in self.settings else usual
            for key, usual in (("swiglu_alpha", 1.702), ("swiglu_limit", 7.0))
        )
        return self.mixture(weights, prefix, "router", Clamped(slope, limit))
