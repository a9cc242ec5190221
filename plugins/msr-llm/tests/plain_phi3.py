"""The Phi-3 package of an earlier manual, which is no `Family`. Packages like it must keep working."""

from functools import partial

from msr_llm.parts import GatedMlp, Layer, Norm, Rotary, Shape, Stack


class Phi3:
    def __init__(self, config):
        rope = config.get("rope_parameters") or config
        if rope.get("rope_scaling") or rope.get("rope_type", "default") != "default":
            raise ValueError("msr-phi3 has no rope scaling")
        if rope.get("partial_rotary_factor", 1) != 1:
            raise ValueError("msr-phi3 has no partial rotary factor")
        self.shape = Shape(
            vocab=config["vocab_size"],
            hidden=config["hidden_size"],
            intermediate=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            kv_heads=config["num_key_value_heads"],
            head_dim=config["hidden_size"] // config["num_attention_heads"],
            eps=config["rms_norm_eps"],
        )
        self.max_positions = config["max_position_embeddings"]
        self.rotary = Rotary.plain(self.shape.head_dim, rope["rope_theta"])
        self.window = config.get("sliding_window")

    def load(self, weights):
        return Phi3Model(weights, self.shape, self.rotary.to(weights.device), self.window)


class Phi3Model:
    def __init__(self, weights, shape, rotary, window):
        hidden, inner = shape.hidden, shape.intermediate

        def norm(name):
            return Norm(weights.read(f"model.{name}.weight", hidden), shape.eps)

        def layer(n):
            def linear(name, outputs, inputs):
                return weights.linear({f"model.layers.{n}.{name}_proj": outputs}, inputs)

            return Layer(
                index=n,
                shape=shape,
                attention_norm=norm(f"layers.{n}.input_layernorm"),
                qkv=linear("self_attn.qkv", (shape.heads + 2 * shape.kv_heads) * shape.head_dim, hidden),
                q_norm=None,
                k_norm=None,
                out=linear("self_attn.o", hidden, hidden),
                mlp_norm=norm(f"layers.{n}.post_attention_layernorm"),
                mlp=GatedMlp(linear("mlp.gate_up", 2 * inner, hidden), linear("mlp.down", hidden, inner)),
            )

        self.table = weights.embedding("model.embed_tokens", shape.vocab, hidden)
        self.stack = Stack(shape, [layer(n) for n in range(shape.layers)], norm("norm"), rotary)
        self.head = weights.linear({"lm_head": shape.vocab}, hidden)
        self.window = window

    def embed(self, tokens):
        return self.table[tokens]

    def __call__(self, x, positions, attend):
        return self.stack(x, positions, partial(attend, window=self.window))

    def logits(self, states):
        return self.head(states)
