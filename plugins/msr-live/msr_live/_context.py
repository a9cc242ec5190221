"""Keeps a talk well inside the model's context, so that a reply has room and few turns wait for a cut."""

import re
from collections.abc import Sequence

import msr_framework as msr
from msr_live._history import oldest_turns
from msr_live._messages import Message, content
from msr_live._requests import Answer
from msr_live._settings import Settings, can_reply

# Shares of the context. Cuts are few and large, since after each the model must read all the rest again.
# Most come after a reply, when nobody waits. One comes before a reply only if a long turn calls for it.
AFTER_A_REPLY, BEFORE_A_REPLY = 0.7, 0.75
_CUT_TO = 0.4
_TOKEN = re.compile(r"[A-Za-z]{1,4}|\S")
_TOKENS_AROUND_A_MESSAGE = 4


class Context:
    def __init__(self, engine: msr.Engine) -> None:
        limits = engine.limits_of("text") if can_reply(engine) else msr.Limits()
        #: Whether reading the talk ahead of time pays.
        self.has_cache = limits.cache_tokens > 0
        self._tokens = limits.context_tokens
        self._cut_short_at: int | None = None
        #: Each text that the model last counted, with its share of that count.
        self._counted: dict[str, float] = {}

    def learn(self, answer: Answer, made: Sequence[Message], usage: msr.Usage) -> None:
        total = usage.prompt_tokens + usage.completion_tokens
        if answer.was_too_long and self._cut_short_at:
            # The next prompt did not fit, so the last reply ended near the context's end.
            found = max(self._cut_short_at, total)
            self._tokens = min(found, self._tokens or found)
        self._cut_short_at = total if usage.stop_reason == "length" else None
        if not any(message.reasoning for message in made):
            total -= usage.reasoning_tokens or 0
        texts = [_preamble(answer.settings), *map(content, [*answer.kept, *made])]
        estimates = list(map(_estimate, texts))
        # A remote server may not have counted the prompt.
        scale = total / sum(estimates) if usage.prompt_tokens else 1
        self._counted = {text: scale * tokens for text, tokens in zip(texts, estimates, strict=True)}

    def to_drop(self, messages: Sequence[Message], settings: Settings, full_at: float) -> list[Message]:
        """The turns that should go, if the messages take more than that share of the context."""
        if (tokens := settings.context_tokens or self._tokens) is None:
            return []
        sizes = {message.id: self._size(content(message)) for message in messages}
        total = self._size(_preamble(settings)) + sum(sizes.values())
        if total <= full_at * tokens:
            return []
        return oldest_turns(messages, total - _CUT_TO * tokens, lambda message: sizes[message.id])

    def _size(self, text: str) -> float:
        return self._counted.get(text) or _estimate(text)


def _preamble(settings: Settings) -> str:
    return settings.instructions + "".join(map(str, settings.tools))


def _estimate(text: str) -> float:
    """On the high side for most tokenizers. Digits, signs and other scripts take far more than words do."""
    wide = len(text.encode(errors="replace")) - len(text)
    return _TOKENS_AROUND_A_MESSAGE + len(_TOKEN.findall(text)) + wide / 4
