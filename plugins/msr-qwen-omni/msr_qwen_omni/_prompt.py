"""A request's conversation as the thinker reads it: tokens, with media in place of their placeholders."""

from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from msr_llm.parts import ChatSampling, ChatTemplate, Prompt, read_messages
from msr_qwen_omni._checkpoint import Checkpoint, no_false_warning
from msr_qwen_omni._config import ThinkerConfig
from msr_qwen_omni._positions import positions_of

_TURN_INPUTS = ("image", "audio", "prompt")


@attrs.frozen
class Question:
    tokens: list[int]
    image: Tensor | None = None
    """`[squares, levels, hidden]`"""
    image_at: int = 0
    grid: tuple[int, int] = (0, 0)
    audio: Tensor | None = None
    audio_at: int = 0

    def prompt(self, embedding: Tensor, levels: int) -> Prompt:
        """Only an image has more than the first level."""
        embeds, media = embedding.new_zeros(len(self.tokens), levels, embedding.shape[1]), []
        embeds[:, 0] = embedding[torch.tensor(self.tokens, device=embedding.device)]
        if self.image is not None:
            embeds[self.image_at : (end := self.image_at + len(self.image))] = self.image
            media.append(range(self.image_at, end))
        if self.audio is not None:
            embeds[self.audio_at : (end := self.audio_at + len(self.audio)), 0] = self.audio
            media.append(range(self.audio_at, end))
        return Prompt(self.tokens, embeds, media, positions_of(len(embeds), self.image_at, self.grid))


class PromptWriter:
    """Safe to use from several threads."""

    def __init__(self, checkpoint: Checkpoint, config: ThinkerConfig) -> None:
        self._config, self._model = config, checkpoint.config.thinker_config
        self._header = [checkpoint.config.im_start_token_id, checkpoint.config.assistant_token_id]
        # The published checkpoint keeps its template where only transformers' processor looks.
        apart = (checkpoint.folder / "chat_template.json").is_file()
        template = checkpoint.json("chat_template.json")["chat_template"] if apart else None
        with no_false_warning():
            self.template = ChatTemplate(checkpoint.folder, template=template)

    def check(self, given: Mapping[str, Any], sampling: ChatSampling, spoken: bool) -> None:
        """Refuses what is known to be wrong before the encoders have run."""
        if not any(name in given for name in _TURN_INPUTS) and given.get("messages", []) == []:
            raise ValueError("there is nothing to answer: give a prompt, messages, audio or an image")
        self.write(given, sampling, spoken)

    def write(self, given: Mapping[str, Any], sampling: ChatSampling, spoken: bool) -> Question:
        """`messages`, then a user's turn of image, audio and prompt. No tokens if there is no question."""
        messages = read_messages(given.get("messages"), self._config.max_seq)
        image, audio, text = given.get("image"), given.get("audio"), given.get("prompt", "")
        opening = self._placeholders(image, audio)
        if opening or text.strip():
            messages.append({"role": "user", "content": text})
        elif not messages or (any(name in given for name in _TURN_INPUTS) and messages[-1]["role"] != "user"):
            return Question([])
        system = self._config.system_prompt
        if system is not None and all(message["role"] != "system" for message in messages):
            messages.insert(0, {"role": "system", "content": system})
        tokens = self.template.encode(messages, self._config.max_seq, opening, sampling=sampling)
        if spoken and tokens[-3:-1] != self._header:
            # The talker needs the turn's start as the prompt's end, and a model that has one does not reason.
            tokens = self.template.encode(messages, self._config.max_seq, opening)
        question = Question(tokens)
        if image is not None:
            at, grid = tokens.index(self._model.image_token_id), (image.shape[0], image.shape[1])
            question = attrs.evolve(question, image=image.flatten(0, 1), image_at=at, grid=grid)
        if audio is not None:
            question = attrs.evolve(question, audio=audio, audio_at=tokens.index(self._model.audio_token_id))
        return question

    def _placeholders(self, image: Tensor | None, audio: Tensor | None) -> str:
        """What the chat template and transformers' processor together make of an image and of audio."""
        text, width = "", self._model.text_config.hidden_size
        if image is not None:
            _check_shape("image", image, 4, width)
            text += f"<|vision_start|>{'<|image_pad|>' * image.shape[0] * image.shape[1]}<|vision_end|>"
        if audio is not None:
            _check_shape("audio", audio, 2, width)
            text += f"<|audio_start|>{'<|audio_pad|>' * len(audio)}<|audio_end|>"
        return text


def _check_shape(name: str, features: Tensor, axes: int, width: int) -> None:
    if features.ndim != axes or features.shape[-1] != width or not features.numel():
        raise ValueError(
            f"{name} has the shape {tuple(features.shape)}, but this model's encoder gives {axes} axes, "
            f"none empty and the last of {width}"
        )
