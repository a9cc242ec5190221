"""Packs a checkpoint into the one block of memory that the native step reads from start to end."""

import contextlib
import functools
import itertools
import mmap
import sys
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from msr_kernels import cpu
from msr_kernels.blocks import Blocks, Source
from msr_llm._engine.backend import Unfit
from msr_llm._engine.native.fit import FORMATS, Matrix, Piece, Stored, Unread, plan_of, sizes_of
from msr_llm._engine.native.plan import Plan
from msr_llm._model.family import Family

#: Raise it whenever `pack` would give other bytes, since packed weights are kept on disk.
VERSION = 6
ENCODINGS = cpu.encodings()
_FLOAT_KINDS = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_CACHE_LINE = 64
_GROUP = 32
# Of a table's lines in fp32.
_RECENT_BYTES = 8 * 2**20


class Table(NamedTuple):
    """A line for each token, somewhere in the packed data."""

    start: int
    end: int
    kind: str
    width: int


class Packed(NamedTuple):
    """The same for every instruction set."""

    data: NDArray[Any]
    layout: bytes
    plan: Plan
    #: How much of `data` the step reads.
    step_bytes: int
    #: The embedding, and that of any `LayerInputs`. They follow what the step reads, unless one is the head.
    tables: list[Table]
    #: Where `data` is mapped from the cache: lets the pages that follow the step's leave the process.
    release: Callable[[], object] = lambda: None


class PackedWeights:
    def __init__(self, family: Family, packed: Packed, instructions: str) -> None:
        self.shape, self.plan, self.instructions = family.shape, packed.plan, instructions
        self.data, self.layout = packed.data[: packed.step_bytes], packed.layout
        (embedding, *inputs), vocab = packed.tables, self.shape.vocab
        #: A token's embedding in fp32.
        self.embedding = _lines(packed, embedding, vocab, self.plan.embedding_gain)
        #: The same from the table of `LayerInputs`, if there is one.
        self.listed = _lines(packed, inputs[0], vocab, self.plan.inputs.table_gain) if inputs else None


def _lines(packed: Packed, table: Table, vocab: int, gain: float) -> Callable[[int], bytes]:
    """Recent ones are kept, for the reason that `_reader` gives."""
    is_head = table.start < packed.step_bytes
    read = _reader(table.kind, packed.data[table.start : table.end], vocab, table.width, is_head)

    @functools.lru_cache(_RECENT_BYTES // (4 * table.width))
    def line(token: int) -> bytes:
        found = (read(token) * np.float32(gain)).tobytes()
        if not is_head:
            packed.release()
        return found

    return line


def _reader(
    kind: str, table: NDArray[Any], vocab: int, width: int, in_tiles: bool
) -> Callable[[int], NDArray[np.float32]]:
    """Each step pushes a library's code out of the caches, so one look-up in torch takes 0.3 ms."""
    encoding = ENCODINGS.index(kind) if kind in ENCODINGS else 0
    if in_tiles:
        return lambda token: np.frombuffer(cpu.widen(encoding, table, range(vocab)[token], width), np.float32)
    lines = table.reshape(vocab, -1)
    if encoding:
        return lambda token: np.frombuffer(cpu.widen_line(encoding, lines[token], width), np.float32)
    if kind not in _FLOAT_KINDS.values():
        return lambda token: Blocks(kind, lines[token][None], width).widened().numpy()
    if kind == "BF16":
        halves = lines.view(np.uint16)
        return lambda token: (halves[token].astype(np.uint32) << 16).view(np.float32)
    floats = lines.view(np.float16 if kind == "F16" else np.float32)
    return lambda token: floats[token].astype(np.float32)


def raw(tensor: Tensor) -> NDArray[Any]:
    return tensor.contiguous().view(torch.uint8).numpy()


def pack(family: Family, source: Source, precision: str) -> Packed:
    """`precision`, int8 or int4, is for the matrices that are stored as floats. Blocks stay as they are.

    A model that the step cannot run raises `Unfit`: for one of its parts, before anything is converted.
    """
    model: Any = family.load(Stored(source))
    plan, pieces = plan_of(model, family.shape)
    embedding, inputs = model.embedding, [] if model.stack.inputs is None else [model.stack.inputs.table]
    packer = _Packer(sum(map(_most_bytes, [*pieces, model.head, embedding, *inputs])))
    for piece in pieces:
        if isinstance(piece, Unread):
            packer.add_product(piece, precision)
        elif isinstance(piece, list):
            packer.add_experts(piece, precision)
        else:
            packer.add_values(piece)
    # Four bits cost the most quality here, and save the least.
    head = _encoded(model.head, "int8")
    start = packer.add_matrix(head, model.head.bias)
    step_bytes = packer.used
    if isinstance(embedding, Blocks) and head[0] is embedding:
        tables = [Table(start, step_bytes, embedding.kind, embedding.inputs)]
    else:
        tables = [packer.add_table(embedding)]
    tables += map(packer.add_table, inputs)
    return Packed(packer.data[: packer.used], packer.layout.tobytes(), plan, step_bytes, tables)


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
    ends = [n + 1 for n, end in enumerate(itertools.accumulate(map(len, blocks[:-1]))) if end % cpu.TILE == 0]
    bounds = [0, *ends[: cpu.MAX_PARTS - 1], len(blocks)]
    return [_joined(blocks[first:end]) for first, end in itertools.pairwise(bounds)]


def _q8(matrix: Matrix) -> Blocks:
    return Blocks.quantize(_floats(matrix), "Q8_0")


def _joined(parts: list[Blocks]) -> Blocks:
    if len(parts) == 1:
        return parts[0]
    if len({part.kind for part in parts}) > 1:
        parts = list(map(_q8, parts))
    return Blocks(parts[0].kind, np.concatenate([part.data for part in parts]), parts[0].inputs)


def _alternating(parts: list[Matrix], bias: Tensor | None) -> tuple[list[Matrix], Tensor | None]:
    """Panels of the gate and of what it gates take turns, so that one task has both."""
    blocks = [part for part in parts if isinstance(part, Blocks)]
    whole = _joined(blocks) if blocks else parts[0]
    order = np.arange(len(whole)).reshape(2, -1, cpu.PANEL).swapaxes(0, 1).flatten()
    return [whole[order]], None if bias is None else bias[order]


def reserved(size: int, huge_pages: bool = False) -> NDArray[np.uint8]:
    """Zeros, of which only the pages that are written take any memory."""
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | cpu.MAP_NORESERVE)
    if huge_pages and sys.platform == "linux":
        # A kernel may have been built without them.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)[:size]


class _Packer:
    """Only one matrix is held twice at a time. csrc/decoder.h says what the layout is."""

    def __init__(self, most_bytes: int) -> None:
        self.data, self.used, self.layout = reserved(most_bytes, huge_pages=True), 0, array("i")

    def add_values(self, values: Tensor | None) -> None:
        if values is None:
            self._take_any(0)
        else:
            self._take_any(values.nbytes)[:] = raw(values.flatten())

    def add_product(self, product: Unread, precision: str) -> None:
        parts = _encoded(product, precision)
        self.add_matrix(*(_alternating(parts, product.bias) if product.gated else (parts, product.bias)))

    def add_experts(self, experts: list[list[Unread]], precision: str) -> None:
        start, layouts = len(self.layout), set()
        for products in experts:
            del self.layout[start:]
            for product in products:
                self.add_product(product, precision)
            layouts.add(self.layout[start:].tobytes())
            if len(layouts) > 1:
                raise Unfit("the experts of one layer are stored in different types")

    def add_matrix(self, parts: list[Matrix], bias: Tensor | None) -> int:
        """Gives the place of its first tile."""
        outputs = sum(map(len, parts))
        self.add_values(None if bias is None else F.pad(bias.float(), (0, -outputs % cpu.TILE)))
        # Blocks hold their own scales.
        scale = self._take_any(0 if isinstance(parts[0], Blocks) else 4 * _whole_tiles(outputs))
        start = self.used
        for part in parts:
            padded, encoding = _whole_tiles(len(part)), 0
            if isinstance(part, Blocks):
                encoding, tiles = ENCODINGS.index(part.kind), self._take(padded * part.data.shape[1])
                cpu.repack(encoding, np.ascontiguousarray(part.data), len(part), part.inputs, tiles)
            else:
                best, inputs = cpu.instruction_sets()[0], part.shape[1]
                tiles = self._take(padded * inputs)
                cpu.pack(best, raw(part), FORMATS[part.dtype], len(part), inputs, tiles, scale)
            self.layout.extend((encoding, padded // cpu.TILE))
        self.layout.extend((0, 0) * (cpu.MAX_PARTS - len(parts)))
        return start

    def add_table(self, table: Matrix) -> Table:
        """It stays as it was stored. In tiles, one line would lie on dozens of pages."""
        start, width = self.used, sizes_of(table)[1]
        kind, lines = (
            (table.kind, table.data) if isinstance(table, Blocks) else (_FLOAT_KINDS[table.dtype], raw(table))
        )
        self._take(lines.size)[:] = lines.reshape(-1)
        return Table(start, start + lines.size, kind, width)

    def _take_any(self, size: int) -> NDArray[Any]:
        self.layout.append(size > 0)
        return self._take(size)

    def _take(self, size: int) -> NDArray[Any]:
        start, self.used = self.used, self.used + size + -size % _CACHE_LINE
        return self.data[start : start + size]


def _whole_tiles(outputs: int) -> int:
    return outputs + -outputs % cpu.TILE


def _most_bytes(piece: Piece | Blocks) -> int:
    if isinstance(piece, list):
        return sum(_most_bytes(product) for products in piece for product in products)
    if isinstance(piece, Unread):
        # Q8_0 is the widest, with two bytes of scale for each group.
        return _whole_tiles(piece.outputs) * (piece.inputs + 2 * piece.inputs // _GROUP + 16)
    if isinstance(piece, Blocks):
        return piece.data.nbytes + _CACHE_LINE
    return 0 if piece is None else piece.nbytes + _CACHE_LINE
