"""The stage's config."""

import attrs
from attrs import validators

from msr_text.voice import VoiceConfig

_NOISE = validators.optional([validators.ge(0), validators.le(2)])


@attrs.frozen
class PiperOptions(VoiceConfig):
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
