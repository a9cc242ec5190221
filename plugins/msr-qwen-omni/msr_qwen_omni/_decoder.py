"""A stack with a cache that has a row for each slot, in stock torch operators."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from msr_llm.parts import KvCache, Span
from msr_qwen_omni._stack import Stack


class Decoder:
    """A step has a token for every slot, so it has one shape. An idle slot's row is -1, which is spare."""

    piece = 64
    """The most tokens of a prompt to read between two steps."""
    spare_rows = 1

    def __init__(self, stack: Stack, slots: int, max_seq: int, levels: int = 1, tap: int = 0) -> None:
        self.stack, self.slots, self.levels, self.tap = stack, slots, levels, tap
        self.device, self.dtype = stack.norm.weight.device, stack.norm.weight.dtype
        self.cache = KvCache(stack.shape, slots + self.spare_rows, max_seq, self.dtype, self.device)

    def read(self, slot: int, start: int, x: Tensor, positions: Tensor) -> Tensor:
        """Appends a piece of a prompt to a slot's row, and lends its states after `tap` layers.

        `x` is `[tokens, levels, hidden]`: level n is added after n layers. `positions` is `[tokens, 3]`.
        """
        turns = self._turns(positions.to(self.device))
        attend = partial(self.cache.attend, [Span(slot, start, len(x))])
        states = tapped = x[:, 0]
        for depth, layer in enumerate(self.stack.layers, 1):
            states = layer(states, *turns, attend)
            if depth == self.tap:
                tapped = states
            if depth < self.levels:
                states = states + x[:, depth]
        return tapped

    def step(self, x: Tensor, rows: Tensor, places: Tensor, positions: Tensor) -> Tensor:
        """Appends a token to each row, and gives the final states."""
        turns = self._turns(positions[:, None].expand(-1, 3))
        spans = [Span(row, place, 1) for row, place in zip(rows.tolist(), places.tolist(), strict=True)]
        for layer in self.stack.layers:
            x = layer(x, *turns, partial(self.cache.attend, spans))
        return self.stack.norm(x)

    def repeatable(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """At load: the quickest way to call, again and again, a function of steps on fixed buffers."""
        return run

    def _turns(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = self.stack.turns(positions)
        return cos.to(self.dtype), sin.to(self.dtype)


def open_decoder(stack: Stack, slots: int, max_seq: int, levels: int = 1, tap: int = 0) -> Decoder:
    if stack.norm.weight.is_cuda and stack.norm.weight.dtype == torch.bfloat16:
        from msr_qwen_omni._fused import FusedDecoder

        return FusedDecoder(stack, slots, max_seq, levels, tap)
    return Decoder(stack, slots, max_seq, levels, tap)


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
