"""What we take from a config of transformers."""

import functools
import importlib.metadata
from pathlib import Path
from typing import Any

# Most configs answer to the first of these, whatever they call it themselves.
_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


@functools.cache
def library_versions() -> str:
    """Of the libraries whose reading of a checkpoint is kept in the cache."""
    return " ".join(map(importlib.metadata.version, ("transformers", "tokenizers")))


def completed(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Those of the folder's `config.json`, with transformers' defaults if it knows the model type."""
    from transformers import CONFIG_MAPPING

    return transformers_config(folder).to_dict() if settings["model_type"] in CONFIG_MAPPING else settings


def transformers_config(folder: Path) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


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
