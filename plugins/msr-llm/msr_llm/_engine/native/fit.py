"""Goes through a model's parts for their plan and their weights, or says which of them has no C kernel."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from msr_kernels import cpu
from msr_kernels.blocks import Blocks, Source
from msr_llm._engine.backend import Unfit
from msr_llm._engine.native.plan import (
    NONE,
    AttentionPlan,
    InputsPlan,
    LayerPlan,
    MixturePlan,
    MlpPlan,
    Plan,
    Rope,
    StatePlan,
)
from msr_llm._model.experts import Experts, Mixture, SharedExpert
from msr_llm._model.family import Transformer
from msr_llm._model.layers import Clamped, GatedMlp, InputGate, Layer, Norm, Rotary, Shape
from msr_llm._model.stack import LayerInputs, Stack
from msr_llm._model.states import DeltaRule, ShortConv, StateLayer
from msr_llm._model.weights import Weights

Matrix = Tensor | Blocks
# In the order of `Activation` and `Format` in csrc/kernels.h.
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", Clamped)
FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


@attrs.frozen
class Unread:
    """Stands for a product, whose matrices are read only when their turn comes to be packed."""

    parts: list[Callable[[], Matrix]]
    outputs: int
    inputs: int
    bias: Tensor | None
    gated: bool = False
    """Whether its first half gates its second."""


#: What is packed in one go: a product, values that stay as they are, none, or the products of each expert.
Piece = Unread | Tensor | None | list[list[Unread]]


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
        return Unread([lambda: matrix], *sizes_of(matrix), bias)


def plan_of(model: Any, shape: Shape) -> tuple[Plan, list[Piece]]:
    """For a model loaded from `Stored`: its plan, and the pieces before its head in a step's order."""
    _expect(model, Transformer, "its model")
    stack = _expect(model.stack, Stack, "its stack")
    _expect_panels(shape.hidden, "hidden size")
    _expect_table(model.embedding, shape.vocab, shape.hidden, "its embedding")
    _product(model.head, shape.vocab, shape.hidden, "its head")
    walk = _Walk(stack, shape)
    inputs = InputsPlan() if stack.inputs is None else walk.inputs(stack.inputs)
    layers = [walk.layer(layer, f"layer {index}", inputs.width) for index, layer in enumerate(stack.layers)]
    walk.norm(stack.norm, shape.hidden, "its last norm")
    gains = model.embedding_gain, model.logit_gain, model.logit_cap or 0
    return Plan(layers, walk.ropes, inputs, *gains), walk.pieces


class _Walk:
    """Its methods give a part's plan, and add its pieces in the order of csrc/map.c."""

    def __init__(self, stack: Stack, shape: Shape) -> None:
        self.pieces: list[Piece] = []
        self.ropes: list[Rope] = []
        self._stack, self._vocab, self._hidden = stack, shape.vocab, shape.hidden
        #: The layers so far that write a cache, by their indexes.
        self._writers: dict[int, tuple[int, AttentionPlan]] = {}
        self._depth = 0

    def inputs(self, part: Any) -> InputsPlan:
        _expect(part, LayerInputs, "its inputs")
        width = len(_expect(part.norm, Norm, "its inputs' norm").weight)
        _expect_panels(width, "width of a layer's own input")
        _expect_table(part.table, self._vocab, len(self._stack.layers) * width, "its inputs' table")
        self._product(part.product, len(self._stack.layers) * width, self._hidden, "its inputs' product")
        self.norm(part.norm, width, "its inputs' norm")
        return InputsPlan(width, part.product_gain, part.gain, part.table_gain, tuple(part.stand_ins.items()))

    def layer(self, layer: Any, name: str, input_width: int) -> LayerPlan:
        self._depth += 1
        hidden = self._hidden
        if type(layer) is StateLayer:
            self.norm(layer.norm, hidden, f"{name}'s norm")
            state = self._mixer(layer.mixer, f"{name}'s mixer")
            self.pieces.append(None)
            plan = self._feed_forward(layer, name)._replace(state=state)
            self.pieces.append(None)
            return plan
        self.norm(_expect(layer, Layer, name).attention_norm, hidden, f"{name}'s attention_norm")
        attention = self._attention(layer, name)
        self._any_norm(layer.after_attention, hidden, f"{name}'s after_attention")
        plan = self._feed_forward(layer, name)
        self._any_norm(layer.after_mlp, hidden, f"{name}'s after_mlp")
        if layer.input_gate is not None:
            gate = self._input_gate(layer.input_gate, input_width, f"{name}'s input_gate")
            plan = plan._replace(input_gate=gate)
        return plan._replace(attention=attention, gain=layer.gain, stream_gain=float(layer.stream_gain))

    def norm(self, norm: Any, size: int, name: str, times: Tensor | None = None) -> None:
        """`times` multiplies its result."""
        weight = _floats(_expect(norm, Norm, name).weight, name, size) + norm.offset
        if times is not None:
            weight = weight * _floats(times, f"what follows {name}", size)
        self.pieces.append(F.pad(weight, (0, 1), value=norm.eps))

    def _any_norm(self, norm: Any, size: int, name: str) -> None:
        if norm is None:
            self.pieces.append(None)
        else:
            self.norm(norm, size, name)

    def _any_vector(self, values: Any, size: int, name: str) -> None:
        self.pieces.append(None if values is None else _floats(values, name, size))

    def _product(self, product: Any, outputs: int, inputs: int, name: str) -> None:
        self.pieces.append(_product(product, outputs, inputs, name))

    def _attention(self, layer: Layer, name: str) -> AttentionPlan:
        heads, width = layer.shape.heads, layer.shape.head_dim
        _expect_head(width)
        rope = _rope(layer.rotary or self._stack.rotary, width, f"{name}'s rotary")
        if rope not in self.ropes:
            self.ropes.append(rope)
        self._product(layer.qkv, sum(layer.qkv_heads) * width, self._hidden, f"{name}'s qkv")
        for field in ("q_norm", "k_norm", "v_norm"):
            self._any_norm(getattr(layer, field), width, f"{name}'s {field}")
        self._any_vector(layer.sinks, heads, f"{name}'s sinks")
        self._product(layer.out, self._hidden, heads * width, f"{name}'s out")
        plan = AttentionPlan(
            heads=heads,
            kv_heads=layer.shape.kv_heads,
            head_dim=width,
            window=layer.window or 0,
            rope=self.ropes.index(rope),
            gated=layer.gated,
            values_are_keys=layer.values_are_keys,
            sees_ahead=layer.sees_ahead,
            scale=width**-0.5 if layer.scale is None else layer.scale,
            cap=layer.cap or 0,
        )
        if layer.shares is None:
            self._writers[layer.index] = self._depth - 1, plan
            return plan
        depth, owner = self._writers.get(layer.shares, (NONE, AttentionPlan()))
        if (owner.kv_heads, owner.head_dim, owner.window) != (plan.kv_heads, width, plan.window):
            raise Unfit(f"{name} shares no earlier layer's cache of the same heads and window")
        return plan._replace(shares=depth)

    def _mixer(self, mixer: Any, name: str) -> StatePlan:
        vectors: dict[str, Tensor | None]
        if type(mixer) is ShortConv:
            plan = StatePlan(len(mixer.taps), mixer.taps.shape[-1])
            _expect_panels(plan.channels, "number of channels")
            outputs, results, size = 3 * plan.channels, plan.channels, plan.channels
            vectors = {"bias": mixer.bias}
        else:
            _expect(mixer, DeltaRule, name)
            _expect_head(mixer.key_dim)
            _expect_head(mixer.value_dim)
            results, size = mixer.value_heads * mixer.value_dim, mixer.value_heads
            heads = mixer.key_heads, mixer.key_dim, mixer.value_heads, mixer.value_dim
            channels = 2 * mixer.key_heads * mixer.key_dim + results
            plan = StatePlan(channels, mixer.taps.shape[-1], *heads, mixer.tiled)
            outputs = channels + results + 2 * size
            vectors = {"decay": mixer.decay, "step_bias": mixer.step_bias}
        self._product(mixer.into, outputs, self._hidden, f"{name}'s into")
        self.pieces.append(_floats(mixer.taps, f"{name}'s taps", plan.channels, plan.taps).T)
        for field, values in vectors.items():
            self._any_vector(values, size, f"{name}'s {field}")
        if plan.value_heads:
            self.norm(mixer.norm, plan.value_dim, f"{name}'s norm")
        self._product(mixer.out, self._hidden, results, f"{name}'s out")
        return plan

    def _feed_forward(self, layer: Layer | StateLayer, name: str) -> LayerPlan:
        mlp, norm = layer.mlp, partial(self.norm, layer.mlp_norm, self._hidden, f"{name}'s mlp_norm")
        if type(mlp) is Mixture:
            return self._mixture(mlp, norm, f"{name}'s mixture")
        norm()
        plan, products = _mlp(mlp, self._hidden, f"{name}'s mlp")
        self.pieces += products
        return LayerPlan(mlp=plan)

    def _mixture(self, mixture: Mixture, norm: Callable[..., None], name: str) -> LayerPlan:
        """`norm` adds the layer's norm. Each of its three readers has a copy, with its own `before`."""
        hidden, shared, mlp = self._hidden, mixture.shared, MlpPlan()
        mlps = _expect(mixture.experts, Experts, f"{name}'s experts").mlps
        experts = [_mlp(it, hidden, f"{name}'s expert") for it in mlps]
        if len({plan for plan, _ in experts}) > 1:
            raise Unfit(f"{name}'s experts are not alike")
        router = _floats(mixture.router, f"{name}'s router", len(mlps), hidden)
        if shared is not None:
            norm(_expect(shared, SharedExpert, f"{name}'s shared").before)
            mlp, products = _mlp(shared.mlp, hidden, f"{name}'s shared expert")
            self.pieces += products
            if shared.gate is not None:
                router = torch.cat([router, _floats(shared.gate, f"{name}'s shared gate", 1, hidden)])
        # Most were trained in bf16, and so lose nothing in half the bytes.
        router = router.bfloat16() if torch.equal(router.bfloat16().float(), router) else router
        norm()
        self.pieces.append(F.pad(router, (0, 0, 0, -len(router) % cpu.SCORED)))
        self._any_vector(mixture.router_bias, len(mlps), f"{name}'s router_bias")
        self._any_vector(mixture.gains, len(mlps), f"{name}'s gains")
        norm(mixture.before)
        self.pieces.append([products for _, products in experts])
        self._any_norm(mixture.after, hidden, f"{name}'s after")
        self._any_norm(shared and shared.after, hidden, f"{name}'s norm of its shared expert")
        gated = len(router) > len(mlps)
        plan = MixturePlan(len(mlps), mixture.chosen, mixture.normalise, gated, FORMATS[router.dtype])
        return LayerPlan(mlp=mlp, mixture=plan, expert=experts[0][0])

    def _input_gate(self, part: Any, width: int, name: str) -> MlpPlan:
        self._product(_expect(part, InputGate, name).gate, width, self._hidden, f"{name}'s gate")
        self._product(part.down, self._hidden, width, f"{name}'s down")
        self.norm(part.norm, self._hidden, f"{name}'s norm")
        return MlpPlan(width, _ACTIVATIONS.index(part.activation))


def _mlp(mlp: Any, hidden: int, name: str) -> tuple[MlpPlan, list[Unread]]:
    inner = _expect(_expect(mlp, GatedMlp, name).down, Unread, f"{name}'s down").inputs
    _expect_panels(inner, "intermediate size")
    products = [
        attrs.evolve(_product(mlp.gate_up, 2 * inner, hidden, f"{name}'s gate_up"), gated=True),
        _product(mlp.down, hidden, inner, f"{name}'s down"),
    ]
    if isinstance(activation := mlp.activation, str):
        return MlpPlan(inner, _ACTIVATIONS.index(activation)), products
    _expect(activation, Clamped, f"{name}'s activation")
    return MlpPlan(inner, _ACTIVATIONS.index(Clamped), activation.slope, activation.limit), products


def _rope(rotary: Any, head_dim: int, name: str) -> Rope:
    if 2 * (count := len(_expect(rotary, Rotary, name).frequencies)) > head_dim:
        raise Unfit(f"{name} is wider than a head")
    axes = [0] * count if rotary.axes is None else rotary.axes.tolist()
    if max(axes, default=0) >= cpu.MAX_AXES:
        raise Unfit(f"{name} has more than {cpu.MAX_AXES} axes")
    far = rotary.far and (rotary.far[0], rotary.far[1].tolist())
    return Rope(rotary.frequencies.tolist(), axes, float(rotary.gain), far)


def _floats(values: Any, name: str, *shape: int) -> Tensor:
    if not isinstance(values, Tensor):
        raise Unfit(f"{name} is of the type {type(values).__name__}")
    if values.shape != shape:
        raise Unfit(f"{name} has the shape {tuple(values.shape)} and not {shape}")
    return values.float()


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


def _expect_table(table: Any, vocab: int, width: int, name: str) -> None:
    if not isinstance(table, Matrix) or sizes_of(table) != (vocab, width):
        raise Unfit(f"{name} is no table of its vocabulary")


def _expect_panels(width: int, name: str) -> None:
    if width % cpu.PANEL:
        raise Unfit(f"its {name}, {width}, is no multiple of {cpu.PANEL}")


def _expect_head(width: int) -> None:
    _expect_panels(width, "head size")
    if width > cpu.MAX_HEAD_DIM:
        raise Unfit(f"its head size, {width}, is over {cpu.MAX_HEAD_DIM}")


def sizes_of(matrix: Matrix) -> tuple[int, int]:
    return len(matrix), matrix.inputs if isinstance(matrix, Blocks) else matrix.shape[-1]
