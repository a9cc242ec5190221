"""Gemma 3, alone or as the text model of 4B and up. Its layers with a window have a rope of their own."""

from collections.abc import Mapping
from typing import Any

import attrs

from msr_llm._families.gemma2 import GGUF, Gemma2, gemma_settings
from msr_llm._families.gemma3_vision import Gemma3Vision
from msr_llm.parts import Keys, Layer, Weights


def _from_gguf(keys: Keys, usual: Mapping[str, Any]) -> dict[str, Any]:
    window = keys.get("attention.sliding_window", int, 0)
    near = {"rope_theta": keys.number("rope.freq_base_swa", 10000.0, low=1)}
    ropes = {"full_attention": usual["rope_parameters"]} | ({"sliding_attention": near} if window else {})
    return gemma_settings(keys, usual, period=6, layers_of_27b=62) | {
        "sliding_window": window,
        "rope_parameters": ropes,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0.0) or None,
    }


class Gemma3(Gemma2):
    # As 1B is published, as the larger ones are, and as some versions of transformers save those.
    prefixes = ("model.", "language_model.model.", "model.language_model.", "model.language_model.model.")
    gguf = attrs.evolve(GGUF, settings=_from_gguf)
    vision = Gemma3Vision
    head_norms = True

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        # Its config has the key, but the model has no such cap.
        self.cap = None
        if settings.get("vision_config"):
            self.image_token, self.image_mark = settings["image_token_index"], settings["boi_token_index"]
            self.image_run = settings["mm_tokens_per_image"]

    def layer(self, weights: Weights, index: int) -> Layer:
        return attrs.evolve(super().layer(weights, index), sees_ahead=self.image_run > 0)
