"""SmolLM3: Llama's layers, of which every fourth knows no positions."""

from collections.abc import Mapping
from typing import Any

import attrs
import torch

from msr_llm.parts import Family, Gguf, Keys, Layer, Rotary, Weights

_NO_POSITIONS = Rotary(torch.empty(0))


def _from_gguf(keys: Keys, usual: Mapping[str, Any]) -> dict[str, Any]:
    return {"no_rope_layers": [index % 4 != 3 for index in range(usual["num_hidden_layers"])]}


class SmolLm3(Family):
    gguf = Gguf(settings=_from_gguf, paired=True)

    def layer(self, weights: Weights, index: int) -> Layer:
        usual = super().layer(weights, index)
        # Despite its name, the list has a 1 for each layer with a rope.
        return usual if self.settings["no_rope_layers"][index] else attrs.evolve(usual, rotary=_NO_POSITIONS)
