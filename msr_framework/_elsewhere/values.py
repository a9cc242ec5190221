"""Values as JSON, with their bytes in buffers beside it. Reading one imports nothing and calls no class."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import attrs

from .._errors import describe
from .._plugins.edits import FILE_PREFIX

_PLAIN = frozenset({str, float, bool, type(None)})
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MOMENTS: dict[str, Any] = {"datetime": datetime.datetime, "date": datetime.date, "time": datetime.time}


class Record(SimpleNamespace):
    """Stands in for an instance of a class that this process has not imported, and can be sent on as that."""

    __slots__ = ("_class",)


def pack(value: Any, buffers: list[memoryview]) -> Any:
    """A scalar as it is, and anything else as a list that begins with its type. Raises TypeError."""
    if type(value) in _PLAIN:
        return value
    try:
        return _pack(value, buffers)
    except RecursionError:
        raise TypeError("it is nested too deeply, or contains itself") from None
    except TypeError:
        raise
    except Exception as error:
        raise TypeError(f"it cannot be read: {describe(error)}") from error


def _pack(value: Any, buffers: list[memoryview]) -> Any:
    cls = type(value)
    if cls in _PLAIN:
        return value
    if cls is int:
        # Python will not write or read one of over 4,300 decimal digits.
        return value if value.bit_length() <= 64 else ["int", hex(value)]
    if isinstance(value, Mapping):
        return ["dict", *[_pack(part, buffers) for item in value.items() for part in item]]
    if (fields := _fields(cls)) is not None:
        state = {name: getattr(value, name) for name in fields} | getattr(value, "__dict__", {})
        return ["record", _name_of(cls), _pack(state, buffers)]
    if cls is Record:
        return ["record", value._class, _pack(vars(value), buffers)]
    for tag, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return [tag, *[_pack(item, buffers) for item in value]]
    # A process that has not imported these has none of their values.
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        if value.layout is not torch.strided or value.is_quantized or value.is_nested or value.is_meta:
            raise TypeError("only a dense tensor can be sent")
        flat = value.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
        # A tensor of one element or none counts as contiguous with any stride.
        data = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
        return ["tensor", _add(data, buffers), str(value.dtype).removeprefix("torch."), list(value.shape)]
    if (np := sys.modules.get("numpy")) and isinstance(value, np.ndarray | np.generic):
        if value.dtype.hasobject or value.dtype.names or hasattr(value, "mask"):
            raise TypeError("an array of objects, or one with fields or a mask, cannot be sent")
        data = np.ascontiguousarray(np.asarray(value).reshape(-1)).view(np.uint8)
        shape = None if isinstance(value, np.generic) else list(value.shape)
        return ["array", _add(data, buffers), value.dtype.str, shape]
    return _pack_scalar(value, buffers)


def _pack_scalar(value: Any, buffers: list[memoryview]) -> Any:
    if isinstance(value, bytes | bytearray):
        return ["bytes" if isinstance(value, bytes) else "bytearray", _add(value, buffers)]
    if isinstance(value, enum.Enum):
        return ["enum", _name_of(type(value)), _pack(value.value, buffers)]
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, PurePath):
        return ["path", str(value)]
    for tag, moment in _MOMENTS.items():
        if isinstance(value, moment):
            return [tag, value.isoformat()]
    raise TypeError(
        f"a {type(value).__name__} cannot be sent; use JSON values, bytes, arrays, tensors, "
        "and tuples or data classes of them"
    )


def _add(data: Any, buffers: list[memoryview]) -> int:
    buffers.append(memoryview(data))
    return len(buffers) - 1


def _fields(cls: type) -> Sequence[str] | None:
    if attrs.has(cls):
        return [field.name for field in attrs.fields(cls)]
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return getattr(cls, "_fields", None) if issubclass(cls, tuple) else None


def _name_of(cls: type) -> list[str]:
    return [cls.__module__, _script_of(cls.__module__), cls.__qualname__]


def _script_of(module: str) -> str:
    """The file of a module whose name may differ from one process to the next."""
    if module != "__main__" and not module.startswith(FILE_PREFIX):
        return ""
    return os.path.abspath(getattr(sys.modules.get(module), "__file__", None) or "")  # noqa: PTH100


def _class_named(module: str, script: str, name: str) -> type | None:
    if script and _script_of(module) != script:
        same = (it for it in reversed(list(sys.modules)) if (file := _script_of(it)) and _same(file, script))
        module = next(same, "")
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _same(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def unpack(packed: Any, buffers: Sequence[memoryview]) -> Any:
    if type(packed) is not list:
        return packed
    tag, *parts = packed
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag]([unpack(part, buffers) for part in parts])
    if tag in _MOMENTS:
        return _MOMENTS[tag].fromisoformat(parts[0])
    match tag:
        case "dict":
            parts = [unpack(part, buffers) for part in parts]
            return dict(zip(parts[::2], parts[1::2], strict=True))
        case "record":
            return _record(parts[0], unpack(parts[1], buffers))
        case "tensor":
            return _tensor(_writable(buffers[parts[0]]), *parts[1:])
        case "array":
            return _array(_writable(buffers[parts[0]]), *parts[1:])
        case "bytes" | "bytearray":
            return (bytes if tag == "bytes" else bytearray)(buffers[parts[0]])
        case "enum":
            cls, value = _class_named(*parts[0]), unpack(parts[1], buffers)
            return cls(value) if isinstance(cls, enum.EnumType) else value
        case "int":
            return int(parts[0], 16)
        case "path":
            return Path(parts[0])
    raise TypeError(f"there is no type '{tag}'")


def _record(name: list[str], values: dict[str, Any]) -> Any:
    cls = _class_named(*name)
    fields = None if cls is None else _fields(cls)
    if cls is None or fields is None or list(fields) != list(values)[: len(fields)]:
        stand_in = Record(**values)
        stand_in._class = name
        return stand_in
    record: object = (
        tuple.__new__(cls, map(values.pop, fields)) if issubclass(cls, tuple) else object.__new__(cls)
    )
    for field, value in values.items():
        object.__setattr__(record, field, value)
    return record


def _writable(buffer: memoryview) -> memoryview:
    return memoryview(bytearray(buffer)) if buffer.readonly else buffer


def _tensor(buffer: memoryview, dtype: str, shape: list[int]) -> Any:
    import torch

    if not isinstance(kind := vars(torch).get(dtype), torch.dtype):
        raise TypeError(f"torch {torch.__version__} has no {dtype}")
    return (
        torch.frombuffer(buffer, dtype=kind).view(shape) if buffer.nbytes else torch.empty(shape, dtype=kind)
    )


def _array(buffer: memoryview, dtype: str, shape: list[int] | None) -> Any:
    import numpy as np

    array = np.frombuffer(buffer, dtype) if buffer.nbytes else np.zeros(int(shape is None), dtype)
    return array[0] if shape is None else array.reshape(shape)
