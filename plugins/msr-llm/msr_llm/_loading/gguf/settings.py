"""From a GGUF file's keys and tensor names to transformers' settings and names."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import gguf
import torch
from transformers import AutoConfig

from msr_llm._loading.gguf.keys import Keys
from msr_llm._loading.settings import plain_settings

# Mistral and SmolLM2 files say that they are llama.
ARCHITECTURES = ("llama", "qwen2", "qwen3")
_ROPE_FACTORS = "rope_freqs.weight"
_NAMES = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_LAYER_NAMES = {
    "attn_norm.weight": "input_layernorm.weight",
    "ffn_norm.weight": "post_attention_layernorm.weight",
    **{f"attn_{it}_norm.weight": f"self_attn.{it}_norm.weight" for it in "qk"},
    **{f"attn_{it}.{part}": f"self_attn.{it}_proj.{part}" for it in "qkv" for part in ("weight", "bias")},
    **{f"attn_output.{part}": f"self_attn.o_proj.{part}" for part in ("weight", "bias")},
    **{f"ffn_{it}.weight": f"mlp.{it}_proj.weight" for it in ("gate", "up", "down")},
}
_SAMPLING_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}


def check_supported(keys: Keys) -> None:
    if (parts := keys.get("split.count", int, 1)) > 1:
        raise ValueError(f"it is one of {parts} parts; join them with llama.cpp's `llama-gguf-split --merge`")
    if (kind := keys.get("general.type", str, "model")) != "model":
        raise ValueError(f"its general.type is {kind!r}, so it is not a whole language model")
    if (family := keys.get("general.architecture", str)) not in ARCHITECTURES:
        raise ValueError(f"its architecture {family!r} is not one of {', '.join(ARCHITECTURES)}")
    if keys.get(f"{family}.expert_count", int, 0):
        raise ValueError("it is a mixture of experts, which is not supported")


def tensor_index(tensors: Sequence[gguf.ReaderTensor], layers: int) -> dict[str, list[Any]]:
    """The type, shape, offset and size of each tensor, by transformers' name for it."""
    index = {}
    for tensor in tensors:
        layer = re.fullmatch(r"blk\.(\d+)\.(.+)", tensor.name)
        if layer and layer[2] in _LAYER_NAMES and int(layer[1]) < layers:
            name = f"model.layers.{layer[1]}.{_LAYER_NAMES[layer[2]]}"
        elif tensor.name in _NAMES:
            name = _NAMES[tensor.name]
        elif tensor.name == _ROPE_FACTORS:
            continue
        else:
            raise ValueError(f"it has the tensor {tensor.name!r}, for which its architecture has no place")
        shape = tensor.shape.tolist()[::-1]
        index[name] = [tensor.tensor_type.name, shape, int(tensor.data_offset), int(tensor.n_bytes)]
    return index


def read_settings(keys: Keys, tensors: Mapping[str, gguf.ReaderTensor]) -> dict[str, Any]:
    family = keys.get("general.architecture", str)
    own = keys.under(f"{family}.")
    if "token_embd.weight" not in tensors:
        raise ValueError("it has no tensor token_embd.weight")
    hidden, heads = own.size("embedding_length"), own.size("attention.head_count")
    head_dim = own.size("attention.key_length", hidden // heads)
    for key in ("attention.value_length", "rope.dimension_count"):
        if own.size(key, head_dim) != head_dim:
            raise ValueError(f"its {family}.{key} is not the width of a head, which is not supported")
    config = AutoConfig.for_model(
        family,
        vocab_size=int(tensors["token_embd.weight"].shape[-1]),
        hidden_size=hidden,
        intermediate_size=own.size("feed_forward_length"),
        num_hidden_layers=own.size("block_count"),
        num_attention_heads=heads,
        num_key_value_heads=own.size("attention.head_count_kv", heads),
        head_dim=head_dim,
        rms_norm_eps=own.number("attention.layer_norm_rms_epsilon", high=1),
        max_position_embeddings=own.size("context_length"),
        rope_parameters=_rope(own),
        tie_word_embeddings="output.weight" not in tensors,
        bos_token_id=None,
        eos_token_id=None,
    )
    settings = plain_settings(config)
    # This is how Llama 3's scaling is stored: a divisor for each frequency.
    if (factors := tensors.get(_ROPE_FACTORS)) is not None:
        divisors = torch.tensor(gguf.dequantize(factors.data, factors.tensor_type))
        if divisors.shape != (head_dim // 2,):
            raise ValueError(f"its {_ROPE_FACTORS} does not have {head_dim // 2} values")
        if not (divisors > 0).all():
            raise ValueError(f"it is damaged: its {_ROPE_FACTORS} are not all positive")
        settings["rope_frequencies"] = (torch.tensor(settings["rope_frequencies"]) / divisors).tolist()
    settings["rope_gain"] *= own.number("rope.scaling.attn_factor", 1.0)
    return settings


def read_generation(keys: Keys) -> dict[str, Any]:
    """The file's sampling keys, as `generation_config.json` would have them."""
    found: dict[str, Any] = {}
    for key, value in keys.values.items():
        if (name := key.removeprefix("general.sampling.")) != key:
            # In fp32, 0.6 is 0.6000000238.
            found[_SAMPLING_NAMES.get(name, name)] = round(value, 6) if isinstance(value, float) else value
    # The format has no such key: llama.cpp always samples.
    return found | {"do_sample": True} if found.keys() & {"temperature", "top_k", "top_p", "min_p"} else found


def _rope(own: Keys) -> dict[str, Any]:
    plain = {"rope_type": "default", "rope_theta": own.number("rope.freq_base", 10000.0, low=1)}
    scaling = own.under("rope.scaling.")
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
