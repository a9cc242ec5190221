"""A model's pass as kernel launches, over a cache, with buffers that are claimed once."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import attrs
import torch
from torch import Tensor

from msr_kernels.cuda.attention import Heads
from msr_kernels.cuda.heads import Attention
from msr_kernels.cuda.norm import add_norm, cap_logits, embed
from msr_kernels.cuda.product import multiply, multiply_gated
from msr_kernels.cuda.tiles import MAX_PARTS, parts_for, size_of
from msr_kernels.products import Product
from msr_llm._model.family import Transformer
from msr_llm._model.layers import GatedMlp, SteppedMlp
from msr_llm._model.stack import Stack, Visit

_log = logging.getLogger("msr_llm")


def mlps_in_torch(stack: Stack) -> set[str]:
    """The types of the feed-forward parts that no kernel knows."""
    return {type(layer.mlp).__name__ for layer in stack.layers if type(layer.mlp) is not GatedMlp}


def graphs_hold_any_read(device: torch.device) -> bool:
    """On other cards, torch's grouped product, which a mixture uses for prompts, may wait for the device."""
    return torch.cuda.get_device_capability(device)[0] == 9


class FusedStack:
    """A pass starts from the embeddings in `stream`, and leaves the final states in `states`.

    It takes int32 tensors of its tokens' rows, and of their places in them. A negative row is padding.
    """

    def __init__(
        self, stack: Stack, caches: Sequence[Heads], max_seq: int, max_tokens: int, max_decoded: int
    ) -> None:
        hidden, device = stack.shape.hidden, stack.norm.weight.device
        narrow = partial(torch.zeros, dtype=torch.bfloat16, device=device)
        wide = partial(torch.zeros, dtype=torch.float32, device=device)
        if names := mlps_in_torch(stack):
            _log.info("no kernel of ours knows %s, so its own code runs", " or ".join(sorted(names)))
        self._stack = stack = stack.reaching(max_seq, device)
        self._heads = [
            attrs.evolve(
                cache,
                scale=layer.scale,
                cap=layer.cap,
                norms=(layer.q_norm, layer.k_norm) if layer.q_norm and layer.k_norm else None,
            )
            for layer, cache in zip(stack.layers, caches, strict=True)
        ]
        self._heads = self._turned_by(torch.arange(max_seq, device=device))
        self._attention = Attention(self._heads, max_tokens, max_decoded)
        self._lines = torch.arange(max_tokens, dtype=torch.int32, device=device)
        self.stream, self.states = wide(max_tokens, hidden), narrow(max_tokens, hidden)
        inner = [size_of(layer.mlp.down)[1] for layer in stack.layers if type(layer.mlp) is GatedMlp]
        self._inner = narrow(max_tokens * max(inner, default=0))
        widest = max(hidden, *(size_of(layer.qkv)[0] for layer in stack.layers))
        self._products = wide(max(max_tokens, MAX_PARTS * max_decoded) * widest)

    def decode(
        self, rows: Tensor, places: Tensor, positions: Tensor | None = None, rows_repeat: bool = True
    ) -> Tensor:
        """Each token attends by itself. Its rotary position is its place, unless `positions` is given."""
        attend = partial(
            self._attention.decode, rows=rows, places=places, angles=positions, rows_repeat=rows_repeat
        )
        return self._layers(rows, self._heads, attend, None, decoding=True)

    def read(
        self,
        rows: Tensor,
        places: Tensor,
        tiles: Tensor,
        positions: Tensor | None = None,
        visit: Visit | None = None,
    ) -> Tensor:
        """Pieces of prompts, end to end. `positions` may have several axes."""
        heads, angles = (
            (self._heads, None) if positions is None else (self._turned_by(positions), self._lines)
        )
        attend = partial(self._attention.read, rows=rows, places=places, tiles=tiles, angles=angles)
        return self._layers(rows, heads, attend, visit, decoding=False)

    def _turned_by(self, positions: Tensor) -> list[Heads]:
        """Each layer's heads, with a line of its rope for each of these positions."""
        rotaries = self._stack.rotaries
        ropes = {rotary: rotary(positions) for rotary in set(rotaries)}
        return [
            attrs.evolve(it, rope=ropes[rotary]) for it, rotary in zip(self._heads, rotaries, strict=True)
        ]

    def _layers(
        self,
        rows: Tensor,
        heads: Sequence[Heads],
        attend: Callable[[Heads, Tensor], Tensor],
        visit: Visit | None,
        decoding: bool,
    ) -> Tensor:
        layers, count = self._stack.layers, len(rows)
        stream, normed = self.stream[:count], self.states[:count]

        def project(x: Tensor, product: Product) -> Tensor:
            parts = parts_for(product) if decoding else 1
            out = self._products[: parts * count * size_of(product)[0]].view(parts, count, -1)
            multiply(x, product, out)
            return out

        def feed_forward(mlp: Callable[[Tensor], Tensor]) -> Tensor:
            if type(mlp) is GatedMlp:
                inner = self._inner[: count * size_of(mlp.down)[1]].view(count, -1)
                multiply_gated(normed, mlp.gate_up, inner, mlp.activation)
                return project(inner, mlp.down)
            update = mlp.step(normed, rows) if decoding and isinstance(mlp, SteppedMlp) else mlp(normed)
            return update.contiguous()

        # What a half adds to the stream is summed by the norm that comes next.
        norms = [*(layer.attention_norm for layer in layers), self._stack.norm]
        add_norm(stream, norms[0], normed)
        for depth, (layer, own) in enumerate(zip(layers, heads, strict=True), 1):
            update = project(attend(own, project(normed, layer.qkv)).flatten(1), layer.out)
            add_norm(stream, layer.mlp_norm, normed, update, layer.after_attention, layer.gain)
            add_norm(stream, norms[depth], normed, feed_forward(layer.mlp), layer.after_mlp, layer.gain)
            if visit is not None:
                visit(depth, stream)
                add_norm(stream, norms[depth], normed)
        return normed


class FusedModel(FusedStack):
    """With the embedding before the stack, and the head after it."""

    def __init__(
        self, model: Transformer, caches: Sequence[Heads], max_seq: int, max_tokens: int, max_decoded: int
    ) -> None:
        super().__init__(model.stack, caches, max_seq, max_tokens, max_decoded)
        self._model = model

    def embed(self, tokens: Tensor, rows: Tensor, sampled: Tensor) -> None:
        model = self._model
        embed(model.embedding, tokens, rows, sampled, self.stream[: len(tokens)], model.embedding_gain)

    def logits(self, states: Tensor, out: Tensor) -> None:
        multiply(states, self._model.head, out)
        cap_logits(out, self._model.logit_gain, self._model.logit_cap)
