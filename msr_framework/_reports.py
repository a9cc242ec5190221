"""What a stage tells others about itself and its work, so that nobody has to know its runner."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import attrs


def _is_a_count(_: object, field: attrs.Attribute[Any], value: object) -> None:
    if not (value is None and field.default is None) and (type(value) is not int or value < 0):
        raise TypeError(f"{field.name} must be an int, 0 or more, not {reprlib.repr(value)}")


def _is_a_text(_: object, field: attrs.Attribute[Any], value: object) -> None:
    if not isinstance(value, str | None):
        raise TypeError(f"{field.name} must be a str or None, not {reprlib.repr(value)}")


@attrs.frozen(kw_only=True)
class Usage(Mapping[str, Any]):
    """A stage's tokens for one request. It is a mapping too, to be the stage's diagnostics or among them."""

    prompt_tokens: int = attrs.field(default=0, validator=_is_a_count)
    completion_tokens: int = attrs.field(default=0, validator=_is_a_count)
    #: Those of the prompt that came from a cache, and those of the completion that were reasoning.
    #: None if the stage does not count them.
    cached_tokens: int | None = attrs.field(default=None, validator=_is_a_count)
    reasoning_tokens: int | None = attrs.field(default=None, validator=_is_a_count)
    #: `length` and `loop` mean that the reply is cut short. None if the request ended first.
    stop_reason: str | None = attrs.field(default=None, validator=_is_a_text)

    def __iter__(self) -> Iterator[str]:
        return (key for key in _USAGE_KEYS if key == "stop_reason" or getattr(self, key) is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, key: str) -> Any:
        if key not in iter(self):
            raise KeyError(key)
        return getattr(self, key)


_USAGE_KEYS = tuple(attrs.fields_dict(Usage))


def usage_in(diagnostics: Mapping[str, Any]) -> Usage | None:
    """None if they count no tokens. Raises TypeError for a value of the wrong type."""
    given = {key: diagnostics[key] for key in _USAGE_KEYS if diagnostics.get(key) is not None}
    return Usage(**given) if "prompt_tokens" in given or "completion_tokens" in given else None


class Diagnostics(dict[str, Any]):
    """The type of a function's parameter that it fills with its report on a request."""


@attrs.frozen(kw_only=True)
class Limits:
    """What a stage can hold. It states them with `ctx.state_limits`."""

    #: The most tokens of prompt and reply together, or None if it does not know.
    context_tokens: int | None = attrs.field(default=None, validator=_is_a_count)
    #: How many tokens of earlier prompts it can keep, so that one that starts alike is read sooner.
    cache_tokens: int = attrs.field(default=0, validator=_is_a_count)
