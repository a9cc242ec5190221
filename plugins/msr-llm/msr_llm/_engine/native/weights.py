"""Packs a checkpoint into the one block of memory that the native step reads from start to end."""

import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from msr_kernels import cpu
from msr_kernels.blocks import Blocks, Source
from msr_llm._engine.native.plan import Matrix, Plan, Stored, Unread, plan_of
from msr_llm._model.family import Family
from msr_llm._model.layers import GatedMlp, Norm

#: Raise it whenever `pack` would give other bytes, since packed weights are kept on disk.
VERSION = 4
ENCODINGS = cpu.encodings()
_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_FLOAT_KINDS = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_CACHE_LINE = 64
_GROUP = 32
_RECENT_TOKENS = 1024


class Packed(NamedTuple):
    """The same for every instruction set."""

    data: NDArray[Any]
    layout: bytes
    plan: Plan
    #: How much of `data` the step reads.
    step_bytes: int
    #: The embedding ends `data`. It follows what the step reads, unless it is the head itself.
    table_start: int
    table_kind: str
    #: Where `data` is mapped from the cache: lets the pages that follow the step's leave the process.
    release: Callable[[], object] = lambda: None


class PackedWeights:
    def __init__(self, family: Family, packed: Packed, instructions: str) -> None:
        self.shape, self.plan, self.instructions = family.shape, packed.plan, instructions
        self.data, self.layout = packed.data[: packed.step_bytes], packed.layout
        table, gain = packed.data[packed.table_start :], np.float32(packed.plan.embedding_gain)
        read = _reader(packed.table_kind, table, self.shape.vocab, self.shape.hidden)

        def embedding(token: int) -> bytes:
            row = (read(token) * gain).tobytes()
            packed.release()
            return row

        #: A token's embedding in fp32. Recent ones are kept, for the reason that `_reader` gives.
        self.embedding = functools.lru_cache(_RECENT_TOKENS)(embedding)


def _reader(kind: str, table: NDArray[Any], vocab: int, hidden: int) -> Callable[[int], NDArray[np.float32]]:
    """Each step pushes a library's code out of the caches, so one look-up in torch takes 0.3 ms."""
    if kind in ENCODINGS:
        encoding = ENCODINGS.index(kind)
        return lambda token: np.frombuffer(
            cpu.widen(encoding, table, range(vocab)[token], hidden), np.float32
        )
    lines = table.reshape(vocab, -1)
    if kind not in _FLOAT_KINDS.values():
        return lambda token: Blocks(kind, lines[token][None], hidden).widened().numpy()
    if kind == "BF16":
        halves = lines.view(np.uint16)
        return lambda token: (halves[token].astype(np.uint32) << 16).view(np.float32)
    floats = lines.view(np.float16 if kind == "F16" else np.float32)
    return lambda token: floats[token].astype(np.float32)


def raw(tensor: Tensor) -> NDArray[Any]:
    return tensor.contiguous().view(torch.uint8).numpy()


def pack(family: Family, source: Source, precision: str) -> Packed:
    """`precision`, int8 or int4, is for the matrices that are stored as floats. Blocks stay as they are.

    A model that the step cannot run raises `Unfit` before anything is converted.
    """
    model: Any = family.load(Stored(source))
    plan, parts = plan_of(model, family.shape)
    table: Matrix = model.embedding
    packer = _Packer(
        sum(map(_most_bytes, [*parts, model.head])) + 4 * _whole_tiles(len(table)) * family.shape.hidden
    )
    for part in parts:
        if isinstance(part, Norm):
            packer.add_norm(part)
        elif isinstance(part, Unread):
            packer.add_matrix(_encoded(part, precision), part.bias)
        else:
            mlp: Any = part
            packer.add_matrix(*_alternating(_encoded(mlp.gate_up, precision), mlp.gate_up.bias))
            packer.add_matrix(_encoded(mlp.down, precision), mlp.down.bias)
    # Four bits cost the most quality here, and save the least.
    head = _encoded(model.head, "int8")
    table_start = packer.add_matrix(head, model.head.bias)
    step_bytes = packer.used
    if not (isinstance(table, Blocks) and head[0] is table):
        table_start = packer.add_table(table)
    kind = table.kind if isinstance(table, Blocks) else _FLOAT_KINDS[table.dtype]
    return Packed(packer.data[: packer.used], packer.layout.tobytes(), plan, step_bytes, table_start, kind)


def _floats(matrix: Matrix) -> Tensor:
    return matrix.widened() if isinstance(matrix, Blocks) else matrix


def _encoded(product: Unread, precision: str) -> list[Matrix]:
    """One matrix of floats, or blocks that the step reads, each part but the last in whole tiles."""
    parts = [read() for read in product.parts]
    if not any(isinstance(part, Blocks) for part in parts):
        whole = torch.cat(list(map(_floats, parts))) if len(parts) > 1 else _floats(parts[0])
        fits = whole.shape[1] % _GROUP == 0
        return [Blocks.quantize(whole, "Q4_1") if precision == "int4" and fits else whole]
    blocks = [part if isinstance(part, Blocks) and part.kind in ENCODINGS else _q8(part) for part in parts]
    apart = len(blocks) <= cpu.MAX_PARTS and not any(len(part) % cpu.TILE for part in blocks[:-1])
    return [*blocks] if apart else [_joined(blocks)]


def _q8(matrix: Matrix) -> Blocks:
    return Blocks.quantize(_floats(matrix), "Q8_0")


def _joined(parts: list[Blocks]) -> Blocks:
    if len({part.kind for part in parts}) > 1:
        parts = list(map(_q8, parts))
    return Blocks(parts[0].kind, np.concatenate([part.data for part in parts]), parts[0].inputs)


def _alternating(parts: list[Matrix], bias: Tensor | None) -> tuple[list[Matrix], Tensor | None]:
    """Panels of the gate and of what it gates take turns, so that one task has both."""
    blocks = [part for part in parts if isinstance(part, Blocks)]
    whole = _joined(blocks) if blocks else parts[0]
    order = np.arange(len(whole)).reshape(2, -1, cpu.PANEL).swapaxes(0, 1).flatten()
    return [whole[order]], None if bias is None else bias[order]


class _Packer:
    def __init__(self, most_bytes: int) -> None:
        # NumPy asks for huge pages, and what is not written is never resident.
        memory = np.zeros(most_bytes + _CACHE_LINE, np.uint8)
        self.data: NDArray[Any] = memory[-memory.ctypes.data % _CACHE_LINE :]
        self.used, self.layout = 0, array("i")

    def add_norm(self, norm: Norm) -> None:
        self._take(4 * cpu.PANEL).view(np.float32)[0] = norm.eps
        self._take(4 * len(norm.weight))[:] = raw(norm.weight.float() + norm.offset)

    def add_matrix(self, parts: Sequence[Matrix], bias: Tensor | None) -> int:
        """Gives the place of its first tile."""
        padded = _whole_tiles(sum(map(len, parts)))
        # Blocks hold their own scales.
        scale, biases = self._take(0 if isinstance(parts[0], Blocks) else 4 * padded), self._take(4 * padded)
        if bias is not None:
            biases[: 4 * len(bias)] = raw(bias.float())
        start = self.used
        for part in parts:
            outputs, encoding = _whole_tiles(len(part)), 0
            if isinstance(part, Blocks):
                encoding = self._add_tiles(part)
            else:
                best, inputs = cpu.instruction_sets()[0], part.shape[1]
                tiles = self._take(outputs * inputs)
                cpu.pack(best, raw(part), _FORMATS[part.dtype], len(part), inputs, tiles, scale)
            self.layout.extend((encoding, outputs // cpu.TILE))
        self.layout.extend((0, 0) * (cpu.MAX_PARTS - len(parts)))
        return start

    def add_table(self, table: Matrix) -> int:
        """Gives its place. It stays as it was stored, but in tiles where the step knows its blocks."""
        start = self.used
        if isinstance(table, Blocks) and table.kind in ENCODINGS:
            self._add_tiles(table)
        else:
            lines = table.data if isinstance(table, Blocks) else raw(table)
            self._take(lines.size)[:] = lines.reshape(-1)
        return start

    def _add_tiles(self, blocks: Blocks) -> int:
        encoding, tiles = (
            ENCODINGS.index(blocks.kind),
            self._take(_whole_tiles(len(blocks)) * blocks.data.shape[1]),
        )
        cpu.repack(encoding, np.ascontiguousarray(blocks.data), len(blocks), blocks.inputs, tiles)
        return encoding

    def _take(self, size: int) -> NDArray[Any]:
        self.used += size
        return self.data[self.used - size : self.used]


def _whole_tiles(outputs: int) -> int:
    return outputs + -outputs % cpu.TILE


def _most_bytes(part: Any) -> int:
    if isinstance(part, Norm):
        return 4 * (cpu.PANEL + len(part.weight))
    if isinstance(part, GatedMlp):
        return _most_bytes(part.gate_up) + _most_bytes(part.down)
    # Q8_0 is the widest, with two bytes of scale for each group.
    return int(_whole_tiles(part.outputs) * (part.inputs + 2 * part.inputs // _GROUP + 8))
