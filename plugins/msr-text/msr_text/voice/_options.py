"""A voice stage's config, and a request's `speech` options laid over it."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

import msr_framework as msr

_SPEECH_KEYS = ("voice", "speaker", "speed", "instructions")
_SLOWEST, _FASTEST = 0.25, 4.0


def _check_speaker(_config: object, _field: object, speaker: Any) -> None:
    if speaker is not None and type(speaker) not in (str, int):
        raise ValueError(f"'speaker' must be a name or a number, not {reprlib.repr(speaker)}")


def _check_speed(_config: object, _field: object, speed: Any) -> None:
    if isinstance(speed, bool) or not isinstance(speed, int | float) or not _SLOWEST <= speed <= _FASTEST:
        raise ValueError(f"'speed' must be a number from {_SLOWEST} to {_FASTEST}, not {reprlib.repr(speed)}")


@attrs.frozen
class VoiceConfig:
    """The keys that every voice stage has. A runner's config class derives from it."""

    voices: dict[str, msr.Artifact] = attrs.field(
        factory=dict, metadata={"help": "More voices for requests to choose from: names to artifacts."}
    )
    voice: str | None = attrs.field(
        default=None, metadata={"help": "The name of the voice for a request that names none."}
    )
    speaker: str | int | None = attrs.field(
        default=None,
        validator=_check_speaker,
        metadata={
            "help": "The name or number of the default voice's speaker, for a request that names none."
        },
    )
    speed: float = attrs.field(
        default=1.0,
        validator=_check_speed,
        metadata={"help": "The pace for a request that sets none, from 0.25 to 4."},
    )


@attrs.frozen
class Choice:
    """What a request asks for, with the config's defaults filled in."""

    #: One of the stage's `voices`.
    voice: str
    speaker: str | int | None = attrs.field(validator=_check_speaker)
    speed: float = attrs.field(validator=_check_speed)


def check_voice(name: object, voices: Sequence[str]) -> None:
    if name not in voices:
        raise ValueError(f"unknown voice {reprlib.repr(name)}; the voices are {', '.join(voices)}")


def choice_of(speech: Mapping[str, Any], config: VoiceConfig, voices: Sequence[str]) -> Choice:
    for key in speech:
        if key not in _SPEECH_KEYS:
            options = ", ".join(_SPEECH_KEYS)
            raise ValueError(f"unknown speech option {reprlib.repr(key)}; the options are {options}")
    given = {key: value for key, value in speech.items() if value is not None}
    if not isinstance(given.get("instructions", ""), str):
        raise ValueError(f"'instructions' must be text, not {reprlib.repr(given['instructions'])}")
    check_voice(voice := given.get("voice", voices[0]), voices)
    # Each voice has speakers of its own.
    speaker = given.get("speaker", config.speaker if voice == voices[0] else None)
    return Choice(voice, speaker, given.get("speed", config.speed))
