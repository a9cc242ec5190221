"""For stages that load models: readers of their files, a cache for what they convert, and CUDA graphs.

What is read here is in the process's own memory, so a loaded model goes on whatever happens to its files. A
mapped file that is overwritten would change the weights, and end the process once it is shorter.

This module imports torch, so `import msr_framework` leaves it out.
"""

import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from torch import Tensor

from ._converted.entry import stamps_of
from ._converted.store import cached

__all__ = [
    "Extent",
    "Tensors",
    "WeightsFile",
    "cached",
    "capture_graph",
    "own_weights",
    "read_config",
    "stamps_of",
]

_T = TypeVar("_T")
_Module = TypeVar("_Module", bound=torch.nn.Module)

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES = {
    **_FLOATS,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_CACHE_LINE = 64
#: The places at which a file is looked at for zeros, and the shortest run of them that counts.
_PROBES, _RUN_BYTES = 512, 4096
#: Keys of `config.json`, as `outer.inner`, with the least that each may be and what it must stay below.
_BOUNDS = {
    re.compile(r"(norm_|\.)eps(ilon)?$"): (0, 1),
    re.compile(r"\.(rope_theta|rope_local_base_freq|rotary_emb_base)$"): (1, math.inf),
    re.compile(r"\.rope_(scaling|parameters)\.(.*[._])?factor$"): (0.001, math.inf),
}


def read_config(path: Path) -> dict[str, Any]:
    """A JSON file of settings, such as `config.json`. An epsilon or a rope that cannot work is refused."""
    if not path.is_file():
        raise ValueError(f"{path.parent} has no {path.name}")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is cut off or damaged: {error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} is damaged: it is no JSON object")
    for key, value in _numbers(config):
        for pattern, (low, high) in _BOUNDS.items():
            if pattern.search(key) and not low <= value < high:
                raise ValueError(f"{path} is damaged: its {key[1:]} is {value}, and not in [{low}, {high})")
    return config


def _numbers(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}.{key}")
        elif isinstance(value, int | float):
            yield f"{prefix}.{key}", value


class Extent(NamedTuple):
    """Where a tensor lies in its file."""

    offset: int
    size: int
    #: The number of its rows: 1 unless it is a matrix of weights.
    rows: int = 1


class WeightsFile:
    """A file of tensors in any format. Its errors name it."""

    def __init__(self, path: Path) -> None:
        self.path, self._stamp = path, _stamp(path.stat())

    def read(self, extent: Extent, *, mapped: bool = False) -> NDArray[np.uint8]:
        """A tensor's bytes. `mapped` spares the memory, and is only for what is copied at once."""
        with self.path.open("rb") as file:
            if mapped and extent.size:
                data = np.asarray(np.memmap(file, np.uint8, "c", extent.offset, extent.size))
            else:
                # Not torch's memory, since NumPy asks for huge pages, which fill faster.
                memory = np.empty(extent.size + _CACHE_LINE, np.uint8)
                data = memory[-memory.ctypes.data % _CACHE_LINE :][: extent.size]
                file.seek(extent.offset)
                file.readinto(data.data)
            if _stamp(os.fstat(file.fileno())) != self._stamp:
                raise ValueError(f"{self.path} has changed while it was being read")
        return data

    def finite(self, name: str, tensor: Tensor) -> Tensor:
        """The tensor of floats, unless it has a NaN or an infinity. A single number may be a mask's -inf."""
        if tensor.numel() > 1 and not all(map(math.isfinite, tensor.aminmax())):
            raise ValueError(f"{self.path} is damaged: {name} has values that are not finite")
        return tensor

    def check_filled(self, extents: Iterable[Extent]) -> None:
        """Refuses a file with zeros where an unfinished download or copy has left them.

        Sound models have zeros too, but in whole rows, and not all through the end of a file.
        """
        size, matrices = self._stamp[0], [extent for extent in extents if extent.rows > 1 and extent.size]
        last, end = size - _RUN_BYTES, 0
        if last < 0:
            return
        with self.path.open("rb", buffering=0) as file:
            for probe in [*range(0, last, max(_RUN_BYTES, size // _PROBES)), last]:
                if probe < end or _has_values(file, probe, probe + _RUN_BYTES):
                    continue
                start, end = _run_of_zeros(file, probe)
                whole = sum(start <= it.offset and it.offset + it.size <= end for it in matrices)
                is_tail = end == size and (whole > 1 or end - start > size // 4)
                if is_tail or any(_cuts_a_row(file, matrix, start, end) for matrix in matrices):
                    raise ValueError(
                        f"{self.path} is damaged: its bytes from {start:,} to {end:,} are all zeros, "
                        "as after a download or a copy that did not finish"
                    )


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _bytes(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _has_values(file: BinaryIO, start: int, end: int) -> bool:
    return any(_bytes(file, start, end))


def _run_of_zeros(file: BinaryIO, inside: int) -> tuple[int, int]:
    start, end, zeros = inside, inside, bytes(2**20)
    while (block := _bytes(file, max(0, start - len(zeros)), start)) == zeros:
        start -= len(zeros)
    start -= len(block) - len(block.rstrip(b"\0"))
    while (block := _bytes(file, end, end + len(zeros))) == zeros:
        end += len(zeros)
    return start, end + len(block) - len(block.lstrip(b"\0"))


def _cuts_a_row(file: BinaryIO, matrix: Extent, start: int, end: int) -> bool:
    """Whether a run of several rows' zeros starts or ends within a row, beside one that has values there."""
    first, row = matrix.offset, matrix.size // matrix.rows
    if end - start < 2 * row:
        return False
    if first + row <= start < first + matrix.size:
        lost = (first - start) % row
        if lost >= _CACHE_LINE and _has_values(file, start - row + lost - _CACHE_LINE, start - row + lost):
            return True
    lost = (end - first) % row
    inside = first < end <= first + matrix.size - row
    return (
        inside and lost >= _CACHE_LINE and _has_values(file, end + row - lost, end + row - lost + _CACHE_LINE)
    )


class _Shard(WeightsFile):
    """One safetensors file. The library checks its header, but would map its tensors."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with safe_open(path, "np"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
        header.pop("__metadata__", None)
        self.entries: dict[str, tuple[str, list[int], Extent]] = {}
        for name, entry in header.items():
            kind, shape, (first, last) = entry["dtype"], entry["shape"], entry["data_offsets"]
            rows = math.prod(shape[:-1]) if kind in _FLOATS or name.endswith("weight") else 1
            self.entries[name] = kind, shape, Extent(start + first, last - first, rows)
        self.check_filled(extent for _, _, extent in self.entries.values())

    def entry(self, name: str) -> tuple[str, list[int], Extent]:
        if name not in self.entries:
            raise ValueError(f"{self.path} has no tensor {name}, though the index says so")
        return self.entries[name]

    def tensor(self, name: str, mapped: bool, part: int | None) -> Tensor:
        kind, shape, extent = self.entry(name)
        if part is not None:
            if not shape or not 0 <= part < shape[0]:
                raise ValueError(f"in {self.path}, {name} has the shape {tuple(shape)}, so no part {part}")
            size = extent.size // shape[0]
            shape, extent = shape[1:], Extent(extent.offset + part * size, size)
        if kind not in _DTYPES:
            raise ValueError(f"in {self.path}, {name} has the type {kind}, which is not supported")
        if not extent.size:
            return torch.empty(shape, dtype=_DTYPES[kind])
        tensor = torch.from_numpy(self.read(extent, mapped=mapped)).view(_DTYPES[kind]).view(shape)
        return self.finite(name, tensor) if kind in _FLOATS else tensor


class Tensors:
    """The tensors of a folder's `model.safetensors`, of its shards, or of one file, by name.

    Each is read when asked for, and a damaged file is refused. With an index, only the shards that are read
    need to be there. `mapped` is quicker, and is only for tensors that are copied at once, as to a GPU.
    """

    def __init__(self, folder: Path, *, mapped: bool = False) -> None:
        whole = folder if folder.is_file() else folder / "model.safetensors"
        index = folder / "model.safetensors.index.json"
        self._folder, self._mapped = folder, mapped
        self._files: dict[str, Path] = {}
        self._shards: dict[Path, _Shard] = {}
        if index.is_file() and not whole.is_file():
            try:
                shards = json.loads(index.read_bytes())["weight_map"]
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"{index} is cut off or damaged: {error!r}") from error
            self._files = {name: folder / shard for name, shard in shards.items()}
        elif paths := [whole] if whole.is_file() else sorted(folder.glob("model-*.safetensors")):
            self._shards = {path: _Shard(path) for path in paths}
            self._files = {name: path for path, shard in self._shards.items() for name in shard.entries}
        else:
            raise ValueError(f"{folder} has no {whole.name} or {index.name}; only safetensors are read")

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def names(self) -> list[str]:
        return list(self._files)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._shard(name).entry(name)[1])

    def stored(self, name: str, part: int | None = None) -> Tensor:
        """The tensor on the CPU, whatever its shape and dtype. With `part`, only `tensor[part]` is read."""
        return self._shard(name).tensor(name, self._mapped, part)

    def read(self, name: str, *shape: int, part: int | None = None) -> Tensor:
        """As `stored`, but it must have this shape, and be fp32, bf16 or fp16."""
        tensor = self.stored(name, part)
        where = f"in {self._files[name]}, {name}" + ("" if part is None else f"[{part}]")
        if tensor.shape != shape:
            raise ValueError(f"{where} has the shape {tuple(tensor.shape)}, but config.json implies {shape}")
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(f"{where} is {tensor.dtype}; only fp32, bf16 and fp16 weights are supported")
        return tensor

    def _shard(self, name: str) -> _Shard:
        if name not in self._files:
            raise ValueError(f"{self._folder} has no tensor {name}")
        if (path := self._files[name]) not in self._shards:
            self._shards[path] = _Shard(path)
        return self._shards[path]


def own_weights(model: _Module, device: torch.device) -> _Module:
    """In place of `model.to(device)`, for a model that a library has loaded and may have left mapped."""
    model.to(device)
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        # Only memory that torch itself claimed can be resized.
        if tensor.is_cpu and not tensor.untyped_storage().resizable():
            tensor.data = tensor.data.clone()
    return model


def capture_graph(run: Callable[[], _T], pool: Any = None) -> Callable[[], _T]:
    """Records `run` on the current stream, such as a lane's, and gives a function that replays it.

    `run` reads buffers that the caller keeps and fills, and never waits for the device. Its work is done
    twice here, which must do no harm. Every replay writes its result to the same tensors. Graphs that never
    run at the same time may share their temporaries through a `pool` from `torch.cuda.graph_pool_handle`.
    """
    # Kernels are compiled and libraries choose their plans on first use, which a capture does not allow.
    run()
    graph = torch.cuda.CUDAGraph()
    # Not `torch.cuda.graph`, which waits for the whole device and so for other lanes.
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        result = run()
    finally:
        graph.capture_end()

    def replay() -> _T:
        graph.replay()
        return result

    # The first replay uploads the graph, which no request should wait for.
    replay()
    return replay
