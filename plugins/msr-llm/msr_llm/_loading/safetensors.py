"""Checkpoints in safetensors: plain ones, and those that AWQ or GPTQ quantised in groups."""

import re
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

from msr_framework.modeling import Tensors
from msr_kernels.blocks import Blocks

# The weights in one of Q4_1's blocks.
_BLOCK = 32
# Where in a word AWQ keeps each of its eight values.
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


_EXPERT = re.compile(r"(.*experts\.)(\d+)\.(gate|up|down)_proj\.(weight|bias)")


class Safetensors(Tensors):
    """Experts that are stored in one tensor are read one by one."""

    def __init__(self, folder: Path, *, mapped: bool = False, interleaved: bool = False) -> None:
        super().__init__(folder, mapped=mapped)
        self._interleaved = interleaved

    def __contains__(self, name: str) -> bool:
        return super().__contains__(name) or self._fused(name) is not None

    def read(self, name: str, *shape: int) -> Tensor:
        if (found := self._fused(name)) is None:
            return super().read(name, *shape)
        whole, prefix, index, part = found
        tensor = self.stored(whole, index)
        if (
            tensor.dim() == 2
            and self.shape(f"{prefix}gate_up_proj")[2] == 2 * self.shape(f"{prefix}down_proj")[1]
        ):
            tensor = tensor.T
        if part != "down":
            tensor = tensor[part == "up" :: 2] if self._interleaved else tensor.chunk(2)[part == "up"]
        if tensor.shape != shape:
            raise ValueError(f"{name} has the shape {tuple(tensor.shape)}, but config.json implies {shape}")
        return tensor.contiguous()

    def _fused(self, name: str) -> tuple[str, str, int, str] | None:
        if not (match := _EXPERT.fullmatch(name)):
            return None
        prefix, index, part, kind = match.groups()
        whole = f"{prefix}{'down' if part == 'down' else 'gate_up'}_proj{'_bias' * (kind == 'bias')}"
        return (whole, prefix, int(index), part) if super().__contains__(whole) else None

    def matrix(self, name: str, outputs: int, inputs: int) -> Tensor | Blocks:
        return self.read(name, outputs, inputs)


@attrs.frozen
class Scheme:
    """A weight is `scale * (value - zero)`, with a scale and a zero for each output and group of inputs."""

    method: str
    bits: int
    #: -1 if all inputs are one group.
    group_size: int
    #: GPTQ's first format stores each zero less one.
    zero_offset: int

    @classmethod
    def of(cls, settings: Any) -> "Scheme":
        """From the `quantization_config` of `config.json`."""
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        if method not in ("awq", "gptq"):
            raise ValueError(
                f"checkpoints quantised with {method!r} are not supported; AWQ, GPTQ and GGUF are"
            )
        key = "version" if method == "awq" else "checkpoint_format"
        layouts, widths = (["gemm"], [4]) if method == "awq" else (["gptq", "gptq_v2"], [4, 8])
        layout = str(settings.get(key) or settings.get("format") or layouts[0]).lower()
        bits, group_size = settings.get("bits", 4), settings.get("group_size", 128)
        if layout not in layouts:
            raise ValueError(
                f"{method.upper()}'s {key} {layout!r} is not supported, only {' and '.join(layouts)}"
            )
        if bits not in widths:
            known = " and ".join(map(str, widths))
            raise ValueError(f"{method.upper()} with {bits!r} bits is not supported, only with {known}")
        if not isinstance(group_size, int) or (group_size < 1 and group_size != -1):
            raise ValueError(f"the group_size {group_size!r} is not a positive number or -1")
        return cls(method, bits, group_size, zero_offset=int(layout == "gptq"))


class GroupedSafetensors(Safetensors):
    """`NAME.qweight`, `NAME.qzeros` and `NAME.scales` are read as `NAME.weight`."""

    def __init__(self, folder: Path, scheme: Scheme, *, mapped: bool = False) -> None:
        super().__init__(folder, mapped=mapped)
        self._scheme = scheme

    def __contains__(self, name: str) -> bool:
        return super().__contains__(name) or self._is_quantised(name)

    def read(self, name: str, *shape: int) -> Tensor:
        if not self._is_quantised(name):
            return super().read(name, *shape)
        return _widened(*self._parts(name, *shape))

    def matrix(self, name: str, outputs: int, inputs: int) -> Tensor | Blocks:
        if not self._is_quantised(name):
            return super().read(name, outputs, inputs)
        values, zeros, scales, groups = self._parts(name, outputs, inputs)
        firsts = groups[::_BLOCK]
        if self._scheme.bits != 4 or not torch.equal(groups, firsts.repeat_interleave(_BLOCK)):
            return _widened(values, zeros, scales, groups)
        # Q4_1 has a scale and a lowest value for each block, then value i beside value i + 16 in each byte.
        factors = torch.stack([scales, -scales * zeros], dim=-1)[:, firsts].half().contiguous()
        low, high = values.unflatten(1, (-1, _BLOCK)).chunk(2, dim=-1)
        lines = torch.cat([factors.view(torch.uint8), low | high << 4], dim=-1).flatten(1)
        return Blocks("Q4_1", lines.contiguous().numpy(), inputs)

    def _is_quantised(self, name: str) -> bool:
        return name.endswith(".weight") and super().__contains__(name.removesuffix("weight") + "qweight")

    def _parts(self, name: str, outputs: int, inputs: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Values `[outputs, inputs]`, zeros and scales `[outputs, groups]`, and the group of each input."""
        stem, scheme = name.removesuffix("weight"), self._scheme
        size = inputs if scheme.group_size == -1 else scheme.group_size
        count, per_word = -(-inputs // size), 32 // scheme.bits
        if scheme.method == "awq":
            values = self._unpacked(self._words(f"{stem}qweight", inputs, outputs // per_word)).T
        else:
            values = self._unpacked(self._words(f"{stem}qweight", inputs // per_word, outputs).T)
        zeros = self._unpacked(self._words(f"{stem}qzeros", count, outputs // per_word)).T
        zeros = (zeros.int() + scheme.zero_offset) % 2**scheme.bits
        scales = super().read(f"{stem}scales", count, outputs).T.float()
        groups = torch.arange(inputs) // size
        if f"{stem}g_idx" in self:
            groups = self._words(f"{stem}g_idx", inputs).long()
            if groups.min() < 0 or groups.max() >= count:
                raise ValueError(f"{stem}g_idx names a group that is not one of its {count}")
        return values.contiguous(), zeros, scales, groups

    def _words(self, name: str, *shape: int) -> Tensor:
        tensor = self.stored(name)
        if tensor.shape != shape or tensor.dtype != torch.int32:
            raise ValueError(
                f"{name} is {tensor.dtype} of the shape {tuple(tensor.shape)}, "
                f"but config.json implies {torch.int32} of {shape}"
            )
        return tensor

    def _unpacked(self, words: Tensor) -> Tensor:
        """A byte for each value that a row's words hold, from the lowest bits up."""
        values = words.flatten().view(torch.uint8)
        if self._scheme.bits == 4:
            values = torch.stack([values & 15, values >> 4], dim=-1)
        if self._scheme.method == "awq":
            values = values.view(-1, len(_AWQ_PLACES))[:, _AWQ_PLACES]
        return values.reshape(len(words), -1)


def _widened(values: Tensor, zeros: Tensor, scales: Tensor, groups: Tensor) -> Tensor:
    return values.float().sub_(zeros[:, groups]).mul_(scales[:, groups])
