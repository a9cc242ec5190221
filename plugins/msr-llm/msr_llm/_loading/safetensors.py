"""A checkpoint's safetensors as a `Source`: each matrix as `NAME.weight`, however it is stored."""

import math
import re
from pathlib import Path
from typing import NamedTuple, TypeVar

from torch import Tensor

from msr_framework.modeling import Tensors
from msr_kernels.blocks import Blocks
from msr_llm._loading.scaled import Scaled
from msr_llm._loading.schemes import Entry, Scheme

_EXPERT = re.compile(r"(.*\bexperts\.)(\d+)\.(gate|up|down)_proj\.(weight|bias)")
_Stored = Tensor | Scaled | Blocks
_Matrix = TypeVar("_Matrix", bound=Tensor | Blocks)


class _Fused(NamedTuple):
    """Where one expert's projection is, in a checkpoint that has a tensor for all of a layer's."""

    prefix: str
    whole: str
    expert: int
    projection: str


class Safetensors(Tensors):
    """`interleaved` is a `Family`'s `interleaved_experts`."""

    def __init__(
        self, folder: Path, scheme: Scheme | None = None, *, mapped: bool = False, interleaved: bool = False
    ) -> None:
        super().__init__(folder, mapped=mapped)
        self._scheme, self._interleaved = scheme, interleaved

    def __contains__(self, name: str) -> bool:
        return self._has(name) or self._fused(name) is not None

    def read(self, name: str, *shape: int, part: int | None = None) -> Tensor:
        return _floats(name, self._as_stored(name, shape) if part is None else self._read(name, shape, part))

    def matrix(self, name: str, outputs: int, inputs: int) -> Tensor | Blocks:
        stored = self._as_stored(name, (outputs, inputs))
        return _finite(name, stored.kept()) if isinstance(stored, Scaled) else stored

    def _has(self, name: str) -> bool:
        holder = name if self._scheme is None else self._scheme.holder(name)
        return super().__contains__(name) or super().__contains__(holder)

    def _as_stored(self, name: str, shape: tuple[int, ...]) -> _Stored:
        if self._has(name) or (fused := self._fused(name)) is None:
            return self._read(name, shape)
        whole = shape if fused.projection == "down" else (2 * shape[0], *shape[1:])
        stored: _Stored
        if len(shape) == 2 and self._is_transposed(fused.prefix):
            stored = _floats(fused.whole, self._read(fused.whole, whole[::-1], fused.expert)).T
        else:
            stored = self._read(fused.whole, whole, fused.expert)
        if fused.projection != "down":
            second, size = int(fused.projection == "up"), shape[0]
            stored = stored[second::2] if self._interleaved else stored[second * size : (second + 1) * size]
        if isinstance(stored, Blocks):
            return Blocks(stored.kind, stored.data.copy(), stored.inputs)
        return stored.contiguous() if isinstance(stored, Tensor) else stored

    def _read(self, name: str, shape: tuple[int, ...], part: int | None = None) -> _Stored:
        quantised = None
        if self._scheme is not None and len(shape) == 2:
            quantised = self._scheme.read(Entry(self, name, shape[0], shape[1], part))
        return super().read(name, *shape, part=part) if quantised is None else quantised

    def _fused(self, name: str) -> _Fused | None:
        if not (match := _EXPERT.fullmatch(name)):
            return None
        prefix, expert, projection, kind = match.groups()
        whole = prefix + ("down_proj" if projection == "down" else "gate_up_proj")
        whole += "_bias" if kind == "bias" else ""
        return _Fused(prefix, whole, int(expert), projection) if self._has(whole) else None

    def _is_transposed(self, prefix: str) -> bool:
        """Whether each expert's inputs come first. Either tensor may be square, but together they tell."""
        names = f"{prefix}gate_up_proj", f"{prefix}down_proj"
        if not all(map(super().__contains__, names)):
            return False
        gate_up, down = map(self.shape, names)
        return len(gate_up) == len(down) == 3 and gate_up[2] == 2 * down[1]


def _floats(name: str, stored: _Stored) -> Tensor:
    return stored if isinstance(stored, Tensor) else _finite(name, stored.widened())


def _finite(name: str, matrix: _Matrix) -> _Matrix:
    """Floats of one byte are not checked as they are read."""
    if isinstance(matrix, Tensor) and not all(map(math.isfinite, matrix.aminmax())):
        raise ValueError(f"the checkpoint is damaged: {name} has values that are not finite")
    return matrix
