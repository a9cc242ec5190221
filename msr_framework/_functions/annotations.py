"""From a type annotation to a kind."""

from __future__ import annotations

import builtins
import collections.abc as abc
import types
import typing
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import attrs

from .._media.audio import Audio
from .._media.video import Video


@attrs.frozen
class Kind:
    """Names the kind of an input or a port: `Annotated[torch.Tensor, msr.Kind("embeds")]`."""

    name: str = attrs.field(validator=attrs.validators.instance_of(str))


#: OpenAI-style chat messages.
Messages: TypeAlias = Annotated[Sequence[Mapping[str, Any]], Kind("messages")]
#: A picture: a uint8 tensor `[h, w, 3]`.
if TYPE_CHECKING:
    import torch

    Image: TypeAlias = Annotated[torch.Tensor, Kind("image")]
else:
    Image = Annotated[Any, Kind("image")]

_KINDS: dict[Any, str] = {str: "text", bool: "flag", dict: "options", Mapping: "options"}
_KINDS |= {Audio: "audio", Video: "video", int: "data", float: "data"}
_UNIONS = (typing.Union, types.UnionType)
SYNC_STREAMS = (abc.Iterator, abc.Iterable, abc.Generator)
ASYNC_STREAMS = (abc.AsyncIterator, abc.AsyncIterable, abc.AsyncGenerator)


class Undefined(type):
    """Stands for a name that is imported only for type checkers, such as torch in a plugin."""

    def __getattr__(cls, name: str) -> Undefined:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, _: object) -> Undefined:
        return cls


class _Names(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        return getattr(builtins, name) if hasattr(builtins, name) else Undefined(name, (), {})


@attrs.frozen
class Hint:
    """An annotation with `Annotated` and `| None` taken off."""

    type: Any
    notes: tuple[Any, ...]
    takes_none: bool
    _names: dict[str, Any]

    @classmethod
    def read(cls, annotation: Any, names: dict[str, Any]) -> Hint:
        """`names` are the globals in which an annotation that is a string was written."""
        notes: tuple[Any, ...] = ()
        takes_none = False
        while True:
            origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
            others = [argument for argument in arguments if argument is not types.NoneType]
            if isinstance(annotation, str | typing.ForwardRef):
                annotation = evaluated(annotation, names)
            elif type(annotation).__name__ == "TypeAliasType":
                annotation = annotation.__value__
            elif origin is Annotated:
                annotation, notes = arguments[0], notes + arguments[1:]
            elif origin in _UNIONS and len(others) == 1:
                annotation, takes_none = others[0], True
            else:
                return cls(annotation, notes, takes_none, names)

    @property
    def origin(self) -> Any:
        """`list` for `list[str]`. None if a kind is named, since that stands for the whole."""
        return None if self._named_kind else typing.get_origin(self.type) or self.type

    @property
    def item(self) -> Hint:
        """`str` for `list[str]`."""
        return Hint.read(next(iter(typing.get_args(self.type)), Any), self._names)

    @property
    def kind(self) -> str | None:
        if self._named_kind:
            return self._named_kind
        if self.origin is typing.Literal:
            return "text" if all(isinstance(value, str) for value in typing.get_args(self.type)) else None
        if typing.is_typeddict(self.type):
            return "options"
        if self.origin is list:
            return "images" if self.item.kind == "image" else "data" if self.item._is_json else None
        if self.origin in _UNIONS:
            return "data" if all(member.kind == "data" for member in self._members) else None
        return _KINDS.get(self.origin) if isinstance(self.origin, type) else None

    @property
    def _is_json(self) -> bool:
        if self.origin in _UNIONS:
            return all(member._is_json for member in self._members)
        return self.type is Any or self.kind in ("text", "flag", "options", "data")

    @property
    def _members(self) -> list[Hint]:
        return [Hint.read(it, self._names) for it in typing.get_args(self.type) if it is not types.NoneType]

    @property
    def _named_kind(self) -> str | None:
        return next((note.name for note in self.notes if isinstance(note, Kind)), None)

    def __str__(self) -> str:
        plain = isinstance(self.type, type) and not typing.get_args(self.type)
        return self.type.__name__ if plain else str(self.type).replace("typing.", "")


def evaluated(annotation: Any, names: dict[str, Any]) -> Any:
    text = annotation.__forward_arg__ if isinstance(annotation, typing.ForwardRef) else annotation
    return evaluated(eval(text, {}, _Names(names)), names) if isinstance(text, str) else annotation
