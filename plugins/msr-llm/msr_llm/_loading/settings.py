"""What we take from a config of transformers."""

import functools
import importlib.metadata
from typing import Any

import torch

from msr_llm._model.family import ROPE_TYPES
from msr_llm._model.layers import Rotary

# Most configs answer to the first of these, whatever they call it themselves.
_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


@functools.cache
def library_versions() -> str:
    """Of the libraries whose reading of a checkpoint is kept in the cache."""
    return " ".join(map(importlib.metadata.version, ("transformers", "tokenizers")))


def plain_settings(outer: Any) -> dict[str, Any]:
    """What `Llama` is made from: the settings, with transformers' defaults and rope frequencies."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = outer.get_text_config()
    settings: dict[str, Any] = config.to_dict()
    settings["head_dim"] = settings.get("head_dim") or config.hidden_size // config.num_attention_heads
    settings["outer_type"], settings["tie_word_embeddings"] = outer.model_type, outer.tie_word_embeddings
    settings["image_token_id"] = None if outer is config else outer.image_token_id
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        rotary = Rotary.plain(settings["head_dim"], rope["rope_theta"])
    elif rope["rope_type"] in ROPE_TYPES:
        rotary = Rotary(*ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, torch.device("cpu")))
    else:
        return settings
    return settings | {"rope_frequencies": rotary.frequencies.tolist(), "rope_gain": rotary.gain}


def max_positions(config: Any) -> int | None:
    """None for a model with no limit, such as one without position embeddings."""
    limits = [getattr(config, name, None) for name in _LIMITS]
    rope = config.to_dict().get("rope_parameters") or {}
    # Past its first length, longrope changes its frequencies for the whole batch, and cached keys go stale.
    if rope.get("rope_type") == "longrope":
        return int(rope.get("original_max_position_embeddings") or config.original_max_position_embeddings)
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        stretched = int(rope["factor"] * rope["original_max_position_embeddings"])
        return max(int(config.max_position_embeddings), stretched)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
