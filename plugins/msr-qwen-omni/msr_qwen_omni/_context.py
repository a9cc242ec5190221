"""What the thinker tells the talker once, ahead of the reply."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from msr_llm.parts import Generation
from msr_qwen_omni._prompt import Question


class Context(NamedTuple):
    heard: Tensor
    """The user's turns: embeddings of their text, and a middle layer's states where they have media."""
    media: Tensor
    """Which of those are media."""
    header: Tensor
    """Embeddings of the three tokens that open the reply."""
    markers: Tensor
    """Embeddings of the tokens that stand for the text's beginning, its end and its absence."""
    image_at: int
    grid: tuple[int, int]
    seed: int = 0


def describe(question: Question, generation: Generation, embedding: Tensor, model: Any) -> Context:
    """Once the prompt has been read. The engine gives the states of a start that it reused, too."""
    assert generation.prompt.embeds is not None and generation.states is not None
    embeds, middle = generation.prompt.embeds[:, 0], generation.states
    tokens, thinker = question.tokens, model.thinker_config
    heard, user = [], False
    for index, token in enumerate(tokens[:-1]):
        if token == model.im_start_token_id:
            user = tokens[index + 1] == model.user_token_id
        if user:
            heard.append(index)
    if tokens[-3:-1] != [model.im_start_token_id, model.assistant_token_id]:
        raise ValueError("the talker needs a chat template that ends with the start of the assistant's turn")
    placeholders = (thinker.audio_token_id, thinker.image_token_id)
    media = torch.tensor([tokens[i] in placeholders for i in heard], dtype=torch.bool, device=embeds.device)
    return Context(
        heard=torch.where(media[:, None], middle[heard], embeds[heard]),
        media=media,
        header=embeds[-3:].clone(),
        markers=embedding[[model.tts_bos_token_id, model.tts_eos_token_id, model.tts_pad_token_id]],
        image_at=0 if question.image is None else heard.index(question.image_at),
        grid=question.grid,
    )
