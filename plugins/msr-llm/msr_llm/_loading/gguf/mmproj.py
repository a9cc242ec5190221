"""An `mmproj` file, which holds the image encoder of a model in GGUF."""

import contextlib
import math
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from msr_framework.modeling import Extent, WeightsFile
from msr_llm._loading.gguf.reader import read_header
from msr_llm._model.architecture import claims, installed
from msr_llm._model.family import Family
from msr_llm._model.gguf import Keys
from msr_llm._model.vision import Mmproj, Vision


def open_mmproj(path: Path) -> tuple[type[Vision], Mmproj]:
    """The encoder that claims the file's projector, and the file as that one reads it."""
    file, (values, tensors) = WeightsFile(path), read_header(path)
    index = {
        it.name: (it.tensor_type, it.shape.tolist()[::-1], int(it.data_offset), int(it.n_bytes))
        for it in tensors
    }
    keys = Keys(values, "clip.")
    if not keys.get("has_vision_encoder", bool, False):
        raise ValueError("it holds no image encoder; give this stage the model's mmproj file")
    # A file that also holds an encoder of sound has a key for each.
    projector = keys.get(
        "vision.projector_type" if "vision.projector_type" in keys else "projector_type", str
    )
    if projector not in (known := _projectors()):
        raise ValueError(
            f"its projector {projector!r} is not one of {', '.join(sorted(known))}; "
            "give both stages the model's safetensors checkpoint"
        )
    file.check_filled(Extent(at, size, math.prod(shape[:-1])) for _, shape, at, size in index.values())

    def stored(name: str) -> Tensor:
        if name not in index:
            raise ValueError(f"{path} has no tensor {name}")
        kind, shape, offset, size = index[name]
        rows = file.read(Extent(offset, size)).reshape(math.prod(shape[:-1]), -1)
        return file.finite(name, torch.from_numpy(np.asarray(gguf.dequantize(rows, kind))).view(shape))

    vision, reader = known[projector]
    return vision, reader(keys.under("vision."), {name: it[1] for name, it in index.items()}, stored)


def _projectors() -> dict[str, tuple[type[Vision], type[Mmproj]]]:
    found: dict[str, tuple[type[Vision], type[Mmproj]]] = {}
    for name in installed():
        # A broken package has no bearing on this file.
        with contextlib.suppress(ValueError):
            maker = claims(name)[0].maker()
            vision = maker.vision if isinstance(maker, type) and issubclass(maker, Family) else None
            if vision is not None and vision.mmproj is not None:
                found.setdefault(vision.mmproj.projector, (vision, vision.mmproj))
    return found
