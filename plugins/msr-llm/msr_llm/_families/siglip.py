"""SigLIP, the image encoder on which SmolVLM and Gemma 3 build."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from msr_llm.parts import Block, Tower, TowerWeights, Vision, chain, squares


class Siglip(Vision):
    """It reads square tiles of `tile` pixels, which have `side` patches along each edge."""

    def __init__(self, settings: Mapping[str, Any], processor: Mapping[str, Any], size: int | None) -> None:
        super().__init__(settings, processor, size)
        self.tile, self._patch = self.count("image_size"), self.count("patch_size")
        self.side, self.hidden = self.tile // self._patch, self.count("hidden_size", "num_attention_heads")
        self._activation = self.activation("hidden_act")

    def tower(self, weights: TowerWeights, project: Callable[[Tensor], Tensor]) -> Tower:
        hidden, patch, side = self.hidden, self._patch, self.side
        patches = weights.linear(
            "embeddings.patch_embedding.weight",
            shape=(hidden, 3, patch, patch),
            change=lambda weight: weight.movedim(1, -1).flatten(1),
        )
        positions = weights.read("embeddings.position_embedding.weight", side**2, hidden).view(side, side, -1)

        def embed(tiles: Tensor) -> Tensor:
            return patches(squares(tiles[:, : side * patch, : side * patch], patch).flatten(3)) + positions

        blocks = [
            self._block(weights, f"encoder.layers.{n}.") for n in range(self.count("num_hidden_layers"))
        ]
        return Tower(embed, blocks, chain(self._norm(weights, "post_layernorm"), project))

    def _block(self, weights: TowerWeights, prefix: str) -> Block:
        hidden, inner = self.hidden, self.count("intermediate_size")
        qkv = (f"{prefix}self_attn.{part}_proj.weight" for part in "qkv")
        return Block(
            self.count("num_attention_heads"),
            chain(self._norm(weights, f"{prefix}layer_norm1"), weights.linear(*qkv, shape=(hidden, hidden))),
            weights.linear(f"{prefix}self_attn.out_proj.weight", shape=(hidden, hidden)),
            chain(
                self._norm(weights, f"{prefix}layer_norm2"),
                weights.linear(f"{prefix}mlp.fc1.weight", shape=(inner, hidden)),
                self._activation,
                weights.linear(f"{prefix}mlp.fc2.weight", shape=(hidden, inner)),
            ),
        )

    def _norm(self, weights: TowerWeights, name: str) -> Callable[[Tensor], Tensor]:
        return weights.layer_norm(name, self.hidden, self.settings["layer_norm_eps"])
