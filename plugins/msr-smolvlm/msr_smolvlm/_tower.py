"""The checkpoint's vision transformer and its connector, without the language model."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Idefics3Config, Idefics3VisionConfig
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from msr_framework.modeling import Tensors, read_config

# The second is the first under the name that SmolVLM2 gave it.
MODEL_TYPES = ("idefics3", "smolvlm")


def vision_settings(folder: Path) -> Any:
    if not (folder / "config.json").is_file():
        raise ValueError(f"{folder} has no config.json, so it is not a SmolVLM checkpoint")
    raw = read_config(folder / "config.json")
    if (found := raw.get("model_type")) not in MODEL_TYPES:
        raise ValueError(
            f"the model type {found!r} is not supported; the choices are {', '.join(MODEL_TYPES)}"
        )
    if "quantization_config" in raw:
        raise ValueError("quantised checkpoints are not supported; use the original weights")
    settings: dict[str, Any] = {
        "vision_config": Idefics3VisionConfig(**raw["vision_config"]),
        "text_config": raw["text_config"],
        "scale_factor": raw.get("scale_factor", Idefics3Config.scale_factor),
        # The default lies outside SmolVLM's vocabulary, which transformers would warn of.
        "pad_token_id": None,
        "attn_implementation": "sdpa",
    }
    return Idefics3Config(**settings)


class Tower(nn.Module):
    """The forward pass in three parts, so that a step can end between layers. It keeps no state."""

    def __init__(self, config: Any, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        with torch.device("meta"):
            self.vision_model = Idefics3VisionTransformer(config.vision_config)
            self.connector = Idefics3Connector(config)
        tensors, weights = Tensors(folder), {}
        for name, empty in self.state_dict().items():
            # A checkpoint that was saved without its head has no `model.` before its names.
            stored = tensors.read(name if name in tensors else f"model.{name}", *empty.shape)
            weights[name] = stored.to(device, dtype)
        self.load_state_dict(weights, assign=True)
        self.eval().requires_grad_(False)
        self.depth = len(self.vision_model.encoder.layers)
        self._device, self._dtype = device, dtype

    def embed(self, tiles: Tensor) -> Tensor:
        embeddings = self.vision_model.embeddings
        side = embeddings.num_patches_per_side
        every_patch = torch.ones(len(tiles), side, side, dtype=torch.bool, device=self._device)
        hidden: Tensor = embeddings(tiles.to(self._device).to(self._dtype), every_patch)
        return hidden

    def layer(self, index: int, hidden: Tensor) -> Tensor:
        output: Tensor = self.vision_model.encoder.layers[index](hidden, attention_mask=None)
        return output

    def project(self, hidden: Tensor) -> Tensor:
        """The tiles' tokens in order, at the language model's width."""
        embeds: Tensor = self.connector(self.vision_model.post_layernorm(hidden))
        return embeds.flatten(0, 1)
