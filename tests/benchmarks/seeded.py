"""Checkpoints with the shapes of published models, and seeded weights."""

import json
import math
import random
from typing import NamedTuple

# A prime, so that no two rows of a matrix start at the same place in the pool.
_POOL = 16_777_213
_KINDS = {"bfloat16": "BF16", "float16": "F16", "uint8": "U8"}


def _template(start, middle, end, assistant="assistant"):
    turns = "{% for m in messages %}" + start + "{{ m.role }}" + middle + "{{ m.content }}" + end
    return turns + "{% endfor %}{% if add_generation_prompt %}" + start + assistant + middle + "{% endif %}"


class Published(NamedTuple):
    settings: dict
    #: One of llama.cpp's. If it is too short, the last tokens have no text.
    vocabulary: str
    #: The text, or the name of one of llama.cpp's. It has no preamble, which a prefix cache would skip.
    template: str
    #: The control tokens that the template needs. The last ends a reply.
    controls: tuple[str, ...]
    kind: str = "Q4_K_M"
    #: How many to make, if not all.
    layers: int | None = None

    def cut_to(self, layers):
        """Its settings for fewer layers. The vocabulary shrinks too, so the head keeps its share."""
        whole = self.settings["num_hidden_layers"]
        if layers in (None, whole):
            return self.settings
        if not self.layers or not 0 < layers < whole:
            raise ValueError(f"this model cannot be cut to {layers} of its {whole} layers")
        vocab = self.settings["vocab_size"] * layers // whole // 64 * 64
        return self.settings | {"num_hidden_layers": layers, "vocab_size": vocab}


MODELS = {
    "gemma-3-1b": Published(
        {
            "model_type": "gemma3_text",
            "vocab_size": 262144,
            "hidden_size": 1152,
            "intermediate_size": 6912,
            "num_hidden_layers": 26,
            "num_attention_heads": 4,
            "num_key_value_heads": 1,
            "head_dim": 256,
            "query_pre_attn_scalar": 256,
            "sliding_window": 512,
            "max_position_embeddings": 32768,
            "bos_token_id": 2,
            "eos_token_id": 1,
        },
        "gemma-4",
        _template("<start_of_turn>", "\n", "<end_of_turn>\n", "model"),
        ("<start_of_turn>", "<end_of_turn>"),
    ),
    "qwen3.5-0.8b": Published(
        {
            "model_type": "qwen3_5_text",
            "vocab_size": 248320,
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "num_hidden_layers": 24,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "max_position_embeddings": 262144,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
            "tie_word_embeddings": True,
        },
        "qwen35",
        "Qwen3.5-4B.jinja",
        ("<think>", "</think>", "<|im_start|>", "<|im_end|>"),
    ),
    "qwen3-30b-a3b": Published(
        {
            "model_type": "qwen3_moe",
            "vocab_size": 151936,
            "hidden_size": 2048,
            "num_hidden_layers": 48,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": True,
            "max_position_embeddings": 40960,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        },
        "qwen2",
        _template("<|im_start|>", "\n", "<|im_end|>\n"),
        ("<|im_start|>", "<|im_end|>"),
        layers=4,
    ),
    "gemma-4-e2b": Published(
        {
            "model_type": "gemma4_text",
            "vocab_size": 262144,
            "hidden_size": 1536,
            "intermediate_size": 6144,
            "num_hidden_layers": 35,
            "num_attention_heads": 8,
            "num_key_value_heads": 1,
            "head_dim": 256,
            "global_head_dim": 512,
            "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
            "sliding_window": 512,
            "num_kv_shared_layers": 20,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 256,
            "final_logit_softcapping": 30.0,
        },
        "gemma-4",
        _template("<|turn>", "\n", "<turn|>\n", "model"),
        ("<|turn>", "<turn|>"),
    ),
    # llama.cpp does not keep its vocabulary.
    "gpt-oss-20b": Published(
        {
            "model_type": "gpt_oss",
            "vocab_size": 201088,
            "hidden_size": 2880,
            "intermediate_size": 2880,
            "num_hidden_layers": 24,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "num_local_experts": 32,
            "num_experts_per_tok": 4,
            "sliding_window": 128,
            "quantization_config": {"quant_method": "mxfp4"},
        },
        "qwen2",
        _template("<|start|>", "<|message|>", "<|end|>"),
        ("<|start|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
        kind="MXFP4_MOE",
        layers=4,
    ),
}


def write_model(folder, dtype="bfloat16", **settings):
    """Its `config.json` and its weights. Those are runs of one pool of numbers, and so need no memory."""
    import torch

    generator, starts = torch.Generator().manual_seed(0), random.Random(0)
    normal = torch.randn(_POOL, generator=generator)
    pools = {
        "matrix": (0.02 * normal).to(getattr(torch, dtype)),
        # It must outweigh what attention adds, or all tokens of a text would choose the same experts.
        "embedding": normal.to(getattr(torch, dtype)),
        "vector": (0.5 + 0.1 * normal).to(getattr(torch, dtype)),
        "blocks": torch.randint(256, [_POOL], generator=generator, dtype=torch.uint8),
        # With these powers of two, MXFP4's values are about as large as a matrix's.
        "scales": torch.randint(119, 121, [_POOL], generator=generator, dtype=torch.uint8),
    }
    tensors, header, end = _write_config(folder, dtype, settings), {}, 0
    for name, (role, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * pools[role].itemsize
        kind = _KINDS[str(pools[role].dtype).removeprefix("torch.")]
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for role, shape in tensors.values():
            left, start = math.prod(shape), starts.randrange(_POOL)
            while left:
                run = pools[role][start : start + left]
                file.write(run.view(torch.uint8).numpy())
                left, start = left - len(run), 0


def _write_config(folder, dtype, settings):
    """Gives each tensor's pool and shape, by its name."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**settings, dtype=dtype)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    tensors = {}
    for name, tensor in model.state_dict().items():
        shape = list(tensor.shape)
        if "quantization_config" in settings and name.endswith("_proj"):
            experts, inputs, outputs = shape
            tensors[f"{name}_blocks"] = "blocks", [experts, outputs, inputs // 32, 16]
            tensors[f"{name}_scales"] = "scales", [experts, outputs, inputs // 32]
        elif "embed_tokens" in name and not config.tie_word_embeddings:
            tensors[name] = "embedding", shape
        elif name != "lm_head.weight" or not config.tie_word_embeddings:
            tensors[name] = "matrix" if len(shape) > 1 or name.endswith(".bias") else "vector", shape
    return tensors
