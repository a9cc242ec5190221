"""The language model's passes: from tokens, through the stack and the head, to a draw."""

import torch
from torch import Tensor

from msr_llm._cuda._norm import embed
from msr_llm._cuda._product import multiply
from msr_llm._cuda._sampling import DeviceSampler
from msr_llm._cuda._stack import FusedStack
from msr_llm._model._llama import LlamaModel


class Forward:
    """A pass takes int32 tensors of its tokens' rows, positions and ids. A negative row is padding."""

    def __init__(self, model: LlamaModel, max_seq: int, rows: int, max_tokens: int) -> None:
        shape, device = model.stack.shape, model.embedding.device
        self._model = model
        self.stack = FusedStack(model.stack, rows, max_seq, max_tokens)
        self.sampler = DeviceSampler(rows, shape.vocab, device)
        self.logits = torch.zeros(rows, shape.vocab, dtype=torch.float32, device=device)
        self._picked = model.embedding.new_zeros(rows, shape.hidden)

    def embed(self, tokens: Tensor, rows: Tensor) -> Tensor:
        out = self.stack.stream[: len(tokens)]
        embed(self._model.embedding, tokens, rows, self.sampler.tokens.device, out)
        return out

    def decode(self, rows: Tensor, positions: Tensor, tokens: Tensor) -> None:
        """One token for each of some rows, and a draw of the next."""
        self.embed(tokens, rows)
        self._sample(self.stack.decode(rows, positions), rows)

    def read(self, rows: Tensor, positions: Tensor, tokens: Tensor, tiles: Tensor) -> None:
        """Pieces of prompts, end to end."""
        self.embed(tokens, rows)
        self.stack.read(rows, positions, tiles)

    def answer(self, rows: Tensor, places: Tensor) -> None:
        """After `read`, draws the tokens that follow these places of its pass."""
        self._sample(torch.index_select(self.stack.states, 0, places, out=self._picked[: len(rows)]), rows)

    def _sample(self, states: Tensor, rows: Tensor) -> None:
        logits = self.logits[: len(rows)]
        multiply(states, self._model.head.weight, logits)
        self.sampler(logits, rows)
