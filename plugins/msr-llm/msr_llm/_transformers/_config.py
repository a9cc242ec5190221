"""What a config of transformers says of a model's length."""

from typing import Any

# Most configs answer to the first of these, whatever they call it themselves.
_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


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
