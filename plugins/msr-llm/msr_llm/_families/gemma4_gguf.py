"""Where Gemma 4's GGUF files keep its tensors and its settings."""

import math
from collections.abc import Mapping
from typing import Any

from msr_llm._families import gemma2
from msr_llm._families.gemma4_vision import IMAGE
from msr_llm.parts import Gguf, Keys

_TENSORS = {
    **gemma2.GGUF.tensors,
    **{f"attn_{it}_norm": f"self_attn.{it}_norm" for it in "qk"},
    **{f"post_ffw_norm_{n}": f"post_feedforward_layernorm_{n}" for n in (1, 2)},
    **Gguf.experts("router.proj", "experts."),
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
    **{"inp_gate": "per_layer_input_gate", "proj": "per_layer_projection"},
    "post_norm": "post_per_layer_input_norm",
}
_OUTER = {
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}


def _from_gguf(keys: Keys, usual: Mapping[str, Any]) -> dict[str, Any]:
    layers, far = usual["num_hidden_layers"], usual["rope_parameters"]
    slides = keys.pattern("attention.sliding_window_pattern", layers, 6)
    wide, narrow = usual["head_dim"], keys.size("attention.key_length_swa")
    heads = keys.sizes("attention.head_count_kv", layers, usual["num_attention_heads"])
    shapes = [
        {"head_dim": narrow if slides[n] else wide, "num_key_value_heads": heads[n]} for n in range(layers)
    ]
    near = {"rope_theta": keys.number("rope.freq_base_swa", 10000.0, low=1)}
    near["partial_rotary_factor"] = keys.size("rope.dimension_count_swa", narrow) / narrow
    # The file stills a frequency by dividing it by 1e30.
    far = far | {"divisors": [it if it < 1e29 else math.inf for it in far.get("divisors", ())]}
    values = [f"blk.{n}.attn_{it}.weight" for n in range(layers) if not slides[n] for it in ("v", "qkv")]
    own_width = keys.get("embedding_length_per_layer_input", int, 0)
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "layer_types": ["sliding_attention" if it else "full_attention" for it in slides],
        "sliding_window": keys.size("attention.sliding_window"),
        "rope_parameters": {"full_attention": far, "sliding_attention": near},
        "per_layer_config": dict(enumerate(shapes)),
        "attention_k_eq_v": not any(name in keys.tensors for name in values),
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", int, 0),
        "use_double_wide_mlp": len(set(keys.sizes("feed_forward_length", layers))) > 1,
        "hidden_size_per_layer_input": own_width,
        "enable_moe_block": "num_experts" in usual,
        "top_k_experts": usual.get("num_experts_per_tok"),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0.0) or None,
        "image_token_id": keys.controls.get(IMAGE),
        "pad_token_id": keys.controls.get("<pad>"),
        # It is in the `mmproj` file.
        "vision_config": IMAGE in keys.controls,
        # No key has this. Only E2B and E4B, which have inputs for each layer, read a picture causally.
        "use_bidirectional_attention": None if own_width else "vision",
    }


GGUF = Gguf(_TENSORS, _from_gguf, outer=_OUTER)
