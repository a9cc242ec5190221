"""Keeps a talk well inside the model's context, so that a reply has room and no turn waits for a cut."""

from collections.abc import Mapping, Sequence
from typing import Any

import msr_framework as msr
from msr_live._events import Usage
from msr_live._history import oldest_turns
from msr_live._messages import Message, size
from msr_live._requests import Answer
from msr_live._settings import Settings

# Shares of the context. Cuts are few and large, since after each the model must read all the rest again.
_CUT_AT, _CUT_TO = 0.7, 0.4
_DEFAULT_MAX_SEQ = 4096


def model_report(engine: msr.Engine, response: msr.Response) -> Mapping[str, Any]:
    """The diagnostics of the stage that wrote the reply, or else of the last one that counts tokens."""
    reports = response.stage_diagnostics
    ordered = [reports.get(stage, {}) for stage in [*_writers(engine), *reversed(list(reports))]]
    return next((report for report in ordered if "stop_reason" in report or "prompt_tokens" in report), {})


def usage_of(report: Mapping[str, Any]) -> Usage | None:
    counts = report.get("prompt_tokens"), report.get("completion_tokens")
    return Usage(counts[0], counts[1]) if counts[0] is not None and counts[1] is not None else None


def _writers(engine: msr.Engine) -> list[str]:
    sources = engine.config.terminals.get("text", ())
    return [source.partition(":")[0] for source in ([sources] if isinstance(sources, str) else sources)]


class Context:
    def __init__(self, engine: msr.Engine) -> None:
        stages = engine.config.stages.values()
        limits = [s.config.get("max_seq") or _DEFAULT_MAX_SEQ for s in stages if s.runner == "llm.backbone"]
        #: Whether reading the talk ahead of time pays. At an endpoint it would only be billed.
        self.has_cache = bool(limits) and not any(stage.runner == "openai.chat" for stage in stages)
        self._tokens: int | None = min(limits) if self.has_cache else None
        self._cut_short_at: int | None = None

    def to_drop(
        self, messages: Sequence[Message], answer: Answer, usage: Usage | None, cut_short: bool, now: Settings
    ) -> list[Message]:
        """The turns that should go after this answer."""
        if usage is None:
            return []
        total = usage.prompt_tokens + usage.completion_tokens
        if answer.dropped and self._cut_short_at:
            # The next prompt did not fit, so the last reply ended near the context's end.
            found = max(self._cut_short_at, total)
            self._tokens = min(found, self._tokens or found)
        self._cut_short_at = total if cut_short else None
        tokens = now.context_tokens or self._tokens
        if tokens is None or total <= _CUT_AT * tokens:
            return []
        characters = len(now.instructions) + len(str(now.tools)) + sum(map(size, messages))
        return oldest_turns(messages, characters * (1 - _CUT_TO * tokens / total))
