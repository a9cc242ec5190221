"""How a family sees: what it makes of a picture, and where a picture's tokens lie in a prompt."""

import abc
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import attrs
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from msr_llm._model.gguf import Keys
from msr_llm._model.tower import Call, Tower, TowerWeights

#: These part the text that an encoder gives `llm.backbone`, and never reach the prompt.
BETWEEN_IMAGES, BETWEEN_ROWS = "\f", "\v"
_ACTIVATIONS: dict[str, Call] = {
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "silu": F.silu,
}
_PROCESSOR = {
    "resample": Image.Resampling.BICUBIC,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}


@attrs.frozen(eq=False)
class Tiling:
    tiles: Tensor
    """`[tiles, height, width, 3]`, from `Vision.floats`. A picture that is read whole is one tile."""
    placeholder: str
    """Takes the place of the chat template's mark, and has the image token once for each embedding.

    Where positions have rows and columns, a vertical tab stands between two rows.
    """


class Mmproj(abc.ABC):
    """An encoder's GGUF file, read as the checkpoint that it was made from."""

    projector: ClassVar[str]
    """The file's `projector_type`."""

    def __init__(self, keys: Keys, shapes: Mapping[str, list[int]], stored: Callable[[str], Tensor]) -> None:
        """`keys` are those under `clip.vision.`, and the others go by the names in the file."""
        self.keys, self.shapes, self._stored, self.width = keys, shapes, stored, keys.size("projection_dim")

    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """The checkpoint's `vision_config`."""

    @abc.abstractmethod
    def names(self) -> Mapping[str, str]:
        """From the start of a name in the checkpoint to that in the file. `{}` is a block's number."""

    def processor(self) -> dict[str, Any]:
        return {key: self.keys.items(key, float, 3) for key in ("image_mean", "image_std")}

    def read(self, name: str, *shape: int) -> Tensor:
        for start, own in self.names().items():
            if found := re.match(re.escape(start).replace(re.escape("{}"), r"(\d+)"), name):
                name = own.format(*found.groups()) + name[found.end() :]
                break
        # A single number is stored as a list of one.
        if (tensor := self._stored(name)).shape != (shape or (1,)):
            raise ValueError(
                f"the file's {name} has the shape {tuple(tensor.shape)}, but its keys imply {shape}"
            )
        return tensor.view(shape)


class Vision(abc.ABC):
    """A family's image encoder. It is made before any weights are downloaded, and threads share it."""

    prefixes: ClassVar[tuple[str, ...]]
    """What the names of its tensors may start with, after any `model.`."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Of the image processor's settings."""
    sized_by: ClassVar[str | None] = None
    """The key of `llm.vision`'s config that it follows: `tiles_per_side` or `max_tokens`."""
    mmproj: ClassVar[type[Mmproj] | None] = None
    """Without it, the encoder has no GGUF files."""

    def __init__(self, settings: Mapping[str, Any], processor: Mapping[str, Any], size: int | None) -> None:
        """`settings` are a `Family`'s, `processor` the image processor's, and `size` that key's value."""
        self.settings: Mapping[str, Any] = settings["vision_config"]
        self.width: int = settings["text_config"]["hidden_size"]
        given = {key: value for key, value in processor.items() if value is not None}
        own = self.processor = {**_PROCESSOR, **self.defaults, **given}
        levels = torch.arange(256.0, dtype=torch.float64).expand(3, -1)
        levels = (levels * own["rescale_factor"] if own["do_rescale"] else levels).float()
        if own["do_normalize"]:
            mean, spread = (torch.tensor(own[key]).view(-1, 1) for key in ("image_mean", "image_std"))
            levels = (levels - mean) / spread
        #: For each colour, what the model reads for each byte.
        self._levels = levels.numpy()

    @abc.abstractmethod
    def cut(self, picture: Image.Image) -> Tiling:
        """It runs off the lane."""

    @abc.abstractmethod
    def load(self, weights: TowerWeights) -> Tower:
        """It must ask for the same tensors whatever the processor and the size, as they are cached."""

    def resized(self, picture: Image.Image, width: int, height: int) -> Image.Image:
        return picture.resize((width, height), self.processor["resample"])

    def floats(self, tiles: NDArray[np.uint8]) -> Tensor:
        """What the model reads for `[tiles, height, width, 3]` bytes."""
        colours = [levels[tiles[..., colour]] for colour, levels in enumerate(self._levels)]
        return torch.from_numpy(np.stack(colours, -1))

    def whole(self, picture: Image.Image, width: int, height: int) -> Tensor:
        """The picture as one tile of this size."""
        return self.floats(np.asarray(self.resized(picture, width, height))[None])

    def count(self, key: str, multiple_of: str | None = None) -> int:
        """A setting that can only work as a positive whole number."""
        if not isinstance(value := self.settings[key], int) or value < 1:
            raise ValueError(f"the image encoder's settings are damaged: its {key} is {value!r}")
        if multiple_of is not None and value % self.count(multiple_of):
            raise ValueError(
                f"the image encoder's settings are damaged: its {multiple_of} and {key} do not fit"
            )
        return value

    def activation(self, key: str) -> Call:
        if (name := self.settings[key]) not in _ACTIVATIONS:
            raise ValueError(
                f"the activation {name!r} is not supported; the choices are {', '.join(_ACTIVATIONS)}"
            )
        return _ACTIVATIONS[name]


class Grid(NamedTuple):
    """A picture's tokens in a prompt, row by row from `start`."""

    start: int
    rows: int
    columns: int


def grid_positions(count: int, grids: Sequence[Grid]) -> Tensor:
    """`[count, 3]`: time, row and column. Text counts up on all; a picture takes up its longer side."""
    positions = torch.arange(count)[:, None].repeat(1, 3)
    for start, rows, columns in grids:
        end = start + rows * columns
        places = torch.cartesian_prod(torch.arange(1), torch.arange(rows), torch.arange(columns))
        positions[start:end] = positions[start] + places
        positions[end:] -= rows * columns - max(rows, columns)
    return positions
