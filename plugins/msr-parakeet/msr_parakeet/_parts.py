"""From a checkpoint's tensors to the products, norms and tables that the model is built from."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import msr_kernels
from msr_framework.modeling import Tensors
from msr_parakeet._checkpoint import STRIDE, Shape

Layer = Callable[[Tensor], Tensor]
Parts = dict[str, Any]

#: The most positions of a window: its 30 s, rounded up to a size that suits a GPU.
POSITIONS = 384
#: Raise it whenever `_Converter` would give other parts, since those for a CPU are kept on disk.
_VERSION = 1
_BATCH_NORM_EPSILON = 1e-5


def read_parts(folder: Path, shape: Shape, device: torch.device, precision: str) -> Parts:
    """`precision` is int8, bf16 or fp32."""
    if precision != "int8":
        return _Converter(folder, shape, device, precision).parts()
    files = [folder / "config.json", *folder.glob("*.safetensors*")]
    return msr_kernels.converted(
        folder, files, "parakeet int8", _VERSION, lambda: _Converter(folder, shape, device, precision).parts()
    )


class _Converter:
    def __init__(self, folder: Path, shape: Shape, device: torch.device, precision: str) -> None:
        self._tensors, self._shape, self._device, self._precision = Tensors(folder), shape, device, precision
        self._dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        if f"encoder.layers.{shape.num_hidden_layers}.norm_out.weight" in self._tensors:
            raise ValueError(f"{folder} is damaged: its weights have more layers than config.json says")

    def parts(self) -> Parts:
        shape, width = self._shape, self._shape.hidden_size
        distances = torch.arange(POSITIONS - 1, -POSITIONS - 1, -1, device=self._device)
        angles = distances[:, None] / 10000 ** (torch.arange(0, width, 2, device=self._device) / width)
        waves = torch.stack([angles.sin(), angles.cos()], 2).flatten(1)
        parts = self._subsampling() | self._decoder()
        parts["projector"] = self._product(*self._pair("encoder_projector", shape.decoder_hidden_size, width))
        for index in range(shape.num_hidden_layers):
            layer = f"encoder.layers.{index}"
            found = self._feed_forward(layer) | self._attention(layer, waves) | self._convolution(layer)
            for norm in ("feed_forward1", "self_att", "conv", "feed_forward2", "out"):
                found[f"norm_{norm}"] = torch.stack(self._pair(f"{layer}.norm_{norm}", width)).to(self._dtype)
            parts |= {f"{index}.{name}": part for name, part in found.items()}
        return parts

    def _read(self, name: str, *shape: int) -> Tensor:
        return self._tensors.read(name, *shape).to(self._device, torch.float32)

    def _pair(self, name: str, *shape: int, bias: bool = True) -> tuple[Tensor, Tensor]:
        weight = self._read(f"{name}.weight", *shape)
        return weight, self._read(f"{name}.bias", shape[0]) if bias else weight.new_zeros(shape[0])

    def _product(self, weight: Tensor, bias: Tensor, precision: str | None = None) -> Layer:
        return msr_kernels.linear(
            weight.flatten(1), bias if bias.any() else None, precision=precision or self._precision
        )

    def _subsampling(self) -> Parts:
        shape, name = self._shape, "encoder.subsampling"
        channels, parts = shape.subsampling_conv_channels, dict[str, Any]()
        for step, index in enumerate((0, 2, 5)):
            weight, bias = self._pair(f"{name}.layers.{index}", channels, 1, 3, 3)
            parts |= {
                f"halve{step}.weight": weight.to(self._dtype),
                f"halve{step}.bias": bias.to(self._dtype),
            }
            if step:
                mixing = self._pair(f"{name}.layers.{index + 1}", channels, channels, 1, 1)
                parts[f"mix{step}"] = self._product(*mixing)
        weight, bias = self._pair(
            f"{name}.linear", shape.hidden_size, channels * (shape.num_mel_bins // STRIDE)
        )
        scale = shape.hidden_size**0.5 if shape.scale_input else 1.0
        # Our channels come last.
        return parts | {"embed": self._product(scale * weight.unflatten(1, (channels, -1)).mT, scale * bias)}

    def _feed_forward(self, layer: str) -> Parts:
        shape = self._shape
        sizes = shape.intermediate_size, shape.hidden_size
        return {
            name: self._product(*self._pair(f"{layer}.{name}", *size, bias=shape.attention_bias))
            for half in ("feed_forward1", "feed_forward2")
            for name, size in ((f"{half}.linear1", sizes), (f"{half}.linear2", sizes[::-1]))
        }

    def _attention(self, layer: str, waves: Tensor) -> Parts:
        """The keys of the distances between positions depend on no sound, so they are made here, once."""
        shape, name = self._shape, f"{layer}.self_attn"
        width, heads = shape.hidden_size, shape.num_attention_heads
        *inner, out = (
            self._pair(f"{name}.{x}_proj", width, width, bias=shape.attention_bias) for x in "qkvo"
        )
        keys = F.linear(waves, self._read(f"{name}.relative_k_proj.weight", width, width))
        keys = keys.unflatten(1, (heads, -1)).transpose(0, 1) * (width // heads) ** -0.5
        biases = [self._read(f"{name}.bias_{letter}", heads, width // heads) for letter in "uv"]
        return {
            "qkv": self._product(torch.cat([w for w, _ in inner]), torch.cat([b for _, b in inner])),
            "out": self._product(*out),
            "distances": keys.to(self._dtype).contiguous(),
            "query_biases": torch.stack(biases).to(self._dtype),
        }

    def _convolution(self, layer: str) -> Parts:
        """With its batch norm folded in."""
        shape, name = self._shape, f"{layer}.conv"
        width, biased = shape.hidden_size, shape.convolution_bias
        weight, bias = self._pair(f"{name}.depthwise_conv", width, 1, shape.conv_kernel_size, bias=biased)
        gain, offset = self._pair(f"{name}.norm", width)
        mean, variance = (self._read(f"{name}.norm.running_{kind}", width) for kind in ("mean", "var"))
        gain = gain * (variance + _BATCH_NORM_EPSILON).rsqrt()
        return {
            "gate": self._product(*self._pair(f"{name}.pointwise_conv1", 2 * width, width, 1, bias=biased)),
            "taps": (weight * gain[:, None, None]).unsqueeze(2).to(self._dtype),
            "taps_bias": ((bias - mean) * gain + offset).to(self._dtype),
            "mix": self._product(*self._pair(f"{name}.pointwise_conv2", width, width, 1, bias=biased)),
        }

    def _decoder(self) -> Parts:
        """Never in bf16, whose scores would tie. Its products are too small for fp32 to slow a GPU."""
        shape, width = self._shape, self._shape.decoder_hidden_size
        precision = "int8" if self._precision == "int8" else "fp32"
        head = self._pair("joint.head", shape.vocab_size + len(shape.durations), width)
        parts: Parts = {
            "tokens": self._read("decoder.embedding.weight", shape.vocab_size, width),
            "predict": self._product(*self._pair("decoder.decoder_projector", width, width), precision),
            "head": self._product(*head, precision),
        }
        for index in range(shape.num_decoder_layers):
            sides = [f"{side}_l{index}" for side in ("ih", "hh")]
            weights = [self._read(f"decoder.lstm.weight_{side}", 4 * width, width) for side in sides]
            first, second = (self._read(f"decoder.lstm.bias_{side}", 4 * width) for side in sides)
            parts[f"lstm{index}"] = self._product(torch.cat(weights, 1), first + second, precision)
        return parts
