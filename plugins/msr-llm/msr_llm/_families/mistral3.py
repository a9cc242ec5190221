"""The text model of Mistral Small 3.1 and 3.2, Magistral, Devstral Small and Ministral 3."""

from collections.abc import Mapping
from typing import Any

from msr_llm.parts import Family, Gguf, Keys, Unsupported

_TEXT_MODELS = ("mistral", "ministral3")


def _from_gguf(keys: Keys, usual: Mapping[str, Any]) -> dict[str, Any]:
    if not (growth := keys.number("attention.temperature_scale", 0.0)):
        return {}
    first = keys.size("rope.scaling.original_context_length")
    own = {"llama_4_scaling_beta": growth, "original_max_position_embeddings": first}
    return {"rope_parameters": usual["rope_parameters"] | own}


class Mistral3(Family):
    # As GGUF files are read, as the models are published, and as some versions of transformers save them.
    prefixes = ("model.", "language_model.model.", "model.language_model.", "model.language_model.model.")
    gguf = Gguf(settings=_from_gguf, paired=True)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        if (kind := settings.get("text_config", {}).get("model_type", "mistral")) not in _TEXT_MODELS:
            raise Unsupported(f"its text model {kind!r} is not one of {', '.join(_TEXT_MODELS)}")
        super().__init__(settings)
        rope = self.settings["rope_parameters"]
        if rope.get("llama_4_scaling_beta"):
            # Past this length its queries grow with their position, and no part does that.
            self.max_positions = rope["original_max_position_embeddings"]
