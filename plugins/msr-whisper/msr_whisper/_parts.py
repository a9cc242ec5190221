"""From a checkpoint's tensors to the products, norms and tables that the model is built from."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import msr_kernels
from msr_framework.modeling import Tensors
from msr_whisper._checkpoint import Shape

Layer = Callable[[Tensor], Tensor]
#: By the checkpoint's names. Projections that read the same input are one product, such as `self_attn.qkv`.
Parts = dict[str, Any]
_MakeLinear = Callable[[Tensor, Tensor | None], Layer]

#: Raise it whenever `rounded_parts` would give others, since they are kept on disk.
_VERSION = 1


class _Weights:
    """The checkpoint's tensors on a device, by their names without the `model.` that some have in front."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self._tensors, self._device, self._dtype = Tensors(folder), device, dtype
        self._names = {name.removeprefix("model."): name for name in self._tensors.names()}

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors.stored(self._names.get(name, name)).to(self._device, self._dtype)


def float_parts(folder: Path, shape: Shape, device: torch.device, dtype: torch.dtype) -> Parts:
    return _read(_Weights(folder, device, dtype), shape, lambda w, b: partial(F.linear, weight=w, bias=b))


def rounded_parts(folder: Path, shape: Shape) -> Parts:
    """For a CPU: the products are int8, and the table of tokens is an array of float16."""

    def make() -> Parts:
        parts = _read(_Weights(folder, torch.device("cpu"), torch.float32), shape, msr_kernels.linear)
        return parts | {"decoder.embed_tokens": parts["decoder.embed_tokens"].half().numpy()}

    files = [folder / "config.json", *folder.glob("*.safetensors*")]
    return msr_kernels.converted(folder, files, "whisper int8", _VERSION, make)


def _read(weights: _Weights, shape: Shape, make: _MakeLinear) -> Parts:
    parts: Parts = {}

    def norms(*names: str) -> None:
        parts.update({f"{n}.{kind}": weights[f"{n}.{kind}"] for n in names for kind in ("weight", "bias")})

    def projections(attention: str, *products: str) -> None:
        for letters in products:
            parts[f"{attention}.{letters}"] = joined(*(f"{attention}.{letter}_proj" for letter in letters))
        parts[f"{attention}.out"] = joined(f"{attention}.out_proj")
        norms(f"{attention}_layer_norm")

    def joined(*names: str) -> Layer:
        """Side by side. Whisper's keys have no bias."""
        matrices = [weights[f"{name}.weight"] for name in names]
        biases = [
            matrix.new_zeros(len(matrix)) if name.endswith("k_proj") else weights[f"{name}.bias"]
            for name, matrix in zip(names, matrices, strict=True)
        ]
        return make(torch.cat(matrices), torch.cat(biases))

    for name in ("encoder.conv1", "encoder.conv2"):
        parts[name] = make(weights[f"{name}.weight"].mT.flatten(1), weights[f"{name}.bias"])
    for half, count in (("encoder", shape.encoder_layers), ("decoder", shape.decoder_layers)):
        for layer in (f"{half}.layers.{i}" for i in range(count)):
            projections(f"{layer}.self_attn", "qkv")
            if half == "decoder":
                projections(f"{layer}.encoder_attn", "q", "kv")
            parts |= {name: joined(name) for name in (f"{layer}.fc1", f"{layer}.fc2")}
            norms(f"{layer}.final_layer_norm")
        parts[f"{half}.embed_positions"] = weights[f"{half}.embed_positions.weight"]
        norms(f"{half}.layer_norm")
    table = parts["decoder.embed_tokens"] = weights["decoder.embed_tokens.weight"]
    untied = "proj_out.weight" in weights
    parts["head"] = make(weights["proj_out.weight"] if untied else table, None)
    return parts
