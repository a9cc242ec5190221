"""Packs a checkpoint into the one block of memory that the native step reads from start to end."""

import functools
from array import array
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from msr_kernels import cpu
from msr_kernels.blocks import Blocks, Source
from msr_llm._model.family import Family
from msr_llm._model.layers import Shape
from msr_llm._model.weights import Weights

#: Raise it whenever `pack` would give other bytes, since packed weights are kept on disk.
VERSION = 2
#: In the order of `Encoding` in csrc/kernels.h.
ENCODINGS = ("int8", "Q4_0", "Q4_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K")
_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_FLOAT_KINDS = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_CACHE_LINE = 64
_GROUP = 32
_RECENT_TOKENS = 1024

Matrix = Tensor | Blocks


class Packed(NamedTuple):
    """The same for every instruction set. The order is that of `decoder_map` in csrc/memory.c."""

    data: NDArray[Any]
    layout: bytes
    #: The embedding follows what the step reads, as it was stored: its place in `data`, and its type.
    table_start: int
    table_kind: str
    #: Where `data` is mapped from the cache: lets the embedding's pages leave the process.
    release: Callable[[], object] = lambda: None


class PackedWeights:
    def __init__(self, llama: Family, packed: Packed, instructions: str) -> None:
        self.shape, self.rotary, self.instructions = llama.shape, llama.rotary(), instructions
        self.data, self.layout = packed.data[: packed.table_start], packed.layout
        self.head_norms = llama.head_norms
        lines = packed.data[packed.table_start :].reshape(self.shape.vocab, -1)
        read = _reader(Blocks(packed.table_kind, lines, self.shape.hidden))

        def embedding(token: int) -> bytes:
            row = read(token)
            packed.release()
            return row

        #: A token's embedding in fp32. Recent ones are kept, for the reason that `_reader` gives.
        self.embedding = functools.lru_cache(_RECENT_TOKENS)(embedding)


def _reader(table: Blocks) -> Callable[[int], bytes]:
    """Each step pushes a library's code out of the caches, so one look-up in torch takes 0.3 ms."""
    if table.kind not in _FLOAT_KINDS.values():
        return lambda token: table[token : token + 1].widened().numpy().tobytes()
    if table.kind == "BF16":
        halves = table.data.view(np.uint16)
        return lambda token: (halves[token].astype(np.uint32) << 16).tobytes()
    floats = table.data.view(np.float16 if table.kind == "F16" else np.float32)
    return lambda token: floats[token].astype(np.float32).tobytes()


def supports(shape: Shape) -> bool:
    widths = (shape.hidden, shape.intermediate, shape.head_dim)
    return shape.head_dim <= cpu.MAX_HEAD_DIM and all(width % cpu.PANEL == 0 for width in widths)


def raw(tensor: Tensor) -> NDArray[Any]:
    return tensor.contiguous().view(torch.uint8).numpy()


def pack(llama: Family, source: Source, precision: str) -> Packed:
    """`precision`, int8 or int4, is for the matrices that are stored as floats. Blocks stay as they are."""
    stored, packer = _Stored(source), _Packer(llama.shape)
    for index in range(llama.shape.layers):
        layer: Any = llama.layer(stored, index)
        packer.add_vector(layer.attention_norm.weight)
        packer.add_matrix(_encoded(layer.qkv.parts, precision), layer.qkv.bias)
        for norm in filter(None, (layer.q_norm, layer.k_norm)):
            packer.add_vector(norm.weight)
        packer.add_matrix(_encoded(layer.out.parts, precision), layer.out.bias)
        packer.add_vector(layer.mlp_norm.weight)
        packer.add_matrix([_alternating(_encoded(layer.mlp.gate_up.parts, precision))])
        packer.add_matrix(_encoded(layer.mlp.down.parts, precision))
    packer.add_vector(llama.final_norm(stored).weight)
    table = llama.embedding(stored)
    head: Any = llama.head(stored, table)
    # Four bits cost the most quality here, and save the least.
    packer.add_matrix(_encoded(head.parts, "int8"))
    return packer.result(table)


class _Projections(NamedTuple):
    parts: list[Matrix]
    bias: Tensor | None


class _Stored(Weights):
    """Gives a model's parts as the source stores them, to be packed and never called."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __contains__(self, name: str) -> bool:
        return name in self._source

    def read(self, name: str, *shape: int) -> Tensor:
        return self._source.read(name, *shape)

    def embedding(self, name: str, vocab: int, hidden: int) -> Any:
        return self._source.matrix(f"{name}.weight", vocab, hidden)

    def linear(self, outputs: Mapping[str, int], inputs: int, bias: bool = False) -> Any:
        parts = [self._source.matrix(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        return _Projections(parts, self._biases(outputs) if bias else None)

    def product(self, matrix: Matrix, bias: Tensor | None = None) -> Any:
        return _Projections([matrix], bias)


def _floats(matrix: Matrix) -> Tensor:
    return matrix.widened() if isinstance(matrix, Blocks) else matrix


def _encoded(parts: list[Matrix], precision: str) -> list[Matrix]:
    """One matrix of floats, or blocks that the step reads, each part but the last in whole tiles."""
    if not any(isinstance(part, Blocks) for part in parts):
        whole = torch.cat(list(map(_floats, parts))) if len(parts) > 1 else _floats(parts[0])
        fits = whole.shape[1] % _GROUP == 0
        return [Blocks.quantize(whole, "Q4_1") if precision == "int4" and fits else whole]
    blocks = [part if isinstance(part, Blocks) and part.kind in ENCODINGS else _q8(part) for part in parts]
    return [_joined(blocks)] if any(len(part) % cpu.TILE for part in blocks[:-1]) else [*blocks]


def _q8(matrix: Matrix) -> Blocks:
    return Blocks.quantize(_floats(matrix), "Q8_0")


def _joined(parts: list[Blocks]) -> Blocks:
    if len({part.kind for part in parts}) > 1:
        parts = list(map(_q8, parts))
    return Blocks(parts[0].kind, np.concatenate([part.data for part in parts]), parts[0].inputs)


def _alternating(parts: list[Matrix]) -> Matrix:
    """Panels of the gate and of what it gates take turns, so that one task has both."""
    blocks = [part for part in parts if isinstance(part, Blocks)]
    whole = _joined(blocks) if blocks else parts[0]
    return whole[np.arange(len(whole)).reshape(2, -1, cpu.PANEL).swapaxes(0, 1).flatten()]


class _Packer:
    def __init__(self, shape: Shape) -> None:
        # NumPy asks for huge pages, and what is not written is never resident.
        memory = np.zeros(_most_bytes(shape) + _CACHE_LINE, np.uint8)
        self._data: NDArray[Any] = memory[-memory.ctypes.data % _CACHE_LINE :]
        self._used, self._layout = 0, array("i")

    def result(self, table: Matrix) -> Packed:
        kind, lines = (
            (table.kind, table.data) if isinstance(table, Blocks) else (_FLOAT_KINDS[table.dtype], raw(table))
        )
        start = self._used
        self._take(lines.size)[:] = lines.reshape(-1)
        return Packed(self._data[: self._used], self._layout.tobytes(), start, kind)

    def add_vector(self, vector: Tensor) -> None:
        self._take(4 * len(vector))[:] = raw(vector.float())

    def add_matrix(self, parts: list[Matrix], bias: Tensor | None = None) -> None:
        padded = _whole_tiles(sum(map(len, parts)))
        scale, biases = self._take(4 * padded), self._take(4 * padded)
        if bias is not None:
            biases[: 4 * len(bias)] = raw(bias.float())
        for part in parts:
            outputs, encoding = _whole_tiles(len(part)), 0
            if isinstance(part, Blocks):
                encoding, tiles = ENCODINGS.index(part.kind), self._take(outputs * part.data.shape[1])
                cpu.repack(encoding, np.ascontiguousarray(part.data), len(part), part.inputs, tiles)
            else:
                best, inputs = cpu.instruction_sets()[0], part.shape[1]
                tiles = self._take(outputs * inputs)
                cpu.pack(best, raw(part), _FORMATS[part.dtype], len(part), inputs, tiles, scale)
            self._layout.extend((encoding, outputs // cpu.TILE))
        self._layout.extend((0, 0) * (cpu.MAX_PARTS - len(parts)))

    def _take(self, size: int) -> NDArray[Any]:
        self._used += size
        return self._data[self._used - size : self._used]


def _whole_tiles(outputs: int) -> int:
    return outputs + -outputs % cpu.TILE


def _most_bytes(shape: Shape) -> int:
    def matrix(outputs: int, inputs: int) -> int:
        # Q8_0 is the widest, with two bytes of scale for each group.
        return _whole_tiles(outputs) * (inputs + 2 * inputs // _GROUP + 8)

    hidden, queries = shape.hidden, shape.heads * shape.head_dim
    attention = matrix(queries + 2 * shape.kv_heads * shape.head_dim, hidden) + matrix(hidden, queries)
    mlp = matrix(2 * shape.intermediate, hidden) + matrix(hidden, shape.intermediate)
    norms = 8 * (hidden + shape.head_dim)
    table = 4 * shape.vocab * hidden
    return shape.layers * (attention + mlp + norms) + 4 * hidden + matrix(shape.vocab, hidden) + table
