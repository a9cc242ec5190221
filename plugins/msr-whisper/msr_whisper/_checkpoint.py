"""Reads a Whisper checkpoint in the layout that transformers saves."""

import json
from pathlib import Path
from typing import Any

import attrs
import torch

import msr_framework as msr
from msr_framework.modeling import Tensors


@attrs.frozen
class Shape:
    """The sizes in `config.json`, under their names there."""

    num_mel_bins: int
    d_model: int
    encoder_layers: int
    encoder_attention_heads: int
    decoder_layers: int
    decoder_attention_heads: int
    max_source_positions: int
    max_target_positions: int
    vocab_size: int


def require(path: Path) -> Path:
    if not path.exists():
        raise ValueError(f"{path.parent} has no {path.name}")
    return path


def read_json(path: Path) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(require(path).read_bytes())
    return settings


def fetch(ctx: msr.StageContext) -> Path:
    """The checkpoint's folder. Another architecture is refused before its weights are downloaded."""
    config = read_json(ctx.fetch("config.json") / "config.json")
    if config.get("model_type") != "whisper":
        found = (
            ", ".join(config.get("architectures") or ()) or config.get("model_type") or "of no stated type"
        )
        raise ValueError(f"whisper.transcriber runs Whisper checkpoints, and this one is {found}")
    if config.get("activation_function", "gelu") != "gelu":
        raise ValueError(
            f"only Whisper's own activation, gelu, is supported, not {config['activation_function']}"
        )
    # Not model*.safetensors: some repositories hold a second copy, as model.fp32-*.
    return ctx.fetch(
        "config.json", "generation_config.json", "tokenizer.json", "model.safetensors", "model-*.safetensors"
    )


def read_shape(folder: Path) -> Shape:
    config = read_json(folder / "config.json")
    return Shape(**{name: config[name] for name in attrs.fields_dict(Shape)})


def read_alignment_heads(folder: Path, shape: Shape) -> list[tuple[int, int]]:
    """The layer and number of each head whose attention follows the speech.

    Where none are named, all of the upper half stand in. A distilled checkpoint may name its teacher's.
    """
    layers, heads = shape.decoder_layers, shape.decoder_attention_heads
    named = read_json(folder / "generation_config.json").get("alignment_heads") or []
    if named and all(layer < layers and head < heads for layer, head in named):
        return [(layer, head) for layer, head in named]
    return [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]


class Weights:
    """The checkpoint's tensors on a device, by their names without the `model.` that some have in front."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self._tensors, self._device, self._dtype = Tensors(folder), device, dtype
        self._names = {name.removeprefix("model."): name for name in self._tensors.names()}

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._tensors.stored(self._names.get(name, name)).to(self._device, self._dtype, copy=True)
