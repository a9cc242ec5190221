"""From a checkpoint's tensors to what a model is built from. The weights' format is decided here."""

from collections.abc import Mapping

import torch
from torch import Tensor

from msr_framework.modeling import Tensors
from msr_llm._model._blocks import Source
from msr_llm._model._layers import Int8Linear, Linear, Product


class Weights:
    """A checkpoint's tensors by name, on a device and in a dtype. Each must have the given shape."""

    def __init__(self, tensors: Tensors | Source, device: torch.device, dtype: torch.dtype) -> None:
        self.tensors, self.device, self.dtype = tensors, device, dtype

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def read(self, name: str, *shape: int) -> Tensor:
        return self._place(self.tensors.read(name, *shape))

    def embedding(self, name: str, vocab: int, hidden: int) -> Tensor:
        """`NAME.weight`, a table of which only a few rows are used at a time. Convert those to `dtype`."""
        return self.read(f"{name}.weight", vocab, hidden)

    def linear(self, outputs: Mapping[str, int], inputs: int, bias: bool = False) -> Product:
        """One product for the named projections, side by side: `NAME.weight` is `[outputs[NAME], inputs]`."""
        matrices = [self.tensors.read(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [self.read(f"{name}.bias", size) for name, size in outputs.items() if bias]
        matrix = matrices[0] if len(matrices) == 1 else torch.cat(matrices)
        return self.product(matrix, torch.cat(biases) if bias else None)

    def product(self, matrix: Tensor, bias: Tensor | None = None) -> Product:
        """The product with an `[outputs, inputs]` matrix that was read earlier, such as a tied embedding."""
        return Linear(self._place(matrix), bias)

    def _place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype)


class Int8Weights(Weights):
    def embedding(self, name: str, vocab: int, hidden: int) -> Tensor:
        # On a CPU it stays in the file's mapping, where only the rows of tokens that occur are ever read.
        return self.tensors.read(f"{name}.weight", vocab, hidden).to(self.device)

    def product(self, matrix: Tensor, bias: Tensor | None = None) -> Product:
        return Int8Linear.quantize(matrix.to(self.device), bias)
