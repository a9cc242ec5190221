"""Pictures, and their files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._errors import MediaError
from .files import Source, reading, writing
from .tensors import as_pixels

if TYPE_CHECKING:
    import torch
    from PIL import ImageFile

MAX_PIXELS = 80_000_000

#: Named, since some of Pillow's other readers start outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF")
_WRITTEN = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".bmp": "BMP", ".tiff": "TIFF"}
#: What makes a picture upright, for each EXIF orientation.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def as_image(value: Any) -> torch.Tensor:
    return as_pixels(value, ("h", "w"))


def load_image(source: Source) -> torch.Tensor:
    """Decode a path, bytes or a seekable binary file to upright RGB, uint8 `[h, w, 3]`.

    Transparent parts lie on white. Of an animation, the first frame is taken.
    """
    import numpy as np
    from PIL import ExifTags, Image

    with _opened(source) as opened:
        # A TIFF or a HEIC is turned as it is loaded, and then has no such tag.
        opened.load()
        # Not ImageOps.exif_transpose: it writes the other tags back, and fails on mistyped ones.
        turn = _TURNS.get(opened.getexif().get(ExifTags.Base.Orientation, 1))
        image = opened.transpose(Image.Transpose[turn]) if turn else opened
        if image.mode.startswith("I;16"):
            # Pillow's conversion clips 16-bit grey where it should scale it.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image if image.mode == "RGB" else image.convert("RGB")
    return as_image(np.array(image))


def image_format(path: str | os.PathLike[str]) -> str:
    if (suffix := Path(path).suffix.lower()) not in _WRITTEN:
        raise MediaError(f"cannot write {path}: a picture's name ends in one of {', '.join(_WRITTEN)}")
    return _WRITTEN[suffix]


def save_image(image: torch.Tensor, path: str | os.PathLike[str]) -> None:
    from PIL import Image

    name = image_format(path)
    with writing(path) as file:
        Image.fromarray(image.cpu().numpy()).save(file, name, quality=95)


def count_pixels(source: Source) -> int:
    """The number of pixels that `load_image` would give, from the file's header alone."""
    with _opened(source) as opened:
        return opened.width * opened.height


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[ImageFile.ImageFile]:
    from pi_heif import register_heif_opener  # type: ignore[import-untyped]
    from PIL import Image, UnidentifiedImageError

    register_heif_opener()
    limit = f"the limit is {MAX_PIXELS // 1_000_000} megapixels"
    with reading(source, "image") as file:
        try:
            opened = Image.open(file, formats=_FORMATS)
            if opened.width * opened.height > MAX_PIXELS:
                raise MediaError(f"it is {opened.width} x {opened.height}, and {limit}")
            if opened.mode in ("I", "F"):
                raise MediaError("its pixels are 32-bit numbers of no fixed range; save it with 8 or 16 bits")
            yield opened
        except UnidentifiedImageError as error:
            raise MediaError(f"it is not an image in a known format ({', '.join(_FORMATS)})") from error
        except Image.DecompressionBombError as error:
            raise MediaError(f"it is too large: {limit}") from error
        except (SyntaxError, ValueError, RuntimeError, EOFError) as error:
            raise MediaError(str(error)) from error
