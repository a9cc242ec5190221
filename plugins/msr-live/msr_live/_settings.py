"""All that an application may set, at the start or in mid-talk."""

import copy
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

import msr_framework as msr
from msr_live._messages import check_text, invalid
from msr_live._wording import LISTENER_WORDS


def _rule(wanted: str, holds: Callable[[Any], bool]) -> Callable[[Any, Any, Any], None]:
    def validate(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if not holds(value):
            raise invalid(f"{field.name} must be {wanted}, not {reprlib.repr(value)}")

    return validate


def _number(least: float, most: float, *, or_none: bool = False) -> Callable[[Any, Any, Any], None]:
    def holds(value: object) -> bool:
        if value is None:
            return or_none
        return isinstance(value, int | float) and not isinstance(value, bool) and least <= value <= most

    return _rule(f"a number from {least:,} to {most:,}{', or None' * or_none}", holds)


_FLAG = _rule("True or False", lambda value: isinstance(value, bool))
_OPTIONS = _rule("a mapping", lambda value: isinstance(value, Mapping))
_TOOLS = _rule(
    "a list of mappings",
    lambda tools: isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools),
)
_PHRASES = _rule(
    "a list of strings",
    lambda phrases: isinstance(phrases, list | tuple) and all(isinstance(each, str) for each in phrases),
)


@attrs.frozen(kw_only=True)
class Settings:
    """A conversation's settings. The manual's page on live conversation explains each."""

    instructions: str = attrs.field(default="", validator=check_text)
    tools: Sequence[Mapping[str, Any]] = attrs.field(default=(), validator=_TOOLS)
    sampling: Mapping[str, Any] = attrs.field(factory=dict, validator=_OPTIONS)
    speech: Mapping[str, Any] = attrs.field(factory=dict, validator=_OPTIONS)
    speak: bool = attrs.field(default=True, validator=_FLAG)

    language: str = attrs.field(default="", validator=check_text)
    transcription: Mapping[str, Any] = attrs.field(factory=dict, validator=_OPTIONS)

    detect_turns: bool = attrs.field(default=True, validator=_FLAG)
    auto_reply: bool = attrs.field(default=True, validator=_FLAG)
    interrupt: bool = attrs.field(default=True, validator=_FLAG)
    work_ahead: bool = attrs.field(default=True, validator=_FLAG)
    threshold: float = attrs.field(default=0.5, validator=_number(0, 1))
    silence_seconds: float = attrs.field(default=0.5, validator=_number(0, 60))
    patience_seconds: float = attrs.field(default=2.0, validator=_number(0, 60))
    listener_words: Sequence[str] = attrs.field(default=LISTENER_WORDS, validator=_PHRASES, repr=False)
    lead_seconds: float = attrs.field(default=0.4, validator=_number(0, 10))

    context_tokens: int | None = attrs.field(default=None, validator=_number(16, 10**9, or_none=True))
    max_turn_seconds: float = attrs.field(default=300, validator=_number(1, 3600))
    idle_seconds: float | None = attrs.field(default=900, validator=_number(0, 10**6, or_none=True))
    unread_seconds: float = attrs.field(default=60, validator=_number(0, 10**6))


def defaults(engine: msr.Engine) -> Settings:
    if not (can_reply(engine) or can_listen(engine)):
        raise unsupported(
            "a conversation needs a topology with the field 'messages' and the terminal 'text', "
            "or with the field 'audio' and the terminal 'transcript'"
        )
    return Settings(speak="audio" in engine.terminals, auto_reply=can_reply(engine))


def can_reply(engine: msr.Engine) -> bool:
    return "messages" in engine.fields and "text" in engine.terminals


def can_listen(engine: msr.Engine) -> bool:
    return "audio" in engine.fields and "transcript" in engine.terminals


def changed(settings: Settings, changes: Mapping[str, Any], engine: msr.Engine) -> Settings:
    """Raises `Refused` for a bad value, and for one that this engine could not honour."""
    names = attrs.fields_dict(Settings)
    if unknown := [name for name in changes if name not in names]:
        raise invalid(f"unknown setting {reprlib.repr(unknown[0])}; the settings are {', '.join(names)}")
    attrs.evolve(settings, **changes)
    # A caller's later change to its own dict must not reach a request that is running.
    settings = attrs.evolve(settings, **{name: _copied(value) for name, value in changes.items()})
    for field in ("tools", "sampling", "speech", "language", "transcription"):
        if getattr(settings, field) and field not in engine.fields:
            raise unsupported(f"{field} cannot be set: this topology has no field '{field}'")
    if settings.tools and "tool_calls" not in engine.terminals:
        raise unsupported("tools cannot be set: this topology has no terminal 'tool_calls'")
    if settings.speak and "audio" not in engine.terminals:
        raise unsupported("this topology cannot speak: it has no terminal 'audio'")
    if settings.auto_reply:
        check_can_reply(engine)
    return settings


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else copy.copy(value)


def unsupported(why: str) -> msr.Refused:
    return msr.Refused(why, code="unsupported")


def check_can_reply(engine: msr.Engine) -> None:
    if not can_reply(engine):
        raise unsupported(
            "this topology cannot reply: that takes the field 'messages' and the terminal 'text'"
        )


def check_can_listen(engine: msr.Engine) -> None:
    if not can_listen(engine):
        raise unsupported(
            "this topology cannot listen: that takes the field 'audio' and the terminal 'transcript'"
        )
