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
        self.embedding_gain = self.positive("embedding_multiplier")
        self.logit_gain = 1 / self.positive("logits_scaling")
        self._scale, self._gain = self.positive("attention_multiplier"), self.positive("residual_multiplier")

    def window(self, index: int) -> None:
        """It uses none, whatever its config says."""

    def layer(self, weights: Weights, index: int) -> Layer:
        return attrs.evolve(super().layer(weights, index), scale=self._scale, gain=self._gain)
