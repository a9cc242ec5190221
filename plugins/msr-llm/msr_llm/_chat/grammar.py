"""Holds a reply to a schema or to its tools, with llguidance."""

import functools
import itertools
import logging
import re
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import attrs
import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray
from tokenizers import Tokenizer

from msr_llm._chat.arguments import ArgumentsLark
from msr_llm._chat.formats import GENERAL, ID_PATTERN, betweens, openings, parts_of, read_calls
from msr_llm._chat.lark import Lark, literal
from msr_llm._chat.marks import ID, NAME, Codes, split
from msr_llm._chat.repeats import KeyGuard, Quotes
from msr_llm._chat.scalars import LIMITS, reason
from msr_llm._chat.schemas import Budget, as_json, read_schema
from msr_llm._chat.tools import Tool
from msr_llm._chat.values import Value
from msr_llm._model.replies import CallFormat, ThoughtMarks

_log = logging.getLogger("msr_llm")
Mask = NDArray[np.int32]
#: What a model may write before its JSON, out of habit. It is no part of the reply.
LEAD = re.compile(r"\s*(`+[a-z]*\s*)?")
_LEAD = r'GAP? ("```" "json"? /\r?\n/)?'
_RECENT = 32


@attrs.frozen(eq=False)
class _Compiled:
    """A grammar at its start."""

    matcher: LLMatcher
    quotes: Quotes | None
    """Set if it has JSON with keys that it does not name, and so could repeat."""
    tools: Mapping[str, Value]


class Constraint:
    """One reply's way through the grammar that it turns out to follow: JSON, calls or a thought's opening."""

    def __init__(
        self,
        json: _Compiled | None,
        calls: _Compiled | None,
        thought: _Compiled | None,
        words: LLTokenizer,
        controls: Mapping[str, int],
        form: CallFormat,
        vocab: int,
    ) -> None:
        # While a waiting request keeps these, the lane does not have to compile them again.
        self._json, self._calls, self._thought = json, calls, thought
        self._words, self._controls, self._form = words, controls, form
        self._size = -(-vocab // 32)
        self._start(json, calls, thought)

    def _start(self, *grammars: _Compiled | None) -> None:
        self._matchers = {it: it.matcher.deep_copy() for it in grammars if it}
        self._taken: list[int] = []
        self._guard = next((KeyGuard(it.quotes) for it in self._matchers if it.quotes), None)

    def start_after_thought(self) -> None:
        self._start(self._json, self._calls)

    @property
    def may_be_json(self) -> bool:
        return self._json in self._matchers

    @property
    def may_be_calls(self) -> bool:
        return self._calls in self._matchers

    @property
    def may_be_thought(self) -> bool:
        return self._thought in self._matchers

    @property
    def opened_thought(self) -> bool:
        return any(it is self._thought and matcher.is_accepting() for it, matcher in self._matchers.items())

    def keep_to_calls(self) -> None:
        self._matchers = {it: matcher for it, matcher in self._matchers.items() if it is self._calls}

    @property
    def complete(self) -> bool:
        return any(matcher.is_accepting() for matcher in self._matchers.values())

    @property
    def ended(self) -> bool:
        """Whether nothing more can follow."""
        return all(matcher.is_stopped() for matcher in self._matchers.values())

    def calls(self) -> list[dict[str, Any]]:
        assert self._calls is not None
        codes, text = Codes(self._controls, parts_of(self._form)), ""
        for code, run in itertools.groupby(self._taken, codes.of_token.get):
            tokens = list(run)
            text += code * len(tokens) if code else self._words.decode_str(tokens)
        return read_calls(self._form, text, self._calls.tools, codes)

    def allowed(self) -> Mask:
        masks = (bytearray(it.compute_bitmask()) for it in self._matchers.values())
        bits, *others = (np.frombuffer(mask, np.uint8) for mask in masks)
        self._check()
        for other in others:
            bits |= other
        bits = bits[: 4 * self._size]
        guard = self._guard if any(it.quotes for it in self._matchers) else None
        if guard is not None and (barred := guard.barred()):
            fewer = bits & self.all_but(barred).view(np.uint8)
            # A pattern may leave no other key.
            bits = fewer if fewer.any() else bits
        return bits.view(np.int32)

    def all_but(self, tokens: Collection[int]) -> Mask:
        bits = bytearray(b"\xff" * 4 * self._size)
        for token in tokens:
            bits[token // 8] &= ~(1 << token % 8)
        return np.frombuffer(bits, np.int32)

    def take(self, token: int) -> None:
        if len(self._matchers) > 1:
            fitting = {
                it: matcher for it, matcher in self._matchers.items() if matcher.validate_tokens([token])
            }
            self._matchers = fitting or self._matchers
        for matcher in self._matchers.values():
            matcher.consume_token(token)
        self._check()
        self._taken.append(token)
        if self._guard is not None:
            self._guard.take(self._words.decode_bytes([token]))

    def begin(self, text: str) -> None:
        """Takes the start of a call that was written freely, as far as it fits."""
        tokens: list[int] = []
        for index, part in enumerate(split(text, self._controls)):
            letters = (token for letter in part for token in self._words.greedy_tokenize(letter))
            tokens += [self._controls[part]] if index % 2 else letters
        for token in tokens[: max(matcher.validate_tokens(tokens) for matcher in self._matchers.values())]:
            self.take(token)

    def _check(self) -> None:
        for matcher in self._matchers.values():
            if matcher.is_error():
                raise ValueError(f"the schema is too hard to follow: {reason(matcher)}")


class Grammars:
    """Compiles grammars for one vocabulary, and keeps the last few. Safe to use from several threads."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, eos: Collection[int], marks: ThoughtMarks) -> None:
        self._tokenizer, self._vocab, self._eos, self._marks = tokenizer, vocab, sorted(eos), marks
        self._compiled = weakref.WeakValueDictionary[Hashable, _Compiled]()
        self._recent: list[_Compiled] = []

    @functools.cached_property
    def _words(self) -> LLTokenizer:
        # Made at first use, since it takes a good part of a second.
        size = max(self._vocab, self._tokenizer.get_vocab_size())
        return LLTokenizer(self._tokenizer.to_str(), n_vocab=size, eos_token=self._eos or None)

    @functools.cached_property
    def _controls(self) -> dict[str, int]:
        """The tokens that a grammar can name only by their number."""
        added = self._tokenizer.get_added_tokens_decoder()
        return {token.content: n for n, token in added.items() if self._words.is_special_token(n)}

    @functools.cached_property
    def _quotes(self) -> Quotes:
        return Quotes(self._words.decode_bytes([token]) for token in range(self._vocab))

    def constraint(
        self,
        schema: Mapping[str, Any] | None,
        tools: Sequence[Tool],
        form: CallFormat,
        *,
        parallel: bool,
        may_think: bool,
    ) -> Constraint:
        """For a reply that is JSON or calls, whichever of the two are given. Raises ValueError."""
        # First, since the time to make the vocabulary is not the request's fault.
        thought = self._compile(self._marks, self._for_thought)
        budget, json, calls = Budget(len(tools)), None, None
        # Not one grammar: where a call starts as JSON does, its lexer would always settle for the call.
        if schema is not None:
            with _blaming("json_schema"):
                text = as_json(schema)
                json = self._compile(text, lambda: self._for_json(text, budget))
        if tools:
            offers = tuple(map(_offer, tools))
            key = offers, form, parallel
            calls = self._compile(key, lambda: self._for_calls(offers, form, parallel, budget))
        return Constraint(
            json, calls, thought if may_think else None, self._words, self._controls, form, self._vocab
        )

    def _compile(self, key: Hashable, make: Callable[[], _Compiled]) -> _Compiled:
        if (compiled := self._compiled.get(key)) is None:
            compiled = self._compiled[key] = make()
        self._recent = [compiled, *(it for it in self._recent if it is not compiled)][:_RECENT]
        return compiled

    def _started(self, lark: Lark, start: str, tools: Mapping[str, Value]) -> _Compiled:
        matcher = LLMatcher(self._words, lark.text(start), log_level=0, limits=LIMITS)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(f"the schema is too hard to follow: {reason(matcher)}")
        could_repeat = lark.is_open and not isinstance(lark, ArgumentsLark)
        return _Compiled(matcher, self._quotes if could_repeat else None, tools)

    def _for_thought(self) -> _Compiled:
        lark = Lark(self._controls)
        return self._started(lark, f"GAP? {lark.spaced(self._marks.opening)} GAP?", {})

    def _for_json(self, schema: str, budget: Budget) -> _Compiled:
        lark, value = Lark(self._controls), read_schema(schema, budget, _refuse)
        heading = _optional(lark, self._marks.again, self._marks.answer)
        # Nothing closes a number, and a model that may not end its line would add digits instead.
        end = '"\\n"?' if any(it["type"] in ("integer", "number") for it in value.scalars) else ""
        return self._started(lark, f"{heading} {_LEAD} {lark.value(value)} {end}", {})

    def _for_calls(
        self, offers: Sequence[tuple[str, str, bool]], form: CallFormat, parallel: bool, budget: Budget
    ) -> _Compiled:
        # Some vocabularies have thousands, and each key's marks are searched for them.
        written = "".join([*parts_of(form), *attrs.astuple(self._marks)])
        controls = {text: number for text, number in self._controls.items() if text in written}
        lark = ArgumentsLark(controls, form.arguments) if form.arguments else Lark(controls)
        calls, tools = [], {}
        for name, parameters, strict in offers:
            with _blaming(f"the tool {name!r}"):
                lapses: list[str] = []
                value = read_schema(parameters, budget, _refuse if strict else lapses.append)
                value = tools[name] = value or read_schema('{"type": "object"}', budget, _refuse)
                arguments = (
                    lark.arguments(value) if isinstance(lark, ArgumentsLark) else f"GAP? {lark.value(value)}"
                )
                between = _any(lark, [it.replace(NAME, name) for it in betweens(form)])
                calls.append(f"{literal(name)} {between} {arguments}")
            if lapses:
                _log.warning("calls of the tool %r are held to only part of its schema: %r", name, lapses[0])
        call, end = (
            lark.rule(calls),
            f"GAP? {_any(lark, [form.closing.strip()])}" * bool(form.closing.strip()),
        )
        if parallel and form.separator:
            # A model that begins a new line may mean to end there, as well as to make another call.
            may_go_on = form.separator.startswith(form.closing)
            end = f"(GAP? {_any(lark, [form.separator.lstrip()])} {call})* {end} {'GAP?' * may_go_on}"
        # To the model, a call in the general format is text.
        heading = _optional(lark, self._marks.again, self._marks.answer * (form == GENERAL))
        opening = _any(lark, [it.lstrip() for it in openings(form)])
        # After a thought, some leave more empty lines than one gap holds.
        return self._started(lark, f"{heading} GAP? GAP? {opening} {call} {end}", tools)


def _optional(lark: Lark, *marks: str) -> str:
    return " ".join(f"(GAP? {lark.spaced(mark)})?" for mark in marks if mark)


def _any(lark: Lark, parts: Sequence[str]) -> str:
    """One of these parts of a call's format. At its ends, white space must not pass for a part of a name."""

    def spaced(part: str) -> str:
        within = f" /{ID_PATTERN}/ ".join(map(lark.spaced, part.split(ID)))
        is_open = part.strip() and (part[-1].isspace() or part[-1] in ",[")
        return "GAP? " * part[:1].isspace() + within + " GAP?" * bool(is_open)

    choices = [spaced(part) or '""' for part in parts]
    return choices[0] if len(choices) == 1 else f"({' | '.join(choices)})"


def _offer(tool: Tool) -> tuple[str, str, bool]:
    name = tool["function"]["name"]
    with _blaming(f"the tool {name!r}"):
        return name, as_json(tool["function"]["parameters"]), tool.strict


def _refuse(lapse: str) -> None:
    raise ValueError(lapse)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name} cannot be used: {error}") from None
