"""The stages' configs, and a request's `sampling` options laid over them."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import attrs

import msr_framework as msr

Precision = Literal["auto", "bf16", "fp32"]

# The decoder makes 8 x 8 pixels of a latent, and 4 frames of each latent frame after the first.
PIXELS_PER_LATENT = 8
FRAMES_PER_LATENT = 4
# The denoiser always attends to this many positions of text.
TEXT_TOKENS = 512

_SAMPLING_KEYS = ("width", "height", "frames", "steps", "guidance", "seed", "negative_prompt")
_PRECISION_HELP = {"help": "auto is bf16 on a GPU and fp32 on a CPU."}

_Validator = Callable[[object, "attrs.Attribute[Any]", Any], None]


def _must_be(rule: str, holds: Callable[[Any], bool]) -> _Validator:
    def check(_config: object, field: "attrs.Attribute[Any]", value: Any) -> None:
        if not holds(value):
            raise ValueError(f"'{field.name}' must be {rule}, not {value!r}")

    return check


def _whole(rule: str, legal: range) -> _Validator:
    return _must_be(f"{rule} from {legal[0]} to {legal[-1]}", lambda n: type(n) is int and n in legal)


def _number(low: int, high: int) -> _Validator:
    return _must_be(f"a number from {low} to {high}", lambda x: type(x) in (int, float) and low <= x <= high)


_SIDE = _whole("a multiple of 16", range(16, 1921, 16))


@attrs.frozen
class EncoderConfig:
    negative_prompt: str = attrs.field(
        default="",
        validator=_must_be("text", lambda text: isinstance(text, str)),
        metadata={"help": "What the video should not look like, for a request that does not say."},
    )
    precision: Precision = attrs.field(default="auto", metadata=_PRECISION_HELP)


@attrs.frozen
class DenoiserConfig:
    width: int = attrs.field(default=832, validator=_SIDE, metadata={"help": "In pixels, a multiple of 16."})
    height: int = attrs.field(default=480, validator=_SIDE, metadata={"help": "In pixels, a multiple of 16."})
    frames: int = attrs.field(
        default=81,
        validator=_whole("one more than a multiple of 4,", range(1, 242, FRAMES_PER_LATENT)),
        metadata={"help": "The video's length, one more than a multiple of 4."},
    )
    steps: int = attrs.field(
        default=50, validator=_whole("a whole number", range(1, 201)), metadata={"help": "Denoising steps."}
    )
    guidance: float = attrs.field(
        default=5.0,
        validator=_number(1, 30),
        metadata={"help": "How hard to follow the prompt; 1 is no guidance, at half the cost."},
    )
    seed: int | None = attrs.field(
        default=None,
        validator=attrs.validators.optional(_whole("a whole number", range(2**63))),
        metadata={"help": "Seeds the starting noise; drawn for each request if unset."},
    )
    precision: Precision = attrs.field(default="auto", metadata=_PRECISION_HELP)


@attrs.frozen
class DecoderConfig:
    fps: int = attrs.field(
        default=16,
        validator=_whole("a whole number", range(1, 121)),
        metadata={"help": "Frames a second at playback; Wan 2.1 moves naturally at 16."},
    )


_Config = TypeVar("_Config", EncoderConfig, DenoiserConfig)


def with_sampling(config: _Config, seat: msr.Seat) -> _Config:
    """`config` with those of the request's options that belong to it."""
    sampling = (seat.inputs["sampling"].value if "sampling" in seat.inputs else None) or {}
    for key in sampling:
        if key not in _SAMPLING_KEYS:
            raise ValueError(f"unknown sampling key {key!r}; the keys are {', '.join(_SAMPLING_KEYS)}")
    own = attrs.fields_dict(type(config))
    changes: dict[str, Any] = {k: v for k, v in sampling.items() if k in own and v is not None}
    return attrs.evolve(config, **changes)
