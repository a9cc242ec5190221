"""Holds a reply to a schema or to its tools, with llguidance."""

import functools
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

from msr_llm._chat.formats import CallFormat, pieces
from msr_llm._chat.lark import Lark, literal
from msr_llm._chat.repeats import KeyGuard, Quotes
from msr_llm._chat.scalars import LIMITS, reason
from msr_llm._chat.schemas import Budget, as_json, read_schema
from msr_llm._chat.tools import Tool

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
    """Set if it has keys that it does not name, and so could repeat."""


class Constraint:
    """One reply's way through a grammar, or through whichever of two it turns out to follow."""

    def __init__(
        self,
        json: _Compiled | None,
        calls: _Compiled | None,
        words: LLTokenizer,
        controls: Mapping[str, int],
        form: CallFormat,
        vocab: int,
    ) -> None:
        # While a waiting request keeps these, the lane does not have to compile them again.
        self._compiled = json, calls
        self._json, self._calls = (it.matcher.deep_copy() if it else None for it in self._compiled)
        self._matchers = [it for it in (self._json, self._calls) if it is not None]
        self._words, self._controls, self._form = words, controls, form
        self._size = -(-vocab // 32)
        self._taken: list[int] = []
        self._guard = next((KeyGuard(it.quotes) for it in self._compiled if it and it.quotes), None)

    @property
    def may_be_json(self) -> bool:
        return self._json in self._matchers

    @property
    def may_be_calls(self) -> bool:
        return self._calls in self._matchers

    def keep_to_calls(self) -> None:
        self._matchers = [it for it in self._matchers if it is self._calls]

    @property
    def complete(self) -> bool:
        return any(matcher.is_accepting() for matcher in self._matchers)

    @property
    def ended(self) -> bool:
        """Whether nothing more can follow."""
        return all(matcher.is_stopped() for matcher in self._matchers)

    def calls(self) -> list[dict[str, Any]]:
        controls = {number: text.encode() for text, number in self._controls.items()}
        written = b"".join(controls.get(it) or self._words.decode_bytes([it]) for it in self._taken)
        return self._form.read(written.decode())

    def allowed(self, also: int | None = None) -> Mask:
        bits, *others = (np.frombuffer(bytearray(it.compute_bitmask()), np.uint8) for it in self._matchers)
        self._check()
        for other in others:
            bits |= other
        bits = bits[: 4 * self._size]
        if self._guard is not None and (barred := self._guard.barred()):
            fewer = bits & self.all_but(barred).view(np.uint8)
            # A pattern may leave no other key.
            bits = fewer if fewer.any() else bits
        if also is not None:
            bits[also // 8] |= 1 << also % 8
        return bits.view(np.int32)

    def all_but(self, tokens: Collection[int]) -> Mask:
        bits = bytearray(b"\xff" * 4 * self._size)
        for token in tokens:
            bits[token // 8] &= ~(1 << token % 8)
        return np.frombuffer(bits, np.int32)

    def take(self, token: int) -> None:
        if len(self._matchers) > 1:
            self._matchers = [it for it in self._matchers if it.validate_tokens([token])] or self._matchers
        for matcher in self._matchers:
            matcher.consume_token(token)
        self._check()
        self._taken.append(token)
        if self._guard is not None:
            self._guard.take(self._words.decode_bytes([token]))

    def begin(self, text: str) -> None:
        """Takes the start of a call that was written freely, as far as it fits."""
        control = max(filter(text.startswith, self._controls), key=len, default="")
        tokens = [self._controls[control]] if control else []
        tokens += [token for letter in text[len(control) :] for token in self._words.greedy_tokenize(letter)]
        for token in tokens[: max(matcher.validate_tokens(tokens) for matcher in self._matchers)]:
            self.take(token)

    def _check(self) -> None:
        for matcher in self._matchers:
            if matcher.is_error():
                raise ValueError(f"the schema is too hard to follow: {reason(matcher)}")


class Grammars:
    """Compiles grammars for one vocabulary, and keeps the last few. Safe to use from several threads."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, eos: Collection[int]) -> None:
        self._tokenizer, self._vocab, self._eos = tokenizer, vocab, sorted(eos)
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
        self, schema: Mapping[str, Any] | None, tools: Sequence[Tool], form: CallFormat, parallel: bool
    ) -> Constraint:
        """For a reply that is JSON or calls, whichever of the two are given. Raises ValueError."""
        budget, json, calls = Budget(len(tools)), None, None
        # Not one grammar: where a call starts as JSON does, its lexer would always settle for the call.
        if schema is not None:
            with _blaming("json_schema"):
                text = as_json(schema)
                json = self._compile(text, lambda lark: _json_start(lark, text, budget))
        if tools:
            offers = tuple(map(_offer, tools))
            key = offers, form, parallel
            calls = self._compile(key, lambda lark: self._calls_start(lark, offers, form, parallel, budget))
        return Constraint(json, calls, self._words, self._controls, form, self._vocab)

    def _compile(self, key: Hashable, write: Callable[[Lark], str]) -> _Compiled:
        """`write` adds its rules, and gives the one to start with."""
        if (compiled := self._compiled.get(key)) is None:
            lark = Lark()
            matcher = LLMatcher(self._words, lark.text(write(lark)), log_level=0, limits=LIMITS)
            matcher.compute_bitmask()
            if matcher.is_error():
                raise ValueError(f"the schema is too hard to follow: {reason(matcher)}")
            compiled = self._compiled[key] = _Compiled(matcher, self._quotes if lark.is_open else None)
        self._recent = [compiled, *(it for it in self._recent if it is not compiled)][:_RECENT]
        return compiled

    def _calls_start(
        self,
        lark: Lark,
        offers: Sequence[tuple[str, str, bool]],
        form: CallFormat,
        parallel: bool,
        budget: Budget,
    ) -> str:
        calls, between = [], self._spaced(form.between) + " GAP?"
        if form.between[:1].isspace() and form.between.strip():
            between = "GAP? " + between
        for name, parameters, strict in offers:
            with _blaming(f"the tool {name!r}"):
                lapses: list[str] = []
                arguments = read_schema(parameters, budget, _refuse if strict else lapses.append)
                arguments = arguments or read_schema('{"type": "object"}', budget, _refuse)
                calls.append(f"{literal(name)} {between} {lark.value(arguments)}")
            if lapses:
                _log.warning("calls of the tool %r are held to only part of its schema: %r", name, lapses[0])
        call, closing = lark.rule(calls), self._spaced(form.closing)
        end = f"GAP? {closing}" if closing else ""
        if parallel and form.separator:
            # A model that begins a new line may mean to end there, as well as to make another call.
            may_go_on = form.separator.startswith(form.closing)
            end = f"(GAP? {self._before_name(form.separator)} {call})* {end} {'GAP?' * may_go_on}"
        return f"GAP? {self._before_name(form.opening)} {call} {end}"

    def _spaced(self, text: str) -> str:
        """A part of a call's format, with free white space within it."""
        rules: list[str] = []
        for index, part in enumerate(_split(text, self._controls)):
            rules += [f"<[{self._controls[part]}]>"] if index % 2 else map(literal, pieces(part))
        return " GAP? ".join(rules)

    def _before_name(self, text: str) -> str:
        return self._spaced(text) + " GAP?" * (text != text.rstrip() and not text.isspace())


def _json_start(lark: Lark, schema: str, budget: Budget) -> str:
    value = read_schema(schema, budget, _refuse)
    # Nothing closes a number, and a model that may not end its line would add digits instead.
    end = '"\\n"?' if any(it["type"] in ("integer", "number") for it in value.scalars) else ""
    return f"{_LEAD} {lark.value(value)} {end}"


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


def _split(text: str, controls: Collection[str]) -> list[str]:
    """Plain text and control tokens, in turns."""
    found = sorted((control for control in controls if control in text), key=len, reverse=True)
    return re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]
