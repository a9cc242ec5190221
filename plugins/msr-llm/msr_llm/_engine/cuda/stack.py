"""A `Stack`'s pass as kernel launches, over a cache, with buffers that are claimed once."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from msr_kernels.cuda.attention import TokenAttention, attend_tiles
from msr_kernels.cuda.needs import hopper_kernels_run_on
from msr_kernels.cuda.norm import add_norm
from msr_kernels.cuda.product import multiply, multiply_gated
from msr_kernels.cuda.rotary import rotate_and_store
from msr_kernels.cuda.tiles import MAX_PARTS, parts_for, size_of
from msr_kernels.products import Product
from msr_llm._engine.portable.cache import KvCache
from msr_llm._model.layers import GatedMlp, Layer, SteppedMlp
from msr_llm._model.stack import Stack, Visit

#: Given a layer, its projection, its keys and its values, writes the tokens' attention to the last tensor.
_Attend = Callable[[Layer, Tensor, Tensor, Tensor, Tensor], None]


class FusedStack:
    """A pass starts from the embeddings in `stream`, and leaves the final states in `states`.

    It takes int32 tensors of its tokens' rows, and of their places in them. A negative row is padding.
    """

    def __init__(
        self,
        stack: Stack,
        cache: KvCache,
        max_seq: int,
        max_tokens: int,
        max_decoded: int,
        pages: Tensor | None = None,
    ) -> None:
        shape, dtype, device = stack.shape, stack.norm.weight.dtype, stack.norm.weight.device
        narrow = partial(torch.zeros, dtype=dtype, device=device)
        wide = partial(torch.zeros, dtype=torch.float32, device=device)
        self._stack, self._cache, self._pages = stack, cache, pages
        self._rope = stack.rotary(torch.arange(max_seq, device=device))
        self._lines = torch.arange(max_tokens, dtype=torch.int32, device=device)
        self.stream, self.states = wide(max_tokens, shape.hidden), narrow(max_tokens, shape.hidden)
        self._queries = narrow(max_tokens, shape.heads, shape.head_dim)
        self._attended = torch.zeros_like(self._queries)
        inner = [size_of(layer.mlp.down)[1] for layer in stack.layers if isinstance(layer.mlp, GatedMlp)]
        self._inner = narrow(max_tokens * max(inner, default=0))
        widest = max(shape.hidden, size_of(stack.layers[0].qkv)[0])
        self._products = wide(max(max_tokens, MAX_PARTS * max_decoded) * widest)
        self._attention = TokenAttention(max_decoded, shape.heads, shape.head_dim, device)
        self._step_attention: Callable[..., None] | None = None
        if pages is not None and hopper_kernels_run_on(device):
            from msr_kernels.cuda.hopper import attention as hopper

            if hopper.takes(shape):
                self._step_attention = hopper.StepAttention(shape, max_decoded, self._rope, pages)

    def decode(
        self, rows: Tensor, places: Tensor, positions: Tensor | None = None, rows_repeat: bool = True
    ) -> Tensor:
        """Each token attends by itself. Its rotary position is its place, unless `positions` is given."""
        attend: _Attend
        if self._step_attention and positions is None:
            attend = partial(self._step_attention, rows=rows, positions=places, rows_repeat=rows_repeat)
        else:
            by_token = partial(self._attention, rows=rows, positions=places)
            attend = self._rotating(rows, places, self._rope, positions, by_token)
        return self._layers(rows, attend, None, decoding=True)

    def read(
        self,
        rows: Tensor,
        places: Tensor,
        tiles: Tensor,
        positions: Tensor | None = None,
        visit: Visit | None = None,
    ) -> Tensor:
        """Pieces of prompts, end to end. `positions` may have several axes."""
        rope, angles = (
            (self._rope, None) if positions is None else (self._stack.rotary(positions), self._lines)
        )
        attend = self._rotating(rows, places, rope, angles, partial(attend_tiles, tiles=tiles))
        return self._layers(rows, attend, visit, decoding=False)

    def _rotating(
        self,
        rows: Tensor,
        places: Tensor,
        rope: tuple[Tensor, Tensor],
        angles: Tensor | None,
        attend: Callable[..., None],
    ) -> _Attend:
        queries, eps = self._queries[: len(rows)], self._stack.shape.eps
        rotate = partial(rotate_and_store, eps=eps, angles=angles, _pages=self._pages)

        def both(layer: Layer, qkv: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
            q_norm, k_norm = (norm.weight if norm else None for norm in (layer.q_norm, layer.k_norm))
            rotate(qkv, rows, places, rope, keys, values, queries, q_norm=q_norm, k_norm=k_norm)
            attend(queries, keys, values, out=out, _pages=self._pages)

        return both

    def _layers(self, rows: Tensor, attend: _Attend, visit: Visit | None, decoding: bool) -> Tensor:
        stack, eps, count = self._stack, self._stack.shape.eps, len(rows)
        stream, normed, attended = self.stream[:count], self.states[:count], self._attended[:count]

        def project(x: Tensor, product: Product) -> Tensor:
            parts = parts_for(product) if decoding else 1
            out = self._products[: parts * count * size_of(product)[0]].view(parts, count, -1)
            multiply(x, product, out)
            return out

        def feed_forward(mlp: Callable[[Tensor], Tensor]) -> Tensor:
            if isinstance(mlp, GatedMlp) and mlp.gate_up.bias is None:
                inner = self._inner[: count * size_of(mlp.down)[1]].view(count, -1)
                multiply_gated(normed, mlp.gate_up, inner)
                return project(inner, mlp.down)
            return mlp.step(normed, rows) if decoding and isinstance(mlp, SteppedMlp) else mlp(normed)

        # What a layer adds to the stream is summed by the norm that comes next.
        update = None
        for layer, keys, values in zip(stack.layers, self._cache.keys, self._cache.values, strict=True):
            add_norm(stream, update, layer.attention_norm.weight, eps, normed)
            attend(layer, project(normed, layer.qkv), keys, values, attended)
            add_norm(stream, project(attended.flatten(1), layer.out), layer.mlp_norm.weight, eps, normed)
            update = feed_forward(layer.mlp)
            if visit is not None:
                visit(layer.index + 1, stream.add_(update.view_as(stream)))
                update = None
        add_norm(stream, update, stack.norm.weight, eps, normed)
        return normed
