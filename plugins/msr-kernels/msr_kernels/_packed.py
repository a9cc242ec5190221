"""A matrix in the tiles that our C code multiplies. Importing this fails where that was not built."""

import ctypes
import logging
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from msr_kernels import cpu
from msr_kernels.blocks import Blocks

#: Raise it whenever `Packed.of` would give other bytes, since they are kept on disk.
LAYOUT = 3
# The rows that are converted at once, which stay in the cache meanwhile. Whole tiles.
_ROWS = 256
_GROUP = 32
_FP32 = torch.float32

try:
    # A library's symbols include those of the libraries that it needs, so this is torch's own OpenMP.
    cpu.use_openmp(ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0)
except AttributeError:
    logging.getLogger("msr_kernels").warning("this torch has no OpenMP, so each product runs on one thread")


class Packed:
    """`encoding` is int8 or one of GGUF's. `width` is the inputs, padded. `scale` is int8's."""

    def __init__(
        self, encoding: str, outputs: int, width: int, tiles: NDArray[Any], scale: NDArray[Any]
    ) -> None:
        self.encoding, self.outputs, self.width = encoding, outputs, width
        self.tiles, self.scale = tiles, scale
        best, number = cpu.instruction_sets()[0], cpu.encodings().index(encoding)
        self._matrix = cpu.matrix(best, number, outputs, width, tiles, scale)

    @classmethod
    def of(cls, weight: Tensor | Blocks, bits: int) -> "Packed":
        """`bits` is for floats. Blocks keep their values, or get eight bits if no kernel reads them."""
        if isinstance(weight, Blocks) and weight.kind not in cpu.encodings():
            weight = _in_blocks(weight.widened(), "Q8_0")
        elif isinstance(weight, Tensor) and bits == 4:
            weight = _in_blocks(weight, "Q4_1")
        return cls._of_blocks(weight) if isinstance(weight, Blocks) else cls._of_floats(weight)

    @classmethod
    def _of_blocks(cls, blocks: Blocks) -> "Packed":
        outputs, padded = len(blocks), _whole_tiles(len(blocks))
        tiles, rows = aligned_zeros(padded * blocks.data.shape[1]), np.ascontiguousarray(blocks.data)
        cpu.repack(cpu.encodings().index(blocks.kind), rows, outputs, blocks.inputs, tiles)
        return cls(blocks.kind, outputs, blocks.inputs, tiles, aligned_zeros(4 * (padded + blocks.inputs)))

    @classmethod
    def _of_floats(cls, weight: Tensor) -> "Packed":
        """Each column is stretched until it reaches some row's largest weight, and its input is shrunk.

        No row's scale grows, so no weight is rounded more coarsely. Outliers among the inputs tend to meet
        small columns, whose rounding errors they would otherwise magnify.
        """
        weight = _padded(weight, cpu.PANEL).contiguous()
        (outputs, width), padded, best = weight.shape, _whole_tiles(len(weight)), cpu.instruction_sets()[0]
        tiles, scale = aligned_zeros(padded * width), aligned_zeros(4 * (padded + width)).view(np.float32)
        gains = torch.full((width,), 1e-6)
        for rows in weight.split(_ROWS):
            sizes = rows.abs().float()
            gains = gains.maximum(sizes.div_(sizes.amax(1, keepdim=True).clamp_min(1e-30)).amax(0))
        scale[padded:] = gains.numpy()
        for first in range(0, outputs, _ROWS):
            rows, end = (
                (weight[first : first + _ROWS] / gains).float(),
                min(first + _ROWS, padded),
            )
            cpu.pack(
                best, rows.numpy(), 0, len(rows), width, tiles[first * width : end * width], scale[first:end]
            )
        return cls("int8", outputs, width, tiles, scale)

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed, (self.encoding, self.outputs, self.width, self.tiles, self.scale)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """The caller has checked that both are on the CPU, and their widths."""
        shape, dtype = x.shape, x.dtype
        if dtype is not _FP32:
            x = x.float()
        if shape[-1] != self.width:
            x = F.pad(x, (0, self.width - shape[-1]))
        x = x.contiguous()
        if bias is not None:
            bias = (bias if bias.dtype is _FP32 else bias.float()).contiguous()
        y = x.new_empty((*shape[:-1], self.outputs))
        cpu.multiply(self._matrix, x, x.numel() // self.width, bias, y, torch.get_num_threads())
        return y if dtype is _FP32 else y.to(dtype)


def aligned_zeros(size: int) -> NDArray[np.uint8]:
    """On a cache line. NumPy's memory, because it asks for huge pages."""
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]


def _whole_tiles(outputs: int) -> int:
    return outputs + -outputs % cpu.TILE


def _padded(weight: Tensor, unit: int) -> Tensor:
    missing = -weight.shape[1] % unit
    return F.pad(weight, (0, missing)) if missing else weight


def _in_blocks(weight: Tensor, kind: str) -> Blocks:
    return Blocks.quantize(_padded(weight, _GROUP), kind)
