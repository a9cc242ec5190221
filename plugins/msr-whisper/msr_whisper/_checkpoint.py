"""Reads a Whisper checkpoint in the layout that transformers saves."""

import json
from pathlib import Path
from typing import Any

import attrs
import torch
from safetensors import safe_open

import msr_framework as msr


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


class Weights:
    """The checkpoint's tensors, read one at a time so that loading never holds a second copy of them."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        paths = [*folder.glob("model.safetensors"), *folder.glob("model-*.safetensors")]
        if not paths:
            raise ValueError(f"{folder} has no model.safetensors; other weight formats are not read")
        self._places = {
            name.removeprefix("model."): (path, name)
            for path in paths
            for name in safe_open(path, "pt").keys()  # noqa: SIM118
        }
        self._device = device
        self._dtype = dtype

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._places:
            raise ValueError(f"the checkpoint lacks the tensor {name}")
        path, stored_name = self._places[name]
        with safe_open(path, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(stored_name)
        return tensor.to(self._device, self._dtype, copy=True)
