"""The image encoder of Qwen3.5 and Qwen3-VL: a picture keeps its size, between a least and a most."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import attrs
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from msr_llm.parts import Block, Mmproj, Rotary, Tiling, Tower, TowerWeights, Vision, chain, squares

IMAGE = "<|image_pad|>"
# The checkpoints allow 16,384, which is more than the backbone's usual context.
_USUAL_TOKENS = 1024
_EPS = 1e-6


class Qwen3Vision(Vision):
    # As it is published, and as some versions of transformers save it.
    prefixes = ("visual.", "language_model.visual.")
    defaults: ClassVar[Mapping[str, Any]] = {
        "size": {"shortest_edge": 56**2, "longest_edge": 28**2 * 1280},
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
    }
    sized_by = "max_tokens"

    def __init__(self, settings: Mapping[str, Any], processor: Mapping[str, Any], size: int | None) -> None:
        super().__init__(settings, processor, size)
        self._patch, self._merge = self.count("patch_size"), self.count("spatial_merge_size")
        self._hidden, self._activation = self.count("hidden_size", "num_heads"), self.activation("hidden_act")
        own, token = self.processor, (self._patch * self._merge) ** 2
        # Despite their names, the edges count a picture's pixels.
        most = own.get("max_pixels") or own["size"]["longest_edge"]
        self._most = max(token, size * token if size else min(most, _USUAL_TOKENS * token))
        self._least = min(own.get("min_pixels") or own["size"]["shortest_edge"], self._most)

    def cut(self, picture: Image.Image) -> Tiling:
        (width, height), unit = picture.size, self._patch * self._merge
        columns, rows = round(width / unit), round(height / unit)
        if (pixels := columns * rows * unit**2) > self._most:
            shrink = math.sqrt(height * width / self._most)
            columns, rows = (math.floor(side / shrink / unit) for side in picture.size)
        elif pixels < self._least:
            stretch = math.sqrt(self._least / (height * width))
            columns, rows = (math.ceil(side * stretch / unit) for side in picture.size)
        # A thin picture's shorter side was rounded up, for which the longer one has to make room.
        shorter, longer = sorted((max(1, columns), max(1, rows)))
        longer = max(1, min(longer, self._most // unit**2 // shorter))
        columns, rows = (longer, shorter) if width > height else (shorter, longer)
        text = "\v".join([IMAGE * columns] * rows)
        return Tiling(self.whole(picture, columns * unit, rows * unit), text)

    def load(self, weights: TowerWeights) -> Tower:
        hidden, patch, side = self._hidden, self._patch, math.isqrt(self.count("num_position_embeddings"))
        patches = weights.linear(
            "patch_embed.proj.weight",
            shape=(hidden, 3, self.count("temporal_patch_size"), patch, patch),
            # The model reads a picture as a film whose frames are all the same.
            change=lambda weight: weight.sum(2).movedim(1, -1).flatten(1),
        )
        table = (
            weights.read("pos_embed.weight", side**2, hidden).float().view(1, side, side, -1).movedim(3, 1)
        )

        def embed(tiles: Tensor) -> Tensor:
            x = patches(squares(tiles, patch).flatten(3))
            return x.add_(
                F.interpolate(table, x.shape[1:3], mode="bilinear", align_corners=True).movedim(1, 3)
            )

        blocks = [self._block(weights, f"blocks.{n}.") for n in range(self.count("depth"))]
        theta = (self.settings.get("rope_parameters") or {}).get("rope_theta", 10000.0)
        frequencies = Rotary.plain(hidden // self.count("num_heads") // 2, theta).frequencies
        rotary = Rotary(frequencies.repeat(2), axes=torch.arange(2).repeat_interleave(len(frequencies)))
        norm = weights.layer_norm("merger.norm", hidden, _EPS)
        return Tower(embed, blocks, chain(norm, self._merged, self._merger(weights, "merger.")), rotary)

    def _block(self, weights: TowerWeights, prefix: str) -> Block:
        hidden, inner = self._hidden, self.count("intermediate_size")
        norm = partial(weights.layer_norm, size=hidden, eps=_EPS)
        return Block(
            self.count("num_heads"),
            chain(
                norm(f"{prefix}norm1"), weights.linear(f"{prefix}attn.qkv.weight", shape=(3 * hidden, hidden))
            ),
            weights.linear(f"{prefix}attn.proj.weight", shape=(hidden, hidden)),
            chain(
                norm(f"{prefix}norm2"),
                weights.linear(f"{prefix}mlp.linear_fc1.weight", shape=(inner, hidden)),
                self._activation,
                weights.linear(f"{prefix}mlp.linear_fc2.weight", shape=(hidden, inner)),
            ),
        )

    def _merged(self, x: Tensor) -> Tensor:
        return squares(x, self._merge).flatten(3)

    def _merger(self, weights: TowerWeights, prefix: str) -> Callable[[Tensor], Tensor]:
        wide = self._hidden * self._merge**2
        return chain(
            weights.linear(f"{prefix}linear_fc1.weight", shape=(wide, wide)),
            F.gelu,
            weights.linear(f"{prefix}linear_fc2.weight", shape=(self.width, wide)),
        )


class _Mmproj(Mmproj):
    projector = "qwen3vl_merger"

    def settings(self) -> dict[str, Any]:
        keys = self.keys
        return {
            "hidden_size": keys.size("embedding_length"),
            "intermediate_size": keys.size("feed_forward_length"),
            "depth": keys.size("block_count"),
            "num_heads": keys.size("attention.head_count"),
            "hidden_act": "gelu_pytorch_tanh",
            "patch_size": keys.size("patch_size"),
            "temporal_patch_size": 2,
            "spatial_merge_size": keys.size("spatial_merge_size", 2),
            "num_position_embeddings": (keys.size("image_size") // keys.size("patch_size")) ** 2,
            "deepstack_visual_indexes": [
                n for n, it in enumerate(keys.get("is_deepstack_layers", list, [])) if it
            ],
        }

    def processor(self) -> dict[str, Any]:
        # As in every published checkpoint.
        return super().processor() | {"size": {"shortest_edge": 2**16, "longest_edge": 2**24}}

    def names(self) -> Mapping[str, str]:
        mlp = {"mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"}
        block = {"norm1": "ln1", "attn.qkv": "attn_qkv", "attn.proj": "attn_out", "norm2": "ln2"} | mlp
        names = {f"blocks.{{}}.{name}": f"v.blk.{{}}.{own}" for name, own in block.items()}
        for number, index in enumerate(self.settings()["deepstack_visual_indexes"]):
            for name in ("norm", "linear_fc1", "linear_fc2"):
                names[f"deepstack_merger_list.{number}.{name}"] = (
                    f"v.deepstack.{index}.{name.removeprefix('linear_')}"
                )
        merger = {"merger.norm": "v.post_ln", "merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}
        return names | merger | {"patch_embed.proj": "v.patch_embd", "pos_embed": "v.position_embd"}

    def read(self, name: str, *shape: int) -> Tensor:
        read = super().read
        if name != "patch_embed.proj.weight":
            return read(name, *shape)
        return torch.stack([read(name + frame, *shape[:2], *shape[3:]) for frame in ("", ".1")], 2)


class Qwen3VlVision(Qwen3Vision):
    """Some of its blocks give each token a further level, which the first text layers add."""

    # Qwen3.5's files are of this kind too, with no such blocks.
    mmproj = _Mmproj

    def load(self, weights: TowerWeights) -> Tower:
        levels = {}
        for number, block in enumerate(self.settings["deepstack_visual_indexes"]):
            prefix = f"deepstack_merger_list.{number}."
            norm = weights.layer_norm(f"{prefix}norm", self._hidden * self._merge**2, _EPS)
            levels[block] = chain(self._merged, norm, self._merger(weights, prefix))
        return attrs.evolve(super().load(weights), levels=levels)
