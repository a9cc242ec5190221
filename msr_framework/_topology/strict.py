"""Turning TOML values into attrs classes without coercion, with every fault reported."""

from __future__ import annotations

import collections.abc
import contextlib
import enum
import reprlib
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar

import attrs
import cattrs
from cattrs.gen import make_dict_structure_fn, override

from .._artifact import Artifact
from .._errors import choices
from .._plugins.code import FunctionName
from .._stages.callee import Callee

T = TypeVar("T")
#: A dotted key, and what is wrong there.
Problem = tuple[str, str]
_Hook = Callable[[Any, Any], Any]

#: Field metadata: the field's key in the file, where that is no Python name.
FILE_KEY = "msr_file_key"

_SCALARS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    Artifact: "a string",
    FunctionName: "FILE.py:name or module:name",
    Callee: "the id of a stage",
}
_CONVERTED = ((float, int), (Artifact, str), (FunctionName, str), (Callee, str))
_ARRAYS = (list, tuple, set, frozenset, collections.abc.Sequence)
_TABLES = (dict, collections.abc.Mapping)


def structure(raw: object, cls: type[T], where: str = "") -> tuple[T | None, list[Problem]]:
    try:
        return _converter.structure(raw, cls), []
    except Exception as error:
        return None, [(key.lstrip("."), text) for key, text in _flatten(error, where)]


def file_keys(cls: type) -> dict[str, attrs.Attribute[Any]]:
    return {field.metadata.get(FILE_KEY, field.name): field for field in attrs.fields(cls) if field.init}


def _flatten(error: BaseException, where: str) -> Iterator[Problem]:
    if isinstance(error, cattrs.ClassValidationError):
        keys = {field.name: key for key, field in file_keys(error.cl).items()}
        in_fields, others = error.group_exceptions()
        for inner, field in in_fields:
            yield from _flatten(inner, f"{where}.{keys[field.name]}")
        for inner in others:
            yield from _flatten(inner, where)
    elif isinstance(error, cattrs.IterableValidationError):
        in_items, others = error.group_exceptions()
        for inner, item in in_items:
            yield from _flatten(inner, f"{where}.{item.index}")
        for inner in others:
            yield from _flatten(inner, where)
    elif isinstance(error, cattrs.ForbiddenExtraKeysError):
        for key in sorted(error.extra_fields, key=str):
            yield f"{where}.{key}", f"unknown key; {choices(key, file_keys(error.cl))}"
    elif isinstance(error, KeyError):
        yield where, "this key is required"
    else:
        # attrs' validators put the attribute and the value after their message.
        yield where, str(error.args[0] if error.args else error)


def _expected(hint: Any) -> str:
    origin = typing.get_origin(hint) or hint
    if origin is Literal:
        return " or ".join(map(repr, typing.get_args(hint)))
    return _SCALARS.get(origin) or ("an array" if origin in _ARRAYS else "a table")


def _wrong(value: object, wanted: str) -> TypeError:
    return TypeError(f"expected {wanted}, got {reprlib.repr(value)}")


def _scalar(value: Any, cls: Any) -> Any:
    if type(value) is cls or (cls, type(value)) in _CONVERTED:
        return cls(value)
    raise _wrong(value, _SCALARS[cls])


def _one_of(value: Any, legal: list[Any]) -> Any:
    if not any(value == choice and type(value) is type(choice) for choice in legal):
        raise ValueError(f"{reprlib.repr(value)} is not allowed; {choices(value, legal)}")
    return value


def _union(value: Any, hint: Any) -> Any:
    members = [member for member in typing.get_args(hint) if member is not types.NoneType]
    if value is None and types.NoneType in typing.get_args(hint):
        return None
    if len(members) == 1:
        return _converter.structure(value, members[0])
    for member in members:
        result, problems = structure(value, member)
        if not problems:
            return result
    raise _wrong(value, " or ".join(map(_expected, members)))


def _only(accepted: type | tuple[type, ...], hook: _Hook) -> _Hook:
    """cattrs would take a string for an array, and anything with `in` for a table."""

    def guarded(value: Any, hint: Any) -> Any:
        if not isinstance(value, accepted):
            raise _wrong(value, _expected(hint))
        return hook(value, hint)

    return guarded


def _class_hook(cls: type) -> _Hook:
    fields: dict[str, Any] = {
        field.name: override(rename=key, struct_hook=_refusing(field) or _validating(field))
        for key, field in file_keys(attrs.resolve_types(cls)).items()
    }
    return _only(Mapping, make_dict_structure_fn(cls, _converter, _cattrs_forbid_extra_keys=True, **fields))


def _refusing(field: attrs.Attribute[Any]) -> _Hook | None:
    """For a type that TOML cannot give. The key can still be left at its default."""

    def hook(raw: Any, hint: Any) -> Any:
        name = getattr(hint, "__name__", hint)
        raise TypeError(f"its type, {name}, cannot be written in a topology; declare a str and convert it")

    try:
        if field.converter is None and field.type is not None and not attrs.has(field.type):
            _converter.get_structure_hook(field.type)
    except cattrs.StructureHandlerNotFoundError:
        return hook
    return None


def _validating(field: attrs.Attribute[Any]) -> _Hook | None:
    """The class would run its validators only if every type is right, and stop at the first that fails."""
    validator = field.validator
    if not validator or field.converter is not None or field.type is None:
        return None

    def hook(raw: Any, hint: Any) -> Any:
        value = _converter.structure(raw, hint)
        # One that looks at the other fields has to wait for the instance.
        with contextlib.suppress(AttributeError):
            validator(None, field, value)
        return value

    return hook


def _guard_collections(origins: tuple[type, ...], accepted: type | tuple[type, ...]) -> None:
    stock = cattrs.Converter()
    # Elements go back to the strict converter; only the container is the stock one's work.
    stock.register_structure_hook_func(lambda hint: not _has_origin(hint, origins), _converter.structure)
    for scalar in _SCALARS:
        stock.register_structure_hook(scalar, _scalar)
    _converter.register_structure_hook_func(
        lambda h: _has_origin(h, origins), _only(accepted, stock.structure)
    )


def _has_origin(hint: Any, origins: tuple[Any, ...]) -> bool:
    return (typing.get_origin(hint) or hint) in origins


_converter = cattrs.Converter()
for _cls in _SCALARS:
    _converter.register_structure_hook(_cls, _scalar)
_converter.register_structure_hook_func(
    lambda hint: _has_origin(hint, (Literal,)), lambda value, hint: _one_of(value, [*typing.get_args(hint)])
)
_converter.register_structure_hook_func(
    lambda hint: isinstance(hint, enum.EnumType),
    lambda value, cls: cls(_one_of(value, [member.value for member in cls])),
)
_converter.register_structure_hook_func(
    lambda hint: _has_origin(hint, (typing.Union, types.UnionType)), _union
)
_converter.register_structure_hook_factory(attrs.has, _class_hook)
_guard_collections(_ARRAYS, (list, tuple))
_guard_collections(_TABLES, Mapping)
