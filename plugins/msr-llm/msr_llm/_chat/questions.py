"""From the values of a stage's inputs to a prompt, with the rules for its reply."""

import functools
import json
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs

import msr_framework as msr
from msr_llm._chat.formats import GENERAL, ID_LENGTH, CallFormat, own_format
from msr_llm._chat.general import as_plain_messages
from msr_llm._chat.images import image_texts
from msr_llm._chat.messages import Turn, images_in, read_turns
from msr_llm._chat.prompt import END_THINK, THINK, ChatTemplate
from msr_llm._chat.reader import Reader, Rules
from msr_llm._chat.rules import Rulebook
from msr_llm._chat.tools import Tool, callable_tools, read_tools
from msr_llm._config import ChatSampling, Config, Options
from msr_llm._loading.load import Found

_log = logging.getLogger("msr_llm")
#: The characters at the end of a prompt in which a template may open the reasoning.
_ENDING = 32
_SPOKEN = ("transcript", "prompt", "image_text")
_USABLE_ID = re.compile(f"[A-Za-z0-9]{{{ID_LENGTH}}}")


@attrs.frozen
class Question:
    prompt: list[int]
    images: list[str]
    rules: Rules


class Questions:
    """Safe to use from several threads. Its methods raise ValueError for a request that is at fault."""

    def __init__(self, model: Found, config: Config, slots: int) -> None:
        self._model, self._config = model, config.with_checkpoint(model.generation)
        template = self._template = ChatTemplate(model.folder, model.image_mark)
        self.tokenizer = template.tokenizer
        self.eos = frozenset(t for t in model.eos | {template.eos} if t is not None and 0 <= t < model.vocab)
        template._check_variables(config.template)
        self._rulebook = Rulebook(self.tokenizer, model.vocab, self.eos)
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

    @functools.cached_property
    def _own_format(self) -> CallFormat | None:
        return own_format(self._template._render)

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
        text, form = self._text(turns, images, tools if allowed else [], uses_tools, options)
        prompt = list(self._tokenize(text, self._model.max_seq))
        if max(prompt) >= self._model.vocab:
            raise ValueError(
                f"the tokenizer gives token {max(prompt)}, but the model has only {self._model.vocab}"
            )
        ending = turns[-1]["content"] if continues else text[-_ENDING:]
        rules = self._rulebook.rules(
            options,
            allowed,
            form,
            must_call=must_call,
            context=prompt[-4:] if continues else [],
            in_thought=_opens_thought(ending),
            may_think=END_THINK in self._template._source and END_THINK not in ending,
            separate_reasoning=self._config.reasoning == "separate",
        )
        return Question(prompt, images, rules)

    def _text(
        self, turns: list[Turn], images: Sequence[str], tools: list[Tool], uses_tools: bool, options: Options
    ) -> tuple[str, CallFormat | None]:
        """The prompt, and the format of calls in it."""

        def text(turns: list[Turn], **variables: Any) -> str:
            if options.continue_final_message:
                variables["continue_final_message"] = True
            return self._template._text(turns, self._model.max_seq, images, options, **variables)

        if not uses_tools:
            return text(turns), None
        try:
            tools = json.loads(json.dumps(tools, default=dict))
        except (TypeError, RecursionError) as error:
            raise ValueError(f"tools must be plain JSON: {error}") from None
        if (own := self._own_format) is not None:
            try:
                return text(_with_usable_ids(turns), tools=tools or None), own
            except msr.Refused:
                raise
            except ValueError as error:
                _log.debug("a request's tools are given in the general format: %s", error)
        return text(as_plain_messages(turns, tools)), GENERAL


class Readers:
    """Makes a `Reader` for each reply of a stage that has no tools."""

    def __init__(self, template: ChatTemplate, vocab: int, eos: Collection[int]) -> None:
        self._tokenizer, self._rulebook = (
            template.tokenizer,
            Rulebook(template.tokenizer, vocab, frozenset(eos)),
        )

    def __call__(self, prompt: Sequence[int], sampling: ChatSampling, room: int) -> Reader:
        """`room` is how many tokens the context has left. Reasoning is set apart from the text."""
        ending = self._tokenizer.decode(list(prompt[-_ENDING:]), skip_special_tokens=False)[-_ENDING:]
        rules = self._rulebook.rules(
            Options(**{field.name: getattr(sampling, field.name) for field in attrs.fields(ChatSampling)}),
            [],
            None,
            must_call=False,
            context=[],
            in_thought=_opens_thought(ending),
            may_think=False,
            separate_reasoning=True,
        )
        return Reader(self._tokenizer, rules, min(sampling.max_tokens or room, room))


def _opens_thought(ending: str) -> bool:
    return THINK in ending and END_THINK not in ending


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
