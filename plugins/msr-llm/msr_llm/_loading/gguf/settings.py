"""From a GGUF file's keys and names of tensors to its family, and to transformers' settings and names."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msr_llm._model.architecture import Claim, claims, installed
from msr_llm._model.family import Family
from msr_llm._model.gguf import Gguf, Keys

# A divisor for each frequency, which is how Llama 3's scaling and longrope are stored.
_DIVISORS = {
    "rope_freqs.weight": "divisors",
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{it}": f"self_attn.{it}_proj" for it in "qkv"},
    **{f"ffn_{it}": f"mlp.{it}_proj" for it in ("gate", "up", "down")},
}
_HEAD_NORMS = {f"attn_{it}_norm": f"self_attn.{it}_norm" for it in "qk"}
_SAMPLING_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}


def find_family(keys: Keys) -> tuple[Claim, Gguf]:
    """The first that is registered under the name of the file's architecture, and describes GGUF files."""
    if (kind := keys.get("general.type", str, "model")) != "model":
        raise ValueError(f"its general.type is {kind!r}, so it is not a whole language model")
    name = keys.get("general.architecture", str)
    for claim in claims(name):
        if isinstance(described := getattr(claim.maker(), "gguf", None), Gguf):
            return claim, described
    if name in installed():
        raise ValueError(f"the package that adds its architecture {name!r} does not describe GGUF files")
    raise ValueError(f"its architecture {name!r} is not one of {', '.join(installed())}")


def checkpoint_names(names: Iterable[str], family: Family, described: Gguf) -> dict[str, str]:
    """The file's name for each tensor, by the name that the family reads it under."""
    prefix = family.prefixes[0]
    outer = {
        "token_embd.weight": f"{prefix}embed_tokens.weight",
        "output_norm.weight": f"{prefix}norm.weight",
        "output.weight": "lm_head.weight",
    }
    inner = {**_LAYER_NAMES, **(_HEAD_NORMS if family.head_norms else {}), **described.tensors}
    found = {}
    for name in names:
        layer = re.fullmatch(r"blk\.(\d+)\.(.+)\.(weight|(?<!norm\.)bias)", name)
        if layer and layer[2] in inner and int(layer[1]) < family.shape.layers:
            found[f"{prefix}layers.{layer[1]}.{inner[layer[2]]}.{layer[3]}"] = name
        elif name in outer:
            found[outer[name]] = name
        elif name not in _DIVISORS:
            raise ValueError(f"it has the tensor {name!r}, for which its architecture has no place")
    return found


def read_settings(
    keys: Keys, described: Gguf, shapes: Mapping[str, list[int]], values: Callable[[str], list[float]]
) -> dict[str, Any]:
    """`shapes` and `values` are those of the file's tensors."""
    name = keys.get("general.architecture", str)
    own = keys.under(f"{name}.")
    if own.get("expert_count", int, 0):
        raise ValueError("it is a mixture of experts, which is not supported")
    if "token_embd.weight" not in shapes:
        raise ValueError("it has no tensor token_embd.weight")
    hidden, heads = own.size("embedding_length"), own.size("attention.head_count")
    head_dim = own.size("attention.key_length", hidden // heads)
    if own.size("attention.value_length", head_dim) != head_dim:
        raise ValueError(f"its {name}.attention.value_length is not that of its keys, which is not supported")
    if (turned := own.size("rope.dimension_count", head_dim)) > head_dim or turned % 2:
        raise ValueError(
            f"it is damaged: its {name}.rope.dimension_count is {turned}, in a head of {head_dim}"
        )
    divisors = {}
    for tensor in _DIVISORS.keys() & shapes.keys():
        if shapes[tensor] != [turned // 2]:
            raise ValueError(f"its {tensor} does not have {turned // 2} values")
        divisors[_DIVISORS[tensor]] = values(tensor)
        if min(divisors[_DIVISORS[tensor]]) <= 0:
            raise ValueError(f"it is damaged: its {tensor} are not all positive")
    rope = _rope(own, "long_factor" in divisors) | {"gain": own.number("rope.scaling.attn_factor", 1.0)}
    usual: dict[str, Any] = {
        "model_type": name,
        "vocab_size": shapes["token_embd.weight"][0],
        "hidden_size": hidden,
        "intermediate_size": own.size("feed_forward_length"),
        "num_hidden_layers": own.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": own.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": own.number("attention.layer_norm_rms_epsilon", high=1),
        "max_position_embeddings": own.size("context_length"),
        "rope_parameters": rope | divisors | {"partial_rotary_factor": turned / head_dim},
        "tie_word_embeddings": "output.weight" not in shapes,
    }
    if usual["num_hidden_layers"] > len(shapes):
        raise ValueError(f"it is damaged: its {name}.block_count is more than it has tensors")
    return {**usual, **described.settings(own, usual)}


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
    if scaling.number("yarn_log_multiplier", 0.0):
        raise ValueError("its rope scaling has a yarn_log_multiplier, which is not supported")
    return plain | {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": scaling.size(
            "original_context_length", own.size("context_length")
        ),
        "beta_fast": scaling.number("yarn_beta_fast", 32.0),
        "beta_slow": scaling.number("yarn_beta_slow", 1.0),
        "attention_factor": scaling.number("yarn_attn_factor", 0.0) or None,
    }
