"""Matrices whose weights are quantised in blocks, laid out as GGUF files hold them."""

from typing import Any, Protocol

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_GROUP = 32
# The steps that a trial cuts off a group's range, at its low end and at its high end.
_TRIMS = ((0.0, 0.0), (0.5, 0.0), (0.0, 0.5), (0.5, 0.5), (-0.4, -0.4))
# The weights that are rounded at once. A CPU is much quicker while they fit its caches.
_RUN_ON_CPU, _RUN = 2**17, 2**24


@attrs.frozen(eq=False)
class Blocks:
    kind: str
    """GGUF's name for the type, such as Q4_K."""
    data: NDArray[np.uint8]
    """A line of bytes for each output. No block spans two lines, so lines may be picked and reordered."""
    inputs: int

    @classmethod
    def quantize(cls, matrix: Tensor, kind: str, inputs: Tensor | None = None) -> "Blocks":
        """`inputs` are samples of what the matrix multiplies. Q4_1 errs least where they are large."""
        if kind == "Q4_1":
            return cls(kind, _in_four_bits(matrix, inputs), matrix.shape[1])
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


def _in_four_bits(matrix: Tensor, inputs: Tensor | None) -> NDArray[np.uint8]:
    shares = _shares(matrix.new_ones(matrix.shape[1]) if inputs is None else inputs).to(matrix.device)
    lines = []
    for run in matrix.split(max((_RUN_ON_CPU if matrix.is_cpu else _RUN) // matrix.shape[1], 1)):
        groups = run.float().unflatten(1, (-1, _GROUP))
        # The factors are rounded first, so that the values make up for it.
        factors = torch.cat(_fitted(groups, shares), 2).half()
        scales, lowest = factors.float().chunk(2, 2)
        low, high = _steps(groups, scales, lowest).to(torch.uint8).chunk(2, 2)
        lines.append(torch.cat([factors.view(torch.uint8), low | high << 4], 2).flatten(1).cpu().numpy())
    return np.concatenate(lines)


def _shares(inputs: Tensor) -> Tensor:
    """`[groups, _GROUP]`: how much an error at each input counts in its group."""
    squares = inputs.float().reshape(-1, inputs.shape[-1]).square().mean(0).nan_to_num_(0, 0)
    # The samples are few, so no input is taken to be idle. Shares that differ more would be lost in fp32.
    squares = (squares + squares.median() / 2 + 1e-20).view(-1, _GROUP)
    squares = squares.maximum(squares.amax(1, keepdim=True) / 1e4)
    shares: Tensor = squares / squares.sum(1, keepdim=True)
    return shares


def _fitted(groups: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's scale and lowest value: of the lines fitted to some trial roundings, the best."""
    mean = (groups * shares).sum(2, keepdim=True)
    centred = groups - mean
    low, high = centred.amin(2, keepdim=True), centred.amax(2, keepdim=True)
    trims = torch.tensor(_TRIMS, device=groups.device)[:, :, None, None, None]
    sizes = (high - low) / (15 + trims.sum(1))
    moments = groups.new_empty(3, *sizes.shape)
    for trial, (size, first) in enumerate(zip(sizes, low + trims[:, 0] * sizes, strict=True)):
        steps = _steps(centred, size, first)
        weighted = steps * shares
        torch.sum(weighted, 2, keepdim=True, out=moments[0, trial])
        torch.sum(steps.mul_(weighted), 2, keepdim=True, out=moments[1, trial])
        torch.sum(weighted.mul_(centred), 2, keepdim=True, out=moments[2, trial])
    middles, squares, covariances = moments
    scales = covariances / (squares - middles.square()).clamp_min_(1e-6)
    # What a line explains of the group's variance. The rest is its error.
    best = (scales * covariances).max(0, keepdim=True).indices
    scale = scales.gather(0, best)[0]
    return scale, mean - scale * middles.gather(0, best)[0]


def _steps(groups: Tensor, scales: Tensor, lowest: Tensor) -> Tensor:
    return (groups - lowest).mul_(scales.clamp_min(1e-30).reciprocal_()).round_().clamp_(0, 15)


class Source(Protocol):
    """A checkpoint's tensors, by transformers' names. Each must have the given shape."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor:
        """In floats, whatever it is stored as."""

    def matrix(self, name: str, outputs: int, inputs: int) -> Tensor | Blocks:
        """As it is stored."""
