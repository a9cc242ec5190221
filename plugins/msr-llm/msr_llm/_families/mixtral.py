"""Mixtral: Mistral's layers, each with a mixture of experts."""

from msr_llm.parts import Family, Gguf, Mixture, Weights


class Mixtral(Family):
    gguf = Gguf(Gguf.experts(), paired=True)

    def feed_forward(self, weights: Weights, index: int) -> Mixture:
        prefix = self.prefix(weights, index)
        if f"{prefix}block_sparse_moe.gate.weight" in weights:
            return self.mixture(weights, f"{prefix}block_sparse_moe.", names=("w1", "w3", "w2"))
        # The names that it has inside transformers, under which it may be saved too.
        return self.mixture(weights, f"{prefix}mlp.")
