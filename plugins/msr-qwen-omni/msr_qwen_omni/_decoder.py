"""A stack with a cache that has a row for each slot, in stock torch operators."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from msr_llm.parts import KvCache, Span
from msr_qwen_omni._stack import Stack

Between = Callable[[int, Tensor], None]
"""Sees, and may change in place, the states after each layer."""


class Decoder:
    """A step has a token for every slot, so it has one shape. An idle slot's row is -1, which is spare."""

    piece = 64
    """The most tokens of a prompt to read between two steps."""
    spare_rows = 1

    def __init__(self, stack: Stack, slots: int, max_seq: int) -> None:
        self.stack, self.slots = stack, slots
        self.device, self.dtype = stack.norm.weight.device, stack.norm.weight.dtype
        self.cache = KvCache(stack.shape, slots + self.spare_rows, max_seq, self.dtype, self.device)

    def read(
        self, slot: int, start: int, x: Tensor, positions: Tensor, between: Between | None = None
    ) -> None:
        """Appends a piece of a prompt to a slot's row. `positions` are `[tokens, 3]`."""
        self._layers(x, [Span(slot, start, len(x))], positions.to(self.device), between)

    def step(self, x: Tensor, rows: Tensor, places: Tensor, positions: Tensor) -> Tensor:
        """Appends a token to each row, and gives the final states."""
        spans = [Span(row, place, 1) for row, place in zip(rows.tolist(), places.tolist(), strict=True)]
        return self.stack.norm(self._layers(x, spans, positions[:, None].expand(-1, 3), None))

    def repeatable(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """The quickest way to call, again and again, a function of steps that reads only fixed buffers."""
        return run

    def _layers(self, x: Tensor, spans: list[Span], positions: Tensor, between: Between | None) -> Tensor:
        cos, sin = (table.to(self.dtype) for table in self.stack.turns(positions))
        for layer in self.stack.layers:
            x = layer(x, cos, sin, partial(self.cache.attend, spans))
            if between:
                between(layer.index, x)
        return x


def open_decoder(stack: Stack, slots: int, max_seq: int) -> Decoder:
    if stack.norm.weight.is_cuda and stack.norm.weight.dtype == torch.bfloat16:
        from msr_qwen_omni._fused import FusedDecoder

        return FusedDecoder(stack, slots, max_seq)
    return Decoder(stack, slots, max_seq)


class Cursors:
    """Where each slot's next token goes, in a buffer that a graph can read."""

    def __init__(self, decoder: Decoder) -> None:
        self._table = torch.empty(4, decoder.slots, dtype=torch.int32, device=decoder.device)
        self.rows, self.places, self.positions, self.tokens = self._table
        self.set({})

    def set(self, live: Mapping[int, tuple[int, int, int]]) -> None:
        """Takes the place in its row, the rotary position and the token of each slot that steps."""
        table = [(slot, *live[slot]) if slot in live else (-1, 0, 0, 0) for slot in range(len(self.rows))]
        self._table.copy_(torch.tensor(table, dtype=torch.int32).T)
