"""The text model of the unified Gemma 4, whose way of taking in pictures and sound is not supported."""

from collections.abc import Mapping
from typing import Any

from msr_llm._families.gemma4 import Gemma4


class Gemma4Unified(Gemma4):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__({key: it for key, it in settings.items() if key != "vision_config"})
