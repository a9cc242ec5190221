"""SmolVLM's image encoder: a grid of tiles, and one more that shows the picture whole."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from msr_llm._families.siglip import Siglip
from msr_llm.parts import Tiling, Tower, TowerWeights, squares

_LONGEST_EDGE = 4096
_AROUND = "<fake_token_around_image>"


class SmolVlmVision(Siglip):
    prefixes = ("vision_model.", "connector.")
    defaults: ClassVar[Mapping[str, Any]] = {
        "do_resize": True,
        "size": {"longest_edge": 1456},
        "do_image_splitting": True,
        "max_image_size": {"longest_edge": 364},
        "resample": Image.Resampling.LANCZOS,
    }
    sized_by = "tiles_per_side"

    def __init__(self, settings: Mapping[str, Any], processor: Mapping[str, Any], size: int | None) -> None:
        super().__init__(settings, processor, size)
        #: So many patches along each side become one token.
        self._scale = settings["scale_factor"]
        if self._scale < 1 or self.side % self._scale:
            raise ValueError(
                f"the scale_factor {self._scale} does not fit a tile of {self.side} patches a side"
            )
        if (named := self.processor["max_image_size"]["longest_edge"]) != self.tile:
            raise ValueError(
                f"the image processor's tiles are {named} pixels wide, and the model's {self.tile}"
            )
        if size is not None:
            edge = {"longest_edge": size * self.tile}
            self.processor |= {"size": edge, "do_resize": True, "do_image_splitting": True}

    def cut(self, picture: Image.Image) -> Tiling:
        settings, tile = self.processor, self.tile
        if settings["do_resize"]:
            picture = self.resized(picture, *_scaled(picture.size, settings["size"]))
        columns, rows = _grid(picture.size, tile) if settings["do_image_splitting"] else (1, 1)
        picture = self.resized(picture, columns * tile, rows * tile)
        grid = np.asarray(picture).reshape(rows, tile, columns, tile, 3).swapaxes(1, 2)
        tiles = grid.reshape(-1, tile, tile, 3)
        if len(tiles) > 1:
            tiles = np.concatenate([tiles, np.asarray(self.resized(picture, tile, tile))[None]])
        return Tiling(self.floats(tiles), self._placeholder(rows if len(tiles) > 1 else 0, columns))

    def load(self, weights: TowerWeights) -> Tower:
        shape = self.width, self.hidden * self._scale**2
        connector = weights.linear("modality_projection.proj.weight", shape=shape, bias=False)
        return self.tower(weights, lambda x: connector(squares(x, self._scale).flatten(3)))

    def _placeholder(self, rows: int, columns: int) -> str:
        tokens = "<image>" * (self.side // self._scale) ** 2
        lines = [
            "".join(f"{_AROUND}<row_{row}_col_{column}>{tokens}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        whole = f"{_AROUND}<global-img>{tokens}{_AROUND}"
        return "\n".join([*lines, "", whole]) if lines else whole


def _scaled(sides: tuple[int, int], size: dict[str, int]) -> tuple[int, int]:
    """The width and height for a `size` of the settings. The shorter side is made even."""
    if "longest_edge" not in size:
        return size["width"], size["height"]
    width, height = _with_longer_side(sides, size["longest_edge"])
    sides = (
        (width, max(1, height + height % 2)) if sides[0] >= sides[1] else (max(1, width + width % 2), height)
    )
    width, height = _with_longer_side(sides, _LONGEST_EDGE) if max(sides) > _LONGEST_EDGE else sides
    return max(1, width), max(1, height)


def _grid(sides: tuple[int, int], tile: int) -> tuple[int, int]:
    """The columns and rows that cover the image, once its longer side is whole tiles."""
    width, height = _with_longer_side(sides, math.ceil(max(sides) / tile) * tile)
    return max(1, math.ceil(width / tile)), max(1, math.ceil(height / tile))


def _with_longer_side(sides: tuple[int, int], length: int) -> tuple[int, int]:
    ratio = sides[0] / sides[1]
    return (length, int(length / ratio)) if ratio >= 1 else (int(length * ratio), length)
