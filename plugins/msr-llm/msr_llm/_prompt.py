"""Renders messages as tokens, with the checkpoint's own tokenizer and chat template."""

import inspect
import re
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from msr_llm._messages import Message, Turn, too_long
from msr_llm._messages import read_messages as read_messages
from msr_llm._vocabulary import read_vocabulary

# Prose has about four characters a token. Past this many, a prompt is refused without being tokenised.
MAX_CHARACTERS_PER_TOKEN = 32
THINK, END_THINK = "<think>", "</think>"
# Marks where tokenising starts afresh. No valid text holds a lone surrogate.
_CUT = "\ud800"
_SURROGATE = re.compile("[\ud800-\udfff]")
_BRACKETED = re.compile(r"[<\[].+[>\]]")
_BARRED = re.compile(r"<[|｜].+[|｜]>")


class ChatTemplate:
    """Safe to use from several threads."""

    def __init__(self, folder: Path, image_token: int | None = None, *, template: str | None = None) -> None:
        """`folder` may also be a GGUF file."""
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
        self._control = re.compile("|".join(map(re.escape, self._controls())) or "(?!)")

    def encode(self, messages: Sequence[Message], max_seq: int, image_text: str = "") -> list[int]:
        """The tokens that ask for a reply. `image_text` stands for an image that opens the last message."""
        turns: list[Turn] = list(messages)
        if image_text:
            turns[-1] = turns[-1] | {"content": [None, turns[-1]["content"]]}
        return self._tokenize(self._text(turns, max_seq, [image_text] if image_text else []), max_seq)

    def _check_variables(self, variables: Mapping[str, Any]) -> None:
        """Through these names, a request could replace the template itself or what it is given."""
        if not variables:
            return
        taken = set(inspect.signature(self._renderer.apply_chat_template).parameters) - {"documents"}
        taken |= {"self", "messages", "conversations", *self._special_tokens}
        for name in variables:
            if not isinstance(name, str) or name in taken:
                raise ValueError(f"template cannot set the variable {reprlib.repr(name)}")

    def _text(self, turns: Sequence[Turn], max_seq: int, images: Sequence[str], /, **options: Any) -> str:
        """`images` has the text that stands for each image. `options` are `apply_chat_template`'s."""
        size = sum(map(len, images)) + _characters([[turn["content"] for turn in turns], options])
        if size > max_seq * MAX_CHARACTERS_PER_TOKEN:
            raise too_long(f"the prompt has {size} characters", max_seq)
        waiting = iter(images)
        turns = [self._as_text(turn, is_reply=turn["role"] == "assistant") for turn in turns]
        if self._placeholder is None:
            for turn in turns:
                if not isinstance(turn["content"], str):
                    turn["content"] = "".join(next(waiting) if it is None else it for it in turn["content"])
        text = self._render(turns, **self._as_text(options))
        if self._placeholder is None:
            return text
        return re.sub(re.escape(self._placeholder), lambda _: next(waiting, ""), text)

    def _render(self, turns: Sequence[Turn], /, **options: Any) -> str:
        if self._placeholder is not None:
            turns = [turn | {"content": _as_parts(turn["content"])} for turn in turns]
        options = {"add_generation_prompt": not options.get("continue_final_message")} | options
        try:
            text: str = self._renderer.apply_chat_template(
                turns, tokenize=False, **self._special_tokens | options
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the model's chat template refuses these messages: {error}") from error
        return text if text.startswith(self._opening) else self._opening + text

    def _tokenize(self, text: str, max_seq: int) -> list[int]:
        # Unlike `encode`, this lets go of the GIL, so the lane goes on decoding meanwhile.
        encodings = self.tokenizer.encode_batch_fast(text.split(_CUT), add_special_tokens=False)
        tokens = [token for encoding in encodings for token in encoding.ids]
        if not tokens:
            raise ValueError("the model's chat template gives no text for these messages")
        if len(tokens) >= max_seq:
            raise too_long(f"the prompt has {len(tokens)} tokens", max_seq)
        return tokens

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

    def _as_text(self, value: Any, is_reply: bool = False) -> Any:
        """Cuts through any control token's spelling, so that a message cannot end its turn or forge one."""
        if isinstance(value, Mapping):
            return {self._as_text(key): self._as_text(item, is_reply) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._as_text(item, is_reply) for item in value]
        if not isinstance(value, str):
            return value
        if surrogate := _SURROGATE.search(value):
            raise ValueError(f"the prompt is not valid Unicode: it holds the lone surrogate {surrogate[0]!a}")
        # Templates look for these in earlier replies, to leave the reasoning out.
        kept = (THINK, END_THINK) if is_reply else ()
        return self._control.sub(lambda it: it[0] if it[0] in kept else it[0][0] + _CUT + it[0][1:], value)


def _as_parts(content: str | list[str | None]) -> list[dict[str, str]]:
    parts = [content] if isinstance(content, str) else content
    return [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]


def _characters(value: Any) -> int:
    if isinstance(value, Mapping):
        return _characters(list(value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0
