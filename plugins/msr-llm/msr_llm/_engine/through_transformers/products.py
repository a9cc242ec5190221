"""Gives one of transformers' models our products, a matrix at a time, and moves it to its device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

import msr_kernels
from msr_framework.modeling import own_weights
from msr_kernels.blocks import Blocks
from msr_kernels.cuda.needs import kernels_run_on
from msr_kernels.grouped import GROUP
from msr_kernels.products import Linear, SlicedLinear
from msr_llm._model.gpu_weights import in_kernels
from msr_llm._model.weights import sample_tokens

_Multiply = Callable[[Tensor], Tensor]
_Make = Callable[[list[Tensor], Tensor | None], _Multiply]
_MakeFrom = Callable[[list[Tensor], Tensor | None, Tensor | None], _Multiply]
# Enough to find the mean of the final states.
_FEW_TOKENS = 12
# The usual names of a layer's products. Those that take the same input are joined, which is quicker.
_JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_SINGLE = (
    *("qkv_proj", "query_key_value", "c_attn", "o_proj", "out_proj", "dense", "c_proj"),
    *("gate_up_proj", "up_proj", "dense_h_to_4h", "c_fc", "fc1", "down_proj", "dense_4h_to_h", "fc2"),
)
# They are tiny, and rounding them would send tokens to other experts.
_ROUTERS = ("gate", "router")


def give_products(
    model: Any, device: torch.device, dtype: torch.dtype, precision: str, limit: int | None
) -> None:
    """`model` is on the CPU. `dtype` is that of its states, and `precision` that of its matrices."""
    quantised, on_gpu = precision in ("int8", "int4"), kernels_run_on(device, dtype)
    head, unrounded = model.get_output_embeddings(), []

    def product(matrices: list[Tensor], bias: Tensor | None, inputs: Tensor | None = None) -> _Multiply:
        matrix = torch.cat([it.to(device) for it in matrices])
        bias = None if bias is None else bias.to(device, copy=True)
        if inputs is not None and matrix.shape[1] % GROUP == 0:
            return msr_kernels.linear(Blocks.quantize(matrix, "Q4_1", inputs), bias, device=device)
        if quantised:
            return msr_kernels.linear(matrix, bias, precision=precision)
        sliced = on_gpu and matrix.shape[1] % SlicedLinear.SLICE == 0
        made = SlicedLinear.of(matrix, bias) if sliced else Linear(matrix, bias)
        return in_kernels(made) if on_gpu else made

    def at_first_use(make: _MakeFrom, matrices: list[Tensor], bias: Tensor | None) -> _Multiply:
        unrounded.append(_Awaited(partial(make, matrices, bias)))
        return unrounded[-1]

    if quantised:
        names = tuple(name for name, child in model.named_children() if child is head)
        _replace(model, names, partial(at_first_use, partial(_centred, device)), dtype, device)
    make = partial(at_first_use, product) if precision == "int4" else product
    groups = [*_JOINED, *((name,) for name in _SINGLE if precision == "int4" or on_gpu)]
    # By name, since a list of the layers would keep the floats of those that are replaced.
    for path in [path for path, _ in model.named_modules()]:
        module = model.get_submodule(path)
        for names in groups:
            _replace(module, names, make, dtype, device)
        if quantised and _are_experts(module):
            _round_experts(module, product)
        elif isinstance(module, nn.Linear | Conv1D):
            if quantised and path.rpartition(".")[2] not in _ROUTERS:
                msr_kernels.accelerate(module.to(device), precision="int8" if module is head else precision)
            elif on_gpu:
                _keep_in_place(module.to(device))
    if quantised and dtype == torch.float32:
        _widen(model)
    own_weights(model, device)
    if unrounded:
        tokens = sample_tokens(model.get_input_embeddings().num_embeddings, limit)
        model(tokens[None, : None if precision == "int4" else _FEW_TOKENS].to(device), use_cache=False)
        for it in unrounded:
            it.settle(None)


class _Awaited:
    """A product that is made from its first inputs, so that it is rounded to suit them."""

    def __init__(self, make: Callable[[Tensor | None], _Multiply]) -> None:
        self._make: Callable[[Tensor | None], _Multiply] | None = make

    def settle(self, inputs: Tensor | None) -> None:
        if self._make is not None:
            self._product, self._make = self._make(inputs), None

    def __call__(self, x: Tensor) -> Tensor:
        self.settle(x)
        return self._product(x)


def _centred(
    device: torch.device, matrices: list[Tensor], bias: Tensor | None, states: Tensor | None
) -> _Multiply:
    """The output matrix, in int8: four bits cost the most quality here, and save the least.

    The final states of some models, such as GPT-2, have a mean far larger than what tells them apart.
    Rounding errors would grow with it, so its share of the logits is computed once, exactly.
    """
    matrix = matrices[0].to(device)
    mean = matrix.new_zeros(matrix.shape[1])
    if states is not None:
        # Without the first token, whose state is unlike all others. Made-up tokens tell only so much, so this
        # is for the channels beside which a usual one would round to nothing.
        mean = states[0, 1:].mean(0)
        mean = mean * (mean.abs() > 127 * states.abs().median())
    share = torch.cat([run.float() @ mean.float() for run in matrix.split(256)])
    product = msr_kernels.linear(matrix, share if bias is None else share + bias.to(device), precision="int8")
    return lambda x: product(x - mean)


def _keep_in_place(layer: Any) -> None:
    """The kernels read the layer's own weight, so a tied embedding is in memory only once."""
    if type(layer).forward is nn.Linear.forward and layer.weight.dtype == torch.bfloat16:
        layer.weight.data = layer.weight.contiguous()
        layer.forward = in_kernels(Linear(layer.weight.data, layer.bias))


def _widen(model: Any) -> None:
    """All but the embedding, of which only the rows in use are widened."""
    embedding = model.get_input_embeddings()
    table, embedding.weight = embedding.weight, None
    model.float()
    embedding.weight, model.config.dtype = table, torch.float32
    embedding.register_forward_hook(lambda _, __, rows: rows.float())


class _Part(nn.Module):
    """In place of a linear layer: some outputs of a product. The first part to be called computes it."""

    def __init__(self, product: _Multiply, sizes: list[int], index: int, weight: Tensor) -> None:
        super().__init__()
        self._product, self._sizes, self._index = product, sizes, index
        #: Empty, for the models that look up their dtype here.
        self.weight = weight

    def forward(self, x: Tensor) -> Tensor:
        if len(self._sizes) == 1:
            return self._product(x)
        # The others wait on the input, because stages share the model.
        waiting: dict[int, Tensor] = vars(x).setdefault(f"parts of {id(self._product)}", {})
        if self._index not in waiting:
            waiting.update(enumerate(self._product(x).split_with_sizes(self._sizes, -1)))
        return waiting.pop(self._index)


def _replace(
    parent: nn.Module, names: tuple[str, ...], product: _Make, dtype: torch.dtype, device: torch.device
) -> None:
    layers: list[Any] = [parent._modules.get(name) for name in names]
    if not layers or any(type(layer) not in (nn.Linear, Conv1D) for layer in layers):
        return
    matrices = [layer.weight.data.T if type(layer) is Conv1D else layer.weight.data for layer in layers]
    biases = [layer.bias.data for layer in layers if layer.bias is not None]
    if len({matrix.shape[1] for matrix in matrices}) > 1 or 0 < len(biases) < len(layers):
        return
    # Some models keep a layer in fp32 among others in bf16.
    if any(matrix.itemsize > dtype.itemsize for matrix in matrices):
        return
    joined, sizes = product(matrices, torch.cat(biases) if biases else None), list(map(len, matrices))
    for index, name in enumerate(names):
        setattr(parent, name, _Part(joined, sizes, index, torch.empty(0, dtype=dtype, device=device)))


def _are_experts(module: nn.Module) -> bool:
    """By the attributes that transformers gives to experts whose arithmetic may be replaced."""
    known = vars(module)
    return {"has_gate", "has_bias", "is_transposed"} <= known.keys() and not known.get("has_post_expert_norm")


def _round_experts(experts: Any, product: _Make) -> None:
    def taken(name: str) -> list[_Multiply]:
        matrices = experts._parameters.pop(name).data
        biases = experts._parameters.pop(f"{name}_bias").data if experts.has_bias else [None] * len(matrices)
        matrices = matrices.mT if experts.is_transposed else matrices
        return [product([matrix], bias) for matrix, bias in zip(matrices, biases, strict=True)]

    ups, downs = taken("gate_up_proj" if experts.has_gate else "up_proj"), taken("down_proj")
    activate = experts._apply_gate if experts.has_gate else experts.act_fn

    def forward(x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            tokens, ranks = torch.where(chosen == expert)
            update = downs[expert](activate(ups[expert](x[tokens]))) * shares[tokens, ranks, None]
            out.index_add_(0, tokens, update.to(x.dtype))
        return out

    experts.forward = forward
