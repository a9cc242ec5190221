"""The families that every back end runs. What the back ends would get wrong is refused by name."""

from typing import Any

import attrs
import torch
from torch import Tensor

from msr_kernels.products import Product
from msr_llm._model.layers import Attend, Layer, Norm, Rotary, Shape, capped
from msr_llm._model.stack import Stack, read_layer
from msr_llm._model.weights import Weights

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# Vision models whose text model is a plain one of the families above, with its weights' prefix.
WRAPPERS = {"idefics3": "model.text_model.", "smolvlm": "model.text_model."}
# The other scalings change with the sequence's length, so cached keys would go stale.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


class Unsupported(ValueError):
    """A setting that these back ends lack, though transformers may have it."""


@attrs.frozen
class Transformer:
    """A `Model` that is made of parts alone, so that the kernels can run it."""

    embedding: Tensor
    stack: Stack
    head: Product
    embedding_gain: float = 1.0
    logit_gain: float = 1.0
    logit_cap: float | None = None
    """A soft cap, after the gain."""

    def embed(self, tokens: Tensor) -> Tensor:
        rows = self.embedding[tokens]
        return rows if self.embedding_gain == 1 else rows.float() * self.embedding_gain

    def __call__(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self.stack(x, positions, attend)

    def logits(self, states: Tensor) -> Tensor:
        return capped(self.head(states).float() * self.logit_gain, self.logit_cap)


class Family:
    """An `Architecture` whose parts can also be read one by one, to be converted without holding them all."""

    embedding_gain, logit_gain = 1.0, 1.0
    logit_cap: float | None = None

    def __init__(self, settings: dict[str, Any], max_seq: int | None = None) -> None:
        """`settings` are a checkpoint's `config()`, and `max_seq` is the length that the user asks for."""
        _check_supported(settings)
        self._settings = settings
        self.shape = Shape(
            vocab=settings["vocab_size"],
            hidden=settings["hidden_size"],
            intermediate=settings["intermediate_size"],
            layers=settings["num_hidden_layers"],
            heads=settings["num_attention_heads"],
            kv_heads=settings["num_key_value_heads"],
            head_dim=settings["head_dim"],
            eps=settings["rms_norm_eps"],
        )
        self.max_positions: int = settings["max_position_embeddings"]
        rope = settings["rope_parameters"]
        if rope["rope_type"] == "yarn" and rope["factor"]:
            stretched = int(rope["factor"] * rope["original_max_position_embeddings"])
            self.max_positions = max(self.max_positions, stretched)
        # Within its window, sliding attention is full attention.
        if (window := _window(settings)) and window < self.max_positions:
            if max_seq is not None and max_seq > window:
                raise Unsupported(f"a max_seq past the sliding_window ({window}) is not supported")
            self.max_positions = window
        self.image_token: int | None = settings["image_token_id"]
        self._tied: bool = settings["tie_word_embeddings"]
        self._prefix = WRAPPERS.get(settings["outer_type"], "model.")

    @property
    def head_norms(self) -> bool:
        return bool(self._settings["model_type"] == "qwen3")

    def load(self, weights: Weights) -> Transformer:
        embedding = self.embedding(weights)
        layers = [self.layer(weights, index) for index in range(self.shape.layers)]
        stack = Stack(self.shape, layers, self.final_norm(weights), self.rotary().to(weights.device))
        head = self.head(weights, embedding)
        return Transformer(embedding, stack, head, self.embedding_gain, self.logit_gain, self.logit_cap)

    def embedding(self, weights: Weights) -> Tensor:
        return weights.embedding(f"{self._prefix}embed_tokens", self.shape.vocab, self.shape.hidden)

    def layer(self, weights: Weights, index: int) -> Layer:
        prefix = f"{self._prefix}layers.{index}."
        return read_layer(weights, prefix, self.shape, index, head_norms=self.head_norms)

    def final_norm(self, weights: Weights) -> Norm:
        if f"{self._prefix}layers.{self.shape.layers}.input_layernorm.weight" in weights:
            raise ValueError(
                f"the weights have more than the {self.shape.layers} layers that config.json says"
            )
        return Norm(weights.read(f"{self._prefix}norm.weight", self.shape.hidden), self.shape.eps)

    def head(self, weights: Weights, embedding: Tensor) -> Product:
        if self._tied and "lm_head.weight" not in weights:
            return weights.product(embedding)
        return weights.linear({"lm_head": self.shape.vocab}, self.shape.hidden)

    def rotary(self) -> Rotary:
        return Rotary(torch.tensor(self._settings["rope_frequencies"]), self._settings["rope_gain"])


def _window(settings: dict[str, Any]) -> int | None:
    sliding = "sliding_attention" in settings.get("layer_types", ["sliding_attention"])
    return settings.get("sliding_window") if sliding and settings["model_type"] != "llama" else None


def _check_supported(settings: dict[str, Any]) -> None:
    rope = settings["rope_parameters"]
    if rope["rope_type"] not in ROPE_TYPES:
        raise Unsupported(f"rope scaling {rope['rope_type']!r} is not supported")
    if rope.get("partial_rotary_factor", 1.0) != 1.0:
        raise Unsupported("partial_rotary_factor is not supported")
    if settings["hidden_act"] != "silu":
        raise Unsupported(f"hidden_act {settings['hidden_act']!r} is not supported")
    if settings.get("mlp_bias"):
        raise Unsupported("mlp_bias is not supported")
