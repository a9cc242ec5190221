"""Whether the kernels can run a model. They read its weights, so they would miss what a subclass changes."""

from typing import Any

import torch
from torch import Tensor

from msr_kernels.cuda import attention, delta
from msr_kernels.cuda.convolution import MOST_TAPS
from msr_kernels.cuda.experts import ALIGNMENT, starts_of
from msr_kernels.cuda.tiles import size_of
from msr_kernels.grouped import Fp4Linear, GroupedLinear
from msr_kernels.products import Linear, SlicedLinear
from msr_llm._engine.backend import Unfit
from msr_llm._engine.cuda.states import sizes_of
from msr_llm._model.experts import Experts, Mixture, SharedExpert
from msr_llm._model.family import Transformer
from msr_llm._model.layers import Clamped, GatedMlp, InputGate, Layer, Norm, Rotary, SteppedMlp
from msr_llm._model.stack import LayerInputs, Stack
from msr_llm._model.states import DeltaRule, ShortConv, StateLayer

_DENSE = (Linear, SlicedLinear, GroupedLinear)


def check(model: Any) -> None:
    """Raises `Unfit`, which names the first part that keeps a model from the kernels."""
    _expect(model, "its model", Transformer)
    _stack(model.stack)
    shape = model.stack.shape
    _tensor(model.embedding, "its embedding", shape.vocab, shape.hidden)
    _product(model.head, "its head", shape.vocab, shape.hidden)
    for index, layer in enumerate(model.stack.layers):
        # Any other may wait for the device, which a graph cannot hold.
        if not isinstance(layer.mlp, SteppedMlp):
            _expect(layer.mlp, f"layer {index}'s mlp", GatedMlp, Mixture)


def check_stack(stack: Stack) -> None:
    """The same for a `Decoder`'s stack, whose feed-forward parts may be any that a graph can hold."""
    _stack(stack)
    if stack.inputs is not None or any(isinstance(layer, StateLayer) for layer in stack.layers):
        raise Unfit("it has LayerInputs or a StateLayer, which they run only in a TokenEngine")


def _stack(stack: Stack) -> None:
    _expect(stack, "its stack", Stack)
    hidden, owners = stack.shape.hidden, dict[int, Layer]()
    _norms("its", hidden, final_norm=stack.norm)
    own_width = None if stack.inputs is None else _inputs(stack.inputs, stack)
    for index, (layer, rotary) in enumerate(zip(stack.layers, stack.rotaries, strict=True)):
        _expect(layer, name := f"layer {index}", Layer, StateLayer)
        if isinstance(layer, StateLayer):
            _norms(f"{name}'s", hidden, norm=layer.norm, mlp_norm=layer.mlp_norm)
            _mixer(layer.mixer, f"{name}'s mixer", hidden)
        else:
            _layer(layer, name, hidden, own_width)
            _expect(rotary, f"{name}'s rotary", Rotary)
            if 2 * len(rotary.frequencies) > layer.shape.head_dim:
                raise Unfit(f"{name}'s rotary is wider than a head")
            if layer.shares is None:
                owners[layer.index] = layer
            elif layer.shares not in owners or _cache_of(owners[layer.shares]) != _cache_of(layer):
                raise Unfit(f"{name} shares the cache of no earlier layer with its heads and window")
        if type(layer.mlp) is GatedMlp:
            _mlp(layer.mlp, f"{name}'s", hidden)
        elif type(layer.mlp) is Mixture:
            _mixture(layer.mlp, f"{name}'s", hidden)
    if not owners:
        raise Unfit("none of its layers attends")


def _cache_of(layer: Layer) -> tuple[int, int, int | None]:
    return layer.shape.kv_heads, layer.shape.head_dim, layer.window


def _inputs(inputs: LayerInputs, stack: Stack) -> int:
    """Gives the width of each layer's."""
    _expect(inputs, "its inputs", LayerInputs)
    _norms("its inputs'", width := len(inputs.norm.weight), norm=inputs.norm)
    _tensor(inputs.table, "its inputs' table", stack.shape.vocab, len(stack.layers) * width)
    _product(inputs.product, "its inputs' product", len(stack.layers) * width, stack.shape.hidden)
    return width


def _layer(layer: Layer, name: str, hidden: int, own_width: int | None) -> None:
    heads, width, own = layer.shape.heads, layer.shape.head_dim, f"{name}'s"
    if width > attention.WIDEST_HEAD or width % 2:
        raise Unfit(f"{own} head size, {width}, is odd or over {attention.WIDEST_HEAD}")
    _norms(own, hidden, attention_norm=layer.attention_norm, after_attention=layer.after_attention)
    _norms(own, hidden, mlp_norm=layer.mlp_norm, after_mlp=layer.after_mlp)
    _norms(own, width, q_norm=layer.q_norm, k_norm=layer.k_norm, v_norm=layer.v_norm)
    if len({(it.eps, it.offset) for it in (layer.q_norm, layer.k_norm) if it is not None}) > 1:
        raise Unfit(f"{own} q_norm and k_norm differ in eps or offset")
    _floats(own, (heads,), sinks=layer.sinks)
    _product(layer.qkv, f"{own} qkv", sum(layer.qkv_heads) * width, hidden)
    _product(layer.out, f"{own} out", hidden, heads * width)
    if (part := layer.input_gate) is not None:
        _expect(part, f"{own} input_gate", InputGate)
        if own_width is None:
            raise Unfit(f"{name} has an input_gate, but its stack has no inputs")
        _norms(f"{own} input_gate's", hidden, norm=part.norm)
        _product(part.gate, f"{own} input_gate's gate", own_width, hidden)
        _product(part.down, f"{own} input_gate's down", hidden, own_width)


def _mixer(mixer: Any, name: str, hidden: int) -> None:
    _expect(mixer, name, DeltaRule, ShortConv)
    if not 2 <= (taps := mixer.taps.shape[-1]) <= MOST_TAPS.value:
        raise Unfit(f"{name} has {taps} taps, and not 2 to {MOST_TAPS.value}")
    if isinstance(mixer, ShortConv):
        channels = inner = len(mixer.taps)
        width = 3 * channels
        _floats(f"{name}'s", (channels,), bias=mixer.bias)
    else:
        sizes = sizes_of(mixer)
        if sizes.block > delta.WIDEST_HEAD or sizes.heads % sizes.key_heads:
            raise Unfit(f"{name}'s heads are over {delta.WIDEST_HEAD} wide, or share their keys unevenly")
        channels, inner, width = sizes.channels, sizes.heads * sizes.value_dim, sizes.width
        _floats(f"{name}'s", (sizes.heads,), decay=mixer.decay, step_bias=mixer.step_bias)
        _norms(f"{name}'s", sizes.value_dim, norm=mixer.norm)
    _floats(f"{name}'s", (channels, taps), taps=mixer.taps.contiguous())
    _product(mixer.into, f"{name}'s into", width, hidden)
    _product(mixer.out, f"{name}'s out", hidden, inner)


def _mixture(mixture: Mixture, own: str, hidden: int) -> None:
    _expect(mixture.experts, f"{own} experts", Experts)
    mlps = mixture.experts.mlps
    for number, mlp in enumerate(mlps):
        _mlp(mlp, f"{own} expert {number}'s", hidden, Fp4Linear)
        if _form_of(mlp) != _form_of(mlps[0]):
            raise Unfit(f"{own} experts 0 and {number} differ in size, form, biases or activation")
        if any(start % ALIGNMENT for it in (mlp.gate_up, mlp.down) for start in starts_of(it)):
            raise Unfit(f"{own} expert {number} is not aligned to {ALIGNMENT} bytes")
    _floats(own, (len(mlps), hidden), router=mixture.router)
    _floats(own, (len(mlps),), router_bias=mixture.router_bias, gains=mixture.gains)
    _floats(own, (hidden,), before=mixture.before)
    _norms(own, hidden, after=mixture.after)
    if (shared := mixture.shared) is not None:
        _expect(shared, f"{own} shared expert", SharedExpert)
        _mlp(shared.mlp, own := f"{own} shared expert's", hidden)
        _floats(own, (1, hidden), gate=shared.gate)
        _floats(own, (hidden,), before=shared.before)
        _norms(own, hidden, after=shared.after)


def _form_of(mlp: GatedMlp) -> object:
    return mlp.activation, [(type(it), it.weight.shape, it.bias is None) for it in (mlp.gate_up, mlp.down)]


def _mlp(mlp: GatedMlp, own: str, hidden: int, *more: type) -> None:
    _expect(mlp, f"{own} mlp", GatedMlp)
    _expect(mlp.activation, f"{own} activation", str, Clamped)
    inner = _product(mlp.down, f"{own} down", hidden, None, *more)
    _product(mlp.gate_up, f"{own} gate_up", 2 * inner, hidden, *more)


def _norms(own: str, size: int, **norms: Norm | None) -> None:
    for field, norm in norms.items():
        if norm is not None:
            _expect(norm, f"{own} {field}", Norm)
            _tensor(norm.weight, f"{own} {field}", size)


def _product(product: Any, name: str, outputs: int, inputs: int | None, *more: type) -> int:
    """Gives its inputs. It may also be of the types in `more`."""
    _expect(product, name, *_DENSE, *more)
    size = size_of(product)
    if size != (wanted := (outputs, inputs or size[1])):
        raise Unfit(f"{name} has the shape {size} and not {wanted}")
    if isinstance(product, Linear):
        _tensor(product.weight, name, *size)
    if product.bias is not None:
        _tensor(product.bias, f"{name}'s bias", outputs)
    return size[1]


def _floats(own: str, shape: tuple[int, ...], **tensors: Tensor | None) -> None:
    for field, tensor in tensors.items():
        if tensor is not None:
            _tensor(tensor, f"{own} {field}", *shape, may_be_wide=True)


def _tensor(tensor: Tensor, name: str, *shape: int, may_be_wide: bool = False) -> None:
    dtypes = {torch.bfloat16: "bf16"} | ({torch.float32: "fp32"} if may_be_wide else {})
    laid_out = isinstance(tensor, Tensor) and tensor.shape == shape and tensor.is_contiguous()
    if not (laid_out and tensor.is_cuda and tensor.dtype in dtypes):
        kind = " or ".join(dtypes.values())
        raise Unfit(f"{name} is no contiguous {kind} tensor of the shape {shape} on the GPU")


def _expect(part: object, name: str, *kinds: type) -> None:
    if type(part) not in kinds:
        raise Unfit(f"{name} is of the type {type(part).__name__}")
