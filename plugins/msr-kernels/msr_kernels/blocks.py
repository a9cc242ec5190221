"""Matrices whose weights are quantised in blocks, laid out as GGUF files hold them."""

from typing import Any, Protocol

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@attrs.frozen(eq=False)
class Blocks:
    kind: str
    """GGUF's name for the type, such as Q4_K."""
    data: NDArray[np.uint8]
    """A line of bytes for each output. No block spans two lines, so lines may be picked and reordered."""
    inputs: int

    @classmethod
    def quantize(cls, matrix: Tensor, kind: str) -> "Blocks":
        import gguf

        lines = [
            gguf.quantize(part.float().numpy(), gguf.GGMLQuantizationType[kind])
            for part in matrix.split(1024)
        ]
        return cls(kind, np.concatenate(lines), matrix.shape[1])

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, outputs: Any) -> "Blocks":
        return Blocks(self.kind, self.data[outputs], self.inputs)

    def widened(self) -> Tensor:
        """fp32 `[outputs, inputs]`."""
        import gguf

        return torch.from_numpy(gguf.dequantize(self.data, gguf.GGMLQuantizationType[self.kind]))


class Source(Protocol):
    """A checkpoint's tensors, by transformers' names. Each must have the given shape."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor:
        """In floats, whatever it is stored as."""

    def matrix(self, name: str, outputs: int, inputs: int) -> Tensor | Blocks:
        """As it is stored."""
