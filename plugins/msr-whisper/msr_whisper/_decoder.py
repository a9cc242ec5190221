"""Whisper's decoder: the next tokens of several windows."""

import enum
from collections.abc import Callable

import torch
from torch import Tensor

from msr_whisper._checkpoint import Shape
from msr_whisper._layers import Block, norm
from msr_whisper._parts import Layer, Parts
from msr_whisper._vocabulary import Vocabulary


class Choice(enum.IntEnum):
    """The tokens to choose among."""

    #: The caller chooses, from the scores of all.
    ALL = 0
    FIRST_WORD = 1
    WORD = 2


class _Layer(Block):
    def __init__(self, parts: Parts, name: str) -> None:
        super().__init__(parts, name)
        self.cross_norm = norm(parts, f"{name}.encoder_attn_layer_norm")
        self.cross_query: Layer = parts[f"{name}.encoder_attn.q"]
        self.cross_out: Layer = parts[f"{name}.encoder_attn.out"]


#: From a layer's number and its projections, to what attention gives. The caller owns the caches.
Attend = Callable[[int, Tensor], Tensor]


class Decoder:
    def __init__(self, shape: Shape, parts: Parts, vocabulary: Vocabulary) -> None:
        self._tokens = parts["decoder.embed_tokens"]
        self._positions: Tensor = parts["decoder.embed_positions"]
        self._layers = [_Layer(parts, f"decoder.layers.{i}") for i in range(shape.decoder_layers)]
        self._norm = norm(parts, "decoder.layer_norm")
        self._head: Layer = parts["head"]
        self._languages = torch.tensor(list(vocabulary.languages.values()), device=self._positions.device)
        self._masks = _masks(vocabulary, shape.vocab_size).to(self._positions.device)

    def advance(self, tokens: Tensor, positions: Tensor, own: Attend, cross: Attend) -> Tensor:
        table = self._tokens
        embedded = table[tokens] if isinstance(table, Tensor) else torch.from_numpy(table[tokens.numpy()])
        x = embedded + self._positions[positions]
        for i, layer in enumerate(self._layers):
            x += layer.out(own(i, layer.qkv(layer.attention_norm(x))))
            x += layer.cross_out(cross(i, layer.cross_query(layer.cross_norm(x))))
            x += layer.feed_forward(x)
        return x

    def scores(self, x: Tensor) -> Tensor:
        """For each row, every token's log probability."""
        return self._head(self._norm(x)).log_softmax(-1, dtype=torch.float32)

    def language_scores(self, x: Tensor) -> Tensor:
        """For each row, every language's probability."""
        return self._head(self._norm(x))[:, self._languages].softmax(-1, dtype=torch.float32)

    def choose(self, scores: Tensor, choices: Tensor) -> Tensor:
        """For each row: the likeliest allowed token, and its log probability."""
        best, tokens = (scores + self._masks[choices]).max(-1)
        return torch.stack([tokens.float(), best], dim=1)


def _masks(vocabulary: Vocabulary, size: int) -> Tensor:
    masks = torch.full((len(Choice), size), -torch.inf)
    # Every token after the end marker is a control token or a timestamp.
    masks[Choice.FIRST_WORD :, : vocabulary.end + 1] = 0
    masks[Choice.FIRST_WORD :, vocabulary.never] = -torch.inf
    masks[Choice.FIRST_WORD, vocabulary.never_first] = -torch.inf
    return masks
