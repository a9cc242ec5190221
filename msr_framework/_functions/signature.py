"""Reading a function's or a class's signature as inputs, ports and config keys."""

from __future__ import annotations

import inspect
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from typing import Any

import attrs

from .._errors import choices
from .._reports import Diagnostics
from .._stages.callee import Callee, calling
from .._stages.context import StageContext
from .annotations import ASYNC_STREAMS, SYNC_STREAMS, Hint, Undefined, evaluated

_KINDS = (
    "str, bool, int, float, dict, a list of those, msr.Audio, msr.Image, msr.Video, msr.Messages, "
    'or Annotated[T, msr.Kind("name")]'
)
#: What an input of the kind `data` may be given, by its annotation.
_DATA_TYPES = {int: (int,), float: (float, int), list: (list,)}


@attrs.frozen
class InputParameter:
    name: str
    kind: str
    streaming: bool
    takes_none: bool
    default: Any
    #: The types that its value may have, where its kind allows more than its annotation does.
    types: tuple[type, ...]

    @property
    def optional(self) -> bool:
        return self.default is not Parameter.empty


@attrs.frozen
class Parameters:
    """One callable's parameters, and which of them take the context and config keys."""

    all: tuple[Parameter, ...]
    context: tuple[str, ...]
    config: tuple[str, ...]

    def call(self, function: Callable[..., Any], ctx: StageContext, inputs: Mapping[str, Any]) -> Any:
        values = {**inputs, **dict.fromkeys(self.context, ctx)}
        for name in self.config:
            value = getattr(ctx.config, name)
            # Bound to this request, so that it works on any thread that the function hands it to.
            values[name] = value._bound(calling.get()) if isinstance(value, Callee) else value
        by_place = [values.pop(p.name) for p in self.all if p.kind is not Parameter.KEYWORD_ONLY]
        return function(*by_place, **values)


class Signature:
    """Raises TypeError, with the parameter and the fix, for what it cannot read."""

    def __init__(
        self, target: Callable[..., Any], name: str, *, batch: bool, admit: Callable[..., object] | None
    ) -> None:
        self.name, self.batch, self.admit = name, batch, admit
        self.inputs: list[InputParameter] = []
        #: The parameters that take the request's `Diagnostics`.
        self.reports: list[str] = []
        self._keys: dict[str, Any] = {}
        function = self._function_of(target)
        # A decorator's wrapper often hides what kind of function it wraps.
        layers = function, inspect.unwrap(function), type(function).__call__
        is_async_generator = any(map(inspect.isasyncgenfunction, layers))
        self.is_generator = is_async_generator or any(map(inspect.isgeneratorfunction, layers))
        self.is_async = is_async_generator or any(map(inspect.iscoroutinefunction, layers))
        is_class = isinstance(target, type)
        if is_class and inspect.iscoroutinefunction(getattr(target, "close", None)) and not self.is_async:
            raise self._error("close is async, but __call__ is not; make both async or neither")
        #: A class's `__init__`, which takes no inputs.
        self.setup = self._read(target, _initialiser(target), takes_inputs=False) if is_class else None
        self.parameters = self._read(_bound(function) if is_class else function, function, takes_inputs=True)
        #: Port to kind. With `has_fields`, a result is a NamedTuple whose fields are the ports.
        self.ports, self.has_fields = self._read_result(function)
        self.config = (
            attrs.make_class("Config", self._keys, frozen=True, kw_only=True) if self._keys else None
        )
        #: The parameters of `admit`, each of which has the name of one of the function's.
        self.admit_names = self._read_admit(admit) if admit else ()

    def _read_admit(self, admit: Callable[..., object]) -> tuple[str, ...]:
        if inspect.iscoroutinefunction(admit) or inspect.isgeneratorfunction(admit):
            raise self._error("admit must be a plain function, not a coroutine or a generator")
        legal = [p.name for p in self.inputs if not p.streaming] + [*self._keys, *self.parameters.context]
        legal += ["self"] if self.setup else []
        names = tuple(inspect.signature(admit).parameters)
        for name in names:
            if name not in legal:
                raise self._error(
                    f"admit takes '{name}', which is no whole input or config key; {choices(name, legal)}"
                )
        return names

    def _error(self, text: str) -> TypeError:
        return TypeError(f"@msr.stage cannot read {self.name}: {text}")

    def _function_of(self, target: Callable[..., Any]) -> Callable[..., Any]:
        # torch's own `__call__` takes any arguments, and passes them to `forward`.
        if getattr(getattr(target, "__call__", None), "__module__", "") == "torch.nn.modules.module":  # noqa: B004
            return typing.cast(Callable[..., Any], typing.cast(Any, target).forward)
        if not isinstance(target, type):
            return target
        if not any("__call__" in vars(base) for base in target.__mro__):
            raise self._error("a class needs a __call__ method, like def __call__(self, text: str) -> str")
        return target.__call__

    def _hint(self, annotation: Any, names: dict[str, Any], what: str) -> Hint:
        try:
            return Hint.read(annotation, names)
        except Exception as error:
            raise self._error(f"the annotation of {what}, {annotation!r}, is no type: {error}") from error

    def _read(self, target: Callable[..., Any], written: Any, *, takes_inputs: bool) -> Parameters:
        names, context, config = _globals_of(written), [], []
        parameters = tuple(inspect.signature(target).parameters.values())
        for parameter in parameters:
            name = parameter.name
            is_input = takes_inputs and parameter.kind is not Parameter.KEYWORD_ONLY
            if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                raise self._error(
                    f"'{name}' takes any arguments; name each one, like (text: str, *, size: int)"
                )
            if parameter.annotation is Parameter.empty and name == "self":
                raise self._error("it is a method; put @msr.stage above its class, and name it __call__")
            if parameter.annotation is Parameter.empty:
                raise self._error(f"'{name}' has no annotation; write its type, like {name}: str")
            hint = self._hint(parameter.annotation, names, f"'{name}'")
            if hint.type is StageContext:
                context.append(name)
            elif takes_inputs and (hint.item if self.batch else hint).type is Diagnostics:
                self.reports.append(name)
            elif is_input:
                self.inputs.append(self._input(parameter, hint))
            else:
                config.append(name)
                self._keys.setdefault(name, self._config_field(parameter, hint, names))
        return Parameters(parameters, tuple(context), tuple(config))

    def _input(self, parameter: Parameter, hint: Hint) -> InputParameter:
        name, streaming = parameter.name, hint.origin in SYNC_STREAMS + ASYNC_STREAMS
        if self.batch and hint.origin is not list:
            raise self._error(
                f"with batch=True, '{name}' holds a whole value for each request: {name}: list[str]"
            )
        if streaming and (hint.origin in ASYNC_STREAMS) != self.is_async:
            style, stream = ("an async", "AsyncIterator") if self.is_async else ("a plain", "Iterator")
            raise self._error(f"{style} function reads a stream as {name}: {stream}[{hint.item}]")
        value = hint.item if streaming or self.batch else hint
        moved = f"; for a config key, put it after a *, like (..., *, {name}: {hint})"
        kind = self._kind(value, f"'{name}'", moved)
        types = _DATA_TYPES.get(value.origin, ()) if kind == "data" and not streaming else ()
        return InputParameter(name, kind, streaming, value.takes_none, parameter.default, types)

    def _config_field(self, parameter: Parameter, hint: Hint, names: dict[str, Any]) -> Any:
        name, annotation = parameter.name, evaluated(parameter.annotation, names)
        for undefined in _undefined_in(annotation):
            raise self._error(_not_defined(f"'{name}'", undefined))
        if hint.origin in (Iterator, *ASYNC_STREAMS) or hint.kind in (
            "audio",
            "image",
            "video",
        ):
            raise self._error(f"'{name}' is a config key, which cannot be {hint}; an input goes before the *")
        notes = [note for note in hint.notes if isinstance(note, str)]
        default = attrs.NOTHING if parameter.default is Parameter.empty else parameter.default
        if hint.type is Callee and self.batch:
            raise self._error(f"'{name}' calls for one request, so it cannot be used with batch=True")
        if hint.type is Callee and isinstance(default, str):
            default = Callee(default)
        if parameter.default is attrs.NOTHING:
            # An attrs class marks a default from a factory so, and runs the factory when it is given this.
            default = attrs.Factory(lambda: attrs.NOTHING)
        return attrs.field(
            type=hint.type | None if hint.takes_none else hint.type,
            default=default,
            alias=name,
            metadata={"help": " ".join(notes)} if notes else {},
        )

    def _read_result(self, function: Callable[..., Any]) -> tuple[dict[str, str], bool]:
        annotation, what = inspect.signature(function).return_annotation, "its result"
        stream = "AsyncIterator" if self.is_async else "Iterator"
        if annotation is Parameter.empty:
            example = f"{stream}[str]" if self.is_generator else "list[str]" if self.batch else "str"
            raise self._error(f"it has no return annotation; write what it gives, like -> {example}")
        hint = self._hint(annotation, _globals_of(function), what)
        if hint.type in (None, type(None)):
            raise self._error("it returns None, so nothing could ever need it; return a value, like -> bool")
        if self.batch and (self.is_generator or hint.origin is not list):
            raise self._error(
                "with batch=True, it returns a list with an item for each request: -> list[str]"
            )
        if self.is_generator and hint.origin not in (ASYNC_STREAMS if self.is_async else SYNC_STREAMS):
            item = hint.item if hint.origin in SYNC_STREAMS + ASYNC_STREAMS else hint
            raise self._error(f"it is a generator, so its return annotation is -> {stream}[{item}]")
        if not self.is_generator and hint.origin in SYNC_STREAMS + ASYNC_STREAMS:
            raise self._error("it is annotated to return a stream, but is no generator; yield each chunk")
        hint = hint.item if self.is_generator or self.batch else hint
        if (
            isinstance(hint.origin, type)
            and issubclass(hint.origin, tuple)
            and hasattr(hint.origin, "_fields")
        ):
            return self._fields(hint.origin), True
        kind = self._kind(hint, what, "; for several ports, return a NamedTuple")
        return {kind: kind}, False

    def _fields(self, cls: Any) -> dict[str, str]:
        ports = {}
        for field in cls._fields:
            what = f"the field '{field}' of {cls.__name__}"
            ports[field] = self._kind(
                self._hint(cls.__annotations__.get(field, Any), _globals_of(cls), what), what
            )
        return ports

    def _kind(self, hint: Hint, what: str, other_fix: str = "") -> str:
        if hint.kind is not None:
            return hint.kind
        if isinstance(hint.type, Undefined):
            raise self._error(_not_defined(what, hint.type))
        raise self._error(f"{what} has the type {hint}, which is no kind; use {_KINDS}{other_fix}")


def _not_defined(what: str, name: Undefined) -> str:
    return f"the annotation of {what} uses '{name.__name__}'; define or import it at the top of the module"


def _undefined_in(annotation: Any) -> Iterator[Undefined]:
    if isinstance(annotation, Undefined):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _undefined_in(argument)


def _initialiser(cls: Any) -> Any:
    return cls.__init__ if inspect.isfunction(cls.__init__) else cls


def _bound(method: Callable[..., Any]) -> Callable[..., Any]:
    """For its signature without `self`."""
    bound: Callable[..., Any] = method.__get__(object())
    return bound


def _globals_of(thing: Any) -> dict[str, Any]:
    thing = inspect.unwrap(thing)
    module = sys.modules.get(getattr(thing, "__module__", ""))
    names: dict[str, Any] = getattr(thing, "__globals__", vars(module) if module else {})
    return names
