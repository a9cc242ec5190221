"""Tells the C step what a model's parts are, or says which of them it has no kernel for."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from msr_kernels import cpu
from msr_kernels.blocks import Blocks, Source
from msr_llm._engine.backend import Unfit
from msr_llm._model.family import Transformer
from msr_llm._model.layers import GatedMlp, Layer, Norm, Rotary, Shape
from msr_llm._model.stack import Stack
from msr_llm._model.weights import Weights

Matrix = Tensor | Blocks
# In the order of `Epilogue` in csrc/kernels.h.
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


@attrs.frozen
class Unread:
    """Stands for a product, whose matrices are read only when their turn comes to be packed."""

    parts: list[Callable[[], Matrix]]
    outputs: int
    inputs: int
    bias: Tensor | None


class Stored(Weights):
    """Gives a model's matrices as the source stores them, to be packed and never called."""

    def __init__(self, source: Source) -> None:
        super().__init__(source, torch.device("cpu"), torch.float32)
        self._source = source

    def embedding(self, name: str, vocab: int, hidden: int) -> Any:
        return self._source.matrix(f"{name}.weight", vocab, hidden)

    def linear(self, outputs: Mapping[str, int], inputs: int, bias: bool = False) -> Any:
        parts = [
            partial(self._source.matrix, f"{name}.weight", size, inputs) for name, size in outputs.items()
        ]
        return Unread([*parts], sum(outputs.values()), inputs, self._biases(outputs) if bias else None)

    def product(self, matrix: Matrix, bias: Tensor | None = None) -> Any:
        return Unread([lambda: matrix], *_sizes(matrix), bias)


class LayerPlan(NamedTuple):
    """`Plan` in csrc/decoder.h. A window or a cap of 0 is none."""

    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    window: int
    rope: int
    activation: int
    head_norms: bool
    after_attention: bool
    after_mlp: bool
    scale: float
    cap: float
    gain: float


class Rope(NamedTuple):
    """A `Rotary` in plain numbers."""

    frequencies: list[float]
    gain: float
    far: tuple[int, list[float]] | None

    def reaching(self, max_seq: int) -> Rotary:
        far = self.far and (self.far[0], torch.tensor(self.far[1]))
        return Rotary(torch.tensor(self.frequencies), self.gain, far=far).reaching(max_seq)


class Plan(NamedTuple):
    """All that the step knows of a model but its weights. JSON can hold it."""

    layers: list[LayerPlan]
    ropes: list[Rope]
    embedding_gain: float
    logit_gain: float
    logit_cap: float

    @classmethod
    def from_json(cls, layers: list[Any], ropes: list[Any], *gains: float) -> "Plan":
        return cls([LayerPlan(*it) for it in layers], [Rope(*it) for it in ropes], *gains)


def plan_of(model: Any, shape: Shape) -> tuple[Plan, list[Norm | Unread | GatedMlp]]:
    """For a model loaded from `Stored`: its plan, and the parts before its head in a step's order."""
    _expect(model, Transformer, "its model")
    stack = _expect(model.stack, Stack, "its stack")
    _expect_panels(shape.hidden, "hidden size")
    if not isinstance(model.embedding, Matrix) or _sizes(model.embedding) != (shape.vocab, shape.hidden):
        raise Unfit("its embedding is no table of its vocabulary")
    _product(model.head, shape.vocab, shape.hidden, "its head")
    layers, ropes, parts = [], list[Rope](), []
    for index, layer in enumerate(stack.layers):
        name = f"layer {index}"
        parts += _parts(_expect(layer, Layer, name), shape.hidden, name)
        rope = _rope(layer.rotary or stack.rotary, layer.shape.head_dim, f"{name}'s rotary")
        if rope not in ropes:
            ropes.append(rope)
        layers.append(_layer_plan(layer, ropes.index(rope)))
    parts.append(_norm(stack.norm, shape.hidden, "its last norm"))
    return Plan(layers, ropes, model.embedding_gain, model.logit_gain, model.logit_cap or 0), parts


def _parts(layer: Any, hidden: int, name: str) -> list[Norm | Unread | GatedMlp]:
    """In the order of `decoder_map` in csrc/memory.c. The `GatedMlp` stands for both of its products."""
    heads, kv_heads, width = layer.shape.heads, layer.shape.kv_heads, layer.shape.head_dim
    for field in ("sinks", "v_norm", "shares", "input_gate"):
        if getattr(layer, field) is not None:
            raise Unfit(f"{name} has {field}")
    if layer.gated or layer.values_are_keys or layer.sees_ahead or layer.stream_gain != 1:
        raise Unfit(f"{name} has a part that the kernels lack")
    mlp = _expect(layer.mlp, GatedMlp, f"{name}'s mlp")
    inner = _expect(mlp.down, Unread, f"{name}'s down").inputs
    _expect_panels(width, "head size")
    _expect_panels(inner, "intermediate size")
    if width > cpu.MAX_HEAD_DIM:
        raise Unfit(f"its head size, {width}, is over {cpu.MAX_HEAD_DIM}")
    _product(mlp.gate_up, 2 * inner, hidden, f"{name}'s gate_up")
    _product(mlp.down, hidden, inner, f"{name}'s down")

    def norms(size: int, *fields: str) -> list[Norm]:
        found = {field: getattr(layer, field) for field in fields}
        return [_norm(it, size, f"{name}'s {field}") for field, it in found.items() if it is not None]

    return [
        _norm(layer.attention_norm, hidden, f"{name}'s attention_norm"),
        _product(layer.qkv, (heads + 2 * kv_heads) * width, hidden, f"{name}'s qkv"),
        *(norms(width, "q_norm", "k_norm") if _has_head_norms(layer) else ()),
        _product(layer.out, hidden, heads * width, f"{name}'s out"),
        *norms(hidden, "after_attention"),
        _norm(layer.mlp_norm, hidden, f"{name}'s mlp_norm"),
        mlp,
        *norms(hidden, "after_mlp"),
    ]


def _layer_plan(layer: Any, rope: int) -> LayerPlan:
    shape = layer.shape
    return LayerPlan(
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        intermediate=layer.mlp.down.inputs,
        window=layer.window or 0,
        rope=rope,
        activation=_ACTIVATIONS.index(layer.mlp.activation),
        head_norms=_has_head_norms(layer),
        after_attention=layer.after_attention is not None,
        after_mlp=layer.after_mlp is not None,
        scale=shape.head_dim**-0.5 if layer.scale is None else layer.scale,
        cap=layer.cap or 0,
        gain=layer.gain,
    )


def _has_head_norms(layer: Layer) -> bool:
    return layer.q_norm is not None and layer.k_norm is not None


def _rope(rotary: Any, head_dim: int, name: str) -> Rope:
    if 2 * len(_expect(rotary, Rotary, name).frequencies) > head_dim:
        raise Unfit(f"{name} is wider than a head")
    far = rotary.far and (rotary.far[0], rotary.far[1].tolist())
    return Rope(rotary.frequencies.tolist(), float(rotary.gain), far)


def _norm(norm: Any, size: int, name: str) -> Norm:
    found: Norm = _expect(norm, Norm, name)
    if found.weight.shape != (size,):
        raise Unfit(f"{name} has the shape {tuple(found.weight.shape)} and not ({size},)")
    return found


def _product(product: Any, outputs: int, inputs: int, name: str) -> Unread:
    found: Unread = _expect(product, Unread, name)
    if (found.outputs, found.inputs) != (outputs, inputs):
        raise Unfit(f"{name} is {found.outputs} by {found.inputs} and not {outputs} by {inputs}")
    if found.bias is not None and found.bias.shape != (outputs,):
        raise Unfit(f"{name} has a bias of the shape {tuple(found.bias.shape)} and not ({outputs},)")
    return found


def _expect(part: Any, kind: type, name: str) -> Any:
    """A subclass will not do, since the step would ignore what it changes."""
    if type(part) is not kind:
        raise Unfit(f"{name} is of the type {type(part).__name__}")
    return part


def _expect_panels(width: int, name: str) -> None:
    if width % cpu.PANEL:
        raise Unfit(f"its {name}, {width}, is no multiple of {cpu.PANEL}")


def _sizes(matrix: Matrix) -> tuple[int, int]:
    return len(matrix), matrix.inputs if isinstance(matrix, Blocks) else matrix.shape[-1]
