"""The decoder for bf16 on a GPU: fused kernels, in passes that never wait for the device."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from msr_llm.parts import Layer, TokenAttention, add_norm, attend_tiles, cut_tiles, rotate_and_store
from msr_qwen_omni._decoder import Decoder
from msr_qwen_omni._experts import Mixture
from msr_qwen_omni._kernels import mix
from msr_qwen_omni._replay import replayed
from msr_qwen_omni._stack import Stack

_PIECES = (64, 128, 256, 512)


class FusedDecoder(Decoder):
    piece = _PIECES[-1]
    spare_rows = 0

    def __init__(self, stack: Stack, slots: int, max_seq: int, levels: int = 1, tap: int = 0) -> None:
        super().__init__(stack, slots, max_seq, levels, tap)
        shape, integers = stack.shape, partial(torch.zeros, dtype=torch.int32, device=self.device)
        self._attention = TokenAttention(slots, shape.heads, shape.head_dim, self.device)
        self._lines = torch.arange(max(self.piece, slots), dtype=torch.int32, device=self.device)
        self._x = torch.zeros(self.piece, levels, shape.hidden, dtype=self.dtype, device=self.device)
        self._rows, self._places = integers(self.piece) - 1, integers(self.piece)
        self._positions = integers(self.piece, 3)
        self._tiles = integers(len(cut_tiles(0, 0, 0, self.piece)), 4)
        self._reads: dict[int, Callable[[], Tensor]] = {}

    def read(self, slot: int, start: int, x: Tensor, positions: Tensor) -> Tensor:
        count, tiles = len(x), cut_tiles(0, slot, start, len(x))
        self._x.zero_()[:count] = x
        self._rows.fill_(-1)[:count] = slot
        torch.add(self._lines[: self.piece], start, out=self._places)
        self._positions[:count] = positions
        self._tiles.zero_()[: len(tiles)] = torch.tensor(tiles)
        size = next(size for size in _PIECES if size >= count)
        return (self._reads[size]() if self._reads else self._read(size))[:count]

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
        # On other cards, torch's grouped product may wait for the device, which a graph cannot hold.
        if torch.cuda.get_device_capability(self.device)[0] == 9:
            self._reads = {size: replayed(partial(self._read, size)) for size in _PIECES}
        else:
            self._read(_PIECES[0])
        return replayed(run)

    def _read(self, size: int) -> Tensor:
        x, attend = self._x[:size], partial(attend_tiles, tiles=self._tiles)
        attention = self._attention_block(
            self._rows[:size], self._places[:size], self._positions[:size], attend
        )
        tapped = x[:, 0]
        stream, normed = tapped.float().contiguous(), tapped.new_empty(tapped.shape)
        for depth, layer in enumerate(self.stack.layers, 1):
            attention(layer, stream, None, normed)
            stream += layer.mlp(normed)
            if depth == self.tap:
                tapped = stream.to(self.dtype)
            if depth < self.levels:
                stream += x[:, depth]
        return tapped

    def _attention_block(
        self, rows: Tensor, places: Tensor, positions: Tensor, attend: Callable[..., None]
    ) -> Callable[[Layer, Tensor, Tensor | None, Tensor], None]:
        """Adds the last layer's `update` and this one's attention to `stream`, and norms the sum."""
        shape, turns = self.stack.shape, self.stack.turns(positions)
        queries, attended = self._x.new_zeros(2, len(rows), shape.heads, shape.head_dim)
        rotate = partial(rotate_and_store, eps=shape.eps, angles=self._lines)

        def block(layer: Layer, stream: Tensor, update: Tensor | None, normed: Tensor) -> None:
            keys, values = self.cache.keys[layer.index], self.cache.values[layer.index]
            q_norm, k_norm = (norm.weight if norm else None for norm in (layer.q_norm, layer.k_norm))
            add_norm(stream, update, layer.attention_norm.weight, shape.eps, normed)
            rotate(
                layer.qkv(normed), rows, places, turns, keys, values, queries, q_norm=q_norm, k_norm=k_norm
            )
            attend(queries, keys, values, out=attended)
            add_norm(stream, layer.out(attended.flatten(1)), layer.mlp_norm.weight, shape.eps, normed)

        return block
