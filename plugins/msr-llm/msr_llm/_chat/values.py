"""The shapes that a JSON value may take: what a schema is read as, and a grammar is written from."""

import itertools
from collections.abc import Callable

import attrs

from msr_llm._chat.scalars import Scalar


@attrs.define(eq=False)
class Value:
    """Any one of these. It may be among its own parts. It is false if nothing fits."""

    literals: list[str] = attrs.Factory(list)
    scalars: list[Scalar] = attrs.Factory(list)
    arrays: list["Array"] = attrs.Factory(list)
    objects: list["Object"] = attrs.Factory(list)

    def __bool__(self) -> bool:
        return bool(self.literals or self.scalars or self.arrays or self.objects)


@attrs.frozen(eq=False)
class Array:
    first: list[Value]
    rest: Value
    least: int
    most: int


@attrs.frozen(eq=False)
class Object:
    named: dict[str, Value]
    required: frozenset[str]
    others: list[tuple[str | Value, Value]]
    """The keys that have no name, as a terminal without quotes or as a string's shape, with their values."""
    least: int
    most: int
    """These two count the keys that are not required."""


def prune(values: list[Value], check_time: Callable[[], None]) -> None:
    """Takes out every shape that could be begun and never finished."""
    possible = {value for value in values if value.literals or value.scalars}

    def array(shape: Array) -> Array | None:
        first = list(itertools.takewhile(possible.__contains__, shape.first))
        goes_on = len(first) == len(shape.first) and shape.rest in possible
        most = shape.most if goes_on else min(shape.most, len(first))
        return Array(first[:most], shape.rest, shape.least, most) if shape.least <= most else None

    def members(shape: Object) -> Object | None:
        named = {
            name: value
            for name, value in shape.named.items()
            if value in possible and (shape.most or name in shape.required)
        }
        others = [(key, value) for key, value in shape.others if value in possible and shape.most]
        if shape.required <= named.keys() and (others or len(named) - len(shape.required) >= shape.least):
            return attrs.evolve(shape, named=named, others=others)
        return None

    count = -1
    while count != (count := len(possible)):
        for value in reversed(values):
            check_time()
            if value not in possible and (any(map(array, value.arrays)) or any(map(members, value.objects))):
                possible.add(value)
    for value in values:
        value.arrays = list(filter(None, map(array, value.arrays)))
        value.objects = list(filter(None, map(members, value.objects)))
