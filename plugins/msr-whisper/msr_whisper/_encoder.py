"""Whisper's encoder, a layer at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from msr_whisper._checkpoint import Shape, Weights
from msr_whisper._layers import Block, MakeLinear, attend, linear, norm

# In positions, of which a second has 50.
_MARGIN = 30
_RUNS = 4
_RUN = 40
_TAIL = 16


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
    bias = torch.zeros(1, 1, 1, len(positions))
    bias[..., dense:-_TAIL] = math.log(spacing / _RUN)
    return Thinned(positions, dense, bias)


class Encoder:
    def __init__(self, shape: Shape, weights: Weights, make: MakeLinear) -> None:
        self._heads = shape.encoder_attention_heads
        self._convolutions = [
            make(weights[f"encoder.conv{i}.weight"].mT.flatten(1), weights[f"encoder.conv{i}.bias"])
            for i in (1, 2)
        ]
        self._positions = weights["encoder.embed_positions.weight"]
        self._blocks = [Block(make, weights, f"encoder.layers.{i}") for i in range(shape.encoder_layers)]
        self._norm = norm(weights, "encoder.layer_norm")
        self._projections = [
            linear(make, weights, *(f"decoder.layers.{i}.encoder_attn.{part}_proj" for part in "kv"))
            for i in range(shape.decoder_layers)
        ]

    def encode(self, mel: Tensor, out: Tensor, thinned: Thinned | None = None) -> Iterator[int]:
        """Fills `out`, `[decoder layers, 2, heads, positions, width]`, with the keys and values to attend to.

        It pauses after each layer's worth of work, and gives the number of positions that it took.
        """
        x = self._embed(mel, thinned)
        count, bias = len(x), thinned.bias if thinned else None
        for block in self._blocks:
            q, k, v = (
                block.qkv(block.attention_norm(x)).view(1, count, 3, self._heads, -1).permute(2, 0, 3, 1, 4)
            )
            x += block.out(attend(q, k, v, bias).transpose(1, 2).reshape(count, -1))
            x += block.feed_forward(x)
            yield count
        x = self._norm(x)
        for project, layer in zip(self._projections, out, strict=True):
            layer[:, :, :count] = project(x).view(count, 2, layer.shape[1], -1).permute(1, 2, 0, 3)
            yield count // 8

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
