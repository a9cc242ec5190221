"""The text model of SmolVLM and Idefics3."""

from collections.abc import Mapping
from typing import Any

from msr_llm._families.smolvlm_vision import SmolVlmVision
from msr_llm.parts import Family, Unsupported

_TEXT_MODELS = ("llama", "mistral", "qwen2", "qwen3")


class SmolVlm(Family):
    prefixes = ("model.text_model.",)
    vision = SmolVlmVision

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._kind = settings["text_config"]["model_type"]
        if self._kind not in _TEXT_MODELS:
            raise Unsupported(f"its text model {self._kind!r} is not one of {', '.join(_TEXT_MODELS)}")
        super().__init__(settings)
        self.head_norms, self.image_token = self._kind == "qwen3", settings["image_token_id"]

    def window(self, index: int) -> int | None:
        return None if self._kind == "llama" else super().window(index)
