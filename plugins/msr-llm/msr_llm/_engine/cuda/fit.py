"""Whether the kernels can run a model. They read its weights, so they would miss what a subclass changes."""

from typing import Any

import torch
from torch import Tensor

from msr_kernels.cuda.attention import WIDEST_HEAD
from msr_kernels.cuda.tiles import size_of
from msr_kernels.grouped import GroupedLinear
from msr_kernels.products import Linear, SlicedLinear
from msr_llm._engine.backend import Unfit
from msr_llm._model.family import Transformer
from msr_llm._model.layers import GatedMlp, Layer, Norm, Rotary, SteppedMlp
from msr_llm._model.stack import Stack


def check(model: Any) -> None:
    """Raises `Unfit`, which names the first part that keeps a model from the kernels."""
    _expect(model, "its model", Transformer)
    check_stack(model.stack)
    shape = model.stack.shape
    _tensor(model.embedding, "its embedding", shape.vocab, shape.hidden)
    _product(model.head, "its head", shape.vocab, shape.hidden)
    for index, layer in enumerate(model.stack.layers):
        # Any other may wait for the device, which a graph cannot hold.
        if not isinstance(layer.mlp, SteppedMlp):
            _expect(layer.mlp, f"layer {index}'s mlp", GatedMlp)


def check_stack(stack: Stack) -> None:
    """The same for a stack, whose feed-forward parts may be any that a graph can hold."""
    _expect(stack, "its stack", Stack)
    _norm(stack.norm, "its final norm", stack.shape.hidden)
    for index, (layer, rotary) in enumerate(zip(stack.layers, stack.rotaries, strict=True)):
        _layer(layer, f"layer {index}", stack.shape.hidden)
        _expect(rotary, f"layer {index}'s rotary", Rotary)
        if 2 * len(rotary.frequencies) > layer.shape.head_dim:
            raise Unfit(f"layer {index}'s rotary is wider than a head")


def _layer(layer: Layer, name: str, hidden: int) -> None:
    _expect(layer, name, Layer)
    for field in ("sinks", "v_norm", "shares", "input_gate"):
        if getattr(layer, field) is not None:
            raise Unfit(f"{name} has {field}")
    if layer.gated or layer.values_are_keys or layer.sees_ahead or layer.stream_gain != 1:
        raise Unfit(f"{name} has a part that the kernels lack")
    heads, kv_heads, width = layer.shape.heads, layer.shape.kv_heads, layer.shape.head_dim
    if width > WIDEST_HEAD or width % 2:
        raise Unfit(f"{name}'s head size, {width}, is odd or over {WIDEST_HEAD}")
    norms = {
        "attention_norm": layer.attention_norm,
        "after_attention": layer.after_attention,
        "mlp_norm": layer.mlp_norm,
        "after_mlp": layer.after_mlp,
    }
    for field, norm in norms.items():
        if norm is not None:
            _norm(norm, f"{name}'s {field}", hidden)
    if (q_norm := layer.q_norm) and (k_norm := layer.k_norm):
        _norm(q_norm, f"{name}'s q_norm", width)
        _norm(k_norm, f"{name}'s k_norm", width)
        if (q_norm.eps, q_norm.offset) != (k_norm.eps, k_norm.offset):
            raise Unfit(f"{name}'s q_norm and k_norm differ in eps or offset")
    _product(layer.qkv, f"{name}'s qkv", (heads + 2 * kv_heads) * width, hidden)
    _product(layer.out, f"{name}'s out", hidden, heads * width)
    if type(layer.mlp) is GatedMlp:
        inner = _product(layer.mlp.down, f"{name}'s down", hidden, None)
        _product(layer.mlp.gate_up, f"{name}'s gate_up", 2 * inner, hidden)


def _norm(norm: Norm, name: str, size: int) -> None:
    _expect(norm, name, Norm)
    _tensor(norm.weight, name, size)


def _product(product: Any, name: str, outputs: int, inputs: int | None) -> int:
    """Gives its inputs."""
    _expect(product, name, Linear, SlicedLinear, GroupedLinear)
    size = size_of(product)
    if size != (wanted := (outputs, inputs or size[1])):
        raise Unfit(f"{name} has the shape {size} and not {wanted}")
    if isinstance(product, Linear):
        _tensor(product.weight, name, *size)
    if product.bias is not None:
        _tensor(product.bias, f"{name}'s bias", outputs)
    return size[1]


def _tensor(tensor: Tensor, name: str, *shape: int) -> None:
    laid_out = isinstance(tensor, Tensor) and tensor.shape == shape and tensor.is_contiguous()
    if not (laid_out and tensor.is_cuda and tensor.dtype == torch.bfloat16):
        raise Unfit(f"{name} is no contiguous bf16 tensor of the shape {shape} on the GPU")


def _expect(part: object, name: str, *kinds: type) -> None:
    if type(part) not in kinds:
        raise Unfit(f"{name} is of the type {type(part).__name__}")
