"""What a plugin declares about a stage."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import attrs
from attrs import validators

from .._kinds import Input, Port
from .context import StageContext
from .interface import IStage


def _frozen_inputs(inputs: Mapping[str, Input]) -> Mapping[str, Input]:
    return _frozen(inputs, Input)


def _frozen_ports(ports: Mapping[str, Port]) -> Mapping[str, Port]:
    return _frozen(ports, Port)


def _frozen(declared: Mapping[str, Any], cls: type) -> Mapping[str, Any]:
    for name, value in declared.items():
        if not isinstance(value, cls):
            raise TypeError(f"'{name}' must be declared as msr.{cls.__name__}(kind), not as {value!r}")
    return MappingProxyType(dict(declared))


@attrs.frozen
class Runner:
    """A kind of stage. Declaring one is cheap: only `build` imports the heavy code."""

    name: str = attrs.field(validator=validators.instance_of(str))
    build: Callable[[StageContext], IStage] = attrs.field(kw_only=True, validator=validators.is_callable())
    inputs: Mapping[str, Input] = attrs.field(kw_only=True, factory=dict, converter=_frozen_inputs)
    ports: Mapping[str, Port] = attrs.field(kw_only=True, factory=dict, converter=_frozen_ports)
    config: type | None = attrs.field(kw_only=True, default=None)
    batches: bool = attrs.field(kw_only=True, default=False)
    #: Running it has no effect but its outputs, and costs only this machine's time.
    pure: bool = attrs.field(kw_only=True, default=False, validator=validators.instance_of(bool))
    #: Optional inputs of which the stage needs at least one to be on a route.
    one_of: tuple[str, ...] = attrs.field(kw_only=True, default=())
    #: Makes the `ctx.fetch` calls of `build`, and loads nothing. Without it, `msr pull` builds the stage.
    on_pull: Callable[[StageContext], object] | None = attrs.field(
        kw_only=True, default=None, validator=validators.optional(validators.is_callable())
    )

    @one_of.validator
    def _names_optional_inputs(self, _: object, names: tuple[str, ...]) -> None:
        if not all(name in self.inputs and self.inputs[name].optional for name in names):
            raise TypeError(f"one_of of runner '{self.name}' must name optional inputs, not {names!r}")

    @config.validator
    def _is_an_attrs_class(self, _: object, config: object) -> None:
        if config is not None and not (isinstance(config, type) and attrs.has(config)):
            raise TypeError(f"the config of runner '{self.name}' must be an attrs class, not {config!r}")
