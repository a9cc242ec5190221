"""A matrix as a quantised checkpoint stores it, and the GGUF blocks that hold the same values."""

import attrs
import torch
from torch import Tensor

from msr_kernels.blocks import Blocks

BLOCK = 32
"""The weights in one block of each type that is made here."""
# What the four bits of an E2M1 float stand for.
_FP4 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


@attrs.frozen(eq=False)
class Scaled:
    """A weight is `scale * (value - zero)`, with a scale and a zero for each output and group of inputs."""

    values: Tensor
    """`[outputs, inputs]`."""
    scales: Tensor
    """fp32 `[outputs, groups]`."""
    groups: Tensor
    """The group of each input."""
    zeros: Tensor | None = None
    """As `scales`."""
    bits: int | None = None
    """Given for int8 values that fit so many bits, if they are to stay as they are."""

    def __getitem__(self, outputs: slice) -> "Scaled":
        zeros = None if self.zeros is None else self.zeros[outputs]
        return attrs.evolve(self, values=self.values[outputs], scales=self.scales[outputs], zeros=zeros)

    def widened(self) -> Tensor:
        # Spreading the factors over a run takes several times less than looking each up.
        run = next(size for size in (BLOCK, BLOCK // 2, 1) if self._comes_in_runs(size))
        wide: Tensor = self.values.to(torch.float32, copy=True).unflatten(1, (-1, run))
        firsts = self.groups[::run]
        if self.zeros is not None:
            wide -= self.zeros[:, firsts, None]
        return wide.mul_(self.scales[:, firsts, None]).flatten(1)

    def kept(self) -> Tensor | Blocks:
        """In blocks, whose factors are fp16, if a type of them has room for the values. Or else widened."""
        if not self._comes_in_runs(BLOCK):
            return self.widened()
        if self.bits == 4 and self.zeros is not None:
            kind, factors = "Q4_1", [self.scales, -self.scales * (self.zeros + 8)]
        elif self.bits in (4, 8) and self.zeros is None:
            kind, factors = f"Q{self.bits}_0", [self.scales]
        else:
            return self.widened()
        heads = torch.stack(factors, dim=-1)[:, self.groups[::BLOCK]].half().contiguous()
        if not heads.isfinite().all():
            return self.widened()
        fields = (self.values + 8 if self.bits == 4 else self.values).view(torch.uint8)
        return _blocks(kind, heads.view(torch.uint8), fields)

    def _comes_in_runs(self, size: int) -> bool:
        return torch.equal(self.groups, self.groups[::size].repeat_interleave(size))


def nibbles(packed: Tensor) -> Tensor:
    """Each byte of a line as two, its low half first."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1)


def fp4(packed: Tensor) -> Tensor:
    return _FP4[nibbles(packed).int()]


def mxfp4(packed: Tensor, exponents: Tensor) -> Blocks:
    """From bytes `[outputs, inputs / 2]` and `[outputs, inputs / 32]`. GGUF orders the nibbles otherwise."""
    return _blocks("MXFP4", exponents[..., None], nibbles(packed))


def _blocks(kind: str, heads: Tensor, fields: Tensor) -> Blocks:
    """Each block has its factors, and then its values. Of four bits, value i shares a byte with i + 16."""
    values = fields.unflatten(1, (-1, BLOCK))
    if kind != "Q8_0":
        low, high = values.chunk(2, dim=-1)
        values = low | high << 4
    return Blocks(kind, torch.cat([heads, values], dim=-1).flatten(1).contiguous().numpy(), fields.shape[1])
