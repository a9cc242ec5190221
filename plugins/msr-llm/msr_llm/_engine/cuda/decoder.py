"""The `Decoder` for bf16 on a GPU. Its passes never wait for the device."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from msr_framework.modeling import capture_graph
from msr_kernels.cuda.attention import Heads, cut_tiles
from msr_llm._engine.cuda.fit import check_stack
from msr_llm._engine.cuda.sampling import DeviceSampler
from msr_llm._engine.cuda.stack import FusedStack, mlps_in_torch, with_caches
from msr_llm._engine.portable.decoder import Decoder, tap_and_add
from msr_llm._engine.sampler import Samplers

_SIZES = (64, 128, 256, 512)


class FusedDecoder(Decoder):
    max_read = _SIZES[-1]
    _reads: dict[int, Callable[[], Tensor]]

    def read(self, row: int, start: int, x: Tensor, positions: Tensor) -> Tensor:
        count, tiles = len(x), cut_tiles(0, row, start, len(x))
        self._x.zero_()[:count] = x
        self._rows.fill_(-1)[:count] = row
        torch.arange(start, start + self.max_read, out=self._places)
        self._positions[:count] = (
            positions if positions.dim() == self._positions.dim() else positions[:, None]
        )
        self._tiles.zero_()[: len(tiles)] = torch.tensor(tiles)
        size = next(size for size in _SIZES if size >= count)
        return (self._reads[size]() if self._reads else self._read(size))[:count]

    def step(self, x: Tensor, rows: Tensor, places: Tensor, positions: Tensor) -> Tensor:
        self._fused.stream[: len(x)] = x
        return self._fused.decode(rows, places, positions)

    def samplers(self, vocab: int) -> Samplers:
        return DeviceSampler(self.rows, vocab, self.device)

    def repeatable(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        self._rows.fill_(-1)
        self._tiles.zero_()
        if mlps_in_torch(self._stack):
            # No graph, since only their `step` is sure to fit one. This compiles the kernels.
            for size in _SIZES:
                self._read(size)
        else:
            self._reads = {size: capture_graph(partial(self._read, size)) for size in _SIZES}
        return capture_graph(run)

    def _allocate(self, max_seq: int) -> None:
        check_stack(self._stack)
        most, axes = self.max_read, self._stack.rotary.axes
        integers = partial(torch.zeros, dtype=torch.int32, device=self.device)
        caches = []
        for layer in with_caches(self._stack):
            size = (2, self.rows, layer.shape.kv_heads, max_seq, layer.shape.head_dim)
            keys, values = torch.empty(size, dtype=self.dtype, device=self.device)
            caches.append(Heads(layer.shape.heads, keys, values, window=layer.window))
        self._fused = FusedStack(self._stack, caches, max_seq, max(most, self.rows), self.rows)
        self._x = torch.zeros(
            most, self.levels, self._stack.shape.hidden, dtype=self.dtype, device=self.device
        )
        self._rows, self._places = integers(most), integers(most)
        self._positions = integers(most) if axes is None else integers(most, int(axes.max()) + 1)
        self._tiles = integers(len(cut_tiles(0, 0, 0, most)), 4)
        self._reads = {}

    def _read(self, size: int) -> Tensor:
        x = self._x[:size]
        tapped, visit = tap_and_add(x, self.tap)
        self._fused.stream[:size] = x[:, 0]
        self._fused.read(self._rows[:size], self._places[:size], self._tiles, self._positions[:size], visit)
        return tapped
