"""From a request's tools and schema to the rules for its reply."""

import attrs
from tokenizers import Tokenizer

from msr_llm._chat.formats import GENERAL, CallFormat
from msr_llm._chat.grammar import Grammars
from msr_llm._chat.prompt import END_THINK, THINK
from msr_llm._chat.reader import Rules
from msr_llm._chat.tools import Tool
from msr_llm._config import Options


class Rulebook:
    """One model's. Safe to use from several threads."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, eos: frozenset[int]) -> None:
        self._eos, self._think_token = eos, tokenizer.token_to_id(THINK)
        self._grammars = Grammars(tokenizer, vocab, eos)
        self._special = {
            number: token.content
            for number, token in tokenizer.get_added_tokens_decoder().items()
            if token.special
        }
        self._thinking = {n: text for n, text in self._special.items() if text in (THINK, END_THINK)}

    def rules(
        self,
        options: Options,
        allowed: list[Tool],
        form: CallFormat | None,
        *,
        must_call: bool,
        context: list[int],
        in_thought: bool,
        may_think: bool,
        separate_reasoning: bool,
    ) -> Rules:
        schema = None if must_call else options.json_schema
        constraint = None
        if allowed or schema is not None:
            # As with OpenAI, to name a tool is to ask for exactly one call.
            parallel = options.parallel_tool_calls and options.tool_choice in ("auto", "required")
            constraint = self._grammars.constraint(schema, allowed, form or GENERAL, parallel)
        names = [it["function"]["name"] for it in allowed if form and not form.marker]
        written = "".join(filter(None, attrs.astuple(form))) if form else ""
        return Rules(
            options=attrs.evolve(options, json_schema=None) if must_call else options,
            eos=self._eos,
            markers=self._thinking
            | ({n: it for n, it in self._special.items() if it in written} if form else {}),
            context=context,
            in_thought=in_thought,
            think_token=self._think_token if may_think else None,
            # Reasoning in the text would spoil its JSON.
            separate_reasoning=separate_reasoning or schema is not None,
            form=form,
            call_starts={way: start for name in names if form for way, start in form.starts(name).items()},
            constraint=constraint,
            from_the_start=must_call or schema is not None,
        )
