"""What a request asks for, beside its audio."""

import numbers
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from msr_whisper._vocabulary import Vocabulary

_KEYS = ("task", "prompt", "keywords", "languages", "temperature", "timestamps")


@attrs.frozen
class Options:
    #: None asks for detection.
    language: str | None
    #: Those that detection chooses among.
    languages: list[str]
    task: str
    prompt: list[int]
    temperature: float
    timestamps: str | None
    #: For the diagnostics: what did not fit into the prompt.
    left_out: dict[str, Any]


def read_options(given: Mapping[str, Any], language: str, default: str, vocabulary: Vocabulary) -> Options:
    """`language` is the request's and `default` the config's. None counts as not given. Raises ValueError."""
    for key in given:
        if key not in _KEYS:
            raise ValueError(
                f"unknown transcription key {reprlib.repr(key)}; the keys are {', '.join(_KEYS)}"
            )
    values: dict[str, Any] = {
        "task": vocabulary.default_task,
        "prompt": "",
        "keywords": [],
        "languages": [],
        "temperature": 0,
        "timestamps": None,
    }
    values |= {key: value for key, value in given.items() if value is not None}
    task, prompt, keywords, languages, temperature, timestamps = (values[key] for key in _KEYS)
    if task not in ("transcribe", "translate"):
        raise _invalid("task", "'transcribe' or 'translate'", task)
    if task == "translate" and not vocabulary.multilingual:
        raise ValueError("this checkpoint cannot translate: it knows only English")
    if not isinstance(prompt, str):
        raise _invalid("prompt", "text", prompt)
    for key in ("keywords", "languages"):
        if not isinstance(values[key], list | tuple) or not all(isinstance(one, str) for one in values[key]):
            raise _invalid(key, "a list of texts", values[key])
    if (
        isinstance(temperature, bool)
        or not isinstance(temperature, numbers.Real)
        or not 0 <= float(temperature) <= 1
    ):
        raise _invalid("temperature", "a number from 0 to 1", temperature)
    if timestamps not in (None, "segment", "word"):
        raise _invalid("timestamps", "'segment' or 'word'", timestamps)
    possible = sorted({vocabulary.code(name) for name in set(languages)})
    if possible and language.lower() in ("", "auto"):
        chosen = possible[0] if len(possible) == 1 else None
    else:
        chosen = vocabulary.language(language or default)
    tokens, left_out = _prompt(prompt, keywords, vocabulary)
    return Options(
        chosen, possible or list(vocabulary.languages), task, tokens, float(temperature), timestamps, left_out
    )


def _prompt(text: str, keywords: Sequence[str], vocabulary: Vocabulary) -> tuple[list[int], dict[str, Any]]:
    """The first keywords, then the end of the text. If both are long, each has half the room."""
    limit, tokens = vocabulary.longest_prompt, vocabulary.prompt_tokens(text)
    words = [word for word in map(str.strip, keywords) if word]
    listed: list[int] = []
    left_out: dict[str, Any] = {}
    for index, word in enumerate(words):
        more = vocabulary.prompt_tokens(word + ("," if index < len(words) - 1 else "."))
        if len(listed) + len(more) > limit - min(len(tokens), limit // 2):
            left_out["unused_keywords"] = len(words) - index
            break
        listed += more
    if (excess := len(listed) + len(tokens) - limit) > 0:
        tokens, left_out["prompt_cut"] = tokens[excess:], True
    return listed + tokens, left_out


def _invalid(key: str, wanted: str, value: object) -> ValueError:
    return ValueError(f"transcription.{key} must be {wanted}, not {reprlib.repr(value)}")
