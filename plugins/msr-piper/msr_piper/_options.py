"""The stage's config, and a request's `speech` options laid over it."""

from collections.abc import Mapping
from typing import Any

import attrs
from attrs import validators

_SPEECH_KEYS = ("speaker", "speed")
_SLOWEST, _FASTEST = 0.25, 4.0
_NOISE = validators.optional([validators.ge(0), validators.le(2)])


def _check_speaker(_config: object, _field: object, speaker: Any) -> None:
    if speaker is not None and type(speaker) not in (str, int):
        raise ValueError(f"'speaker' must be a name or a number, not {speaker!r}")


def _check_speed(_config: object, _field: object, speed: object) -> None:
    if isinstance(speed, bool) or not isinstance(speed, int | float) or not _SLOWEST <= speed <= _FASTEST:
        raise ValueError(f"'speed' must be a number from {_SLOWEST} to {_FASTEST}, not {speed!r}")


@attrs.frozen
class VoiceConfig:
    speaker: str | int | None = attrs.field(
        default=None,
        validator=_check_speaker,
        metadata={"help": "The name or number of the speaker, for a request that names none."},
    )
    speed: float = attrs.field(
        default=1.0,
        validator=_check_speed,
        metadata={"help": "The pace for a request that sets none, from 0.25 to 4."},
    )
    noise_scale: float | None = attrs.field(
        default=None,
        validator=_NOISE,
        metadata={"help": "Random variation in tone, from 0 to 2; the voice's own if unset."},
    )
    noise_w_scale: float | None = attrs.field(
        default=None,
        validator=_NOISE,
        metadata={"help": "Random variation in rhythm, likewise. With both at 0, speech is repeatable."},
    )


def with_speech(config: VoiceConfig, speech: Mapping[str, Any]) -> VoiceConfig:
    for key in speech:
        if key not in _SPEECH_KEYS:
            raise ValueError(f"unknown speech option {key!r}; the options are {', '.join(_SPEECH_KEYS)}")
    return attrs.evolve(config, **{key: value for key, value in speech.items() if value is not None})
