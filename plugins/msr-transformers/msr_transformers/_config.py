"""The runners' config keys, and what a request may ask for beside its text."""

import reprlib
from collections.abc import Mapping
from typing import Any, Literal

import attrs
from attrs import validators

import msr_framework as msr

Precision = Literal["auto", "fp32"]
PRECISION_HELP = "auto is the fast path for the device; fp32 is the model as transformers runs it."
MAX_CHARACTERS = 200_000
TOO_LONG = "context_length_exceeded"

_POSITIVE = validators.optional(validators.gt(0))


def _key(default: Any, text: str, validator: Any = None) -> Any:
    return attrs.field(default=default, validator=validator, metadata={"help": text})


@attrs.frozen
class Model:
    precision: Precision = attrs.field(default="auto", metadata={"help": PRECISION_HELP})


@attrs.frozen
class Text(Model):
    max_tokens: int | None = _key(
        None, "The most that are read at once; by default, the checkpoint's.", _POSITIVE
    )
    max_characters: int = _key(MAX_CHARACTERS, "A longer text is refused, even to be cut.", _POSITIVE)


@attrs.frozen
class WholeText(Text):
    long_text: Literal["refuse", "pieces"] = _key("refuse", "What becomes of a text of over max_tokens.")


@attrs.frozen
class Embed(WholeText):
    prompts: Mapping[str, str] = _key(
        attrs.Factory(dict), "Texts to put first, by name, beside the checkpoint's."
    )


@attrs.frozen
class Rerank(WholeText):
    activation: Literal["auto", "sigmoid", "none"] = _key(
        "auto", "sigmoid gives scores from 0 to 1, and none the logits; auto is as the checkpoint says."
    )


@attrs.frozen
class ClassifyText(WholeText):
    top: int | None = _key(None, "How many of the best labels are in scores; by default, all.", _POSITIVE)


@attrs.frozen
class ClassifyImage(Model):
    top: int = _key(5, "How many of the best labels are in scores.", _POSITIVE)


@attrs.frozen
class Detect(Model):
    threshold: float = _key(0.5, "An object's score must be above it.", [validators.ge(0), validators.le(1)])


@attrs.frozen
class Speech(Model):
    languages: tuple[str, ...] = _key((), "The codes of the model's own language, which a request may name.")
    max_seconds: int = _key(4 * 3600, "Longer audio is refused.", _POSITIVE)


_OPTIONS = {"truncate": (bool, "true or false"), "prompt": (str, "a name"), "dimensions": (int, "an integer")}


def check_options(given: Mapping[str, Any], *keys: str) -> None:
    """None counts as not given."""
    for key, value in given.items():
        if key not in keys:
            raise msr.Refused(f"unknown option {reprlib.repr(key)}; choices: {', '.join(keys)}")
        kind, wanted = _OPTIONS[key]
        if value is not None and type(value) is not kind:
            raise msr.Refused(f"options.{key} must be {wanted}, not {reprlib.repr(value)}")


def check_text(name: str, text: str, max_characters: int) -> None:
    """What can be told before the tokenizer spends time on it, or fails for a whole batch."""
    if len(text) > max_characters:
        raise msr.Refused(
            f"the {name} has {len(text):,} characters, and the limit (max_characters) is {max_characters:,}",
            code=TOO_LONG,
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise msr.Refused(f"the {name} is not Unicode: it has a lone surrogate at {error.start}") from None
