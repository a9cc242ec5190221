"""Gemma 4's image encoder: a picture keeps its proportions, and is scaled to a budget of tokens."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from msr_llm.parts import Block, Mmproj, Rotary, Tiling, Tower, TowerWeights, Vision, chain, squares

IMAGE = "<|image|>"
#: Those that the model was trained with.
BUDGETS = (70, 140, 280, 560, 1120)
_Call = Callable[[Tensor], Tensor]


class _Mmproj(Mmproj):
    projector = "gemma4v"

    def settings(self) -> dict[str, Any]:
        keys = self.keys
        return {
            "hidden_size": keys.size("embedding_length"),
            "intermediate_size": keys.size("feed_forward_length"),
            "num_hidden_layers": keys.size("block_count"),
            "num_attention_heads": keys.size("attention.head_count"),
            "head_dim": keys.size("embedding_length") // keys.size("attention.head_count"),
            "hidden_activation": "gelu_pytorch_tanh",
            "rms_norm_eps": keys.number("attention.layer_norm_epsilon", high=1),
            "rope_parameters": {"rope_theta": 100.0},
            "patch_size": keys.size("patch_size"),
            "pooling_kernel_size": keys.size("projector.scale_factor", 3),
            "position_embedding_size": self.shapes["v.position_embd.weight"][1],
            "use_clipped_linears": "v.blk.0.attn_q.input_min" in self.shapes,
            "standardize": "v.std_bias" in self.shapes,
        }

    def names(self) -> Mapping[str, str]:
        block = {f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"} | {
            "self_attn.o_proj": "attn_out"
        }
        block |= {f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}
        block |= {f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"}
        block |= {"input_layernorm": "ln1", "post_attention_layernorm": "attn_post_norm"}
        block |= {"pre_feedforward_layernorm": "ln2", "post_feedforward_layernorm": "ffn_post_norm"}
        return {f"encoder.layers.{{}}.{name}": f"v.blk.{{}}.{own}" for name, own in block.items()} | {
            "patch_embedder.input_proj": "v.patch_embd",
            "patch_embedder.position_embedding_table": "v.position_embd.weight",
            "std_": "v.std_",
            "embedding_projection": "mm.input_projection",
        }

    def read(self, name: str, *shape: int) -> Tensor:
        if name != "patch_embedder.input_proj.weight":
            return super().read(name.replace(".linear.", "."), *shape)
        patch = self.keys.size("patch_size")
        return super().read(name, shape[0], 3, patch, patch).movedim(1, -1).flatten(1)


class Gemma4Vision(Vision):
    prefixes = ("vision_tower.", "embed_vision.")
    defaults: ClassVar[Mapping[str, Any]] = {"do_normalize": False, "max_soft_tokens": 280}
    sized_by = "max_tokens"
    mmproj = _Mmproj

    def __init__(self, settings: Mapping[str, Any], processor: Mapping[str, Any], size: int | None) -> None:
        super().__init__(settings, processor, size)
        self._most = size or self.processor["max_soft_tokens"]
        if self._most not in BUDGETS:
            raise ValueError(f"this model's max_tokens must be one of {BUDGETS}, not {self._most}")
        self._patch, self._pool = self.count("patch_size"), self.count("pooling_kernel_size")
        self._hidden, self._heads = self.count("hidden_size"), self.count("num_attention_heads")
        self._head, self._activation = self.count("head_dim"), self.activation("hidden_activation")

    def cut(self, picture: Image.Image) -> Tiling:
        (width, height), unit = picture.size, self._patch * self._pool
        factor = math.sqrt(self._most * unit**2 / (width * height))
        columns, rows = (math.floor(factor * side / unit) for side in picture.size)
        if not rows * columns:
            longer = min(max(width, height) // min(width, height), self._most)
            columns, rows = (longer, 1) if width > height else (1, longer)
        text = f"<|image>{IMAGE * rows * columns}<image|>"
        return Tiling(self.whole(picture, columns * unit, rows * unit), text)

    def load(self, weights: TowerWeights) -> Tower:
        hidden, patch, own = self._hidden, self._patch, self.settings
        patches = weights.linear("patch_embedder.input_proj.weight", shape=(hidden, 3 * patch**2), bias=False)
        longest = self.count("position_embedding_size")
        across, down = weights.read("patch_embedder.position_embedding_table", 2, longest, hidden)

        def embed(tiles: Tensor) -> Tensor:
            x = patches(squares(2 * (tiles - 0.5), patch).flatten(3))
            return x.add_(across[: x.shape[2]] + down[: x.shape[1], None])

        blocks = [
            self._block(weights, f"encoder.layers.{n}.") for n in range(self.count("num_hidden_layers"))
        ]
        frequencies = Rotary.plain(self._head // 2, own["rope_parameters"]["rope_theta"]).frequencies
        axes = torch.tensor([1, 0]).repeat_interleave(len(frequencies))
        return Tower(embed, blocks, self._projection(weights), Rotary(frequencies.repeat(2), axes=axes))

    def _projection(self, weights: TowerWeights) -> _Call:
        hidden, shift = self._hidden, None
        if self.settings["standardize"]:
            shift = weights.read("std_bias", hidden), weights.read("std_scale", hidden)

        def pool(x: Tensor) -> Tensor:
            pooled: Tensor = squares(x, self._pool).float().mean(3) * hidden**0.5
            return (pooled if shift is None else (pooled - shift[0]) * shift[1]).to(x.dtype)

        product = weights.linear("embedding_projection.weight", shape=(self.width, hidden), bias=False)
        return chain(pool, self._norm(hidden), product)

    def _block(self, weights: TowerWeights, prefix: str) -> Block:
        hidden, inner, wide = self._hidden, self.count("intermediate_size"), self._heads * self._head

        def linear(name: str, *shape: int) -> _Call:
            product = weights.linear(f"{prefix}{name}_proj.linear.weight", shape=shape, bias=False)
            if not self.settings["use_clipped_linears"]:
                return product
            ends = (
                f"{prefix}{name}_proj.{side}_{end}" for side in ("input", "output") for end in ("min", "max")
            )
            least, most, *after = (float(weights.read(end)) for end in ends)
            return lambda x: product(x.clamp(least, most)).clamp_(*after)

        def norm(name: str, size: int = hidden) -> _Call:
            return self._norm(size, weights.read(f"{prefix}{name}.weight", size))

        products = [linear(f"self_attn.{part}", wide, hidden) for part in "qkv"]
        norms = [chain(norm(f"self_attn.{part}_norm", self._head), _halves_paired) for part in "qk"]
        norms.append(self._norm(self._head))

        def qkv(x: Tensor) -> Tensor:
            heads = (product(x).unflatten(2, (self._heads, -1)) for product in products)
            return torch.cat([norm(it) for norm, it in zip(norms, heads, strict=True)], 2).flatten(2)

        gate, up = linear("mlp.gate", inner, hidden), linear("mlp.up", inner, hidden)
        return Block(
            self._heads,
            chain(norm("input_layernorm"), qkv),
            chain(linear("self_attn.o", hidden, wide), norm("post_attention_layernorm")),
            chain(
                norm("pre_feedforward_layernorm"),
                lambda x: self._activation(gate(x)).mul_(up(x)),
                linear("mlp.down", hidden, inner),
                norm("post_feedforward_layernorm"),
            ),
            scale=1.0,
        )

    def _norm(self, size: int, weight: Tensor | None = None) -> _Call:
        return partial(F.rms_norm, normalized_shape=(size,), weight=weight, eps=self.settings["rms_norm_eps"])


def _halves_paired(heads: Tensor) -> Tensor:
    """Each half of a head turns within itself, whereas a `Rotary` pairs the first half with the second."""
    return heads.view(*heads.shape[:-1], 2, 2, -1).transpose(-3, -2).flatten(-3)
