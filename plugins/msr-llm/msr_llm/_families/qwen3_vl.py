"""Qwen3-VL, dense and with experts: Qwen3's layers, whose positions have a time, a row and a column."""

from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
import torch

from msr_llm._families.qwen3_moe import Qwen3Moe
from msr_llm._families.qwen3_vision import IMAGE, Qwen3VlVision
from msr_llm.parts import Family, Gguf, Keys, Rotary, Vision


def picture_settings(keys: Keys, usual: Mapping[str, Any]) -> dict[str, Any]:
    """What a GGUF file needs to read the embeddings of its `mmproj`."""
    if (token := keys.controls.get(IMAGE)) is None:
        return {}
    levels = list(range(keys.get("n_deepstack_layers", int, 0)))
    return {"image_token_id": token, "vision_config": {"deepstack_visual_indexes": levels}}


class Qwen3Vl(Family):
    # The last is how transformers 5.5 saves Qwen3.5.
    prefixes = ("model.", "model.language_model.", "model.language_model.language_model.language_model.")
    gguf = Gguf(settings=picture_settings)
    vision: ClassVar[type[Vision]] = Qwen3VlVision
    head_norms = True
    sections = (24, 20, 20)
    """How many frequencies turn with each axis, unless the settings say."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        if encoder := settings.get("vision_config"):
            self.image_token = settings["image_token_id"]
            self.image_levels = 1 + len(encoder.get("deepstack_visual_indexes") or ())

    def rotary(self) -> Rotary:
        """The axes take turns, until the row and the column have had their share."""
        plain = super().rotary()
        sections = self.settings["rope_parameters"].get("mrope_section", self.sections)
        if len(sections) != 3:
            raise ValueError(f"the model's settings are damaged: its mrope_section is {sections!r}")
        axes = [n % 3 if n // 3 < sections[n % 3] else 0 for n in range(len(plain.frequencies))]
        return attrs.evolve(plain, axes=torch.tensor(axes))


class Qwen3VlMoe(Qwen3Vl, Qwen3Moe):
    gguf = Gguf(Gguf.experts(), picture_settings)

    def usual(self, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**settings, "norm_topk_prob": True}
