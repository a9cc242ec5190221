"""A model's pass as kernel launches, over a cache, with buffers that are claimed once."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from msr_kernels.cuda.attention import Heads
from msr_kernels.cuda.convolution import Runs
from msr_kernels.cuda.heads import Attention
from msr_kernels.cuda.inputs import gate_input, make_inputs
from msr_kernels.cuda.norm import add_norm, cap_logits, embed
from msr_kernels.cuda.product import multiply, multiply_gated
from msr_kernels.cuda.tiles import MAX_PARTS, parts_for, size_of
from msr_kernels.products import Product
from msr_llm._engine.cuda.experts import FusedMixtures
from msr_llm._engine.cuda.states import fused_mixers
from msr_llm._model.experts import Mixture
from msr_llm._model.family import Transformer
from msr_llm._model.layers import GatedMlp, Layer, Norm, SteppedMlp
from msr_llm._model.stack import Stack, Visit
from msr_llm._model.states import StateLayer

_log = logging.getLogger("msr_llm")


def mlps_in_torch(stack: Stack) -> set[str]:
    """The types of the feed-forward parts that no kernel knows."""
    return {type(it.mlp).__name__ for it in stack.layers if type(it.mlp) not in (GatedMlp, Mixture)}


def with_caches(stack: Stack) -> list[Layer]:
    """The layers that keep keys and values of their own."""
    return [it for it in stack.layers if isinstance(it, Layer) and it.shares is None]


class Beside(NamedTuple):
    """What only some parts need to know of a pass."""

    runs: Runs
    tokens: Tensor
    """For `LayerInputs`: also those whose embeddings were given."""
    sampled: Tensor
    """Each row's last token."""
    ahead: Tensor | None = None
    """In a prompt: the last place that each token sees, in a layer that `sees_ahead`."""


class _Pass(NamedTuple):
    rows: Tensor
    heads: dict[int, Heads]
    attend: Callable[..., Tensor]
    tiles: Tensor | None
    """None when decoding."""
    beside: Beside | None


class FusedStack:
    """A pass starts from the embeddings in `stream`, and leaves the final states in `states`.

    It takes int32 tensors of its tokens' rows, and of their places in them. A negative row is padding.
    """

    def __init__(
        self,
        stack: Stack,
        caches: Sequence[Heads],
        max_seq: int,
        max_tokens: int,
        max_decoded: int,
        slots: Sequence[Tensor] = (),
    ) -> None:
        """`caches` are for the layers `with_caches`, and `slots` for each `StateLayer`."""
        hidden, device = stack.shape.hidden, stack.norm.weight.device
        narrow = partial(torch.zeros, dtype=torch.bfloat16, device=device)
        wide = partial(torch.zeros, dtype=torch.float32, device=device)
        if names := mlps_in_torch(stack):
            _log.info("no kernel of ours knows %s, so its own code runs", " or ".join(sorted(names)))
        self._stack = stack = stack.reaching(max_seq, device)
        # What follows is kept under each layer's place in the stack.
        layers = dict(enumerate(stack.layers))
        owned = {it.index: cache for it, cache in zip(with_caches(stack), caches, strict=True)}
        self._heads = {
            place: _heads_of(it, owned[it.index if it.shares is None else it.shares])
            for place, it in layers.items()
            if isinstance(it, Layer)
        }
        self._heads = self._turned_by(torch.arange(max_seq, device=device))
        self._attention = Attention(list(self._heads.values()), max_tokens, max_decoded)
        mixers = {place: it.mixer for place, it in layers.items() if isinstance(it, StateLayer)}
        self._mixers = dict(zip(mixers, fused_mixers(list(mixers.values()), slots, max_tokens), strict=True))
        mixtures = {place: it.mlp for place, it in layers.items() if type(it.mlp) is Mixture}
        self._mixtures = FusedMixtures(mixtures, max_tokens, max_decoded) if mixtures else None

        self._lines = torch.arange(max_tokens, dtype=torch.int32, device=device)
        self.stream, self.states = wide(max_tokens, hidden), narrow(max_tokens, hidden)
        self._inner = narrow(max_tokens * max((size_of(it)[1] for it in _from_inner(stack)), default=0))
        widest = max(hidden, *(size_of(it)[0] for it in _projections(stack)))
        self._products = wide(max(max_tokens, MAX_PARTS * max_decoded) * widest)
        if (inputs := stack.inputs) is not None:
            self._inputs = narrow(max_tokens, len(layers), len(inputs.norm.weight))
            self._table_lines = torch.arange(len(inputs.table), dtype=torch.int32, device=device)
            for token, other in inputs.stand_ins.items():
                self._table_lines[token : token + 1] = other

    def decode(
        self,
        rows: Tensor,
        places: Tensor,
        positions: Tensor | None = None,
        rows_repeat: bool = True,
        beside: Beside | None = None,
    ) -> Tensor:
        """Each token attends by itself. Its rotary position is its place, unless `positions` is given."""
        attend = partial(
            self._attention.decode, rows=rows, places=places, angles=positions, rows_repeat=rows_repeat
        )
        return self._layers(_Pass(rows, self._heads, attend, None, beside), None)

    def read(
        self,
        rows: Tensor,
        places: Tensor,
        tiles: Tensor,
        positions: Tensor | None = None,
        visit: Visit | None = None,
        beside: Beside | None = None,
    ) -> Tensor:
        """Pieces of prompts, end to end. `positions` may have several axes."""
        heads, angles = (
            (self._heads, None) if positions is None else (self._turned_by(positions), self._lines)
        )
        attend = partial(self._attention.read, rows=rows, places=places, tiles=tiles, angles=angles)
        return self._layers(_Pass(rows, heads, attend, tiles, beside), visit)

    def _turned_by(self, positions: Tensor) -> dict[int, Heads]:
        """Each layer's heads, with a line of its rope for each of these positions."""
        rotaries = self._stack.rotaries
        ropes = {rotary: rotary(positions) for rotary in {rotaries[place] for place in self._heads}}
        return {place: attrs.evolve(it, rope=ropes[rotaries[place]]) for place, it in self._heads.items()}

    def _layers(self, work: _Pass, visit: Visit | None) -> Tensor:
        layers, count = self._stack.layers, len(work.rows)
        stream, normed = self.stream[:count], self.states[:count]
        if self._mixtures is not None:
            self._mixtures.begin()
        self._make_inputs(work)
        # What a half adds to the stream is summed by the norm that comes next.
        norms = [
            *(it.attention_norm if isinstance(it, Layer) else it.norm for it in layers),
            self._stack.norm,
        ]
        add_norm(stream, norms[0], normed)
        for place, (layer, following) in enumerate(zip(layers, norms[1:], strict=True)):
            if isinstance(layer, Layer):
                self._layer(work, place, layer, following)
            else:
                add_norm(stream, layer.mlp_norm, normed, self._mixed(work, place, layer))
                add_norm(stream, following, normed, self._fed_forward(work, place, layer.mlp))
            if visit is not None:
                visit(place + 1, stream)
                add_norm(stream, following, normed)
        return normed

    def _layer(self, work: _Pass, place: int, layer: Layer, following: Norm) -> None:
        count, attend = len(work.rows), work.attend
        stream, normed = self.stream[:count], self.states[:count]
        if layer.sees_ahead and work.beside is not None and work.beside.ahead is not None:
            attend = partial(attend, ahead=work.beside.ahead)
        attended = attend(work.heads[place], self._project(work, normed, layer.qkv))
        update = self._project(work, attended.flatten(1), layer.out)
        add_norm(stream, layer.mlp_norm, normed, update, layer.after_attention, layer.gain)
        update, after, gain = self._fed_forward(work, place, layer.mlp), layer.after_mlp, layer.gain
        if (part := layer.input_gate) is not None:
            add_norm(stream, None, normed, update, after, gain)
            inner = self._inner_for(part.down, count)
            gate_input(
                self._project(work, normed, part.gate), self._inputs[:count, place], inner, part.activation
            )
            update, after, gain = self._project(work, inner, part.down), part.norm, 1.0
        add_norm(stream, following, normed, update, after, gain, layer.stream_gain)

    def _mixed(self, work: _Pass, place: int, layer: StateLayer) -> Tensor:
        assert work.beside is not None
        count, mixer, runs = len(work.rows), self._mixers[place], work.beside.runs
        normed, inner = self.states[:count], self._inner_for(layer.mixer.out, count)
        if work.tiles is None:
            mixer.decode(self._project(work, normed, layer.mixer.into), runs, inner)
        else:
            # In bf16, since the convolution reads each value several times.
            y = self._products.view(torch.bfloat16)[: count * size_of(layer.mixer.into)[0]].view(count, -1)
            multiply(normed, layer.mixer.into, y)
            mixer.read(y, runs, work.tiles, inner)
        return self._project(work, inner, layer.mixer.out)

    def _fed_forward(self, work: _Pass, place: int, mlp: Callable[[Tensor], Tensor]) -> Tensor:
        normed, decoding = self.states[: len(work.rows)], work.tiles is None
        if type(mlp) is GatedMlp:
            return self._dense(work, mlp, normed)
        if type(mlp) is Mixture and self._mixtures is not None:
            return self._mixtures(place, normed, work.rows, decoding, partial(self._dense, work))
        update = mlp.step(normed, work.rows) if decoding and isinstance(mlp, SteppedMlp) else mlp(normed)
        return update.contiguous()

    def _dense(self, work: _Pass, mlp: GatedMlp, x: Tensor) -> Tensor:
        multiply_gated(x, mlp.gate_up, inner := self._inner_for(mlp.down, len(x)), mlp.activation)
        return self._project(work, inner, mlp.down)

    def _make_inputs(self, work: _Pass) -> None:
        if (it := self._stack.inputs) is None:
            return
        assert work.beside is not None
        count, gains = len(work.rows), (it.product_gain, it.table_gain, it.gain)
        add_norm(self.stream[:count], None, self.states[:count])
        y = self._project(work, self.states[:count], it.product)
        tokens = work.beside.tokens, work.rows, work.beside.sampled
        make_inputs(y, it.norm, it.table, self._table_lines, gains, *tokens, self._inputs[:count])

    def _project(self, work: _Pass, x: Tensor, product: Product) -> Tensor:
        parts = parts_for(product) if work.tiles is None else 1
        out = self._products[: parts * len(x) * size_of(product)[0]].view(parts, len(x), -1)
        multiply(x, product, out)
        return out

    def _inner_for(self, product: Product, count: int) -> Tensor:
        return self._inner[: count * size_of(product)[1]].view(count, -1)


def _heads_of(layer: Layer, cache: Heads) -> Heads:
    return attrs.evolve(
        cache,
        count=layer.shape.heads,
        scale=layer.scale,
        cap=layer.cap,
        norms=(layer.q_norm, layer.k_norm or layer.q_norm) if layer.q_norm else None,
        v_norm=layer.v_norm,
        sinks=layer.sinks,
        gated=layer.gated,
        values_are_keys=layer.values_are_keys,
        borrows=layer.shares is not None,
    )


def _from_inner(stack: Stack) -> Iterator[Product]:
    """The products whose input is in the buffer `_inner`."""
    for layer in stack.layers:
        mlp = layer.mlp.shared.mlp if type(layer.mlp) is Mixture and layer.mlp.shared else layer.mlp
        if type(mlp) is GatedMlp:
            yield mlp.down
        if isinstance(layer, StateLayer):
            yield layer.mixer.out
        elif layer.input_gate is not None:
            yield layer.input_gate.down


def _projections(stack: Stack) -> Iterator[Product]:
    """Those whose result may be wider than the stream."""
    if stack.inputs is not None:
        yield stack.inputs.product
    for layer in stack.layers:
        yield layer.mixer.into if isinstance(layer, StateLayer) else layer.qkv


class FusedModel(FusedStack):
    """With the embedding before the stack, and the head after it."""

    def __init__(
        self,
        model: Transformer,
        caches: Sequence[Heads],
        max_seq: int,
        max_tokens: int,
        max_decoded: int,
        slots: Sequence[Tensor],
    ) -> None:
        super().__init__(model.stack, caches, max_seq, max_tokens, max_decoded, slots)
        self._model = model

    def embed(self, tokens: Tensor, rows: Tensor, sampled: Tensor) -> None:
        model = self._model
        embed(model.embedding, tokens, rows, sampled, self.stream[: len(tokens)], model.embedding_gain)

    def logits(self, states: Tensor, out: Tensor) -> None:
        multiply(states, self._model.head, out)
        cap_logits(out, self._model.logit_gain, self._model.logit_cap)
