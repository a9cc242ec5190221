"""Sorts a reply's tokens into text, reasoning and tool calls, and says which tokens may come next."""

import re
from collections.abc import Callable
from typing import Any, Literal

from tokenizers import Tokenizer

import msr_framework as msr
from msr_llm._chat.detokenizer import Detokenizer
from msr_llm._chat.grammar import LEAD, Constraint, Mask
from msr_llm._chat.loops import LoopGuard
from msr_llm._chat.marks import MARKER, THINK, after, has_code, may_become, without_codes
from msr_llm._chat.rules import Rules
from msr_llm._chat.scanner import LooseScanner, Scanner
from msr_llm._engine.generation import Generation

StopReason = Literal["stop", "length", "tool_calls", "loop", "empty_input"]
#: In characters. What goes on for longer is words, whose heading the model did not end.
_LONGEST_HEADING = 100


class Reader:
    """`_read` is the method for the part of the reply that it is in."""

    def __init__(self, tokenizer: Tokenizer, rules: Rules, limit: int) -> None:
        self.count = 0
        #: How many of those were reasoning, with its marks.
        self.reasoning_count = 0
        self.stop_reason: StopReason | None = None
        self._rules, self._limit, self._least = rules, limit, rules.options.min_tokens
        self._posts, self._marks = rules.signposts, rules.signposts.marks
        self._tokens = Detokenizer(tokenizer)
        for token in rules.context:
            self._tokens.push(token)
        self._stops, self._thought = Scanner(rules.options.stop), Scanner([self._marks.closing])
        self._markers = Scanner([*self._posts.turns, *self._posts.call_markers])
        self._starts = LooseScanner(list(rules.call_starts))
        self._loops = LoopGuard() if rules.options.stop_loops and self._least < limit else None
        self._chunks: list[tuple[str, Any]] = []
        self._port, self._held, self._trims = "text", "", False
        self._has_thought = False
        #: How many tokens came before the heading that is being read.
        self._before_heading = 0
        #: The constraint, while it holds.
        self._holding: Constraint | None = None
        self._read: Callable[[str], None] = self._read_text if rules.context else self._read_heading
        if rules.in_thought:
            self._begin_thought("" if rules.context else THINK.opening + "\n")
        elif rules.from_the_start:
            self._begin_answer()

    @property
    def constrained(self) -> bool:
        return self._rules.constraint is not None

    def allowed(self) -> Mask | None:
        """The tokens that may come next, or None for all. Raises ValueError if the grammar gives up."""
        rules = self._rules
        if self._holding is not None:
            return self._holding.allowed()
        if rules.constraint is not None and rules.from_the_start:
            return rules.constraint.all_but(rules.eos)
        return None

    def take(self, token: int) -> list[tuple[str, Any]]:
        """Counts a sampled token, and gives the chunks that may now be sent, each with its port."""
        holding = self._holding
        self.count += 1
        self.reasoning_count += self._read == self._read_thought
        if token in self._rules.eos:
            self._end("stop")
        else:
            if holding is not None:
                holding.take(token)
            self._read(self._posts.codes.of_token.get(token) or self._tokens.push(token))
            if holding is not None and holding is self._holding and holding.ended:
                self._end("stop")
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

    def _read_heading(self, text: str) -> None:
        """Until it is clear whether reasoning, a call or text comes next."""
        held, self._held = self._held + text, ""
        for heading, go_on in self._headings():
            if (rest := after(held, heading)) is not None:
                return go_on(held[: len(held) - len(rest)], rest)
            if may_become(held, heading):
                self._held = held
                return None
        start = held.lstrip()
        if (turn := next(filter(start.startswith, self._posts.turns), None)) is None:
            return self._to_text("", held)
        if self._posts.heading_end:
            return self._read_odd_heading(start)
        return (self._to_text if self._marks.answer else self._to_thought)("", start[len(turn) :])

    def _headings(self) -> list[tuple[str, Callable[[str, str], None]]]:
        """What may stand here, each with a method that takes it and the text after it."""
        marks, posts = self._marks, self._posts
        passed = (marks.again, marks.closing, marks.answer_end) if marks.answer else ()
        calls = [*(posts.call_markers if self.constrained else ()), *posts.call_headings, posts.addressing]
        headings: list[tuple[str, Callable[[str, str], None]]] = [
            (marks.opening if posts.turns or not self._has_thought else "", self._to_thought),
            (marks.answer, self._to_text),
            *((it, lambda _, rest: self._read_heading(rest)) for it in passed),
            *((it, lambda heading, rest: self._begin_call((heading + rest).lstrip())) for it in calls),
        ]
        return [it for it in headings if it[0]]

    def _read_odd_heading(self, held: str) -> None:
        """Models stray from their template's headings, as with another channel, or a tool of their own."""
        heading, end, rest = held.partition(self._posts.heading_end)
        if (addressing := self._posts.addressing) and addressing in heading:
            return self._begin_call(held[held.index(addressing) :])
        if not end and len(held) <= _LONGEST_HEADING:
            self._held = held
            return None
        thinking, answering = (
            set(re.findall(r"\w+", MARKER.sub(" ", it))) for it in (self._marks.opening, self._marks.answer)
        )
        go_on = self._to_thought if any(it in heading for it in thinking - answering) else self._to_text
        return go_on("", rest if end else without_codes(MARKER.sub("", held)))

    def _to_text(self, heading: str, rest: str) -> None:
        self._read = self._read_text
        self._read(rest)

    def _to_thought(self, heading: str, rest: str) -> None:
        self._begin_thought(heading[: len(heading) - len(heading.lstrip())] + THINK.opening)
        self._read(rest)

    def _begin_thought(self, tag: str) -> None:
        self._read, self._has_thought = self._read_thought, True
        self.reasoning_count += self.count - self._before_heading
        if self._rules.separate_reasoning:
            self._turn_to("reasoning")
        else:
            self._send(tag)

    def _read_thought(self, text: str) -> None:
        before, closing, rest = self._thought.push(text)
        self._send(before)
        if not closing or self.stop_reason:
            return
        if self._rules.separate_reasoning:
            self._turn_to("text")
        else:
            self._send(THINK.closing)
        self._before_heading = self.count
        if self._rules.constraint is not None and self._rules.from_the_start:
            self._rules.constraint.start_after_thought()
            self._begin_answer()
        else:
            self._read = self._read_heading
            self._read(rest)

    def _read_text(self, text: str) -> None:
        before, marker, rest = self._markers.push(text)
        before, start, begun = self._starts.push(before)
        self._send(before + (self._starts.flush() if marker else ""))
        if self.stop_reason:
            return
        if start:
            self._begin_call(self._rules.call_starts[start] + begun + marker + rest + self._markers.flush())
        elif marker in self._posts.turns:
            self._read, self._before_heading = self._read_heading, self.count - 1
            self._read(marker + rest)
        elif marker:
            self._begin_call(marker + rest)

    def _begin_call(self, start: str) -> None:
        if self._rules.constraint is None:
            # It may make no call, and one must never pass as text.
            return self._end("stop")
        self._flush()
        self._holding, self._read = self._rules.constraint, self._read_call
        return self._holding.begin(self._posts.codes.spelt(start))

    def _begin_answer(self) -> None:
        # JSON may well repeat itself or hold a stop string, and half of it is of no use.
        self._flush()
        self._holding, self._loops, self._stops = self._rules.constraint, None, Scanner(())
        self._read = self._read_held

    def _read_held(self, text: str) -> None:
        """Until the constraint shows whether this is reasoning, JSON or a call."""
        assert self._holding is not None
        holding, self._held = self._holding, self._held + text
        if holding.opened_thought:
            self._holding, self._held = None, ""
            self._begin_thought(THINK.opening)
        elif holding.may_be_thought:
            return
        elif holding.may_be_calls:
            if not holding.may_be_json or LooseScanner(list(self._rules.call_starts)).push(self._held).match:
                holding.keep_to_calls()
                self._held, self._read = "", self._read_call
        elif start := self._start_of_json():
            self._held, self._read = "", self._send
            self._send(start)

    def _start_of_json(self) -> str:
        text = self._held
        for mark in (self._marks.again, self._marks.answer):
            if may_become(text, mark):
                return ""
            text = text if (rest := after(text, mark)) is None else rest
        return LEAD.sub("", text, count=1)

    def _read_call(self, text: str) -> None:
        """The constraint keeps a call's text."""

    def _send(self, text: str) -> None:
        text = without_codes(text)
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
        held = self._held + self._starts.flush() + self._markers.flush()
        # What was cut off on its way to being a mark or a call is no text, and nor is a start not yet JSON.
        cut_off = reason == "length" and len(held.strip()) > 1
        in_heading = self._read == self._read_heading and self._marks.answer
        is_mark = has_code(held) or (in_heading and (reason == "length" or MARKER.match(held.lstrip())))
        self._send(
            self._thought.flush() + ("" if cut_off or is_mark or self._read == self._read_held else held)
        )
        if self.stop_reason:
            return
        self._flush()
        self.stop_reason = reason
        if self._read == self._read_call and self._holding is not None and self._holding.complete:
            self._chunks.append(("tool_calls", self._holding.calls()))
            self.stop_reason = "tool_calls"
