"""The talker's weights, and the prompt that it makes of the thinker's context."""

from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from msr_llm.parts import Linear, Stack
from msr_qwen_omni._checkpoint import Weights
from msr_qwen_omni._context import Context
from msr_qwen_omni._stack import read_stack


@attrs.frozen
class Projection:
    """From the thinker's width to the talker's."""

    first: Linear
    second: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.second(F.silu(self.first(x.to(self.first.weight))))


@attrs.frozen
class Voice:
    config: Any
    text: Projection
    media: Projection
    talker: Stack
    predictor: Stack
    embeddings: list[Tensor]
    """For each code of a frame. The first is the talker's, and the rest the code predictor's."""
    heads: list[Tensor]

    @classmethod
    def read(cls, weights: Weights, config: Any) -> "Voice":
        talker, predictor = config.text_config, config.code_predictor_config
        hidden, inner = talker.hidden_size, talker.intermediate_size

        def linear(name: str, outputs: int, inputs: int) -> Linear:
            return Linear(
                weights.read(f"{name}.weight", outputs, inputs), weights.read(f"{name}.bias", outputs)
            )

        def projection(name: str) -> Projection:
            first = linear(f"talker.{name}.linear_fc1", inner, config.thinker_hidden_size)
            return Projection(first, linear(f"talker.{name}.linear_fc2", hidden, inner))

        def tables(first: str, rest: str) -> list[Tensor]:
            names = (f"talker.code_predictor.{rest}.{n}.weight" for n in range(config.num_code_groups - 1))
            others = [weights.read(name, predictor.vocab_size, hidden) for name in names]
            return [weights.read(f"talker.{first}.weight", talker.vocab_size, hidden), *others]

        return cls(
            config=config,
            text=projection("text_projection"),
            media=projection("hidden_projection"),
            talker=read_stack(weights, talker, "talker.model."),
            predictor=read_stack(weights, predictor, "talker.code_predictor.model."),
            embeddings=tables("model.codec_embedding", "model.codec_embedding"),
            heads=tables("codec_head", "lm_head"),
        )

    def prompt(self, context: Context, speaker: int) -> Tensor:
        """All that comes before the reply's first token: the user's turns, then the choice of voice."""
        config = self.config
        heard = torch.where(context.media[:, None], self.media(context.heard), self.text(context.heard))
        beginning, _, absence = self.text(context.markers)
        thinking = [config.codec_nothink_id, config.codec_think_bos_id, config.codec_think_eos_id]
        codes = self.embeddings[0][[*thinking, speaker, config.codec_pad_id]]
        return torch.cat([heard, self.text(context.header), codes + torch.stack([absence] * 4 + [beginning])])
