"""Gemma 3's image encoder: any picture is stretched to one square tile, whose patches are averaged."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from PIL import Image
from torch import Tensor

from msr_llm._families.siglip import Siglip
from msr_llm.parts import Norm, Tiling, Tower, TowerWeights, chain, squares


class Gemma3Vision(Siglip):
    # As it is published, and as later versions of transformers save it.
    prefixes = ("vision_tower.vision_model.", "vision_tower.", "multi_modal_projector.")
    defaults: ClassVar[Mapping[str, Any]] = {"resample": Image.Resampling.BILINEAR}

    def __init__(self, settings: Mapping[str, Any], processor: Mapping[str, Any], size: int | None) -> None:
        super().__init__(settings, processor, size)
        self._tokens = settings["mm_tokens_per_image"]
        self._pool = self.side // max(1, math.isqrt(self._tokens))
        if self._tokens * self._pool**2 != self.side**2:
            raise ValueError(f"{self._tokens} mm_tokens_per_image do not fit {self.side} patches a side")

    def cut(self, picture: Image.Image) -> Tiling:
        text = f"\n\n<start_of_image>{'<image_soft_token>' * self._tokens}<end_of_image>\n\n"
        return Tiling(self.whole(picture, self.tile, self.tile), text)

    def load(self, weights: TowerWeights) -> Tower:
        norm = Norm(
            weights.read("mm_soft_emb_norm.weight", self.hidden), self.settings["layer_norm_eps"], 1.0
        )
        shape = self.hidden, self.width
        product = weights.linear("mm_input_projection_weight", shape=shape, bias=False, change=Tensor.t)
        return self.tower(weights, chain(lambda x: squares(x, self._pool).mean(3), norm, product))
