"""Reads a safetensors checkpoint, and refuses by name whatever the decoders would get wrong."""

import json
from pathlib import Path
from typing import Any

import attrs
import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# Vision models whose text model is a plain one of the families above, with its weights' prefix.
WRAPPERS = {"idefics3": "model.text_model.", "smolvlm": "model.text_model."}
# The other scalings change with the sequence's length, so cached keys would go stale.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
DEFAULT_MAX_SEQ = 4096


@attrs.frozen
class Shape:
    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float


@attrs.frozen
class LayerWeights:
    """One layer, in the file's dtype. Matrices are `[outputs, inputs]`; those of one input are stacked."""

    attention_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None
    q_norm: Tensor | None
    k_norm: Tensor | None
    out: Tensor
    out_bias: Tensor | None
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


class Tensors:
    """The tensors of a folder's safetensors file or shards, by name."""

    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        if (whole := folder / "model.safetensors").is_file():
            with safe_open(whole, "pt") as file:
                self._files = dict.fromkeys(file.keys(), whole)
        elif index.is_file():
            self._files = {name: folder / shard for name, shard in read_json(index)["weight_map"].items()}
        else:
            raise ValueError(f"{folder} has no {whole.name} or {index.name}; only safetensors are read")

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self._files:
            raise ValueError(f"the checkpoint has no tensor {name}")
        # A mapping for each tensor, so that its pages leave the process when the tensor is dropped.
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise ValueError(f"{name} has the shape {tuple(tensor.shape)}, but config.json implies {shape}")
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(f"{name} is {tensor.dtype}; only fp32, bf16 and fp16 weights are supported")
        return tensor


class Checkpoint:
    """A model's shape and special tokens. Its weights are read when asked for, a layer at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        outer = _read_config(folder)
        config = self._config = outer.get_text_config()
        settings = config.to_dict()
        _check_supported(settings)
        self.shape = Shape(
            vocab=config.vocab_size,
            hidden=config.hidden_size,
            intermediate=config.intermediate_size,
            layers=config.num_hidden_layers,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=settings.get("head_dim") or config.hidden_size // config.num_attention_heads,
            eps=config.rms_norm_eps,
        )
        self.image_token: int | None = outer.image_token_id if outer.model_type in WRAPPERS else None
        generation = folder / "generation_config.json"
        eos = read_json(generation).get("eos_token_id") if generation.is_file() else None
        eos = config.eos_token_id if eos is None else eos
        self.eos: frozenset[int] = frozenset([eos] if isinstance(eos, int) else eos or ())
        self._tied: bool = outer.tie_word_embeddings
        self._prefix = WRAPPERS.get(outer.model_type, "model.")
        self._tensors: Tensors | None = None

    @property
    def tensors(self) -> Tensors:
        # Opened late, so that an unsupported model is refused before its weights are downloaded.
        if self._tensors is None:
            self._tensors = Tensors(self.folder)
        return self._tensors

    @property
    def tied(self) -> bool:
        """Whether the output matrix is the embedding."""
        return self._tied and "lm_head.weight" not in self.tensors

    def max_seq(self, wanted: int | None) -> int:
        settings = self._config.to_dict()
        limit, cause = settings["max_position_embeddings"], "max_position_embeddings"
        rope = settings["rope_parameters"]
        if rope["rope_type"] == "yarn" and rope["factor"]:
            limit = max(limit, int(rope["factor"] * rope["original_max_position_embeddings"]))
        # Within its window, sliding attention is full attention.
        window = settings.get("sliding_window") if settings["model_type"] != "llama" else None
        if (
            window
            and window < limit
            and "sliding_attention" in settings.get("layer_types", ["sliding_attention"])
        ):
            limit, cause = window, "sliding_window, past which attention is not supported"
        if wanted is not None and wanted > limit:
            raise ValueError(f"max_seq is {wanted}, but this model's limit is {limit} (its {cause})")
        return wanted or min(int(limit), DEFAULT_MAX_SEQ)

    def rope(self, max_seq: int) -> tuple[Tensor, Tensor]:
        """Cosines and sines, fp32 `[max_seq, head_dim / 2]`. Dimension i turns with i + head_dim / 2."""
        rope, width = self._config.rope_parameters, self.shape.head_dim
        if rope["rope_type"] == "default":
            frequencies, gain = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2).float() / width), 1.0
        else:
            frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](self._config)
        angles = torch.outer(torch.arange(max_seq).float(), frequencies)
        return angles.cos() * gain, angles.sin() * gain

    def embedding(self) -> Tensor:
        return self.tensors.read(f"{self._prefix}embed_tokens.weight", self.shape.vocab, self.shape.hidden)

    def final_norm(self) -> Tensor:
        return self.tensors.read(f"{self._prefix}norm.weight", self.shape.hidden)

    def head(self) -> Tensor:
        if self.tied:
            return self.embedding()
        return self.tensors.read("lm_head.weight", self.shape.vocab, self.shape.hidden)

    def layer(self, index: int) -> LayerWeights:
        shape, prefix = self.shape, f"{self._prefix}layers.{index}."
        hidden, inner = shape.hidden, shape.intermediate
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}

        def read(name: str, *size: int) -> Tensor:
            return self.tensors.read(prefix + name, *size)

        def optional(name: str, size: int) -> Tensor | None:
            return read(name, size) if prefix + name in self.tensors else None

        biased = f"{prefix}self_attn.q_proj.bias" in self.tensors
        return LayerWeights(
            attention_norm=read("input_layernorm.weight", hidden),
            qkv=torch.cat([read(f"{name}.weight", size, hidden) for name, size in qkv.items()]),
            qkv_bias=torch.cat([read(f"{name}.bias", n) for name, n in qkv.items()]) if biased else None,
            q_norm=optional("self_attn.q_norm.weight", shape.head_dim),
            k_norm=optional("self_attn.k_norm.weight", shape.head_dim),
            out=read("self_attn.o_proj.weight", hidden, queries),
            out_bias=optional("self_attn.o_proj.bias", hidden),
            mlp_norm=read("post_attention_layernorm.weight", hidden),
            gate_up=torch.cat([read(f"mlp.{name}_proj.weight", inner, hidden) for name in ("gate", "up")]),
            down=read("mlp.down_proj.weight", hidden, inner),
        )


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _read_config(folder: Path) -> Any:
    if not (folder / "config.json").is_file():
        raise ValueError(f"{folder} has no config.json, so it is not a language model's checkpoint")
    raw = read_json(folder / "config.json")
    family = raw.get("model_type")
    if family in WRAPPERS:
        family = raw.get("text_config", {}).get("model_type", "llama")
    if family not in FAMILIES:
        raise ValueError(f"the model type {family!r} is not supported; the choices are {', '.join(FAMILIES)}")
    if "quantization_config" in raw:
        method = raw["quantization_config"].get("quant_method")
        raise ValueError(f"quantised checkpoints ({method}) are not supported; use the original weights")
    return AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def _check_supported(settings: dict[str, Any]) -> None:
    rope = settings["rope_parameters"]
    if rope["rope_type"] not in ROPE_TYPES:
        raise ValueError(
            f"rope scaling {rope['rope_type']!r} is not supported; the choices are {', '.join(ROPE_TYPES)}"
        )
    if rope.get("partial_rotary_factor", 1.0) != 1.0:
        raise ValueError("partial_rotary_factor is not supported")
    if settings["hidden_act"] != "silu":
        raise ValueError(f"hidden_act {settings['hidden_act']!r} is not supported; only 'silu' is")
    if settings.get("mlp_bias"):
        raise ValueError("mlp_bias is not supported")
