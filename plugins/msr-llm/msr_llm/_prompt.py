"""Checks a request's messages, and renders them as tokens with the checkpoint's chat template."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from tokenizers import Tokenizer
from transformers import AutoTokenizer

ROLES = ("system", "developer", "user", "assistant")
# Prose has about four characters a token. Past this many, a prompt is refused without being tokenised.
MAX_CHARACTERS_PER_TOKEN = 32
# Marks where tokenising starts afresh. No valid text holds a lone surrogate.
_CUT = "\ud800"
_SURROGATE = re.compile("[\ud800-\udfff]")

Message = dict[str, str]


def read_messages(messages: Sequence[Any] | None, max_seq: int) -> list[Message]:
    """OpenAI-style messages with each content as one string. Raises ValueError for what is not text."""
    if messages and len(messages) > max_seq:
        raise ValueError(f"{len(messages)} messages leave no room for a reply in max_seq ({max_seq} tokens)")
    return [_read_message(message, f"messages[{index}]") for index, message in enumerate(messages or ())]


def _read_message(message: object, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise ValueError(f"{where} must be a mapping with a role and content, not {type(message).__name__}")
    role, content = message.get("role"), message.get("content")
    if role not in ROLES:
        raise ValueError(f"{where} has the role {reprlib.repr(role)}; the choices are {', '.join(ROLES)}")
    # Clients send back whole replies, whose unused fields are null or empty.
    if extra := [key for key, value in message.items() if key not in ("role", "content") and value]:
        raise ValueError(f"{where} has {reprlib.repr(extra[0])}; only role and content are supported")
    if isinstance(content, list | tuple):
        content = "\n".join(_read_part(part, f"{where}.content[{n}]") for n, part in enumerate(content))
    if not isinstance(content, str):
        raise ValueError(
            f"{where}.content must be a string or a list of text parts, not {type(content).__name__}"
        )
    return {"role": "system" if role == "developer" else role, "content": content}


def _read_part(part: object, where: str) -> str:
    if isinstance(part, Mapping) and part.get("type") != "text":
        raise ValueError(f"{where} has the type {reprlib.repr(part.get('type'))}; only 'text' is supported")
    if not isinstance(part, Mapping) or not isinstance(text := part.get("text"), str):
        raise ValueError(f'{where} must look like {{"type": "text", "text": "..."}}')
    return text


class ChatTemplate:
    """Safe to use from several threads."""

    def __init__(self, folder: Path, image_token: int | None = None, *, template: str | None = None) -> None:
        if not any((folder / name).is_file() for name in ("tokenizer.json", "merges.txt")):
            raise ValueError(f"{folder} has no tokenizer.json")
        self._renderer: Any = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )
        if template is not None:
            self._renderer.chat_template = template
        if not self._renderer.chat_template:
            raise ValueError(f"{folder} has no chat template; use the model's instruction-tuned checkpoint")
        self.tokenizer: Tokenizer = self._renderer.backend_tokenizer
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.eos: int | None = self._renderer.eos_token_id
        self._placeholder = None if image_token is None else self.tokenizer.id_to_token(image_token)
        added = self.tokenizer.get_added_tokens_decoder().values()
        controls = [token.content for token in added if token.special] + [self._placeholder or ""]
        self._control = re.compile("|".join(re.escape(text) for text in controls if text) or "(?!)")

    def encode(self, messages: Sequence[Message], max_seq: int, image_text: str = "") -> list[int]:
        """The tokens that ask for a reply. `image_text` stands for an image that opens the last message."""
        size = len(image_text) + sum(len(message["content"]) for message in messages)
        if size > max_seq * MAX_CHARACTERS_PER_TOKEN:
            raise ValueError(
                f"the prompt has {size} characters, which leaves no room in max_seq ({max_seq} tokens)"
            )
        texts = self._render(messages, image_text).split(_CUT)
        # Unlike `encode`, this lets go of the GIL, so the lane goes on decoding meanwhile.
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        tokens = [token for encoding in encodings for token in encoding.ids]
        if not tokens:
            raise ValueError("the model's chat template gives no text for these messages")
        if len(tokens) >= max_seq:
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, which leaves no room to reply in max_seq ({max_seq})"
            )
        return tokens

    def _render(self, messages: Sequence[Message], image_text: str) -> str:
        turns: list[dict[str, Any]] = [
            {**turn, "content": self._as_text(turn["content"])} for turn in messages
        ]
        if self._placeholder is not None:
            for turn in turns:
                turn["content"] = [{"type": "text", "text": turn["content"]}]
            if image_text:
                turns[-1]["content"].insert(0, {"type": "image"})
        elif image_text:
            turns[-1]["content"] = image_text + turns[-1]["content"]
        try:
            text: str = self._renderer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        except jinja2.TemplateError as error:
            raise ValueError(f"the model's chat template refuses these messages: {error}") from error
        return text if self._placeholder is None else text.replace(self._placeholder, image_text)

    def _as_text(self, content: str) -> str:
        """Cuts through any control token's spelling, so that a message cannot end its turn or forge one."""
        if surrogate := _SURROGATE.search(content):
            raise ValueError(f"the prompt is not valid Unicode: it holds the lone surrogate {surrogate[0]!a}")
        return self._control.sub(lambda match: match[0][0] + _CUT + match[0][1:], content)
