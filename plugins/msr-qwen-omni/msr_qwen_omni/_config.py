"""The stages' config classes."""

from typing import Any, Literal

import attrs
from attrs.validators import and_, ge, gt, le, optional

from msr_llm.parts import ChatSampling

Precision = Literal["auto", "bf16", "fp32"]
_PRECISION = {"help": "The weights' format; auto is bf16 on a GPU and fp32 on a CPU."}


def _key(default: object, text: str, *validators: Any) -> Any:
    return attrs.field(default=default, validator=and_(*validators), metadata={"help": text})


@attrs.frozen(kw_only=True)
class AudioConfig:
    precision: Precision = attrs.field(default="auto", metadata=_PRECISION)
    max_seconds: float = _key(300.0, "Longer audio is refused. A second takes 13 tokens.", gt(0))


@attrs.frozen(kw_only=True)
class VisionConfig:
    precision: Precision = attrs.field(default="auto", metadata=_PRECISION)
    max_tokens: int = _key(2304, "A larger image is scaled down to this many 32-pixel squares.", ge(4))


@attrs.frozen(kw_only=True)
class ThinkerConfig(ChatSampling):
    precision: Precision = attrs.field(default="auto", metadata=_PRECISION)
    max_seq: int = _key(4096, "Tokens of prompt, audio, image and reply that a seat can hold.", ge(2))
    cache_tokens: int | None = _key(
        None, "The positions that all requests share; by default max_batch * max_seq."
    )
    system_prompt: str | None = _key(None, "The system message of a request whose messages bring none.")

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        # The engine would say so too, but only after the weights have loaded.
        if self.cache_tokens is not None and self.cache_tokens < self.max_seq:
            raise ValueError(f"cache_tokens ({self.cache_tokens}) must be at least max_seq ({self.max_seq})")


@attrs.frozen(kw_only=True)
class TalkerConfig:
    precision: Precision = attrs.field(default="auto", metadata=_PRECISION)
    speaker: str = _key("Ethan", "The voice of a request that names none.")
    max_prompt: int = _key(4096, "Tokens of the user's turns that a seat can hold.", ge(1))
    max_frames: int | None = _key(
        None, "Speech is cut after this many frames of 80 ms. Unset, over 4096 are refused.", optional(ge(1))
    )
    temperature: float = _key(0.9, "0 takes the likeliest codes; higher is more random.", ge(0), le(100))
    repetition_penalty: float = _key(1.05, "Above 1, a code that has been used is less likely.", gt(0))


@attrs.frozen(kw_only=True)
class VocoderConfig:
    precision: Precision = attrs.field(default="auto", metadata=_PRECISION)
    first_window: int = _key(
        4, "Frames of 80 ms in the first chunk; each later one has twice as many.", ge(1)
    )
    max_window: int = _key(24, "The most frames in a chunk.", ge(1))
