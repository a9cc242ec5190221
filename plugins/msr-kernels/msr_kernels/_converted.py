"""`converted`: products and tensors as one entry of the cache of converted models."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from msr_framework.modeling import cached
from msr_kernels._linear import Projection
from msr_kernels._packed import LAYOUT, Packed, aligned_zeros

_CACHE_LINE = 64


def converted(
    source: Path, files: Iterable[Path], form: str, version: object, make: Callable[[], Mapping[str, Any]]
) -> dict[str, Any]:
    def write() -> tuple[Any, Any]:
        writer = _Writer()
        notes = {name: writer.note(name, part) for name, part in make().items()}
        return notes, writer.joined()

    notes, data = cached(source, files, form, f"{version} {LAYOUT}", write)
    memory = np.frombuffer(data, np.uint8)
    return {name: _read(note, memory) for name, note in notes.items()}


class _Writer:
    def __init__(self) -> None:
        self._arrays: list[tuple[int, NDArray[Any]]] = []
        self._size = 0

    def note(self, name: str, part: object) -> Any:
        """What `_read` makes the part from, in JSON's types."""
        match part:
            case None:
                return None
            case np.ndarray() if part.dtype.kind in "biuf":
                start, self._size = self._size, self._size + part.nbytes + -part.nbytes % _CACHE_LINE
                self._arrays.append((start, part))
                return ["array", start, part.nbytes, part.dtype.str, part.shape]
            case Tensor(is_cpu=True):
                raw = part.detach().reshape(-1).contiguous().view(torch.uint8).numpy()
                return [
                    "tensor",
                    self.note(name, raw),
                    str(part.dtype).removeprefix("torch."),
                    list(part.shape),
                ]
            case Projection(multiply=Packed() as packed):
                held = [self.note(name, one) for one in (packed.tiles, packed.scale, part.bias)]
                return [
                    "product",
                    held,
                    packed.encoding,
                    packed.width,
                    part.outputs,
                    part.inputs,
                    part.precision,
                ]
        raise TypeError(
            f"{name} is a {type(part).__name__} that cannot be kept: only arrays of numbers can, "
            "and tensors and int8 or int4 products on the CPU"
        )

    def joined(self) -> NDArray[np.uint8]:
        data = aligned_zeros(self._size)
        while self._arrays:
            # Each is freed once it is copied, so the weights are never in memory twice.
            start, array = self._arrays.pop()
            data[start : start + array.nbytes] = array.ravel().view(np.uint8)
        return data


def _read(note: Any, memory: NDArray[np.uint8]) -> Any:
    match note:
        case ["array", start, size, dtype, shape]:
            return memory[start : start + size].view(dtype).reshape(shape)
        case ["tensor", raw, dtype, shape]:
            # A copy, since torch has no read-only tensors, and a write to the mapping would end the process.
            tensor = torch.empty(shape, dtype=getattr(torch, dtype))
            tensor.view(-1).view(torch.uint8).numpy()[:] = _read(raw, memory)
            return tensor
        case ["product", held, encoding, width, outputs, inputs, precision]:
            tiles, scale, bias = (_read(one, memory) for one in held)
            packed = Packed(encoding, outputs, width, tiles, scale)
            return Projection(packed, outputs, inputs, torch.device("cpu"), precision, bias)
    return None
