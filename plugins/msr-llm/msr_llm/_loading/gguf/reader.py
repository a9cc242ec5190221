"""Reads a GGUF file's header with the `gguf` package, and names what is wrong with a bad one."""

import itertools
from pathlib import Path
from typing import Any

import gguf
import numpy as np

# Several times the merges of the largest vocabulary.
_LONGEST_LIST = 2**21
_SAMPLED_ROWS = 16
# fp16's limit. Trained weights are thousands of times smaller.
_LARGEST_WEIGHT = 65504


class _CutOff(Exception):
    pass


class _Reader(gguf.GGUFReader):
    """The package's own reads on past a file's end, and follows a damaged length for as long as it says."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        kind = np.dtype(dtype)
        self._reach(int(offset) + int(count) * kind.itemsize)
        return np.frombuffer(self.data, kind, int(count), int(offset))

    def _reach(self, end: int) -> None:
        if end > len(self.data):
            raise _CutOff(f"it has {len(self.data):,} bytes, but needs at least {end:,}")

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """A list is one part. The package makes two arrays for each token and merge, which takes seconds."""
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0])
        if (count := int(self._get(orig_offs + 4, np.uint64)[0])) > _LONGEST_LIST:
            raise ValueError(f"a list has more than {_LONGEST_LIST:,} items")
        end, items, data = int(orig_offs) + 12, [], self.data.data
        if kind == gguf.GGUFValueType.STRING:
            for _ in range(count):
                start = end + 8
                self._reach(end := start + int.from_bytes(data[end:start], "little"))
                items.append(str(data[start:end], "utf-8"))
        elif kind == gguf.GGUFValueType.ARRAY:
            for _ in range(count):
                size, [inner], _, _ = self._get_field_parts(end, kind)
                end += size
                items.append(inner)
        else:
            values = self._get(end, self.gguf_scalar_to_np[kind], count)
            end, items = end + values.nbytes, values.tolist()
        return end - orig_offs, [items], [0], [gguf.GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            if not _can_be_read(number := int(field.parts[4][0])):
                kind = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}.get(number, number)
                raise NotImplementedError(
                    f"its tensor {field.name!r} has the type {kind}, which is not supported"
                )
        super()._build_tensors(int(start_offs), fields)


def read_header(path: Path) -> tuple[dict[str, Any], list[gguf.ReaderTensor]]:
    """The file's keys with their values, and its tensors."""
    with path.open("rb") as file:
        opening = file.read(8)
    if opening[:4] != b"GGUF":
        raise ValueError("it does not start as a GGUF file does; an artifact is such a file or a folder")
    if opening[4:] in (b"\0\0\0\2", b"\0\0\0\3"):
        raise ValueError("it is big-endian, which is not supported")
    try:
        reader = _Reader(path)
        keys = {
            name: field.parts[-1] if isinstance(field.parts[-1], list) else field.contents()
            for name, field in reader.fields.items()
        }
    except _CutOff as error:
        raise ValueError(f"it is cut off or damaged: {error}") from None
    except NotImplementedError as error:
        raise ValueError(str(error)) from None
    except (ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"it is damaged: {error}") from error
    _check_tensors(reader)
    return keys, reader.tensors


def _check_tensors(reader: _Reader) -> None:
    """A wrong type shows in a tensor's length or, where two types are as long, in its values."""
    tensors = sorted(reader.tensors, key=lambda it: it.data_offset)
    for one, following in itertools.pairwise(tensors):
        if not 0 <= following.data_offset - one.data_offset - one.n_bytes < reader.alignment:
            raise ValueError(f"it is damaged: {following.name!r} does not start where {one.name!r} ends")
    for last in tensors[-1:]:
        if (spare := len(reader.data) - last.data_offset - last.n_bytes) >= reader.alignment:
            raise ValueError(f"it is damaged: {spare:,} bytes follow its last tensor, {last.name!r}")
    for tensor in (it for it in tensors if it.data.ndim > 1 and it.data.size):
        rows = tensor.data.reshape(-1, tensor.data.shape[-1])
        with np.errstate(all="ignore"):
            values = gguf.dequantize(rows[:: -(-len(rows) // _SAMPLED_ROWS)].copy(), tensor.tensor_type)
        if not (np.abs(values) < _LARGEST_WEIGHT).all():
            kind = tensor.tensor_type.name
            raise ValueError(f"it is damaged: read as {kind}, {tensor.name!r} has impossible values")


def _can_be_read(number: int) -> bool:
    try:
        kind = gguf.GGMLQuantizationType(number)
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except (ValueError, NotImplementedError):
        return False
    return True
