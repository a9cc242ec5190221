"""Quantises a checkpoint into the one block of memory that the native step reads from start to end."""

from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from msr_framework.modeling import Tensors
from msr_llm._cpu import _step
from msr_llm._model._layers import GatedMlp, Layer, Shape
from msr_llm._model._llama import Llama
from msr_llm._model._weights import StoredWeights

FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_CACHE_LINE = 64


def supports(shape: Shape) -> bool:
    widths = (shape.hidden, shape.intermediate, shape.head_dim)
    return shape.head_dim <= _step.MAX_HEAD_DIM and all(width % _step.PANEL == 0 for width in widths)


def raw(tensor: Tensor) -> NDArray[Any]:
    return tensor.contiguous().view(torch.uint8).numpy()


class PackedWeights:
    """The order is that of `decoder_map` in csrc/memory.c."""

    def __init__(self, llama: Llama, tensors: Tensors, instructions: str) -> None:
        self.shape, self.rotary, self.instructions = llama.shape, llama.rotary(), instructions
        stored = StoredWeights(tensors)
        # Left in the file's mapping, where only the rows of tokens that occur are ever read.
        self.embedding = llama.embedding(stored)
        self.head_norms = False
        # NumPy asks for huge pages, and what is not written is never resident.
        memory = np.zeros(_most_bytes(self.shape) + _CACHE_LINE, np.uint8)
        self.data: NDArray[Any] = memory[-memory.ctypes.data % _CACHE_LINE :]
        self._used = 0
        for index in range(self.shape.layers):
            self._add_layer(llama.layer(stored, index))
        self._add_vector(llama.final_norm(stored).weight)
        # A tied head is packed from a second mapping, whose pages leave the process afterwards.
        self._add_matrix(llama.head(stored, llama.embedding(stored)).weight)
        self.data = self.data[: self._used]

    def _add_layer(self, layer: Layer) -> None:
        self._add_vector(layer.attention_norm.weight)
        self._add_matrix(layer.qkv.weight, layer.qkv.bias)
        if layer.q_norm is not None and layer.k_norm is not None:
            self.head_norms = True
            self._add_vector(layer.q_norm.weight)
            self._add_vector(layer.k_norm.weight)
        self._add_matrix(layer.out.weight, layer.out.bias)
        self._add_vector(layer.mlp_norm.weight)
        mlp = cast(GatedMlp, layer.mlp)
        # Panels of the gate and of what it gates alternate, so that one task has both.
        self._add_matrix(mlp.gate_up.weight.unflatten(0, (2, -1, _step.PANEL)).transpose(0, 1).flatten(0, 2))
        self._add_matrix(mlp.down.weight)

    def _add_vector(self, vector: Tensor) -> None:
        self._take(4 * len(vector))[:] = raw(vector.float())

    def _add_matrix(self, matrix: Tensor, bias: Tensor | None = None) -> None:
        outputs, inputs = matrix.shape
        padded = _whole_tiles(outputs)
        scale, biases, weights = self._take(4 * padded), self._take(4 * padded), self._take(padded * inputs)
        if bias is not None:
            biases[: 4 * outputs] = raw(bias.float())
        _step.pack(self.instructions, raw(matrix), FORMATS[matrix.dtype], outputs, inputs, weights, scale)

    def _take(self, size: int) -> NDArray[Any]:
        self._used += size
        return self.data[self._used - size : self._used]


def _whole_tiles(outputs: int) -> int:
    return outputs + -outputs % _step.TILE


def _most_bytes(shape: Shape) -> int:
    def matrix(outputs: int, inputs: int) -> int:
        return _whole_tiles(outputs) * (inputs + 8)

    hidden, queries = shape.hidden, shape.heads * shape.head_dim
    attention = matrix(queries + 2 * shape.kv_heads * shape.head_dim, hidden) + matrix(hidden, queries)
    mlp = matrix(2 * shape.intermediate, hidden) + matrix(hidden, shape.intermediate)
    norms = 8 * (hidden + shape.head_dim)
    return shape.layers * (attention + mlp + norms) + 4 * hidden + matrix(shape.vocab, hidden)
