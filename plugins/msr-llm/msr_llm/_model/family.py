"""A family of models, described in parts that every back end runs."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import attrs
from torch import Tensor

from msr_kernels.products import Product
from msr_llm._model.architecture import Unsupported
from msr_llm._model.experts import EXPERT_NAMES, Mixture
from msr_llm._model.gguf import Gguf
from msr_llm._model.layers import Activation, Attend, Clamped, Layer, Norm, Rotary, Shape, capped
from msr_llm._model.replies import CallFormat, ThoughtMarks
from msr_llm._model.rope import reach_of, ropes_of, rotary_of
from msr_llm._model.stack import LayerInputs, Stack, read_layer, read_mlp, read_qkv
from msr_llm._model.states import Carry, StateLayer, one_text
from msr_llm._model.vision import Grid, Vision, grid_positions
from msr_llm._model.weights import Weights

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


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

    def __call__(
        self,
        x: Tensor,
        positions: Tensor,
        attend: Attend,
        *,
        tokens: Tensor | None = None,
        carry: Carry = one_text,
    ) -> Tensor:
        return self.stack(x, positions, attend, tokens=tokens, carry=carry)

    def logits(self, states: Tensor) -> Tensor:
        return capped(self.head(states).float() * self.logit_gain, self.logit_cap)


class Family:
    """An `Architecture` that the kernels run. It reads transformers' usual settings and names of tensors.

    A subclass overrides what differs. The parts are read one by one, so that no more need be held at once.
    """

    prefixes: ClassVar[tuple[str, ...]] = ("model.",)
    """What the names of the decoder's tensors may start with."""
    gguf: ClassVar[Gguf | None] = None
    """Without it, the family has no GGUF files."""
    call_format: ClassVar[CallFormat | None] = None
    thought_marks: ClassVar[ThoughtMarks | None] = None
    """These two hold only where the chat template agrees with them. By default it is followed."""
    interleaved_experts: ClassVar[bool] = False
    """In a tensor that holds all experts, the outputs of a gate and of what it gates take turns."""
    head_norms = False
    """Whether each head's queries and keys are normalised."""
    norm_offset = 0.0
    partial_rotary = False
    """Whether the family follows a `partial_rotary_factor`."""
    embedding_gain, logit_gain = 1.0, 1.0
    logit_cap: float | None = None
    vision: ClassVar[type[Vision] | None] = None
    """Its image encoder, which `llm.vision` runs."""
    image_token: int | None = None
    """An encoder's embeddings replace this token's. Without it, the checkpoint reads no pictures."""
    image_mark: int | None = None
    """What the chat template writes in a picture's place, if that is not the `image_token`."""
    image_levels = 1
    """A picture's embeddings have so many levels. Level n is added to the stream after n layers."""
    image_run = 0
    """Where a layer `sees_ahead`: the most tokens of one picture."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        """`settings` are those of `config.json`, with transformers' defaults if it knows the model type."""
        self.settings: Mapping[str, Any] = self.usual(settings.get("text_config") or settings)
        own, heads = self.settings, self.settings["num_attention_heads"]
        self.shape = Shape(
            vocab=own["vocab_size"],
            hidden=own["hidden_size"],
            intermediate=own["intermediate_size"],
            layers=own["num_hidden_layers"],
            heads=heads,
            kv_heads=own.get("num_key_value_heads") or heads,
            head_dim=own.get("head_dim") or own["hidden_size"] // heads,
            eps=own["rms_norm_eps"],
        )
        if (activation := own.get("hidden_activation") or own.get("hidden_act", "silu")) not in _ACTIVATIONS:
            raise Unsupported(f"the activation {activation!r} is not supported")
        self.activation = _ACTIVATIONS[activation]
        self.layer_types: list[str] = own.get("layer_types") or []
        if (count := len(self.layer_types)) and count != self.shape.layers:
            raise ValueError(f"there are {count} layer_types for {self.shape.layers} layers")
        ropes = ropes_of(own)
        if not self.partial_rotary and any(rope["partial_rotary_factor"] != 1 for rope in ropes.values()):
            raise Unsupported("partial_rotary_factor is not supported")
        self._rotaries = {kind: rotary_of(rope, self.head_dim(kind)) for kind, rope in ropes.items()}
        self.max_positions: int = max(own["max_position_embeddings"], *map(reach_of, ropes.values()))
        self._tied = any(it.get("tie_word_embeddings") for it in (settings, own))

    def usual(self, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """The text model's settings, under the usual keys where the family has keys of its own."""
        return settings

    def load(self, weights: Weights) -> Transformer:
        embedding = self.embedding(weights)
        layers = [self.state_layer(weights, n) or self.layer(weights, n) for n in range(self.shape.layers)]
        stack = Stack(self.shape, layers, self.final_norm(weights), self.rotary(), self.inputs(weights))
        stack = stack.with_rotaries(lambda it: it.to(weights.device))
        head = self.head(weights, embedding)
        return Transformer(embedding, stack, head, self.embedding_gain, self.logit_gain, self.logit_cap)

    def embedding(self, weights: Weights) -> Tensor:
        return weights.embedding(f"{self.prefix(weights)}embed_tokens", self.shape.vocab, self.shape.hidden)

    def inputs(self, weights: Weights) -> LayerInputs | None:
        """For layers that have an `InputGate`."""
        return None

    def state_layer(self, weights: Weights, index: int) -> StateLayer | None:
        """None for a layer that attends, which `layer` then reads."""
        return None

    def layer(self, weights: Weights, index: int) -> Layer:
        prefix = self.prefix(weights, index)
        layer = read_layer(
            weights,
            prefix,
            self.shape,
            index,
            head_norms=self.head_norms,
            norm_offset=self.norm_offset,
            qkv=self.qkv(weights, f"{prefix}self_attn."),
            mlp=self.feed_forward(weights, index),
        )
        return attrs.evolve(layer, window=self.window(index), rotary=self.own_rotary(index))

    def qkv(self, weights: Weights, prefix: str) -> Product:
        return read_qkv(weights, prefix, self.shape)

    def feed_forward(self, weights: Weights, index: int) -> Callable[[Tensor], Tensor]:
        """For a family whose layers differ in it, or that does not call it `mlp`."""
        return self.mlp(weights, f"{self.prefix(weights, index)}mlp.")

    def mlp(self, weights: Weights, prefix: str) -> Callable[[Tensor], Tensor]:
        return read_mlp(weights, prefix, self.shape.hidden, self.shape.intermediate, self.activation)

    def mixture(
        self,
        weights: Weights,
        prefix: str,
        router: str = "gate",
        activation: Activation | Clamped | None = None,
        names: tuple[str, str, str] = EXPERT_NAMES,
    ) -> Mixture:
        """From the router and the `experts` under a prefix such as `model.layers.0.mlp.`."""
        own, hidden, router = self.settings, self.shape.hidden, prefix + router
        count = self.size("num_experts" if "num_experts" in own else "num_local_experts")
        inner = self.size("moe_intermediate_size" if "moe_intermediate_size" in own else "intermediate_size")
        return Mixture(
            weights.floats(f"{router}.weight", count, hidden),
            weights.experts(f"{prefix}experts.", count, hidden, inner, activation or self.activation, names),
            self.size("num_experts_per_tok"),
            router_bias=weights.floats(f"{router}.bias", count) if f"{router}.bias" in weights else None,
        )

    def window(self, index: int) -> int | None:
        """The `sliding_window`, for the layers that `layer_types` gives one, or else for all."""
        kind = self.layer_types[index] if self.layer_types else "sliding_attention"
        if kind not in ("full_attention", "sliding_attention"):
            raise ValueError(f"the layer type {kind!r} is not supported")
        if kind == "full_attention" or not self.settings.get("sliding_window"):
            return None
        return window if (window := int(self.positive("sliding_window"))) < self.max_positions else None

    def final_norm(self, weights: Weights) -> Norm:
        self.check_depth(weights, "input_layernorm")
        return self.norm(weights, f"{self.prefix(weights)}norm")

    def check_depth(self, weights: Weights, norm: str) -> None:
        """Refuses weights that have this norm in a layer past the last."""
        if f"{self.prefix(weights, self.shape.layers)}{norm}.weight" in weights:
            raise ValueError(
                f"the weights have more than the {self.shape.layers} layers that config.json says"
            )

    def head(self, weights: Weights, embedding: Tensor) -> Product:
        # A model that is wrapped whole keeps its head beside its decoder.
        beside = self.prefix(weights).removesuffix("model.") + "lm_head"
        name = beside if f"{beside}.weight" in weights else "lm_head"
        if self._tied and f"{name}.weight" not in weights:
            return weights.product(embedding)
        return weights.linear({name: self.shape.vocab}, self.shape.hidden, f"{name}.bias" in weights)

    def rotary(self) -> Rotary:
        """That of the layers which have none of their own."""
        return next(iter(self._rotaries.values()))

    def positions(self, count: int, grids: Sequence[Grid]) -> Tensor | None:
        """The rotary positions of a prompt with pictures, as `Prompt.positions`. None counts up from 0."""
        return None if self.rotary().axes is None else grid_positions(count, grids)

    def own_rotary(self, index: int) -> Rotary | None:
        """That of the layer's type, unless it is the same as `rotary()`."""
        own = self._rotaries.get(self.layer_types[index]) if self.layer_types else None
        return None if own is self.rotary() else own

    def head_dim(self, layer_type: str) -> int:
        """The width that the rope of a type of layer is made for."""
        return self.shape.head_dim

    def size(self, key: str) -> int:
        """A setting that can only work as a positive whole number."""
        if not isinstance(value := self.positive(key), int):
            raise ValueError(f"the model's settings are damaged: its {key} is {value!r}")
        return value

    def positive(self, key: str) -> float:
        """A setting that can only work as a positive number."""
        if not isinstance(value := self.settings[key], int | float) or not 0 < value < math.inf:
            raise ValueError(f"the model's settings are damaged: its {key} is {value!r}")
        return value

    def norm(self, weights: Weights, name: str, size: int | None = None) -> Norm:
        weight = weights.read(f"{name}.weight", size or self.shape.hidden)
        return Norm(weight, self.shape.eps, self.norm_offset)

    def prefix(self, weights: Weights, layer: int | None = None) -> str:
        """Of the decoder's tensors, or of one layer's."""
        found = next((it for it in self.prefixes if f"{it}embed_tokens.weight" in weights), self.prefixes[0])
        return found if layer is None else f"{found}layers.{layer}."
