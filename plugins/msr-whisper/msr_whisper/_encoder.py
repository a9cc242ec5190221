"""Whisper's encoder, a layer at a time."""

import math
from collections.abc import Generator, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from msr_kernels.attention import Context
from msr_vad.transcriber import WINDOW_FRAMES
from msr_whisper._checkpoint import Shape
from msr_whisper._layers import Block, attend, norm
from msr_whisper._parts import Layer, Parts

# In positions, of which a second has 50.
_MARGIN = 30
_RUNS = 4
_RUN = 40
_TAIL = 16
#: The positions that go through a feed-forward layer at once on a CPU. For a whole window the allocator would
#: ask the system for fresh pages each time, which takes as long as the product.
_BAND = 384


def log_mel(power: Tensor) -> Tensor:
    """What the encoder reads: `power`, padded with silence to a whole window, on Whisper's scale."""
    levels = F.pad(power.clamp(min=1e-10).log10(), (0, WINDOW_FRAMES - power.shape[1]), value=-10.0)
    return (levels.clamp(min=levels.max() - 8) + 4) / 4


class Thinned(NamedTuple):
    """The positions to encode, of which the first `dense` have no gap, and an attention bias for each."""

    positions: Tensor
    dense: int
    bias: Tensor


def thin_padding(heard: int, total: int) -> Thinned | None:
    """A stand-in for a window of `total` positions, of which only the first `heard` hold sound.

    Whisper needs its padding: without it, it repeats itself. But stretches of padding are much alike, so
    one can stand for several if attention counts it that many times, which adding the log of that number
    does. They are unbroken runs because some heads look only at a position's neighbours.
    """
    dense, tail = heard + _MARGIN, total - _TAIL
    spacing = (tail - dense) / _RUNS
    if spacing <= _RUN:
        return None
    starts = (dense + spacing * (torch.arange(_RUNS) + 0.5) - _RUN / 2).long()
    runs = (starts[:, None] + torch.arange(_RUN)).flatten()
    positions = torch.cat([torch.arange(dense), runs, torch.arange(tail, total)])
    bias = torch.zeros(len(positions))
    bias[dense:-_TAIL] = math.log(spacing / _RUN)
    return Thinned(positions, dense, bias)


class Encoder:
    def __init__(self, shape: Shape, parts: Parts, rounds: bool) -> None:
        self._shape, self._rounds = shape, rounds
        self._convolutions: list[Layer] = [parts[f"encoder.conv{i}"] for i in (1, 2)]
        self._positions: Tensor = parts["encoder.embed_positions"]
        self._blocks = [Block(parts, f"encoder.layers.{i}") for i in range(shape.encoder_layers)]
        self._norm = norm(parts, "encoder.layer_norm")
        self._projections: list[Layer] = [
            parts[f"decoder.layers.{i}.encoder_attn.kv"] for i in range(shape.decoder_layers)
        ]

    def encode(self, mel: Tensor, out: Tensor, thinned: Thinned | None = None) -> Iterator[int]:
        """Fills `out`, `[decoder layers, 2, heads, positions, width]`, for the decoder to attend to."""
        states = yield from self.states(mel, thinned)
        for index, layer in enumerate(out):
            layer.copy_(self.project(index, states).transpose(1, 2))
            yield len(states) // 8

    def states(self, mel: Tensor, thinned: Thinned | None) -> Generator[int, None, Tensor]:
        """It pauses after each layer, and gives the number of positions that it took."""
        x = self._embed(mel, thinned)
        count, bias = len(x), thinned.bias if thinned else None
        for block in self._blocks:
            qkv = block.qkv(block.attention_norm(x)).view(count, 3, self._shape.encoder_attention_heads, -1)
            x += block.out(self._attend(qkv, bias).reshape(count, -1))
            del qkv
            for band in x.split(_BAND if self._rounds else count):
                band.add_(block.feed_forward(band))
            yield count
        return self._norm(x)

    def project(self, layer: int, states: Tensor) -> Tensor:
        """`[2, positions, heads, width]`: the keys and the values that a layer of the decoder attends to."""
        heads = self._shape.decoder_attention_heads
        return self._projections[layer](states).view(len(states), 2, heads, -1).transpose(0, 1)

    def _attend(self, qkv: Tensor, bias: Tensor | None) -> Tensor:
        if self._rounds:
            queries, keys, values = qkv.unbind(1)
            return Context(keys, values).attend(queries, bias)
        queries, keys, values = qkv[None].permute(2, 0, 3, 1, 4)
        return attend(queries, keys, values, None if bias is None else bias[None]).transpose(1, 2)

    def _embed(self, mel: Tensor, thinned: Thinned | None) -> Tensor:
        if thinned is None:
            return self._convolve(mel) + self._positions
        # Past the margin the input is constant, so one column of output serves all but the last position.
        index = thinned.positions.clamp(max=thinned.dense - 1)
        index[-1] = thinned.dense
        return self._convolve(mel[:, : 2 * thinned.dense + 2])[index] + self._positions[thinned.positions]

    def _convolve(self, mel: Tensor) -> Tensor:
        """The two convolutions, as products over each frame and its neighbours."""
        first, second = self._convolutions
        return F.gelu(second(_triples(F.gelu(first(_triples(mel.T, 1))), 2)))


def _triples(frames: Tensor, stride: int) -> Tensor:
    return F.pad(frames, (0, 0, 1, 1)).unfold(0, 3, stride).mT.flatten(1).contiguous()
