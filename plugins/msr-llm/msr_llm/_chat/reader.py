"""Sorts a reply's tokens into text, reasoning and tool calls, and says which tokens may come next."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import attrs
from tokenizers import Tokenizer

import msr_framework as msr
from msr_llm._chat.detokenizer import Detokenizer
from msr_llm._chat.formats import CallFormat
from msr_llm._chat.grammar import LEAD, Constraint, Mask
from msr_llm._chat.loops import LoopGuard
from msr_llm._chat.prompt import END_THINK, THINK
from msr_llm._chat.scanner import LooseScanner, Scanner
from msr_llm._config import Options
from msr_llm._engine.generation import Generation

StopReason = Literal["stop", "length", "tool_calls", "loop", "empty_input"]


@attrs.frozen(kw_only=True)
class Rules:
    """What one reply may look like."""

    options: Options
    eos: frozenset[int]
    markers: Mapping[int, str]
    """Control tokens that the reader must see, though the tokenizer would leave them out of the text."""
    context: list[int]
    """The last tokens of a message that the reply continues."""
    in_thought: bool
    """Whether the prompt has opened the reasoning section."""
    think_token: int | None
    """The token with which the model may open it, even if the reply is constrained."""
    separate_reasoning: bool
    form: CallFormat | None
    """Set if the model might write a call, whether it may or not."""
    call_starts: Mapping[str, str]
    """If no marker announces calls: each way in which one may begin, and the format's own way."""
    constraint: Constraint | None
    from_the_start: bool
    """Whether the constraint holds for the whole answer, and not only for a call that the model begins."""


class Reader:
    """`_read` is the method for the part of the reply that it is in."""

    def __init__(self, tokenizer: Tokenizer, rules: Rules, limit: int) -> None:
        self.count = 0
        #: How many of those were reasoning, with its tags.
        self.reasoning_count = 0
        self.stop_reason: StopReason | None = None
        self._rules, self._limit, self._least = rules, limit, rules.options.min_tokens
        self._tokens = Detokenizer(tokenizer)
        for token in rules.context:
            self._tokens.push(token)
        self._stops, self._thought = Scanner(rules.options.stop), Scanner([END_THINK])
        self._marker = rules.form.marker if rules.form else None
        self._calls = (
            LooseScanner(list(rules.call_starts))
            if rules.call_starts
            else Scanner([self._marker] if self._marker else [])
        )
        self._loops = LoopGuard() if rules.options.stop_loops and self._least < limit else None
        self._chunks: list[tuple[str, Any]] = []
        self._port, self._held, self._trims = "text", "", False
        self._has_thought = False
        #: The constraint, while it holds.
        self._holding: Constraint | None = None
        self._read: Callable[[str], None] = self._read_text if rules.context else self._read_start
        if rules.in_thought:
            self._begin_thought("" if rules.context else THINK + "\n")
        elif rules.from_the_start:
            self._begin_answer()

    @property
    def constrained(self) -> bool:
        return self._rules.constraint is not None

    def allowed(self) -> Mask | None:
        """The tokens that may come next, or None for all. Raises ValueError if the grammar gives up."""
        rules = self._rules
        if self._holding is not None:
            return self._holding.allowed(also=rules.think_token if self.count == 0 else None)
        if rules.constraint is not None and rules.from_the_start:
            return rules.constraint.all_but(rules.eos)
        return None

    def take(self, token: int) -> list[tuple[str, Any]]:
        """Counts a sampled token, and gives the chunks that may now be sent, each with its port."""
        rules, holding = self._rules, self._holding
        had_thought, was_thinking = self._has_thought, self._read == self._read_thought
        self.count += 1
        if token in rules.eos:
            self._end("stop")
        elif holding is not None and self.count == 1 and token == rules.think_token:
            self._holding = None
            self._begin_thought(THINK)
        else:
            if holding is not None:
                holding.take(token)
            self._read(rules.markers.get(token) or self._tokens.push(token))
            if holding is not None and holding.ended:
                self._end("stop")
        if was_thinking or self._has_thought != had_thought:
            self.reasoning_count = self.count
        if self.count >= self._limit:
            self._end("length")
        chunks, self._chunks = self._chunks, []
        return chunks

    def usage(self, generation: Generation) -> msr.Usage:
        """A reply that was cancelled has no stop reason of its own."""
        return msr.Usage(
            prompt_tokens=generation.prompt_end,
            completion_tokens=self.count,
            cached_tokens=generation.cached_tokens,
            reasoning_tokens=self.reasoning_count or None,
            stop_reason=self.stop_reason,
        )

    def _read_start(self, text: str) -> None:
        """Until it is clear whether the reply opens with reasoning, or with a call."""
        self._held += text
        start = self._held.lstrip()
        openings = [] if self._has_thought else [THINK]
        if self._marker and self.constrained:
            openings.append(self._marker)
        opening = next((it for it in openings if start.startswith(it)), None)
        if opening is None and any(it.startswith(start) for it in openings):
            return
        held, self._held, self._read = self._held, "", self._read_text
        if opening is None:
            self._read(held)
        elif opening == THINK:
            self._begin_thought(held[: held.index(THINK)] + THINK)
            self._read(start[len(THINK) :])
        else:
            self._begin_call(start)

    def _begin_thought(self, tag: str) -> None:
        self._read, self._has_thought = self._read_thought, True
        if self._rules.separate_reasoning:
            self._turn_to("reasoning")
        else:
            self._send(tag)

    def _read_thought(self, text: str) -> None:
        before, tag, after = self._thought.push(text)
        self._send(before)
        if not tag or self.stop_reason:
            return
        if self._rules.separate_reasoning:
            self._turn_to("text")
        else:
            self._send(tag)
        if self._rules.from_the_start:
            self._begin_answer()
        else:
            self._read = self._read_start
            self._read(after)

    def _read_text(self, text: str) -> None:
        before, marker, after = self._calls.push(text)
        self._send(before)
        if marker and not self.stop_reason:
            self._begin_call(self._rules.call_starts.get(marker, marker) + after)

    def _begin_call(self, start: str) -> None:
        if self._rules.constraint is None:
            # It may make no call, and one must never pass as text.
            return self._end("stop")
        self._flush()
        self._holding, self._read = self._rules.constraint, self._read_call
        return self._holding.begin(start)

    def _begin_answer(self) -> None:
        # JSON may well repeat itself or hold a stop string, and half of it is of no use.
        self._flush()
        self._holding, self._loops, self._stops = self._rules.constraint, None, Scanner(())
        self._read = self._read_call if self._rules.options.json_schema is None else self._read_json_or_call

    def _read_json_or_call(self, text: str) -> None:
        assert self._holding is not None
        holding, self._held = self._holding, self._held + text
        if not holding.may_be_calls:
            if start := LEAD.sub("", self._held, count=1):
                self._held, self._read = "", self._send
                self._send(start)
        elif not holding.may_be_json or LooseScanner(list(self._rules.call_starts)).push(self._held).match:
            holding.keep_to_calls()
            self._held, self._read = "", self._read_call

    def _read_call(self, text: str) -> None:
        """The constraint keeps a call's text."""

    def _send(self, text: str) -> None:
        if self._trims:
            text = text.lstrip()
            self._trims = not text
        if not text or self.stop_reason:
            return
        may_end, stop = self.count >= self._least, ""
        if self._port == "text":
            text, stop, _ = self._stops.push(text, may_end)
        if self._loops is not None:
            text = self._loops.push(text, may_end)
            if self._loops.looping:
                self.stop_reason = "loop"
            elif stop:
                text += self._loops.flush()
        if stop:
            self.stop_reason = self.stop_reason or "stop"
        if text:
            self._chunks.append((self._port, text))

    def _turn_to(self, port: str) -> None:
        self._flush()
        self._port, self._trims = port, True

    def _flush(self) -> None:
        if held := (self._loops.flush() if self._loops else "") + self._stops.flush():
            self._chunks.append((self._port, held))

    def _end(self, reason: StopReason) -> None:
        # At the token limit, a start that is not yet known to be JSON is left out.
        if self._read != self._read_json_or_call:
            self._send(self._held + self._thought.flush() + self._calls.flush())
        if self.stop_reason:
            return
        self._flush()
        self.stop_reason = reason
        if self._read == self._read_call and self._holding is not None and self._holding.complete:
            self._chunks.append(("tool_calls", self._holding.calls()))
            self.stop_reason = "tool_calls"
