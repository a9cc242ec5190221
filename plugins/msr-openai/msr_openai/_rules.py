"""What each sampling, speech and transcription option may be, in a stage's config and in a request alike."""

import difflib
import reprlib
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

#: The legal values in words, and a test for them.
Rule = tuple[str, Callable[[Any], bool]]


def _number(least: float, most: float) -> Rule:
    return (
        f"a number from {least} to {most}",
        lambda value: (
            isinstance(value, Real) and not isinstance(value, bool) and least <= float(value) <= most
        ),
    )


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _count(least: int) -> Rule:
    return f"a whole number, {least} or more", lambda value: _is_whole(value) and value >= least


def _is_name(value: object) -> bool:
    return isinstance(value, str) and bool(value)


def _are_names(value: object) -> bool:
    return isinstance(value, list | tuple) and all(map(_is_name, value))


_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")
_NAMES: Rule = "a list of strings, none of them empty", _are_names
_FLAG: Rule = "true or false", lambda value: isinstance(value, bool)
_TABLE: Rule = "a mapping", lambda value: isinstance(value, Mapping)

SAMPLING: dict[str, Rule] = {
    "max_tokens": _count(1),
    "min_tokens": _count(0),
    "temperature": _number(0, 100),
    "top_p": _number(0, 1),
    "top_k": _count(0),
    "repetition_penalty": _number(0.01, 100),
    "presence_penalty": _number(-2, 2),
    "frequency_penalty": _number(-2, 2),
    "seed": ("a whole number", _is_whole),
    "stop": ("a string or a list of strings, none of them empty", lambda v: _is_name(v) or _are_names(v)),
    "tool_choice": (
        "auto, none, required or a tool's name",
        lambda value: _is_name(value) or isinstance(value, Mapping),
    ),
    "parallel_tool_calls": _FLAG,
    "json_schema": _TABLE,
    "reasoning_effort": (f"one of {', '.join(_EFFORTS)}", lambda value: value in _EFFORTS),
    "continue_final_message": _FLAG,
    "template": _TABLE,
    "stop_loops": _FLAG,
}
SPEECH: dict[str, Rule] = {
    "voice": ("a name", _is_name),
    "speaker": ("a name or a number", lambda value: _is_name(value) or _is_whole(value)),
    "speed": _number(0.25, 4),
    "instructions": ("text", lambda value: isinstance(value, str)),
}
TRANSCRIPTION: dict[str, Rule] = {
    "task": ("transcribe or translate", lambda value: value in ("transcribe", "translate")),
    "prompt": ("text", lambda value: isinstance(value, str)),
    "keywords": _NAMES,
    "languages": _NAMES,
    "temperature": _number(0, 1),
    "timestamps": ("segment or word", lambda value: value in ("segment", "word")),
}


def checked(options: Mapping[str, Any] | None, rules: Mapping[str, Rule], what: str) -> dict[str, Any]:
    """The options that are not None. Raises ValueError."""
    for key, value in (options or {}).items():
        if key not in rules:
            close = difflib.get_close_matches(str(key)[:100], rules, n=1)
            hint = f" (did you mean {close[0]!r}?)" if close else ""
            raise ValueError(f"unknown {what} key {reprlib.repr(key)}{hint}; the keys are {', '.join(rules)}")
        legal, holds = rules[key]
        if value is not None and not holds(value):
            raise ValueError(f"{key} must be {legal}, not {reprlib.repr(value)}")
    return {key: value for key, value in (options or {}).items() if value is not None}
