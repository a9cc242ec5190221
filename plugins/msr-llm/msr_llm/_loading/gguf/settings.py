"""From a GGUF file's keys to its family, and to transformers' settings."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from msr_llm._model.architecture import Claim, claims, installed
from msr_llm._model.gguf import Gguf, Keys

# A divisor for each frequency, which is how Llama 3's scaling and longrope are stored.
DIVISORS = {
    "rope_freqs.weight": "divisors",
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}
_SAMPLING_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}


def find_family(keys: Keys) -> tuple[Claim, Gguf]:
    """The first that is registered under the name of the file's architecture, and describes GGUF files."""
    if (kind := keys.get("general.type", str, "model")) != "model":
        raise ValueError(f"its general.type is {kind!r}, so it is not a whole language model")
    name = keys.get("general.architecture", str)
    if not (found := _describing(name)):
        if name in installed():
            raise ValueError(f"the package that adds its architecture {name!r} does not describe GGUF files")
        raise ValueError(f"its architecture {name!r} is not one of {', '.join(_architectures())}")
    if not keys.get(f"{name}.attention.causal", bool, True):
        raise ValueError("its attention is not causal, so it writes no text")
    if "prism.hadamard.version" in keys:
        raise ValueError("its weights have had a Hadamard transform, which is not supported")
    if keys.get(f"{name}.expert_count", int, 0):
        if found[1].with_experts:
            found = _describing(found[1].with_experts)
        if not found or "ffn_gate_inp" not in found[1].tensors:
            raise ValueError(f"it is a mixture of experts, which its architecture {name!r} does not have")
    return found


def _describing(name: str) -> tuple[Claim, Gguf] | None:
    for claim in claims(name):
        if isinstance(described := getattr(claim.maker(), "gguf", None), Gguf):
            return claim, described
    return None


def _architectures() -> list[str]:
    """Of the names that a family is registered under, the format's own, if the `gguf` package knows it."""
    import gguf

    names: dict[int, set[str]] = {}
    for name in installed():
        # A broken package has no bearing on this file.
        with contextlib.suppress(ValueError):
            if found := _describing(name):
                names.setdefault(id(found[1]), set()).add(name)
    known = set(gguf.MODEL_ARCH_NAMES.values())
    return sorted(name for own in names.values() for name in own & known or own)


def read_settings(
    keys: Keys, described: Gguf, shapes: Mapping[str, list[int]], values: Callable[[str], list[float]]
) -> dict[str, Any]:
    """`shapes` and `values` are those of the file's tensors."""
    name = keys.get("general.architecture", str)
    own = keys.under(f"{name}.")
    if "token_embd.weight" not in shapes:
        raise ValueError("it has no tensor token_embd.weight")
    if (blocks := own.size("block_count")) > len(shapes):
        raise ValueError(f"it is damaged: its {name}.block_count is more than it has tensors")
    # Layers at the end may only guess at later tokens.
    if not 0 < (layers := blocks - own.get("nextn_predict_layers", int, 0)) <= blocks:
        raise ValueError(
            f"it is damaged: its {name}.nextn_predict_layers leaves it {layers} of {blocks} layers"
        )
    experts = _experts(own)
    hidden, heads = own.size("embedding_length"), own.size("attention.head_count")
    head_dim = own.size("attention.key_length", hidden // heads)
    if own.size("attention.value_length", head_dim) != head_dim:
        raise ValueError(f"its {name}.attention.value_length is not that of its keys, which is not supported")
    if (turned := own.size("rope.dimension_count", head_dim)) > head_dim or turned % 2:
        raise ValueError(
            f"it is damaged: its {name}.rope.dimension_count is {turned}, in a head of {head_dim}"
        )
    divisors = {}
    for tensor in DIVISORS.keys() & shapes.keys():
        if shapes[tensor] != [turned // 2]:
            raise ValueError(f"its {tensor} does not have {turned // 2} values")
        divisors[DIVISORS[tensor]] = values(tensor)
        if min(divisors[DIVISORS[tensor]]) <= 0:
            raise ValueError(f"it is damaged: its {tensor} are not all positive")
    rope = _rope(own, "long_factor" in divisors) | {"gain": own.number("rope.scaling.attn_factor", 1.0)}
    if "rope.dimension_sections" in own:
        rope["mrope_section"] = own.items("rope.dimension_sections", int, 4)[:3]
    usual: dict[str, Any] = {
        "model_type": name,
        "vocab_size": shapes["token_embd.weight"][0],
        "hidden_size": hidden,
        "intermediate_size": _first(
            own.sizes("feed_forward_length", blocks, experts.get("moe_intermediate_size"))
        ),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": _first(own.sizes("attention.head_count_kv", blocks, heads)),
        "head_dim": head_dim,
        "rms_norm_eps": own.number("attention.layer_norm_rms_epsilon", high=1),
        "max_position_embeddings": own.size("context_length"),
        "rope_parameters": rope | divisors | {"partial_rotary_factor": turned / head_dim},
        "tie_word_embeddings": "output.weight" not in shapes,
        **experts,
    }
    return {**usual, **described.settings(own, usual)}


def _first(sizes: list[int]) -> int:
    """If other layers' differ, the family must say so, or their tensors will not fit."""
    return next(filter(None, sizes))


def _experts(own: Keys) -> dict[str, int]:
    if not own.get("expert_count", int, 0):
        return {}
    inner = "expert_feed_forward_length" if "expert_feed_forward_length" in own else "feed_forward_length"
    return {
        # transformers has both names.
        **dict.fromkeys(("num_experts", "num_local_experts"), own.size("expert_count")),
        "num_experts_per_tok": own.size("expert_used_count"),
        "moe_intermediate_size": own.size(inner),
    }


def read_generation(keys: Keys) -> dict[str, Any]:
    """The file's sampling keys, as `generation_config.json` would have them."""
    found: dict[str, Any] = {}
    for key, value in keys.values.items():
        if (name := key.removeprefix("general.sampling.")) != key:
            # In fp32, 0.6 is 0.6000000238.
            found[_SAMPLING_NAMES.get(name, name)] = round(value, 6) if isinstance(value, float) else value
    # The format has no such key: llama.cpp always samples.
    return found | {"do_sample": True} if found.keys() & {"temperature", "top_k", "top_p", "min_p"} else found


def _rope(own: Keys, has_long_factors: bool) -> dict[str, Any]:
    plain = {"rope_type": "default", "rope_theta": own.number("rope.freq_base", 10000.0, low=1)}
    scaling = own.under("rope.scaling.")
    if has_long_factors:
        first = scaling.size("original_context_length")
        # The file's attn_factor is all of its gain.
        longrope = {"rope_type": "longrope", "attention_factor": 1.0}
        return plain | longrope | {"original_max_position_embeddings": first}
    # Early files have a factor under another key, and no type.
    factor = scaling.number("factor", 0.0) or own.number("rope.scale_linear", 0.0) or 1.0
    kind = scaling.get("type", str, "linear")
    if kind not in ("none", "linear", "yarn"):
        raise ValueError(f"its rope scaling {kind!r} is not supported")
    if kind == "none" or factor == 1:
        return plain
    if kind == "linear":
        return plain | {"rope_type": kind, "factor": factor}
    return plain | {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": scaling.size(
            "original_context_length", own.size("context_length")
        ),
        "beta_fast": scaling.number("yarn_beta_fast", 32.0),
        "beta_slow": scaling.number("yarn_beta_slow", 1.0),
        "attention_factor": scaling.number("yarn_attn_factor", 0.0) or None,
        "truncate": scaling.get("yarn_truncate", bool, True),
        # The file has no key for the first.
        "mscale": 1.0,
        "mscale_all_dim": scaling.number("yarn_log_multiplier", 0.0),
    }
