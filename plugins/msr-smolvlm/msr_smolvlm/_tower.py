"""The checkpoint's vision transformer and its connector, without the language model."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

import msr_kernels
from msr_framework.modeling import Tensors, read_config
from msr_kernels.attention import Context

# The second is the first under the name that SmolVLM2 gave it.
MODEL_TYPES = ("idefics3", "smolvlm")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "silu": F.silu,
}
#: Raise it whenever `_read` would give other parts, since they are kept on disk.
_VERSION = 1


@attrs.frozen(kw_only=True)
class Shape:
    """The sizes in `config.json`, under their names there, and with the defaults that transformers gives."""

    hidden_size: int = 1152
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 16
    image_size: int = 224
    patch_size: int = 32
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6
    #: So many patches along each side become one token.
    scale_factor: int
    text_size: int

    @property
    def patches(self) -> int:
        """Along a side of a tile."""
        return self.image_size // self.patch_size


def read_shape(folder: Path) -> Shape:
    if not (file := folder / "config.json").is_file():
        raise ValueError(f"{folder} has no config.json, so it is not a SmolVLM checkpoint")
    raw = read_config(file)
    if (found := raw.get("model_type")) not in MODEL_TYPES:
        raise ValueError(
            f"the model type {found!r} is not supported; the choices are {', '.join(MODEL_TYPES)}"
        )
    if "quantization_config" in raw:
        raise ValueError("quantised checkpoints are not supported; use the original weights")
    given = raw["vision_config"] | {
        "scale_factor": raw.get("scale_factor", 2),
        "text_size": raw["text_config"].get("hidden_size", 4096),
    }
    shape = Shape(**{name: given[name] for name in attrs.fields_dict(Shape) if name in given})
    for field in attrs.fields(Shape):
        if field.type is int and not (isinstance(size := getattr(shape, field.name), int) and size > 0):
            raise ValueError(f"{file} is damaged: its {field.name} is {size}")
    if shape.hidden_size % shape.num_attention_heads or shape.patches % shape.scale_factor:
        raise ValueError(f"{file} is damaged: its heads or its scale_factor do not fit its sizes")
    if shape.hidden_act not in _ACTIVATIONS:
        raise ValueError(
            f"the activation {shape.hidden_act!r} is not supported; the choices are {', '.join(_ACTIVATIONS)}"
        )
    return shape


class Tower:
    """The forward pass in three parts, so that a step can end between layers. It keeps no state."""

    def __init__(self, shape: Shape, folder: Path, device: torch.device, precision: str) -> None:
        """`precision` is fp32, bf16, or on a CPU int8."""
        self.depth = shape.num_hidden_layers
        self._shape, self._device, self._rounds = shape, device, precision == "int8"
        self._dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        read = partial(_read, shape, folder, device, self._dtype)
        if self._rounds:
            files = [folder / "config.json", *folder.glob("*.safetensors*")]
            self._parts = msr_kernels.converted(
                folder, files, "vision int8", _VERSION, partial(read, msr_kernels.linear)
            )
        else:
            self._parts = read(lambda weight, bias: partial(F.linear, weight=weight, bias=bias))

    def embed(self, tiles: Tensor) -> Tensor:
        """From `[tiles, 3, size, size]` to `[tiles, patches, hidden]`."""
        size = self._shape.patch_size
        patches = tiles.to(self._device).to(self._dtype).unfold(2, size, size).unfold(3, size, size)
        lines = patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
        hidden: Tensor = self._parts["patches"](lines) + self._parts["positions"]
        return hidden

    def layer(self, index: int, hidden: Tensor) -> Tensor:
        parts, name = self._parts, f"encoder.layers.{index}"
        qkv = parts[f"{name}.qkv"](self._norm(f"{name}.layer_norm1", hidden))
        attended = self._attend(qkv.unflatten(2, (3, self._shape.num_attention_heads, -1)))
        hidden = parts[f"{name}.out"](attended.flatten(2)).add_(hidden)
        inner = parts[f"{name}.up"](self._norm(f"{name}.layer_norm2", hidden))
        output: Tensor = parts[f"{name}.down"](_ACTIVATIONS[self._shape.hidden_act](inner)).add_(hidden)
        return output

    def project(self, hidden: Tensor) -> Tensor:
        """The tiles' tokens in order, at the language model's width. A token is a square of patches."""
        scale = self._shape.scale_factor
        side = self._shape.patches // scale
        squares = (
            self._norm("post_layernorm", hidden).view(len(hidden), side, scale, side, -1).transpose(2, 3)
        )
        embeds: Tensor = self._parts["connector"](squares.flatten(3).flatten(0, 2))
        return embeds

    def _norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self._parts[f"{name}.weight"], self._parts[f"{name}.bias"]
        return F.layer_norm(x, weight.shape, weight, bias, self._shape.layer_norm_eps)

    def _attend(self, qkv: Tensor) -> Tensor:
        """From `[tiles, patches, 3, heads, width]` to `[tiles, patches, heads, width]`."""
        if self._rounds:
            return torch.stack([Context(tile[:, 1], tile[:, 2]).attend(tile[:, 0]) for tile in qkv])
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2)


def _read(
    shape: Shape,
    folder: Path,
    device: torch.device,
    dtype: torch.dtype,
    linear: Callable[[Tensor, Tensor | None], object],
) -> dict[str, Any]:
    tensors, hidden, inner = Tensors(folder), shape.hidden_size, shape.intermediate_size

    def read(name: str, *sizes: int) -> Tensor:
        # A checkpoint that was saved without its head has no `model.` before its names.
        return tensors.read(name if name in tensors else f"model.{name}", *sizes).to(device, dtype)

    def joined(names: list[str], outputs: int, *inputs: int) -> object:
        weights = [read(f"vision_model.{name}.weight", outputs, *inputs).flatten(1) for name in names]
        biases = [read(f"vision_model.{name}.bias", outputs) for name in names]
        return linear(torch.cat(weights), torch.cat(biases))

    connector = "connector.modality_projection.proj.weight"
    parts = {
        "patches": joined(["embeddings.patch_embedding"], hidden, 3, shape.patch_size, shape.patch_size),
        "positions": read("vision_model.embeddings.position_embedding.weight", shape.patches**2, hidden),
        "connector": linear(read(connector, shape.text_size, hidden * shape.scale_factor**2), None),
    }
    norms = ["post_layernorm"]
    for name in (f"encoder.layers.{index}" for index in range(shape.num_hidden_layers)):
        parts[f"{name}.qkv"] = joined([f"{name}.self_attn.{part}_proj" for part in "qkv"], hidden, hidden)
        parts[f"{name}.out"] = joined([f"{name}.self_attn.out_proj"], hidden, hidden)
        parts[f"{name}.up"] = joined([f"{name}.mlp.fc1"], inner, hidden)
        parts[f"{name}.down"] = joined([f"{name}.mlp.fc2"], hidden, inner)
        norms += [f"{name}.layer_norm1", f"{name}.layer_norm2"]
    vectors = (f"{norm}.{kind}" for norm in norms for kind in ("weight", "bias"))
    return parts | {name: read(f"vision_model.{name}", hidden) for name in vectors}
