"""The FastConformer: from samples to one vector for each 80 ms."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from msr_parakeet._checkpoint import FFT, FRAME, PREEMPHASIS, Shape
from msr_parakeet._parts import POSITIONS, Layer, Parts
from msr_vad.transcriber import HOP, mel_filters

_FLOOR = 2**-24
_EPSILON = 1e-5


class Group(NamedTuple):
    """Windows of one size, which lie one after another among the positions that a layer is given."""

    rows: int
    positions: int
    #: `[rows, positions]`, if any of them is padded.
    padding: Tensor | None = None


class Encoder:
    def __init__(self, shape: Shape, parts: Parts) -> None:
        self._halvings = [(parts[f"halve{i}.weight"], parts[f"halve{i}.bias"]) for i in range(3)]
        self._mixes: list[Layer] = [parts["mix1"], parts["mix2"]]
        self._embed: Layer = parts["embed"]
        self.layers = [Block(parts, index) for index in range(shape.num_hidden_layers)]
        self.project: Layer = parts["projector"]
        like: Tensor = parts["halve0.bias"]
        self._dtype = like.dtype
        self._filters = mel_filters(shape.num_mel_bins, FFT).to(like.device)
        self._window = torch.hann_window(FRAME, periodic=False, device=like.device)

    def embed(self, samples: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Group]:
        """From `[rows, samples]`, of which each row's first `lengths` count, to `[all positions, width]`."""
        x = self._features(samples, lengths).to(self._dtype)[..., None]
        counts = None if lengths is None else lengths // HOP
        for step, (weight, bias) in enumerate(self._halvings):
            # With the channels last, both the convolutions and the products read memory in order.
            x = F.conv2d(x.permute(0, 3, 1, 2), weight, bias, 2, 1, 1, x.shape[3]).permute(0, 2, 3, 1)
            x = (self._mixes[step - 1](x) if step else x).relu_()
            if counts is not None:
                counts = (counts + 1) // 2
                x.masked_fill_(_past(counts, x.shape[1])[..., None, None], 0)
        group = Group(len(x), x.shape[1], None if counts is None else _past(counts, x.shape[1]))
        return self._embed(x.flatten(2).flatten(0, 1)), group

    def _features(self, samples: Tensor, lengths: Tensor | None) -> Tensor:
        """`[rows, frames, bands]`: the log of the mel spectrogram, with each band of each row normalised."""
        if lengths is None:
            lengths = torch.full((len(samples),), samples.shape[1], device=samples.device)
        samples = samples - PREEMPHASIS * F.pad(samples[:, :-1], (1, 0))
        samples.masked_fill_(_past(lengths, samples.shape[1]), 0)
        spectrum = torch.stft(
            samples, FFT, HOP, FRAME, self._window, pad_mode="constant", return_complex=True
        )
        power = (spectrum.real.square() + spectrum.imag.square()).mT[:, :-1]
        levels, counts = (F.linear(power, self._filters) + _FLOOR).log(), (lengths // HOP)[:, None, None]
        padding = _past(lengths // HOP, levels.shape[1])[..., None]
        levels = (levels - levels.masked_fill(padding, 0).sum(1, keepdim=True) / counts).masked_fill(
            padding, 0
        )
        return levels / ((levels.square().sum(1, keepdim=True) / (counts - 1)).sqrt() + _EPSILON)


def _past(lengths: Tensor, size: int) -> Tensor:
    return torch.arange(size, device=lengths.device) >= lengths[:, None]


class Block:
    """Its products take all windows at once. Only attention and the convolution need to tell them apart."""

    def __init__(self, parts: Parts, index: int) -> None:
        prefix = f"{index}."
        self._parts = {name.removeprefix(prefix): it for name, it in parts.items() if name.startswith(prefix)}

    def __call__(self, x: Tensor, groups: Sequence[Group]) -> Tensor:
        """It writes to `x`."""
        parts = self._parts
        self._feed_forward("feed_forward1", x)
        qkv = parts["qkv"](self._norm("self_att", x))
        x += parts["out"](_joined([self._attend(*one) for one in _by_group(qkv, groups)]))
        gated = F.glu(parts["gate"](self._norm("conv", x)))
        mixed = _joined([self._convolve(*one) for one in _by_group(gated, groups)])
        x += parts["mix"](F.silu(mixed, inplace=True))
        self._feed_forward("feed_forward2", x)
        return self._norm("out", x)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self._parts[f"norm_{name}"]
        return torch.layer_norm(x, weight.shape, weight, bias)

    def _feed_forward(self, name: str, x: Tensor) -> None:
        inner = F.silu(self._parts[f"{name}.linear1"](self._norm(name, x)), inplace=True)
        x.add_(self._parts[f"{name}.linear2"](inner), alpha=0.5)

    def _attend(self, qkv: Tensor, padding: Tensor | None) -> Tensor:
        (rows, count, _), distances = qkv.shape, self._parts["distances"]
        heads, (for_content, for_distance) = len(distances), self._parts["query_biases"]
        queries, keys, values = qkv.view(rows, count, 3, heads, -1).unbind(2)
        near = distances[:, POSITIONS - count : POSITIONS + count]
        scores = torch.bmm((queries + for_distance).flatten(0, 1).transpose(0, 1), near.mT)
        # Query i finds its score for key j in column `count - 1 - i + j`: each line starts one earlier.
        strides = 2 * count * count, scores.stride(0), 2 * count - 1, 1
        bias = scores.as_strided((rows, heads, count, count), strides, count - 1)
        by_head = (queries + for_content).transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2)
        if padding is not None:
            bias = torch.where(padding[:, None, None], -torch.inf, bias)
        if bias.is_cuda:
            # Torch would choose cuDNN's kernel, which takes long to plan for each size.
            mixed: Tensor = torch.ops.aten._scaled_dot_product_efficient_attention(*by_head, bias, False)[0]
        else:
            mixed = F.scaled_dot_product_attention(*by_head, bias)
        return mixed.transpose(1, 2).reshape(rows * count, -1)

    def _convolve(self, x: Tensor, padding: Tensor | None) -> Tensor:
        if padding is not None:
            x.masked_fill_(padding[..., None], 0)
        taps, bias = self._parts["taps"], self._parts["taps_bias"]
        image = x[:, None].permute(0, 3, 1, 2)
        mixed = F.conv2d(image, taps, bias, padding=(0, taps.shape[3] // 2), groups=len(taps))
        return mixed.permute(0, 2, 3, 1).flatten(0, 2)


def _by_group(x: Tensor, groups: Sequence[Group]) -> list[tuple[Tensor, Tensor | None]]:
    pieces = x.split([group.rows * group.positions for group in groups])
    return [(its.unflatten(0, group[:2]), group.padding) for its, group in zip(pieces, groups, strict=True)]


def _joined(pieces: list[Tensor]) -> Tensor:
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]
