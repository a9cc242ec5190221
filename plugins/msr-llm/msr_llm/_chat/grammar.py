"""Holds a reply to a schema or to its tools, with llguidance."""

import functools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray
from tokenizers import Tokenizer

from msr_llm._chat.formats import CallFormat
from msr_llm._chat.schemas import prepared
from msr_llm._chat.tools import Tool

Mask = NDArray[np.int32]
_LIMITS = LLParserLimits(verbose_errors=False)


class Constraint:
    """One reply's way through a grammar, or through whichever of two it turns out to follow."""

    def __init__(
        self,
        matchers: list[LLMatcher],
        words: LLTokenizer,
        controls: Mapping[str, int],
        form: CallFormat,
        vocab: int,
    ) -> None:
        self._matchers, self._words, self._controls, self._form = matchers, words, controls, form
        self._size = -(-vocab // 32)
        #: All that it has taken, but for control tokens.
        self._written = bytearray()

    @property
    def complete(self) -> bool:
        return any(matcher.is_accepting() for matcher in self._matchers)

    @property
    def ended(self) -> bool:
        """Whether nothing more can follow."""
        return all(matcher.is_stopped() for matcher in self._matchers)

    def calls(self) -> list[dict[str, Any]]:
        parts = attrs.astuple(self._form)
        plain = CallFormat(*(part and "".join(_split(part, self._controls)[::2]) for part in parts))
        return plain.read(self._written.decode())

    def allowed(self, also: int | None = None) -> Mask:
        bits, *others = (np.frombuffer(bytearray(it.compute_bitmask()), np.uint8) for it in self._matchers)
        self._check()
        for other in others:
            bits |= other
        if also is not None:
            bits[also // 8] |= 1 << also % 8
        return bits.view(np.int32)[: self._size]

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
        if not self._words.is_special_token(token):
            self._written += self._words.decode_bytes([token])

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
                raise ValueError(f"the schema is too hard to follow: {_reason(matcher)}")


class Grammars:
    """Compiles grammars for one vocabulary, and keeps the last few. Safe to use from several threads."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, eos: Collection[int]) -> None:
        self._tokenizer, self._vocab, self._eos = tokenizer, vocab, sorted(eos)
        self._compiled: dict[str, LLMatcher] = {}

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

    def constraint(
        self, schema: Mapping[str, Any] | None, tools: Sequence[Tool], form: CallFormat, parallel: bool
    ) -> Constraint:
        """For a reply that is JSON or calls, whichever of the two are given. Raises ValueError."""
        schemas = {f"the tool {it['function']['name']!r}": it["function"]["parameters"] for it in tools}
        if schema is not None:
            schemas["json_schema"] = schema
        try:
            # Not one grammar: where a call starts as JSON does, its lexer would always settle for the call.
            larks = [] if schema is None else [_json_lark(schema)]
            larks += [self._calls_lark(tools, form, parallel)] if tools else []
            matchers = [self._matcher(lark) for lark in larks]
            return Constraint(matchers, self._words, self._controls, form, self._vocab)
        except ValueError as error:
            for name, own in schemas.items():
                try:
                    self._matcher(_json_lark(own))
                except ValueError as cause:
                    raise ValueError(f"{name} cannot be used: {cause}") from None
            raise ValueError(f"these tools cannot be used together: {error}") from None

    def _matcher(self, lark: str) -> LLMatcher:
        if (matcher := self._compiled.get(lark)) is None:
            matcher = LLMatcher(self._words, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)
            matcher.compute_bitmask()
            if matcher.is_error():
                raise ValueError(_reason(matcher))
            self._compiled = dict([*list(self._compiled.items())[-31:], (lark, matcher)])
        return matcher.deep_copy()

    def _calls_lark(self, tools: Sequence[Tool], form: CallFormat, parallel: bool) -> str:
        more = f"({self._literal(form.separator)} call)*" if parallel and form.separator else ""
        rules = {
            "start": f"{self._literal(form.opening)} call {more} {self._literal(form.closing)}",
            "call": " | ".join(f"tool_{index}" for index in range(len(tools))),
        }
        for index, function in enumerate(tool["function"] for tool in tools):
            rules[f"tool_{index}"] = f"{self._literal(function['name'] + form.between)} arguments_{index}"
            rules[f"arguments_{index}"] = f"%json {prepared(function['parameters'])}"
        return "\n".join(f"{name}: {rule}" for name, rule in rules.items())

    def _literal(self, text: str) -> str:
        return " ".join(
            f"<[{self._controls[part]}]>" if index % 2 else json.dumps(part, ensure_ascii=False)
            for index, part in enumerate(_split(text, self._controls))
            if part
        )


def _json_lark(schema: Mapping[str, Any]) -> str:
    return f"start: %json {prepared(schema)}"


def _split(text: str, controls: Collection[str]) -> list[str]:
    """Plain text and control tokens, in turns."""
    found = sorted((control for control in controls if control in text), key=len, reverse=True)
    return re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]


def _reason(matcher: LLMatcher) -> str:
    """The first line, without its place in a grammar that the user never saw."""
    line = matcher.get_error().partition("\n")[0]
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", line)[:500]
