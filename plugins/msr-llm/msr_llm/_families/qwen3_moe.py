"""Qwen3's mixtures of experts."""

from collections.abc import Callable

import attrs
from torch import Tensor

from msr_llm.parts import Family, Gguf, Weights


class Qwen3Moe(Family):
    gguf = Gguf(Gguf.experts())
    head_norms = True

    def feed_forward(self, weights: Weights, index: int) -> Callable[[Tensor], Tensor]:
        own = self.settings
        step = self.size("decoder_sparse_step") if "decoder_sparse_step" in own else 1
        if index in (own.get("mlp_only_layers") or ()) or (index + 1) % step:
            return super().feed_forward(weights, index)
        mixture = self.mixture(weights, f"{self.prefix(weights, index)}mlp.")
        return attrs.evolve(mixture, normalise=bool(own.get("norm_topk_prob", True)))
