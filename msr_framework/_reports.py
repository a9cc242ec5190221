"""What a stage tells others about itself and its work, so that nobody has to know its runner."""

from __future__ import annotations

import logging
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

_log = logging.getLogger(__name__)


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
        if key in _USAGE_KEYS and ((value := getattr(self, key)) is not None or key == "stop_reason"):
            return value
        raise KeyError(key)


_USAGE_KEYS = tuple(attrs.fields_dict(Usage))
_COUNTS = tuple(key for key in _USAGE_KEYS if key != "stop_reason")


def counted_usage(stage_id: str, diagnostics: Mapping[str, Any] | None) -> Usage | None:
    """None if they count no tokens. A wrong count is no reason to take a finished answer from its caller."""
    given = {key: value for key in _USAGE_KEYS if (value := (diagnostics or {}).get(key)) is not None}
    try:
        return Usage(**given) if "prompt_tokens" in given or "completion_tokens" in given else None
    except TypeError as error:
        _log.warning("stage '%s' reported tokens that are not counted: %s", stage_id, error)
        return None


class Tally:
    """What one stage has reported on a request, over any number of runs, in a fixed amount of memory."""

    def __init__(self) -> None:
        self.usage: Usage | None = None
        #: Whether a run was an item's or a call's.
        self.called = False
        self._runs = 0
        self._last: Mapping[str, Any] = {}

    def add(self, stage_id: str, report: Mapping[str, Any] | None, *, called: bool, is_item: bool) -> None:
        self._runs += 1
        self.called |= called
        self._last = report or self._last
        if report and (usage := counted_usage(stage_id, report)) is not None:
            self.usage = usage if self.usage is None else _sum(self.usage, usage, is_item)

    def report(self) -> Mapping[str, Any]:
        return {"runs": self._runs, **self._last, **(self.usage or {})} if self.called else self._last


def _sum(earlier: Usage, later: Usage, is_item: bool) -> Usage:
    counts: dict[str, Any] = {}
    for key in _COUNTS:
        first, second = getattr(earlier, key), getattr(later, key)
        counts[key] = second if first is None else first + (second or 0)
    # Every item's output is passed on, so one that was cut short must show. Of calls, the last has the say.
    stays = later.stop_reason is None or (is_item and earlier.stop_reason in ("length", "loop"))
    return Usage(**counts, stop_reason=(earlier if stays else later).stop_reason)


class Diagnostics(dict[str, Any]):
    """The type of a function's parameter that it fills with its report on a request."""


@attrs.frozen(kw_only=True)
class Limits:
    """What a stage can hold. It states them with `ctx.state_limits`."""

    #: The most tokens of prompt and reply together, or None if it does not know.
    context_tokens: int | None = attrs.field(default=None, validator=_is_a_count)
    #: How many tokens of earlier prompts it can keep, so that one that starts alike is read sooner.
    cache_tokens: int = attrs.field(default=0, validator=_is_a_count)
