"""Renders messages as tokens, with the checkpoint's own tokenizer and chat template."""

import functools
import inspect
import itertools
import os
import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from msr_llm._chat.formats import write_calls
from msr_llm._chat.learning import learn_thinking
from msr_llm._chat.marks import MARKER, THINK, squeezed
from msr_llm._chat.messages import Content, Message, Turn, images_in, too_long
from msr_llm._chat.shapes import as_one_message, fitted
from msr_llm._config import EFFORTS, THINKING_LEVELS, ChatSampling
from msr_llm._loading.vocabulary import read_vocabulary
from msr_llm._model.replies import CallFormat, ThoughtMarks

# Prose has about four characters a token. Past this many, a prompt is refused without being tokenised.
MAX_CHARACTERS_PER_TOKEN = 32
#: The characters at the end of a prompt in which a template may open or close the reasoning.
ENDING = 128
# Marks where tokenising starts afresh. No valid text holds a lone surrogate. A template may write it escaped.
_CUT, _ESCAPED_CUT = "\ud800", r"\ud800"
_CUTS = re.compile(f"{_CUT}|{re.escape(_ESCAPED_CUT)}")
# Some tokenizers put a space before every text. One of these, which joins nothing after it, takes that space.
_LEADS = ("\n", "0", "\ue000")
# A template that is meant only for tools fails unless it is given an empty list of them, in its own way.
_NO_TOOLS: tuple[Mapping[str, Any], ...] = ({}, {"tools": []}, {"functions": "[]", "datetime": ""})
_GREETING = "Hi there"
_SURROGATE = re.compile("[\ud800-\udfff]")
_BRACKETED = re.compile(r"[<\[].+[>\]]")
_BARRED = re.compile(r"<[|｜].+[|｜]>")


class ChatTemplate:
    """Safe to use from several threads."""

    def __init__(
        self,
        folder: Path,
        image_token: int | None = None,
        *,
        template: str | None = None,
        marks: ThoughtMarks | None = None,
    ) -> None:
        """`folder` may also be a GGUF file. `marks` replace those learned, if the template has them."""
        vocabulary = read_vocabulary(folder)
        if not (source := vocabulary.template if template is None else template):
            raise ValueError(f"{folder} has no chat template; use the model's instruction-tuned checkpoint")
        # It only renders, so it is spared the vocabulary, which it is slow to copy.
        self._renderer: Any = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
        self._renderer.chat_template = source
        self._special_tokens, self._opening = vocabulary.special_tokens, vocabulary.opening
        self.tokenizer = vocabulary.tokenizer
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        eos = self._special_tokens.get("eos_token")
        self.eos: int | None = None if eos is None else self.tokenizer.token_to_id(eos)
        self._placeholder = None if image_token is None else self.tokenizer.id_to_token(image_token)
        self._source = str(source)
        self._levels: dict[tuple[str, str], str | None] = {}
        # Trying one renders, which reads these.
        self._no_tools: Mapping[str, Any] = {}
        self._wants_parts = False
        if self._placeholder is not None:
            self._wants_parts = not any(_GREETING in self._greeted(**it) for it in _NO_TOOLS)
        self._no_tools = next((it for it in _NO_TOOLS if self._greeted(**it)), {})
        learned = learn_thinking(self._render, self._thinking("high"))
        self._thought_in_content = learned is not None and learned.in_content
        if marks is None or not all(it in self._source for it in _tags(marks)):
            marks = learned.marks if learned else None
        #: How the model sets its reasoning apart.
        self.marks = marks or THINK
        self._reasons = marks is not None or THINK.closing in self._source
        controls = self._controls()
        # Templates drop all that comes before the end of reasoning, even where a message only speaks of it.
        tags = _tags(self.marks) if self._reasons else []
        self._control = re.compile(_any_of({*controls, _ESCAPED_CUT, *tags}))
        # These find a control token in what the normalizer makes of a text, such as full-width brackets.
        added = self.tokenizer.get_added_tokens_decoder().values()
        finds = isinstance(self.tokenizer.model, models.Unigram) or any(
            it.normalized for it in added if it.content in controls
        )
        self._normalizer = self.tokenizer.normalizer if finds else None

    def encode(
        self,
        messages: Sequence[Message],
        max_seq: int,
        image_text: str = "",
        *,
        sampling: ChatSampling | None = None,
    ) -> list[int]:
        """The tokens that ask for a reply. `image_text` stands for an image that opens the last message.

        The messages may have any shape. Of `sampling`, the template gets `template` and `reasoning_effort`.
        """
        turns: list[Turn] = list(messages)
        if image_text:
            turns[-1] = turns[-1] | {"content": [None, turns[-1]["content"]]}
        text = self._text(turns, max_seq, [image_text] if image_text else [], sampling or ChatSampling())
        return self._tokenize(text, max_seq)

    def _check_variables(self, variables: Mapping[str, Any]) -> None:
        """Through these names, a request could replace the template itself or what it is given."""
        if not variables:
            return
        taken = set(inspect.signature(self._renderer.apply_chat_template).parameters) - {"documents"}
        taken |= {"self", "messages", "conversations", *self._special_tokens}
        for name in variables:
            if not isinstance(name, str) or name in taken:
                raise ValueError(f"template cannot set the variable {reprlib.repr(name)}")

    def _text(
        self,
        turns: Sequence[Turn],
        max_seq: int,
        images: Sequence[str],
        sampling: ChatSampling,
        calls_in_content: CallFormat | None = None,
        /,
        **options: Any,
    ) -> str:
        """`images` has the text that stands for each image. `options` are `apply_chat_template`'s."""
        self._check_variables(sampling.template)
        options = {**self._thinking(sampling.reasoning_effort), **sampling.template, **options}
        _check_size(
            sum(map(len, images)) + _characters([[turn["content"] for turn in turns], options]), max_seq
        )
        waiting = iter(images)
        turns = [self._for_template(turn, calls_in_content) for turn in turns]
        if self._placeholder is None:
            for turn in turns:
                if not isinstance(turn["content"], str):
                    turn["content"] = "".join(next(waiting) if it is None else it for it in turn["content"])
        text = self._render_whole(turns, self._as_text(options))
        _check_size(len(text), max_seq)
        if sampling.reasoning_effort == "none" and not options.get("continue_final_message"):
            text += self._end_of_thought(text)
        if self._placeholder is None:
            return text
        return re.sub(re.escape(self._placeholder), lambda _: next(waiting, ""), text)

    def _end_of_thought(self, prompt: str) -> str:
        """What leaves no room to reason, where the template has no switch for that."""
        marks = self.marks
        if opens_thought(prompt, marks):
            return marks.closing + marks.again if marks.answer else f"\n{marks.closing}\n\n"
        if self._may_think(prompt) and self._always_thinks:
            return marks.opening + marks.closing + marks.again
        return ""

    @functools.cached_property
    def _always_thinks(self) -> bool:
        """Its least effort is still some, or it tells the model to reason whatever it is given."""
        variables = self._thinking("none")
        levels = {variables[name] for name in THINKING_LEVELS if name in variables}
        if self.marks.again and levels & set(EFFORTS[1:]):
            return True
        return self._reasons and self.marks.opening in self._greeted(**variables)

    def _may_think(self, prompt: str) -> bool:
        marks = self.marks
        # Where replies have headings, what closes a thought may close the user's turn too.
        ends = (
            (marks.opening + marks.closing + marks.again, marks.answer) if marks.answer else (marks.closing,)
        )
        return self._reasons and not squeezed(prompt[-ENDING:]).endswith(tuple(map(squeezed, ends)))

    def _render_whole(self, turns: list[Turn], options: Mapping[str, Any]) -> str:
        def render(turns: list[Turn]) -> str:
            text = self._render(turns, **options)
            if self._placeholder is not None and text.count(self._placeholder) < sum(map(images_in, turns)):
                raise ValueError("the model's chat template leaves out an image")
            if (tools := options.get("tools")) and tools[0]["function"]["name"] not in text:
                raise ValueError("the model's chat template leaves out the tools")
            return text

        try:
            return render(fitted(turns, render))
        except ValueError:
            # With tools, the general format is the better way out.
            if "tools" in options or options.get("continue_final_message"):
                raise
        return render(fitted(as_one_message(turns), render))

    def _render(self, turns: Sequence[Turn], /, **options: Any) -> str:
        if self._placeholder is not None:
            # Some would print a list of parts as Python does, where they expect no image.
            turns = [
                turn | {"content": _as_parts(turn["content"])}
                if self._wants_parts or images_in(turn)
                else turn
                for turn in turns
            ]
        options = {"add_generation_prompt": not options.get("continue_final_message")} | options
        options |= {name: value for name, value in self._no_tools.items() if options.get(name) is None}
        try:
            text: str = self._renderer.apply_chat_template(
                turns, tokenize=False, **self._special_tokens | options
            )
        except Exception as error:
            # A template is a program, and one that meets what it does not expect may raise anything.
            raise ValueError(f"the model's chat template refuses these messages: {error}") from error
        return text if text.startswith(self._opening) else self._opening + text

    def _thinking(self, effort: str | None) -> dict[str, Any]:
        """The effort, under each name that a family of templates knows it by."""
        if effort is None:
            return {}
        thinks = effort != "none"
        switches: dict[str, Any] = {
            "enable_thinking": thinks,
            "thinking": thinks,
            "disable_reasoning": not thinks,
        }
        switches |= (
            {"thinking_mode": "enabled"} if thinks else {"thinking_mode": "disabled", "thinking_budget": 0}
        )
        levels = {name: self._level(name, effort) for name in THINKING_LEVELS if name in self._source}
        return switches | {name: level for name, level in levels.items() if level is not None}

    def _level(self, variable: str, effort: str) -> str | None:
        """The nearest that the template takes."""
        if (variable, effort) not in self._levels:
            at = EFFORTS.index(effort)
            near = sorted(EFFORTS, key=lambda it: (it == "none" != effort, abs(EFFORTS.index(it) - at)))
            # A template may take any word, but its model knows those that it names and the usual three.
            named = re.findall(r"""['"](\w+)['"]""", self._source)
            if not set(EFFORTS[1:]).isdisjoint(named):
                near.sort(
                    key=lambda it: it not in (*named, "low", "medium", "high") or it == "none" != effort
                )
            if effort == "none":
                near = [it for it in ("none", "no_think", "minimal", "low") if it in named] + near
            self._levels[variable, effort] = next(
                (it for it in near if self._greeted(**{variable: it})), None
            )
        return self._levels[variable, effort]

    def _greeted(self, **variables: Any) -> str:
        """The prompt for a greeting, or nothing if the template refuses these variables."""
        try:
            return self._render([{"role": "user", "content": _GREETING}], **variables)
        except ValueError:
            return ""

    def _tokens(self, text: str) -> list[int]:
        first, *rest = _CUTS.split(text)
        return self._ids([first])[0] + [token for piece in self._going_on(rest) for token in piece]

    def _tokenize(self, text: str, max_seq: int) -> list[int]:
        if not (tokens := self._tokens(text)):
            raise ValueError("the model's chat template gives no text for these messages")
        if len(tokens) >= max_seq:
            raise too_long(f"the prompt has {len(tokens)} tokens", max_seq)
        return tokens

    def _ids(self, texts: list[str]) -> list[list[int]]:
        # Unlike `encode`, this lets go of the GIL, so the lane goes on decoding meanwhile.
        return [it.ids for it in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def _going_on(self, pieces: list[str]) -> list[list[int]]:
        """The tokens of each piece as the middle of a text, and not as the start of one."""
        found: dict[str, list[int]] = {}
        for lead in (*_LEADS, ""):
            if left := list(set(pieces) - found.keys()):
                head, *led = self._ids([lead, *(lead + piece for piece in left)])
                if head or not lead:
                    count = len(head)
                    found |= {
                        piece: ids[count:]
                        for piece, ids in zip(left, led, strict=True)
                        if ids[:count] == head
                    }
        return [found[piece] for piece in pieces]

    def _controls(self) -> list[str]:
        """Many checkpoints do not mark all of theirs as special, but other added tokens are plain words."""
        return [
            token.content
            for token in self.tokenizer.get_added_tokens_decoder().values()
            if token.special
            or token.content == self._placeholder
            or _BARRED.fullmatch(token.content)
            or (_BRACKETED.fullmatch(token.content) and token.content in self._source)
        ]

    def _as_text(self, value: Any) -> Any:
        """Cuts through any control token's spelling, so that a message cannot end its turn or forge one."""
        if isinstance(value, Mapping):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._as_text(item) for item in value]
        if not isinstance(value, str):
            return value
        if surrogate := _SURROGATE.search(value):
            raise ValueError(f"the prompt is not valid Unicode: it holds the lone surrogate {surrogate[0]!a}")
        pieces, start = [], 0
        # One spelling may begin inside another.
        while found := self._control.search(value, start):
            pieces.append(value[start : found.start() + 1])
            start = found.start() + 1
        pieces.append(value[start:])
        if (normalizer := self._normalizer) is not None:
            pieces = [
                _CUT.join(it) if self._control.search(normalizer.normalize_str(it)) else it for it in pieces
            ]
        return _CUT.join(pieces)

    def _for_template(self, turn: Turn, calls_in_content: CallFormat | None) -> Turn:
        """Lets the template find a reply's reasoning, to show it or not, as its model expects."""
        own: Turn = self._as_text(turn)
        if turn["role"] != "assistant":
            return own
        if turn["content"].lstrip().startswith(THINK.opening):
            space, _, rest = turn["content"].partition(THINK.opening)
            thought, end, answer = rest.partition(THINK.closing)
            thought, answer = self._as_text([thought, answer])
            if self.marks == THINK:
                own["content"] = space + THINK.opening + thought + end + answer
            elif end:
                own |= {"content": answer.lstrip(), "reasoning_content": thought.strip()}
        if calls_in_content is not None and "tool_calls" in own:
            own["content"] += write_calls(calls_in_content, own.pop("tool_calls"))
        if (thought := own.get("reasoning_content")) is not None:
            if self._thought_in_content:
                own["content"] = self.marks.opening + thought + self.marks.closing + own["content"]
            elif "reasoning_content" not in self._source:
                own |= dict.fromkeys(("reasoning", "thinking"), thought)
        return own


def opens_thought(prompt: str, marks: ThoughtMarks) -> bool:
    return prompt[-ENDING:].rstrip().endswith(marks.opening.strip())


def _tags(marks: ThoughtMarks) -> list[str]:
    return MARKER.findall(marks.opening + marks.closing)


def _check_size(characters: int, max_seq: int) -> None:
    if characters > max_seq * MAX_CHARACTERS_PER_TOKEN:
        raise too_long(f"the prompt has {characters} characters", max_seq)


def _as_parts(content: Content) -> list[dict[str, str]]:
    parts = [content] if isinstance(content, str) else content
    return [{"type": "text", "text": it} if isinstance(it, str) else it or {"type": "image"} for it in parts]


def _characters(value: Any) -> int:
    if isinstance(value, Mapping):
        return _characters(list(value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0


def _any_of(spellings: Collection[str], depth: int = 8) -> str:
    """A pattern that tries each common start once. Some vocabularies have thousands of control tokens."""
    if len(spellings) == 1 or "" in spellings or not depth:
        return "" if "" in spellings else "|".join(map(re.escape, spellings))
    patterns = []
    for _, alike in itertools.groupby(sorted(spellings), key=lambda it: it[0]):
        start = os.path.commonprefix(group := list(alike))  # noqa: RUF071
        patterns.append(f"{re.escape(start)}(?:{_any_of([it[len(start) :] for it in group], depth - 1)})")
    return "|".join(patterns)
