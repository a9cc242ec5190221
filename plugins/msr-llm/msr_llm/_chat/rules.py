"""From a request's tools and schema to the rules for its reply."""

import functools
import re
from collections.abc import Mapping, Sequence

import attrs
from tokenizers import Tokenizer

from msr_llm._chat.formats import GENERAL, marker_of, openings, parts_of, starts
from msr_llm._chat.grammar import Constraint, Grammars
from msr_llm._chat.marks import ID, MARKER, Codes, has_code
from msr_llm._chat.tools import Tool
from msr_llm._config import Options
from msr_llm._model.replies import CallFormat, ThoughtMarks

_BARRED = re.compile(r"<\|.+>|<.+\|>")


@attrs.frozen(kw_only=True)
class Signposts:
    """What the reader looks for, with its control tokens as codes."""

    codes: Codes
    marks: ThoughtMarks
    turns: Sequence[str]
    """Markers that end the text wherever they stand, and begin a heading."""
    heading_end: str
    """What ends a heading, if headings have words."""
    call_markers: Sequence[str]
    """These announce calls anywhere."""
    call_headings: Sequence[str]
    """These do so only where a heading may stand."""
    addressing: str
    """What makes any heading a call's, whatever it calls."""


@attrs.frozen(kw_only=True)
class Rules:
    """What one reply may look like."""

    options: Options
    eos: frozenset[int]
    signposts: Signposts
    context: list[int]
    """The last tokens of a message that the reply continues."""
    in_thought: bool
    """Whether the prompt has opened the reasoning section."""
    separate_reasoning: bool
    call_starts: Mapping[str, str]
    """Each way in which a call may begin with no marker, and the format's own way."""
    constraint: Constraint | None
    from_the_start: bool
    """Whether the constraint holds for the whole answer, and not only for a call that the model begins."""


class Rulebook:
    """One model's. Safe to use from several threads."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, eos: frozenset[int], marks: ThoughtMarks) -> None:
        self._eos, self._marks = eos, marks
        self._grammars = Grammars(tokenizer, vocab, eos, marks)
        # A GGUF file may mark some as plain text, to have them seen.
        added = tokenizer.get_added_tokens_decoder().items()
        self._special = {it.content: n for n, it in added if it.special or _BARRED.fullmatch(it.content)}
        self._signposts = functools.cache(self._find_signposts)

    def is_never_text(self, form: CallFormat) -> bool:
        """Whether such a call can be told from text that only shows one, even with no tools."""
        return bool(self._marks.answer) or marker_of(form) in self._special

    def rules(
        self,
        options: Options,
        form: CallFormat | None,
        offered: Sequence[Tool] = (),
        allowed: Sequence[Tool] = (),
        *,
        must_call: bool = False,
        context: Sequence[int] = (),
        in_thought: bool,
        may_think: bool = False,
        separate_reasoning: bool = True,
    ) -> Rules:
        """`form` is set if the model might write a call, whether it may or not."""
        schema = None if must_call else options.json_schema
        constraint, from_the_start, signposts = None, must_call or schema is not None, self._signposts(form)
        if allowed or schema is not None:
            # As with OpenAI, to name a tool is to ask for exactly one call.
            parallel = options.parallel_tool_calls and options.tool_choice in ("auto", "required")
            may_think = may_think and from_the_start and not in_thought
            constraint = self._grammars.constraint(
                schema, allowed, form or GENERAL, parallel=parallel, may_think=may_think
            )
        ways = (it for tool in offered if form for it in starts(form, tool["function"]["name"]).items())
        return Rules(
            options=attrs.evolve(options, json_schema=None) if must_call else options,
            eos=self._eos,
            signposts=signposts,
            context=list(context),
            in_thought=in_thought,
            # Reasoning in the text would spoil its JSON.
            separate_reasoning=separate_reasoning or schema is not None,
            call_starts={}
            if signposts.call_headings
            else {signposts.codes.coded(way): it for way, it in ways},
            constraint=constraint,
            from_the_start=from_the_start,
        )

    def _find_signposts(self, form: CallFormat | None) -> Signposts:
        marks, own = self._marks, attrs.astuple(self._marks)
        codes = Codes(self._special, [*own, *(parts_of(form) if form else ())])
        firsts = [
            codes.coded(it[0]) for mark in (own if marks.answer else own[:1]) if (it := MARKER.match(mark))
        ]
        marker = marker_of(form) if form else None
        if marker is not None and any(marker in mark for mark in own):
            marker = None
        headed = openings(form) if form and marks.answer and marker is None else []
        headings = [start for it in headed if (start := codes.coded(it.partition(ID)[0].strip()))]
        addressing = re.match(r"\w+=", headings[0]) if headings else None
        within = MARKER.findall(marks.answer) if not MARKER.fullmatch(marks.answer) else []
        return Signposts(
            codes=codes,
            marks=ThoughtMarks(*map(codes.coded, own)),
            # A tag that is plain text may be one that the reply only speaks of.
            turns=[it for it in dict.fromkeys(firsts) if marks.answer or has_code(it)],
            heading_end=codes.coded(within[-1]) if within else "",
            call_markers=list(dict.fromkeys([codes.coded(marker), marker])) if marker else [],
            call_headings=headings,
            addressing=addressing[0] if addressing else "",
        )
