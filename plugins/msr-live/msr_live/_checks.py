"""Refuses an application's bad arguments, before anything has changed."""

import reprlib
from collections.abc import Iterable, Sequence

import msr_framework as msr
from msr_live._messages import Message, invalid

#: The settings that one reply may have of its own.
_OF_A_REPLY = ("instructions", "tools", "sampling", "speech", "speak")


def audio(given: object) -> None:
    if not isinstance(given, msr.Audio):
        raise invalid(f"expected an msr.Audio, got {type(given).__name__}")


def recording(given: msr.Audio, most_seconds: float) -> None:
    audio(given)
    if given.duration > most_seconds:
        raise msr.Refused(f"a turn lasts at most {most_seconds:g} s (max_turn_seconds)", code="too_long")


def seconds(given: object) -> None:
    if isinstance(given, bool) or not isinstance(given, int | float) or not given >= 0:
        raise invalid(f"seconds must be a number, 0 or more, not {reprlib.repr(given)}")


def message(given: object) -> None:
    if not isinstance(given, Message):
        raise invalid(f"expected a Message, got {type(given).__name__}")


def reply(messages: Sequence[Message] | None, settings: Iterable[str]) -> None:
    if wrong := [name for name in settings if name not in _OF_A_REPLY]:
        legal = ", ".join(_OF_A_REPLY)
        raise invalid(f"{reprlib.repr(wrong[0])} cannot be set for one reply; these can: {legal}")
    if messages is not None and not (
        isinstance(messages, Sequence) and all(isinstance(each, Message) for each in messages)
    ):
        raise invalid("messages must be a list of Message")
