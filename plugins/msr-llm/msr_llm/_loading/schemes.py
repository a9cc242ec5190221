"""How safetensors hold quantised matrices: AWQ, GPTQ, FP8, MXFP4 and compressed-tensors.

A matrix is known to be quantised by the tensors beside it. The settings list the others too, but under names
that differ between the tools that write them.
"""

from collections.abc import Mapping
from typing import Any, Protocol

import attrs
import torch
from torch import Tensor

from msr_framework.modeling import Tensors
from msr_kernels.blocks import Blocks
from msr_llm._loading.scaled import BLOCK, Scaled, fp4, mxfp4, nibbles

# Where in a word AWQ keeps each of its eight values.
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_FORMATS = (
    "dense",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "nvfp4-pack-quantized",
)
_Tile = tuple[int | None, int | None]
"""The outputs and the inputs that share a scale. None is all."""


@attrs.frozen
class Entry:
    """One matrix in a checkpoint: `NAME.weight`, or a `part` of a tensor that holds all experts."""

    tensors: Tensors
    name: str
    outputs: int
    inputs: int
    part: int | None = None

    def has(self, name: str) -> bool:
        return name in self.tensors

    def stored(self, name: str) -> Tensor:
        return self.tensors.stored(name, self.part)

    def read(self, name: str, dtypes: tuple[torch.dtype, ...], *shape: int) -> Tensor:
        return _checked(name, self.stored(name), dtypes, *shape)


class Scheme(Protocol):
    @property
    def method(self) -> str: ...

    @property
    def on_gpu(self) -> str:
        """What the precision `auto` means there. It is `int8` for values that no type of block holds."""

    def holder(self, name: str) -> str:
        """The tensor that has a quantised matrix's values, in a checkpoint that lacks `name` itself."""

    def read(self, entry: Entry) -> Scaled | Blocks | None:
        """None for a matrix that was left in floats."""


def scheme_of(settings: Any) -> Scheme:
    """From the `quantization_config` of `config.json`."""
    match method := settings.get("quant_method") if isinstance(settings, dict) else None:
        case "awq" | "gptq":
            return _Grouped.of(method, settings)
        case "fp8" | "fbgemm_fp8":
            block = settings.get("weight_block_size")
            return _Tiled("fp8", (*([] if block is None else [_block(block)]), (1, None), (None, None)))
        case "mxfp4":
            return _Mxfp4()
        case "compressed-tensors":
            try:
                return _compressed_tensors(settings)
            except (AttributeError, KeyError, TypeError) as error:
                raise ValueError(f"the quantization_config is damaged: {error!r}") from error
    raise ValueError(
        f"checkpoints quantised with {method!r} are not supported; "
        "AWQ, GPTQ, FP8, MXFP4, compressed-tensors and GGUF are"
    )


@attrs.frozen
class _Grouped:
    """AWQ and GPTQ, which have `qweight`, `qzeros` and `scales` in place of `weight`."""

    method: str
    bits: int
    #: -1 if all inputs are one group.
    group_size: int
    #: GPTQ's first format stores each zero less one.
    zero_offset: int
    on_gpu: str = "auto"

    @classmethod
    def of(cls, method: str, settings: Mapping[str, Any]) -> "_Grouped":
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
        _group(group_size)
        return cls(method, bits, group_size, zero_offset=int(layout == "gptq"))

    def holder(self, name: str) -> str:
        return name.removesuffix("weight") + "qweight"

    def read(self, entry: Entry) -> Scaled | None:
        if not entry.has(self.holder(entry.name)):
            return None
        stem, outputs, inputs = entry.name.removesuffix("weight"), entry.outputs, entry.inputs
        size = _group(self.group_size) or inputs
        count, per_word = -(-inputs // size), 32 // self.bits

        def words(name: str, *shape: int) -> Tensor:
            return entry.read(stem + name, (torch.int32,), *shape)

        if self.method == "awq":
            values = self._unpacked(words("qweight", inputs, outputs // per_word)).T
        else:
            values = self._unpacked(words("qweight", inputs // per_word, outputs).T)
        zeros = self._unpacked(words("qzeros", count, outputs // per_word)).T
        zeros = (zeros.int() + self.zero_offset) % 2**self.bits - 2 ** (self.bits - 1)
        scales = entry.tensors.read(f"{stem}scales", count, outputs).T.float()
        groups = _groups(entry, f"{stem}g_idx", size)
        return Scaled(_signed(values.contiguous(), self.bits), scales, groups, zeros, self.bits)

    def _unpacked(self, words: Tensor) -> Tensor:
        values = _fields(words, self.bits)
        if self.method == "awq":
            values = values.view(-1, len(_AWQ_PLACES))[:, _AWQ_PLACES]
        return values.reshape(len(words), -1)


class _Mxfp4:
    """Experts, with `_blocks` and `_scales` in place of their tensor."""

    method, on_gpu = "mxfp4", "auto"

    def holder(self, name: str) -> str:
        return f"{name}_blocks"

    def read(self, entry: Entry) -> Blocks | None:
        if not entry.has(holder := self.holder(entry.name)):
            return None
        packed = entry.read(holder, (torch.uint8,), entry.outputs, -(-entry.inputs // BLOCK), BLOCK // 2)
        return _in_mxfp4(entry, packed.flatten(1), f"{entry.name}_scales")


@attrs.frozen
class _Tiled:
    """FP8 and compressed-tensors, where each tile of a matrix has a scale."""

    method: str
    tiles: tuple[_Tile, ...]
    #: Of the integers that may be packed in words.
    widths: tuple[int, ...] = ()
    on_gpu: str = "int8"

    def holder(self, name: str) -> str:
        return f"{name}_packed"

    def read(self, entry: Entry) -> Scaled | Blocks | None:
        name, outputs, inputs = entry.name, entry.outputs, entry.inputs
        # Despite its name, the first multiplies too.
        scale = f"{name}_scale_inv" if entry.has(f"{name}_scale_inv") else f"{name}_scale"
        bits: int | None = None
        if entry.has(holder := self.holder(name)):
            packed = entry.stored(holder)
            if packed.dtype != torch.uint8:
                values, bits = self._integers(entry, packed)
            else:
                _checked(holder, packed, (torch.uint8,), outputs, inputs // 2)
                if not entry.has(f"{name}_global_scale"):
                    return _in_mxfp4(entry, packed, scale)
                values = fp4(packed)
        elif entry.has(scale) and (values := entry.stored(name)).element_size() == 1:
            _checked(name, values, (*_FP8, torch.int8) if self.widths else _FP8, outputs, inputs)
            bits = 8 if values.dtype == torch.int8 else None
        else:
            return None
        scales, (rows, size) = self._scales(entry, scale)
        lines, zeros = torch.arange(outputs) // rows, self._zeros(entry, scales.shape, bits or 8)
        groups = _groups(entry, f"{name}_g_idx", size)
        return Scaled(values, scales[lines], groups, None if zeros is None else zeros[lines], bits)

    def _integers(self, entry: Entry, packed: Tensor) -> tuple[Tensor, int]:
        """Groups of matrices may differ in their width, which the number of words shows."""
        words = {bits: -(-entry.inputs * bits // 32) for bits in self.widths or (4,)}
        bits = next((it for it in words if packed.shape[-1:] == (words[it],)), min(words))
        _checked(self.holder(entry.name), packed, (torch.int32,), entry.outputs, words[bits])
        return _signed(_fields(packed, bits)[:, : entry.inputs], bits), bits

    def _scales(self, entry: Entry, name: str) -> tuple[Tensor, tuple[int, int]]:
        """One for each tile, and the tile's size."""
        stored = entry.stored(name)
        scales = (stored.float() - 127).exp2() if stored.dtype == torch.uint8 else stored.float()
        if entry.has(whole := f"{entry.name}_global_scale"):
            scales = scales / entry.read(whole, (torch.float32,), 1)
        sizes = [(rows or entry.outputs, columns or entry.inputs) for rows, columns in self.tiles]
        grids = {(-(-entry.outputs // it[0]), -(-entry.inputs // it[1])): it for it in sizes}
        scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
        if (shape := (len(scales), scales.shape[-1])) not in grids or scales.dim() > 2:
            implied = " or ".join(map(str, grids))
            raise ValueError(f"{name} has the shape {tuple(stored.shape)}, but config.json implies {implied}")
        return scales, grids[shape]

    def _zeros(self, entry: Entry, grid: torch.Size, bits: int) -> Tensor | None:
        if not entry.has(name := f"{entry.name}_zero_point"):
            return None
        zeros = entry.stored(name)
        if zeros.dtype == torch.int32:
            # Packed along the outputs.
            _checked(name, zeros, (torch.int32,), -(-grid[0] * bits // 32), grid[1])
            zeros = _signed(_fields(zeros.T, bits)[:, : grid[0]], bits).T
        zeros = _checked(
            name, zeros.reshape(-1, 1) if zeros.dim() < 2 else zeros, (zeros.dtype,), *grid
        ).float()
        return zeros if zeros.any() else None


def _compressed_tensors(settings: Mapping[str, Any]) -> _Tiled:
    """What it says of activations and the cache is not followed: they keep the back end's precision."""

    def refuse(what: str) -> ValueError:
        return ValueError(f"compressed-tensors with {what} is not supported")

    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise refuse(f"the sparse format {sparse!r}")
    for transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        # The others are part of the weights already.
        if any(not it["location"].startswith("weight") for it in transform["apply"]):
            raise refuse("a transform of the activations")
    groups = list((settings.get("config_groups") or {}).values())
    for layout in (it.get("format") or "dense" for it in (settings, *groups)):
        if layout not in _FORMATS:
            raise refuse(f"the format {layout!r}")
    tiles, widths, on_gpu = list[_Tile](), set[int](), "auto"
    for weights in filter(None, (group.get("weights") for group in groups)):
        kind, bits, size = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("group_size")
        if kind not in ("int", "float") or bits not in (4, 8):
            raise refuse(f"weights of the type {kind!r} in {bits!r} bits")
        match weights.get("strategy") or ("tensor" if size is None else "group"):
            case "tensor":
                tiles.append((None, None))
            case "channel":
                tiles.append((1, None))
            case "group" | "tensor_group":
                tiles.append((1, _group(size)))
            case "block" if not weights.get("sub_block_structure"):
                tiles.append(_block(weights["block_structure"]))
            case other:
                raise refuse(f"this kind of the strategy {other!r}")
        if kind == "int":
            widths.add(bits)
        elif (bits, size) != (4, BLOCK):
            on_gpu = "int8"
    return _Tiled("compressed-tensors", tuple(tiles), tuple(sorted(widths)), on_gpu)


def _group(size: Any) -> int | None:
    if not isinstance(size, int) or (size < 1 and size != -1):
        raise ValueError(f"the group_size {size!r} is not a positive number or -1")
    return None if size == -1 else size


def _block(sizes: Any) -> _Tile:
    match sizes:
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise ValueError(f"the quantization_config's block of {sizes!r} is not two positive numbers")


def _checked(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], *shape: int) -> Tensor:
    if tensor.shape != shape or tensor.dtype not in dtypes:
        raise ValueError(
            f"{name} is {tensor.dtype} of the shape {tuple(tensor.shape)}, "
            f"but config.json implies {' or '.join(map(str, dtypes))} of {shape}"
        )
    return tensor


def _groups(entry: Entry, name: str, size: int) -> Tensor:
    """The group of each input. With act-order, a tensor of this name gives it."""
    in_order = torch.arange(entry.inputs) // size
    if not entry.has(name):
        return in_order
    groups = entry.read(name, (torch.int32, torch.int64), entry.inputs).long()
    if groups.min() < 0 or groups.max() > in_order[-1]:
        raise ValueError(f"{name} names a group that is not one of its {int(in_order[-1]) + 1}")
    return groups


def _in_mxfp4(entry: Entry, packed: Tensor, scales: str) -> Blocks:
    if entry.inputs % BLOCK:
        raise ValueError(
            f"{entry.name} is in MXFP4, but its {entry.inputs} inputs are no multiple of {BLOCK}"
        )
    exponents = entry.read(scales, (torch.uint8,), entry.outputs, entry.inputs // BLOCK)
    if exponents.max() == 255:
        raise ValueError(f"the checkpoint is damaged: {scales} has values that are not finite")
    return mxfp4(packed, exponents)


def _fields(words: Tensor, bits: int) -> Tensor:
    """A byte for each value that a line's words hold, from the lowest bits up."""
    packed = words.flatten().view(torch.uint8).view(len(words), -1)
    return nibbles(packed) if bits == 4 else packed


def _signed(fields: Tensor, bits: int) -> Tensor:
    """Each is stored with half its range added."""
    return fields.sub(2 ** (bits - 1)).view(torch.int8)
