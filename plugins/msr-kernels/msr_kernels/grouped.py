"""Weights of 4 or 8 bits for a GPU, with factors for each group of inputs."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from msr_kernels.blocks import Blocks

GROUP = 32
CHUNK = 4 * GROUP
"""The inputs that a kernel unpacks at once. Matrices are filled up to whole chunks with zeros."""
# The lines that are converted at once, which bounds the memory that a conversion takes.
_LINES = 8192
# The kinds whose values fit ours as they are.
_BLOCK_BYTES = {"Q4_0": 18, "Q4_1": 20, "Q4_K": 144, "Q5_0": 22, "Q8_0": 34, "IQ4_NL": 18, "IQ4_XS": 136}
# What the nibbles of IQ4_NL and IQ4_XS stand for.
_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_VALUES = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))


class Groups(NamedTuple):
    values: Tensor
    """int8 `[outputs, groups, GROUP]`."""
    scales: Tensor
    centres: Tensor
    bits: int


@attrs.frozen
class GroupedLinear:
    """A weight is `scale * value + centre`."""

    weight: Tensor
    """int16 `[chunks, outputs, 8 * bits]`. Each GROUP words hold whole groups, the first in the low bits."""
    factors: Tensor
    """bf16 `[groups, outputs, 2]`: the scale and the centre."""
    inputs: int
    bias: Tensor | None = None

    @classmethod
    def of(cls, parts: Sequence[Groups], inputs: int, bias: Tensor | None = None) -> "GroupedLinear":
        """The parts' outputs one after another, all in as many bits as the widest has."""
        bits = max(part.bits for part in parts)
        words, factors = zip(*(_packed(part, bits) for part in parts), strict=True)
        return cls(torch.cat(words, 1), torch.cat(factors, 1), inputs, bias)

    @property
    def bits(self) -> int:
        return self.weight.shape[2] // 8

    @property
    def outputs(self) -> int:
        return self.weight.shape[1]

    def widened(self) -> Tensor:
        """bf16 `[outputs, inputs]`, rounded as the kernel rounds them."""
        words, bits = self.weight.transpose(0, 1).reshape(self.outputs, -1, GROUP), self.bits
        values = torch.stack([words >> shift & 2**bits - 1 for shift in range(0, 16, bits)], 2).flatten(1, 2)
        values = values - 8 if bits == 4 else values.to(torch.int8)
        scales, centres = self.factors.float().permute(2, 1, 0)[..., None]
        wide: Tensor = values * scales + centres
        return wide.flatten(1)[:, : self.inputs].bfloat16()

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.widened(), self.bias)


@attrs.frozen
class Fp4Linear:
    """MXFP4: a weight is a float of four bits, times its group's power of two."""

    PLACES: ClassVar = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (10, 11, 13, 14))
    """Where in a word each group of a chunk has its bits. A shift or three puts them at the first's places,
    where they are a bf16 of 2 ** -126 times their value."""
    RAISED: ClassVar = 94
    """Is added to the powers, so that one product undoes most of that. The sums make up for the rest."""

    weight: Tensor
    """int16 `[chunks, outputs, GROUP]`."""
    factors: Tensor
    """uint8 `[chunks, outputs, 4]`: the powers, as bf16's exponents."""
    inputs: int
    bias: Tensor | None = None

    @classmethod
    def of(cls, parts: Sequence[Blocks], device: torch.device, bias: Tensor | None = None) -> "Fp4Linear":
        """The parts' outputs one after another."""
        data = torch.cat([torch.tensor(part.data, device=device) for part in parts]).unflatten(1, (-1, 17))
        data = F.pad(data, (0, 0, 0, -data.shape[1] % 4)).unflatten(1, (-1, 4)).transpose(0, 1)
        if (power := int(data[..., 0].max())) + cls.RAISED > 254:
            raise ValueError(f"the weights are damaged: an MXFP4 block has the scale 2 ** {power - 127}")
        codes = torch.cat([data[..., 1:] & 15, data[..., 1:] >> 4], -1)
        spread = [
            [sum((n >> bit & 1) << at for bit, at in enumerate(it)) for n in range(16)] for it in cls.PLACES
        ]
        fields = torch.tensor(spread, device=device).to(torch.int16)
        words = fields[torch.arange(4, device=device)[:, None], codes.int()].sum(2, dtype=torch.int16)
        return cls(words.contiguous(), (data[..., 0] + cls.RAISED).contiguous(), parts[0].inputs, bias)

    @property
    def outputs(self) -> int:
        return self.weight.shape[1]

    def widened(self) -> Tensor:
        """bf16 `[outputs, inputs]`, which is exact."""
        places = torch.tensor(self.PLACES, dtype=torch.int16, device=self.weight.device)[:, None]
        codes = torch.stack([(self.weight[:, :, None] >> places[..., n] & 1) << n for n in range(4)]).sum(0)
        values = torch.tensor(_FP4_VALUES, device=places.device)[codes]
        wide = values * torch.exp2(self.factors[..., None].float() - 127 - self.RAISED)
        return wide.transpose(0, 1).flatten(1)[:, : self.inputs].bfloat16()

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.widened(), self.bias)


def grouped(matrix: Tensor | Blocks, bits: int, device: torch.device) -> list[Groups]:
    """A matrix in runs of lines. `bits` is for floats: blocks keep their values where they can."""
    runs = (matrix[first : first + _LINES] for first in range(0, len(matrix), _LINES))
    return [_kept(run, device) if isinstance(run, Blocks) else _rounded(run.to(device), bits) for run in runs]


def _rounded(matrix: Tensor, bits: int) -> Groups:
    matrix = F.pad(matrix, (0, -matrix.shape[1] % GROUP))
    if bits == 4:
        return _kept(Blocks.quantize(matrix, "Q4_1"), matrix.device)
    groups = matrix.float().unflatten(1, (-1, GROUP))
    low, high = groups.aminmax(dim=2, keepdim=True)
    # The factors are rounded first, so that the values make up for it.
    scales = ((high - low) / 255).bfloat16().float()
    centres = (low + 128 * scales).bfloat16().float()
    values = ((groups - centres) / scales.clamp_min(1e-30)).round_().clamp_(-128, 127)
    return Groups(values.to(torch.int8), scales[..., 0], centres[..., 0], 8)


def _kept(blocks: Blocks, device: torch.device) -> Groups:
    if (kind := blocks.kind) not in _BLOCK_BYTES:
        return _rounded(blocks.widened().to(device), 8)
    data = torch.tensor(blocks.data, device=device).unflatten(1, (-1, _BLOCK_BYTES[kind]))
    scales, lowest = data[..., :4].contiguous().view(torch.float16).float().unbind(2)

    def split(fields: Tensor, bits: int) -> Tensor:
        """Each byte's fields, the lowest first."""
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=device)
        return (fields[..., None] >> shifts).bitwise_and(2**bits - 1).flatten(-2).to(torch.int8)

    def halves(nibbles: Tensor) -> Tensor:
        return torch.cat([nibbles & 15, nibbles >> 4], -1).view(len(data), -1, GROUP).to(torch.int8)

    if kind == "Q4_K":
        # Six bits for each of eight groups. The last four's are a nibble, and the others' two spare bits.
        a, b, c = data[..., 4:16].chunk(3, dim=2)
        scales = (scales[..., None] * torch.cat([a & 63, c & 15 | a >> 6 << 4], 2)).flatten(1)
        lowest = (-lowest[..., None] * torch.cat([b & 63, c >> 4 | b >> 6 << 4], 2)).flatten(1)
        return Groups(halves(data[..., 16:].unflatten(2, (4, GROUP))) - 8, scales, lowest + 8 * scales, 4)
    if kind in ("Q4_0", "Q4_1"):
        centres = lowest + 8 * scales if kind == "Q4_1" else torch.zeros_like(scales)
        return Groups(halves(data[..., -16:]) - 8, scales, centres, 4)
    if kind == "Q8_0":
        values = data[..., 2:].view(torch.int8)
    elif kind == "Q5_0":
        values = halves(data[..., 6:]) + 16 * split(data[..., 2:6], 1) - 16
    else:
        if kind == "IQ4_XS":
            steps = split(data[..., 4:8], 4) + 16 * split(data[..., 2:4], 2) - 32
            scales, data = (scales[..., None] * steps).flatten(1), data[..., 8:].unflatten(2, (8, 16))
        values = torch.tensor(_IQ4_VALUES, dtype=torch.int8, device=device)[halves(data[..., -16:]).int()]
    return Groups(values, scales, torch.zeros_like(scales), 8)


def _packed(part: Groups, bits: int) -> tuple[Tensor, Tensor]:
    missing = -part.values.shape[1] % (CHUNK // GROUP)
    values = F.pad(part.values, (0, 0, 0, missing)).to(torch.int16)
    values = (values + 8 if bits == 4 else values & 255).unflatten(1, (-1, 16 // bits))
    words = values[:, :, 0]
    for place in range(1, 16 // bits):
        words = words | values[:, :, place] << place * bits
    factors = F.pad(torch.stack([part.scales, part.centres], 2), (0, 0, 0, missing)).bfloat16()
    return words.reshape(len(words), -1, 8 * bits).transpose(0, 1), factors.transpose(0, 1)
