"""Gemma 4, alone or wrapped. Its layers without a window have wider heads.

E2B and E4B give each layer an embedding of its own, and their last layers read the caches of earlier ones.
The larger models use keys as values where there is no window, and 26B has experts beside each MLP.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import attrs
import torch

from msr_llm._families.gemma4_gguf import GGUF
from msr_llm._families.gemma4_vision import BUDGETS, Gemma4Vision
from msr_llm.parts import (
    Family,
    GatedMlp,
    InputGate,
    Layer,
    LayerInputs,
    Mixture,
    Norm,
    Shape,
    SharedExpert,
    Unsupported,
    Weights,
    read_linear,
    read_mlp,
)

_MEDIA = ("image_token_id", "video_token_id", "audio_token_id")
_FIELDS = {"head_dim": "head_dim", "num_key_value_heads": "kv_heads"}


class Gemma4(Family):
    prefixes = ("model.", "model.language_model.")
    gguf = GGUF
    vision = Gemma4Vision
    partial_rotary = True

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        own = self.settings
        if own.get("use_bidirectional_attention") == "all":
            raise Unsupported("use_bidirectional_attention is not supported for text")
        self.embedding_gain = self.shape.hidden**0.5
        if own.get("final_logit_softcapping") is not None:
            self.logit_cap = self.positive("final_logit_softcapping")
        self._media = [settings[key] for key in _MEDIA if settings.get(key) is not None]
        if settings.get("vision_config"):
            self.image_token = settings["image_token_id"]
            self.image_run = max(BUDGETS) if own.get("use_bidirectional_attention") == "vision" else 0
        self._own_width = own.get("hidden_size_per_layer_input") or 0
        self._with_caches = self.shape.layers - (own.get("num_kv_shared_layers") or 0)
        if set(self.layer_types[: max(self._with_caches, 0)]) != set(self.layer_types):
            raise ValueError("num_kv_shared_layers leaves a type of layer with no cache to share")

    def usual(self, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**settings, "num_experts_per_tok": settings.get("top_k_experts")}

    def head_dim(self, layer_type: str) -> int:
        known = layer_type in self.layer_types
        return self._shape(self.layer_types.index(layer_type)).head_dim if known else self.shape.head_dim

    def inputs(self, weights: Weights) -> LayerInputs | None:
        if not (width := self._own_width):
            return None
        shape, prefix = self.shape, self.prefix(weights)
        if self.settings.get("vocab_size_per_layer_input", shape.vocab) != shape.vocab:
            raise ValueError("a vocab_size_per_layer_input other than the vocab_size is not supported")
        return LayerInputs(
            weights.embedding(f"{prefix}embed_tokens_per_layer", shape.vocab, shape.layers * width),
            weights.linear({f"{prefix}per_layer_model_projection": shape.layers * width}, shape.hidden),
            self.norm(weights, f"{prefix}per_layer_projection_norm", width),
            table_gain=width**0.5,
            product_gain=shape.hidden**-0.5,
            gain=0.5**0.5,
            stand_ins=dict.fromkeys(self._media, self.settings.get("pad_token_id") or 0),
        )

    def layer(self, weights: Weights, index: int) -> Layer:
        shape, prefix, kind = self._shape(index), self.prefix(weights, index), self.layer_types[index]
        own, norm = f"{prefix}self_attn.", partial(self.norm, weights)
        shares = None
        if index >= self._with_caches:
            shares = max(n for n in range(self._with_caches) if self.layer_types[n] == kind)
        same = shares is None and kind == "full_attention" and bool(self.settings.get("attention_k_eq_v"))
        keys = shape.kv_heads if shares is None else 0
        heads = {"q": shape.heads, "k": keys, "v": 0 if same else keys}
        outputs = {f"{own}{part}_proj": count * shape.head_dim for part, count in heads.items() if count}
        mlp: GatedMlp | Mixture
        mlp = read_mlp(weights, f"{prefix}mlp.", shape.hidden, shape.intermediate, self.activation)
        mlp_norm = norm(f"{prefix}pre_feedforward_layernorm")
        if self.settings.get("enable_moe_block"):
            # The router, the experts and the MLP each weigh the same normalised stream in their own way.
            mlp, mlp_norm = self._beside(weights, prefix, mlp, mlp_norm), self._bare(weights, shape.hidden)
        return Layer(
            index=index,
            shape=shape,
            attention_norm=norm(f"{prefix}input_layernorm"),
            qkv=read_linear(weights, outputs, shape.hidden),
            q_norm=norm(f"{own}q_norm", shape.head_dim),
            k_norm=norm(f"{own}k_norm", shape.head_dim) if keys else None,
            v_norm=self._bare(weights, shape.head_dim) if keys else None,
            values_are_keys=same,
            shares=shares,
            window=self.window(index),
            sees_ahead=self.image_run > 0 and kind == "sliding_attention",
            rotary=self.own_rotary(index),
            scale=1.0,
            out=read_linear(weights, {f"{own}o_proj": shape.hidden}, shape.heads * shape.head_dim),
            after_attention=norm(f"{prefix}post_attention_layernorm"),
            mlp_norm=mlp_norm,
            mlp=mlp,
            after_mlp=norm(f"{prefix}post_feedforward_layernorm"),
            input_gate=self._input_gate(weights, prefix) if self._own_width else None,
            stream_gain=float(weights.floats(f"{prefix}layer_scalar", 1)),
        )

    def _shape(self, index: int) -> Shape:
        own = self.settings
        if "per_layer_config" in own:
            # What newer versions of transformers make of the published keys.
            changes = {int(n): it for n, it in own["per_layer_config"].items()}.get(index, {})
        elif self.layer_types[index] == "full_attention":
            heads = own.get("attention_k_eq_v") and own.get("num_global_key_value_heads")
            changes = {
                "head_dim": own["global_head_dim"],
                "num_key_value_heads": heads or self.shape.kv_heads,
            }
        else:
            changes = {}
        if others := changes.keys() - _FIELDS:
            raise Unsupported(f"a per_layer_config with {', '.join(sorted(others))} is not supported")
        shares = index >= self.shape.layers - (own.get("num_kv_shared_layers") or 0)
        inner = self.shape.intermediate * (2 if shares and own.get("use_double_wide_mlp") else 1)
        return attrs.evolve(self.shape, intermediate=inner, **{_FIELDS[key]: changes[key] for key in changes})

    def _bare(self, weights: Weights, size: int) -> Norm:
        return Norm(torch.ones(size, dtype=weights.dtype, device=weights.device), self.shape.eps)

    def _beside(self, weights: Weights, prefix: str, mlp: GatedMlp, mlp_norm: Norm) -> Mixture:
        hidden, usual = self.shape.hidden, self.mixture(weights, prefix, "router.proj")
        after = self.norm(weights, f"{prefix}post_feedforward_layernorm_1")
        return attrs.evolve(
            usual,
            router=usual.router * weights.floats(f"{prefix}router.scale", hidden) * hidden**-0.5,
            gains=weights.floats(f"{prefix}router.per_expert_scale", len(usual.router)),
            before=weights.read(f"{prefix}pre_feedforward_layernorm_2.weight", hidden),
            after=self.norm(weights, f"{prefix}post_feedforward_layernorm_2"),
            shared=SharedExpert(mlp, before=mlp_norm.weight, after=after),
        )

    def _input_gate(self, weights: Weights, prefix: str) -> InputGate:
        hidden, width = self.shape.hidden, self._own_width
        return InputGate(
            weights.linear({f"{prefix}per_layer_input_gate": width}, hidden),
            weights.linear({f"{prefix}per_layer_projection": hidden}, width),
            self.norm(weights, f"{prefix}post_per_layer_input_norm"),
            self.activation,
        )
