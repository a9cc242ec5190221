"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini, which store their projections joined."""

from msr_llm.parts import Family, GatedMlp, Gguf, Product, Weights, read_linear


class Phi3(Family):
    partial_rotary = True
    gguf = Gguf(
        {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
        lambda keys, _: {"sliding_window": keys.get("attention.sliding_window", int, 0)},
        strips_after=("<|system|>", "<|user|>", "<|assistant|>", "<|end|>"),
    )

    def qkv(self, weights: Weights, prefix: str) -> Product:
        outputs = (self.shape.heads + 2 * self.shape.kv_heads) * self.shape.head_dim
        return read_linear(weights, {f"{prefix}qkv_proj": outputs}, self.shape.hidden)

    def mlp(self, weights: Weights, prefix: str) -> GatedMlp:
        hidden, inner = self.shape.hidden, self.shape.intermediate
        gate_up = read_linear(weights, {f"{prefix}gate_up_proj": 2 * inner}, hidden)
        return GatedMlp(gate_up, read_linear(weights, {f"{prefix}down_proj": hidden}, inner), self.activation)
