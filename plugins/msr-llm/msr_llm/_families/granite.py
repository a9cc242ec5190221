"""Granite's dense models: Llama's layers with four multipliers."""

from collections.abc import Mapping
from typing import Any

import attrs

from msr_llm.parts import Family, Gguf, Keys, Layer, Unsupported, Weights


def _from_gguf(keys: Keys, usual: Mapping[str, Any]) -> dict[str, Any]:
    if not keys.get("rope.scaling.finetuned", bool, True):
        raise Unsupported("it has no rotary positions, which is not supported")
    return {
        "embedding_multiplier": keys.number("embedding_scale", 1.0),
        "attention_multiplier": keys.number("attention.scale", 0.0) or usual["head_dim"] ** -0.5,
        "residual_multiplier": keys.number("residual_scale", 1.0),
        "logits_scaling": keys.number("logit_scale"),
    }


class Granite(Family):
    gguf = Gguf(settings=_from_gguf, paired=True)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self.embedding_gain, self.logit_gain = (
            settings["embedding_multiplier"],
            1 / settings["logits_scaling"],
        )

    def layer(self, weights: Weights, index: int) -> Layer:
        scale, gain = self.settings["attention_multiplier"], self.settings["residual_multiplier"]
        return attrs.evolve(super().layer(weights, index), window=None, scale=scale, gain=gain)
