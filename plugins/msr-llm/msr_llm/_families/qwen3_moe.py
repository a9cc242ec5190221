"""Qwen3's mixtures of experts."""

from collections.abc import Callable

import attrs
from torch import Tensor

from msr_llm.parts import Family, Weights


class Qwen3Moe(Family):
    head_norms = True

    def feed_forward(self, weights: Weights, index: int) -> Callable[[Tensor], Tensor]:
        if index in (self.settings["mlp_only_layers"] or ()) or (index + 1) % self.size(
            "decoder_sparse_step"
        ):
            return super().feed_forward(weights, index)
        mixture = self.mixture(weights, f"{self.prefix(weights, index)}mlp.")
        return attrs.evolve(mixture, normalise=self.normalises())

    def normalises(self) -> bool:
        return bool(self.settings["norm_topk_prob"])
