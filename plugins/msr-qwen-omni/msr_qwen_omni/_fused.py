"""The decoder for bf16 on a GPU: fused kernels, and steps that never wait for the device."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from msr_llm.parts import Layer, TokenAttention, add_norm, attend_tiles, cut_tiles, rotate_and_store
from msr_qwen_omni._decoder import Between, Decoder
from msr_qwen_omni._experts import Mixture
from msr_qwen_omni._kernels import mix
from msr_qwen_omni._replay import replayed
from msr_qwen_omni._stack import Stack


class FusedDecoder(Decoder):
    piece = 1024
    spare_rows = 0

    def __init__(self, stack: Stack, slots: int, max_seq: int) -> None:
        super().__init__(stack, slots, max_seq)
        self._attention = TokenAttention(slots, stack.shape.heads, stack.shape.head_dim, self.device)
        self._lines = torch.arange(max(self.piece, slots), dtype=torch.int32, device=self.device)

    def read(
        self, slot: int, start: int, x: Tensor, positions: Tensor, between: Between | None = None
    ) -> None:
        places = self._lines[: len(x)] + start
        tiles = torch.tensor(cut_tiles(0, slot, start, len(x)), dtype=torch.int32, device=self.device)
        attend = partial(attend_tiles, tiles=tiles)
        attention = self._attention_block(
            torch.full_like(places, slot), places, positions.to(self.device), attend
        )
        stream, normed = x.float(), torch.empty_like(x)
        for layer in self.stack.layers:
            attention(layer, stream, None, normed)
            stream += layer.mlp(normed)
            if between:
                between(layer.index, stream)

    def step(self, x: Tensor, rows: Tensor, places: Tensor, positions: Tensor) -> Tensor:
        attend = partial(self._attention, rows=rows, positions=places)
        attention = self._attention_block(rows, places, positions[:, None].expand(-1, 3), attend)
        stream, normed, update = x.float(), torch.empty_like(x), None
        for layer in self.stack.layers:
            attention(layer, stream, update, normed)
            update = mix(layer.mlp, normed, rows) if isinstance(layer.mlp, Mixture) else layer.mlp(normed)
        add_norm(stream, update, self.stack.norm.weight, self.stack.norm.eps, normed)
        return normed

    def repeatable(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        # The first request should not wait for the kernels that read a prompt to compile either.
        x = torch.ones(2, self.stack.shape.hidden, dtype=self.dtype, device=self.device)
        self.read(0, 0, x, torch.zeros(2, 3, dtype=torch.long))
        return replayed(run, self.device)

    def _attention_block(
        self, rows: Tensor, places: Tensor, positions: Tensor, attend: Callable[..., None]
    ) -> Callable[[Layer, Tensor, Tensor | None, Tensor], None]:
        """Adds the last layer's `update` and this one's attention to `stream`, and norms the sum."""
        shape, turns = self.stack.shape, self.stack.turns(positions)
        queries, attended = torch.zeros(
            2, len(rows), shape.heads, shape.head_dim, dtype=self.dtype, device=self.device
        )

        def block(layer: Layer, stream: Tensor, update: Tensor | None, normed: Tensor) -> None:
            keys, values = self.cache.keys[layer.index], self.cache.values[layer.index]
            q_norm, k_norm = (norm.weight if norm else None for norm in (layer.q_norm, layer.k_norm))
            add_norm(stream, update, layer.attention_norm.weight, shape.eps, normed)
            rotate = partial(
                rotate_and_store, q_norm=q_norm, k_norm=k_norm, eps=shape.eps, angles=self._lines
            )
            rotate(layer.qkv(normed), rows, places, turns, keys, values, queries)
            attend(queries, keys, values, out=attended)
            add_norm(stream, layer.out(attended.flatten(1)), layer.mlp_norm.weight, shape.eps, normed)

        return block
