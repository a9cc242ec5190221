"""Cuts an image into the tiles that the encoder reads, and writes the text that stands for them."""

import math
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from msr_framework.modeling import read_config

MAX_PIXELS = 80_000_000
# Resampling takes memory in proportion to a side's length, however thin the image is.
MAX_SIDE = 65_535

# What transformers takes where the checkpoint's image processor names nothing.
_DEFAULTS = {
    "do_resize": True,
    "size": {"longest_edge": 1456},
    "do_image_splitting": True,
    "max_image_size": {"longest_edge": 364},
    "resample": Image.Resampling.LANCZOS,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_LONGEST_EDGE = 4096
_AROUND = "<fake_token_around_image>"


def check_size(image: Tensor) -> None:
    height, width, _ = image.shape
    if height * width == 0:
        raise ValueError(f"the image is {width} x {height}, so it has no pixels")
    if height * width > MAX_PIXELS or max(height, width) > MAX_SIDE:
        raise ValueError(
            f"the image is {width} x {height}, and the limit is {MAX_PIXELS // 1_000_000} megapixels "
            f"and {MAX_SIDE} pixels a side"
        )


@attrs.frozen(eq=False)
class Tiling:
    tiles: Tensor
    """`[n, 3, size, size]`: the grid row by row, if there is one, then the whole image."""
    placeholder: str


class Tiler:
    """Gives the pixels of transformers' processor, which takes seconds to import. Threads may share it."""

    def __init__(self, folder: Path, tile: int, tokens_per_tile: int, tiles_per_side: int | None) -> None:
        settings = _settings(folder)
        if (named := settings["max_image_size"]["longest_edge"]) != tile:
            raise ValueError(
                f"in {folder}, the image processor's tiles are {named} pixels wide, and the model's {tile}"
            )
        if tiles_per_side is not None:
            size = {"longest_edge": tiles_per_side * tile}
            settings |= {"size": size, "do_resize": True, "do_image_splitting": True}
        self._settings, self._tile, self._tokens = settings, tile, "<image>" * tokens_per_tile
        levels = torch.arange(256.0, dtype=torch.float64).expand(3, -1)
        levels = (levels * settings["rescale_factor"] if settings["do_rescale"] else levels).float()
        if settings["do_normalize"]:
            mean, spread = (torch.tensor(settings[key]).view(-1, 1) for key in ("image_mean", "image_std"))
            levels = (levels - mean) / spread
        #: For each colour, what the model reads for each byte.
        self._levels = levels.numpy()

    def cut(self, image: Tensor) -> Tiling:
        settings, tile = self._settings, self._tile
        picture, resample = Image.fromarray(image.numpy()), settings["resample"]
        if settings["do_resize"]:
            picture = picture.resize(_scaled(picture.size, settings["size"]), resample)
        columns, rows = _grid(picture.size, tile) if settings["do_image_splitting"] else (1, 1)
        picture = picture.resize((columns * tile, rows * tile), resample)
        pixels = (
            np.asarray(picture)
            .reshape(rows, tile, columns, tile, 3)
            .swapaxes(1, 2)
            .reshape(-1, tile, tile, 3)
        )
        if len(pixels) > 1:
            pixels = np.concatenate([pixels, np.asarray(picture.resize((tile, tile), resample))[None]])
        tiles = np.stack([levels[pixels[..., colour]] for colour, levels in enumerate(self._levels)], 1)
        return Tiling(torch.from_numpy(tiles), self._placeholder(rows if len(pixels) > 1 else 0, columns))

    def _placeholder(self, rows: int, columns: int) -> str:
        lines = [
            "".join(f"{_AROUND}<row_{row}_col_{column}>{self._tokens}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        whole = f"{_AROUND}<global-img>{self._tokens}{_AROUND}"
        return "\n".join([*lines, "", whole]) if lines else whole


def _settings(folder: Path) -> dict[str, Any]:
    """transformers saves them within the whole processor's, or else in a file of their own."""
    whole, own = folder / "processor_config.json", folder / "preprocessor_config.json"
    given = read_config(whole).get("image_processor") if whole.is_file() else None
    if given is None and not own.is_file():
        raise ValueError(f"{folder} has no {own.name}, which says how images are cut")
    return _DEFAULTS | {key: value for key, value in (given or read_config(own)).items() if value is not None}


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
