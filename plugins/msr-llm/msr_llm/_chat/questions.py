"""From the values of a stage's inputs to a prompt, with the rules for its reply."""

import functools
import json
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import attrs

import msr_framework as msr
from msr_llm._chat.branches import branches
from msr_llm._chat.formats import GENERAL, ID_LENGTH
from msr_llm._chat.general import as_plain_messages, learns_chains
from msr_llm._chat.images import image_texts
from msr_llm._chat.learning import learn_calling
from msr_llm._chat.marks import THINK, split
from msr_llm._chat.messages import Turn, images_in, read_turns
from msr_llm._chat.prompt import ENDING, ChatTemplate, opens_thought
from msr_llm._chat.reader import Reader
from msr_llm._chat.rules import Rulebook, Rules
from msr_llm._chat.tools import Tool, callable_tools, read_tools
from msr_llm._config import ChatSampling, Config, Options
from msr_llm._loading.load import Found
from msr_llm._model.family import Family
from msr_llm._model.replies import CallFormat

_log = logging.getLogger("msr_llm")
_SPOKEN = ("transcript", "prompt", "image_text")
_USABLE_ID = re.compile(f"[A-Za-z0-9]{{{ID_LENGTH}}}")


@attrs.frozen
class Question:
    prompt: list[int]
    images: list[str]
    rules: Rules
    branches: Callable[[], list[int]]
    """Finds the lengths at which later prompts are likely to part from this one."""


class Questions:
    """Safe to use from several threads. Its methods raise ValueError for a request that is at fault."""

    def __init__(self, model: Found, config: Config, slots: int) -> None:
        self._model, self._config = model, config.with_checkpoint(model.generation)
        family = model.family or Family
        template = self._template = ChatTemplate(model.folder, model.image_mark, marks=family.thought_marks)
        self.tokenizer, marks = template.tokenizer, template.marks
        named = {t for t in model.eos | {template.eos} if t is not None and 0 <= t < model.vocab}
        ends = {self.tokenizer.id_to_token(token) or "": token for token in named}
        # A file may take what ends one of a reply's messages for the end of the reply.
        within = {ends[it] for it in split(marks.closing + marks.again, set(filter(None, ends)))[1::2]}
        self.eos = frozenset(named - (within - {ends.get(marks.answer_end)}) or named)
        added = {token.content for token in self.tokenizer.get_added_tokens_decoder().values()}
        last = [text for text, token in ends.items() if text and token in self.eos]
        self._calling = learn_calling(template._render, marks, family.call_format, added, last)
        template._check_variables(config.template)
        self._rulebook = Rulebook(self.tokenizer, model.vocab, self.eos, marks)
        # `admit` tokenises on the caller's thread, which spares the lane from doing it again.
        self._tokenize = functools.lru_cache(4 * slots)(template._tokenize)

    def check(self, given: Mapping[str, Any], awaited: Collection[str], spoken: bool) -> Question | None:
        """Refuses what is already known to be wrong. The `awaited` inputs are still to come from upstream.

        Gives the question as far as it is known. Its grammar stays compiled for as long as it is kept.
        """
        options = self._config.with_options(given.get("sampling"), spoken=spoken)
        if ("image_text" in given) != ("image_embeds" in given):
            raise ValueError("an image needs both image_text and image_embeds")
        if "image_embeds" in given and self._model.image_token is None:
            raise ValueError("this model reads no images")
        turns = read_turns(given.get("messages"), self._model.max_seq)
        marked = sum(map(images_in, turns))
        # A transcript may be empty: that is silence. An encoder's images may all belong to the messages.
        texts = ("prompt",) if marked else ("prompt", "image_text")
        coming = "transcript" in given or any(n in awaited or given.get(n, "").strip() for n in texts)
        if not (coming or "messages" in awaited or turns):
            raise ValueError("there is nothing to answer: give a prompt or messages")
        if "tools" in awaited:
            return None
        tools = read_tools(given.get("tools"))
        if "messages" in awaited:
            # Any question shows what is wrong with the tools or the schema.
            options = attrs.evolve(options, continue_final_message=False)
            return self._question([{"role": "user", "content": "Hi"}], [], tools, options)
        images = (
            [""] * marked if "image_text" in awaited else image_texts(given.get("image_text", ""), marked)
        )
        turns = self._conversation(turns, given, len(images) - marked, coming)
        return self._question(turns, images, tools, options)

    def ask(self, given: Mapping[str, Any], spoken: bool) -> Question | None:
        """None if there is nothing to answer."""
        turns = read_turns(given.get("messages"), self._model.max_seq)
        marked = sum(map(images_in, turns))
        images = image_texts(given.get("image_text", ""), marked)
        said = len(images) > marked or any(given.get(name, "").strip() for name in ("transcript", "prompt"))
        turns = self._conversation(turns, given, len(images) - marked, said)
        options = self._config.with_options(given.get("sampling"), spoken=spoken)
        # Silence must not be answered, unless the messages themselves wait for a reply.
        silent = not (said or marked or options.continue_final_message) and any(n in given for n in _SPOKEN)
        if not turns or (silent and turns[-1]["role"] not in ("user", "tool")):
            return None
        return self._question(turns, images, read_tools(given.get("tools")), options)

    def _conversation(
        self, turns: list[Turn], given: Mapping[str, Any], images: int, user_turn: bool
    ) -> list[Turn]:
        if user_turn or images:
            text = "\n".join(filter(None, (given.get("transcript", "").strip(), given.get("prompt", ""))))
            turns = [*turns, {"role": "user", "content": [*[None] * images, text] if images else text}]
        system = self._config.system_prompt
        if turns and system is not None and all(turn["role"] != "system" for turn in turns):
            turns = [{"role": "system", "content": system}, *turns]
        return turns

    def _question(
        self, turns: list[Turn], images: list[str], tools: list[Tool], options: Options
    ) -> Question:
        allowed, must_call = callable_tools(tools, options.tool_choice)
        schema = None if must_call else options.json_schema
        continues, from_the_start = options.continue_final_message, must_call or schema is not None
        if continues and (turns[-1]["role"] != "assistant" or "tool_calls" in turns[-1]):
            raise ValueError("continue_final_message needs the last message to be text of the assistant's")
        if continues and from_the_start:
            raise ValueError(
                "continue_final_message cannot go with json_schema, or with a call that is required"
            )
        uses_tools = bool(tools) or any("tool_calls" in turn for turn in turns)
        shown = tools if allowed else []
        text, form = self._text(turns, images, shown, uses_tools, options)
        prompt = list(self._tokenize(text, self._model.max_seq))
        if max(prompt) >= self._model.vocab:
            raise ValueError(
                f"the tokenizer gives token {max(prompt)}, but the model has only {self._model.vocab}"
            )
        said = turns[-1]["content"] if continues else ""
        in_thought = THINK.opening in said and THINK.closing not in said and self._template.marks == THINK
        rules = self._rulebook.rules(
            options,
            form,
            tools,
            allowed,
            must_call=must_call,
            context=prompt[-4:] if continues else [],
            in_thought=in_thought if continues else opens_thought(text, self._template.marks),
            may_think=self._template._may_think(text),
            separate_reasoning=self._config.reasoning == "separate",
        )

        def write(others: list[Turn]) -> str:
            own = images[len(images) - sum(map(images_in, others)) :]
            asking = attrs.evolve(options, continue_final_message=continues and others[-1] is turns[-1])
            try:
                return self._text(others, own, shown, uses_tools, asking)[0]
            except ValueError:
                return ""

        return Question(
            prompt, images, rules, lambda: branches(turns, text, prompt, write, self._template._tokens)
        )

    def _text(
        self, turns: list[Turn], images: Sequence[str], tools: list[Tool], uses_tools: bool, options: Options
    ) -> tuple[str, CallFormat | None]:
        """The prompt, and the format of calls in it."""

        def text(turns: list[Turn], written: CallFormat | None = None, **variables: Any) -> str:
            if options.continue_final_message:
                variables["continue_final_message"] = True
            return self._template._text(turns, self._model.max_seq, images, options, written, **variables)

        own, in_content = self._calling or (None, False)
        if not uses_tools:
            return text(turns), own if own and self._rulebook.is_never_text(own) else None
        try:
            tools = json.loads(json.dumps(tools, default=dict))
        except (TypeError, RecursionError) as error:
            raise ValueError(f"tools must be plain JSON: {error}") from None
        if own is not None:
            try:
                return text(_with_usable_ids(turns), own if in_content else None, tools=tools or None), own
            except msr.Refused:
                raise
            except ValueError as error:
                _log.debug("a request's tools are given in the general format: %s", error)
        chains = learns_chains(self._model.width, self._model.max_seq)
        return text(as_plain_messages(turns, tools, chains)), GENERAL


class Readers:
    """Makes a `Reader` for each reply of a stage that has no tools."""

    def __init__(self, template: ChatTemplate, vocab: int, eos: Collection[int]) -> None:
        self._tokenizer, self._marks = template.tokenizer, template.marks
        self._rulebook = Rulebook(template.tokenizer, vocab, frozenset(eos), template.marks)

    def __call__(self, prompt: Sequence[int], sampling: ChatSampling, room: int) -> Reader:
        """`room` is how many tokens the context has left. Reasoning is set apart from the text."""
        ending = self._tokenizer.decode(list(prompt[-ENDING:]), skip_special_tokens=False)
        options = Options(
            **{field.name: getattr(sampling, field.name) for field in attrs.fields(ChatSampling)}
        )
        rules = self._rulebook.rules(options, None, in_thought=opens_thought(ending, self._marks))
        return Reader(self._tokenizer, rules, min(sampling.max_tokens or room, room))


def _with_usable_ids(turns: Sequence[Turn]) -> list[Turn]:
    """A talk may have begun with another model, whose ids this one's template would refuse."""
    ids: dict[str, str] = {}

    def usable(name: str) -> str:
        return name if _USABLE_ID.fullmatch(name) else ids.setdefault(name, f"{len(ids):0{ID_LENGTH}}")

    def changed(turn: Turn) -> Turn:
        if "tool_calls" in turn:
            return turn | {"tool_calls": [call | {"id": usable(call["id"])} for call in turn["tool_calls"]]}
        return turn | {"tool_call_id": usable(turn["tool_call_id"])} if turn["role"] == "tool" else turn

    return [changed(turn) for turn in turns]
