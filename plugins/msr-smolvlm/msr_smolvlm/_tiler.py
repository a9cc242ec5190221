"""Cuts an image into the tiles that the encoder reads, and writes the text that stands for them."""

from pathlib import Path
from typing import Any

import attrs
from PIL import Image
from torch import Tensor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

MAX_PIXELS = 80_000_000
# Resampling takes memory in proportion to a side's length, however thin the image is.
MAX_SIDE = 65_535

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
    """Safe to use from several threads."""

    def __init__(self, folder: Path, tokens_per_tile: int, tiles_per_side: int | None) -> None:
        # By name: the automatic choice, and so the pixels, depend on whether torchvision is installed.
        self._processor: Any = Idefics3ImageProcessorPil.from_pretrained(folder, local_files_only=True)
        self._tokens = "<image>" * tokens_per_tile
        self._options: dict[str, object] = {}
        if tiles_per_side is not None:
            edge = tiles_per_side * self._processor.max_image_size["longest_edge"]
            self._options = {"size": {"longest_edge": edge}, "do_resize": True, "do_image_splitting": True}

    def cut(self, image: Tensor) -> Tiling:
        # An array that is one or three pixels high would be taken for channels first.
        picture = Image.fromarray(image.numpy())
        cut = self._processor(
            [picture], do_pad=False, return_row_col_info=True, return_tensors="pt", **self._options
        )
        return Tiling(cut["pixel_values"][0], self._placeholder(cut["rows"][0][0], cut["cols"][0][0]))

    def _placeholder(self, rows: int, columns: int) -> str:
        lines = [
            "".join(f"{_AROUND}<row_{row}_col_{column}>{self._tokens}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        whole = f"{_AROUND}<global-img>{self._tokens}{_AROUND}"
        return "\n".join([*lines, "", whole]) if lines else whole
