"""`@msr.stage`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

import attrs

from .._kinds import Input, Port
from .._stages.runner import Runner
from .signature import Signature
from .stage import BatchStage, CallStage

P = ParamSpec("P")
R = TypeVar("R")


@attrs.frozen(slots=False, eq=False)
class FunctionRunner(Runner, Generic[P, R]):
    """A runner that can still be called as the function, or the class, that it was made from."""

    __wrapped__: Callable[P, R] = attrs.field(kw_only=True, alias="function", repr=False)

    __hash__ = object.__hash__

    def __attrs_post_init__(self) -> None:
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            object.__setattr__(self, name, getattr(self.__wrapped__, name, self.name))

    def __call__(self, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        return self.__wrapped__(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        """The decorator has taken a class's name, by which its own methods reach its constants."""
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[Any, ...]:
        return (self.__wrapped__,)

    def __reduce__(self) -> str:
        """By its name, as a function is, so that a process pool can call it."""
        return str(self.__qualname__)


class _Options(TypedDict, total=False):
    name: str | None
    batch: bool
    pure: bool
    admit: Callable[..., object] | None


@overload
def stage(function: Callable[P, R], /, **options: Unpack[_Options]) -> FunctionRunner[P, R]: ...


@overload
def stage(**options: Unpack[_Options]) -> Callable[[Callable[P, R]], FunctionRunner[P, R]]: ...


def stage(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    batch: bool = False,
    pure: bool = False,
    admit: Callable[..., object] | None = None,
) -> Any:
    """Make a runner of a function or a class. Its signature gives the inputs, the ports and the config keys.

    With `batch`, each input and the result is a list, with an item for each waiting request. `pure` is as
    for a `Runner`. `admit` checks one request, at `submit` if it can, and raises `Refused` to refuse it.
    """
    if function is None:
        return functools.partial(stage, name=name, batch=batch, pure=pure, admit=admit)
    if not callable(function):
        raise TypeError(f'@msr.stage takes a function or a class, not {function!r}; a name is name="..."')
    own_name = getattr(function, "__name__", type(function).__name__)
    signature = Signature(function, own_name, batch=batch, admit=admit)
    return FunctionRunner(
        own_name if name is None else name,
        build=functools.partial(BatchStage if batch else CallStage, function, signature),
        inputs={p.name: Input(p.kind, p.streaming, p.optional) for p in signature.inputs},
        ports={port: Port(kind) for port, kind in signature.ports.items()},
        config=signature.config,
        batches=True,
        pure=pure,
        function=function,
    )
