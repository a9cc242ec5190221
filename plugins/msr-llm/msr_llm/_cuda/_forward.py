"""The forward pass, as kernel launches over a cache and buffers that are claimed once."""

from collections.abc import Callable
from functools import partial

import attrs
import torch
from torch import Tensor

from msr_llm._checkpoint import Checkpoint, LayerWeights
from msr_llm._cuda._attention import TokenAttention, attend_tiles
from msr_llm._cuda._norm import add_norm, embed
from msr_llm._cuda._product import MAX_PARTS, multiply, multiply_gated, parts_for
from msr_llm._cuda._rotary import rotate_and_store
from msr_llm._cuda._sampling import DeviceSampler


class Weights:
    """A checkpoint on the device, read-only."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> None:
        def place(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype)

        def place_layer(layer: LayerWeights) -> LayerWeights:
            tensors = attrs.asdict(layer, recurse=False, filter=lambda _, value: value is not None)
            return attrs.evolve(layer, **{name: place(tensor) for name, tensor in tensors.items()})

        self.shape = checkpoint.shape
        self.embedding = place(checkpoint.embedding())
        self.layers = [place_layer(checkpoint.layer(index)) for index in range(self.shape.layers)]
        self.norm = place(checkpoint.final_norm())
        self.head = self.embedding if checkpoint.tied else place(checkpoint.head())


class Forward:
    """A pass takes int32 tensors of its tokens' rows, positions and ids. A negative row is padding."""

    def __init__(self, weights: Weights, rope: tuple[Tensor, Tensor], rows: int, max_tokens: int) -> None:
        shape, dtype, device = weights.shape, weights.embedding.dtype, weights.embedding.device
        narrow = partial(torch.zeros, dtype=dtype, device=device)
        wide = partial(torch.zeros, dtype=torch.float32, device=device)
        self._weights = weights
        self._rope = rope[0].to(device), rope[1].to(device)
        self.cache = narrow(shape.layers, 2, rows, shape.kv_heads, len(rope[0]), shape.head_dim)
        self.sampler = DeviceSampler(rows, shape.vocab, device)
        self.stream = wide(max_tokens, shape.hidden)
        self.logits = wide(rows, shape.vocab)
        self._normed, self._picked = narrow(max_tokens, shape.hidden), narrow(rows, shape.hidden)
        self._queries = narrow(max_tokens, shape.heads, shape.head_dim)
        self._attended = torch.zeros_like(self._queries)
        self._inner = narrow(max_tokens, shape.intermediate)
        widest = max(shape.hidden, len(weights.layers[0].qkv))
        self._products = wide(max(max_tokens, MAX_PARTS * rows) * widest)
        self._attention = TokenAttention(rows, shape.heads, shape.head_dim, device)

    def decode(self, rows: Tensor, positions: Tensor, tokens: Tensor) -> None:
        """One token for each of some rows, and a draw of the next."""
        attend = partial(self._attention, rows=rows, positions=positions)
        self._sample(self._layers(rows, positions, tokens, attend, in_parts=True), rows)

    def read(self, rows: Tensor, positions: Tensor, tokens: Tensor, tiles: Tensor) -> None:
        """Pieces of prompts, end to end."""
        self._layers(rows, positions, tokens, partial(attend_tiles, tiles=tiles), in_parts=False)

    def answer(self, rows: Tensor, places: Tensor) -> None:
        """After `read`, draws the tokens that follow these places of its pass."""
        self._sample(torch.index_select(self._normed, 0, places, out=self._picked[: len(rows)]), rows)

    def _sample(self, hidden: Tensor, rows: Tensor) -> None:
        logits = self.logits[: len(rows)]
        multiply(hidden, self._weights.head, logits)
        self.sampler(logits, rows)

    def _layers(
        self, rows: Tensor, positions: Tensor, tokens: Tensor, attend: Callable[..., None], in_parts: bool
    ) -> Tensor:
        weights, eps, count = self._weights, self._weights.shape.eps, len(tokens)
        stream, normed, inner = self.stream[:count], self._normed[:count], self._inner[:count]
        queries, attended = self._queries[:count], self._attended[:count]

        def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            parts = parts_for(weight) if in_parts else 1
            out = self._products[: parts * count * len(weight)].view(parts, count, -1)
            multiply(x, weight, out, bias)
            return out

        embed(weights.embedding, tokens, rows, self.sampler.tokens.device, stream)
        update = None
        for layer, (keys, values) in zip(weights.layers, self.cache, strict=True):
            add_norm(stream, update, layer.attention_norm, eps, normed)
            qkv = project(normed, layer.qkv, layer.qkv_bias)
            rotate = partial(rotate_and_store, q_norm=layer.q_norm, k_norm=layer.k_norm, eps=eps)
            rotate(qkv, rows, positions, self._rope, keys, values, queries)
            attend(queries, keys, values, out=attended)
            add_norm(
                stream, project(attended.flatten(1), layer.out, layer.out_bias), layer.mlp_norm, eps, normed
            )
            multiply_gated(normed, layer.gate_up, inner)
            update = project(inner, layer.down)
        add_norm(stream, update, weights.norm, eps, normed)
        return normed
