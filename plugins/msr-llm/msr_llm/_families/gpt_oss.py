"""gpt-oss: experts with biases and a clamped activation, and a sink in each head's attention."""

import attrs

from msr_llm.parts import Clamped, Family, Layer, Mixture, Weights


class GptOss(Family):
    interleaved_experts = True

    def layer(self, weights: Weights, index: int) -> Layer:
        sinks = weights.floats(f"{self.prefix(weights, index)}self_attn.sinks", self.shape.heads)
        return attrs.evolve(super().layer(weights, index), sinks=sinks)

    def mlp(self, weights: Weights, prefix: str) -> Mixture:
        slope, limit = (
            self.positive(key) if key in self.settings else usual
            for key, usual in (("swiglu_alpha", 1.702), ("swiglu_limit", 7.0))
        )
        return self.mixture(weights, prefix, "router", Clamped(slope, limit))
