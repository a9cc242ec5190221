"""What a request asks for, beside its audio."""

import numbers
import reprlib
from collections.abc import Mapping
from typing import Any

import attrs

from msr_whisper._vocabulary import Vocabulary

_KEYS = ("task", "prompt", "temperature", "timestamps")


@attrs.frozen
class Options:
    #: None asks for detection.
    language: str | None
    task: str
    prompt: list[int]
    temperature: float
    timestamps: str | None


def read_options(given: Mapping[str, Any], language: str, vocabulary: Vocabulary) -> Options:
    """A key that is None counts as not given. Raises ValueError."""
    for key in given:
        if key not in _KEYS:
            raise ValueError(
                f"unknown transcription key {reprlib.repr(key)}; the keys are {', '.join(_KEYS)}"
            )
    values: dict[str, Any] = {
        "task": vocabulary.default_task,
        "prompt": "",
        "temperature": 0,
        "timestamps": None,
    }
    values |= {key: value for key, value in given.items() if value is not None}
    task, prompt, temperature, timestamps = (values[key] for key in _KEYS)
    if task not in ("transcribe", "translate"):
        raise _invalid("task", "'transcribe' or 'translate'", task)
    if task == "translate" and not vocabulary.multilingual:
        raise ValueError("this checkpoint cannot translate: it knows only English")
    if not isinstance(prompt, str):
        raise _invalid("prompt", "text", prompt)
    if (
        isinstance(temperature, bool)
        or not isinstance(temperature, numbers.Real)
        or not 0 <= float(temperature) <= 1
    ):
        raise _invalid("temperature", "a number from 0 to 1", temperature)
    if timestamps not in (None, "segment", "word"):
        raise _invalid("timestamps", "'segment' or 'word'", timestamps)
    tokens = vocabulary.prompt_tokens(prompt)
    return Options(vocabulary.language(language), task, tokens, float(temperature), timestamps)


def _invalid(key: str, wanted: str, value: object) -> ValueError:
    return ValueError(f"transcription.{key} must be {wanted}, not {reprlib.repr(value)}")
