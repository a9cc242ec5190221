"""gpt-oss: experts with biases and a clamped activation, and a sink in each head's attention."""

import attrs

from msr_llm.parts import CallFormat, Clamped, Family, Layer, Mixture, ThoughtMarks, Weights


class GptOss(Family):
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
