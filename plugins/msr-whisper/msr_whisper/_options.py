"""What a request asks for, in Whisper's terms."""

from collections.abc import Sequence
from typing import Any

import attrs

import msr_framework as msr
from msr_vad.transcriber import Asked
from msr_whisper._vocabulary import Vocabulary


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


def options_for(asked: Asked, default: str, vocabulary: Vocabulary) -> Options:
    """`default` is the config's language. Raises `Refused`."""
    task = asked.task or vocabulary.default_task
    if task == "translate" and not vocabulary.multilingual:
        raise msr.Refused("this checkpoint cannot translate: it knows only English")
    possible = asked.choices(vocabulary.languages)
    if possible and asked.language.lower() in ("", "auto"):
        chosen = possible[0] if len(possible) == 1 else None
    else:
        chosen = vocabulary.language(asked.language or default)
    tokens, left_out = _prompt(asked.prompt, asked.keywords, vocabulary)
    among = possible or list(vocabulary.languages)
    return Options(chosen, among, task, tokens, asked.temperature, asked.timestamps, left_out)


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
