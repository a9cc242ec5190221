"""From a checkpoint's tensors to what a model is built from. The weights' format is decided here."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

import msr_kernels
from msr_framework.modeling import Tensors
from msr_kernels.blocks import Blocks, Source
from msr_kernels.products import Linear, Product
from msr_llm._model.experts import EXPERT_NAMES, Experts
from msr_llm._model.layers import Activation, Clamped, GatedMlp

_SAMPLE_TOKENS = 128


class Weights:
    """A checkpoint's tensors by name, on a device and in a dtype. Each must have the given shape."""

    def __init__(self, tensors: Tensors | Source, device: torch.device, dtype: torch.dtype) -> None:
        self.tensors, self.device, self.dtype = tensors, device, dtype

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def read(self, name: str, *shape: int) -> Tensor:
        return self._place(self.tensors.read(name, *shape))

    def floats(self, name: str, *shape: int) -> Tensor:
        """In fp32, whatever `dtype` is."""
        return self.tensors.read(name, *shape).to(self.device, torch.float32)

    def embedding(self, name: str, vocab: int, hidden: int) -> Tensor:
        """`NAME.weight`, a table of which only a few rows are used at a time. Convert those to `dtype`."""
        return self.read(f"{name}.weight", vocab, hidden)

    def linear(self, outputs: Mapping[str, int], inputs: int, bias: bool = False) -> Product:
        """One product for the named projections, side by side: `NAME.weight` is `[outputs[NAME], inputs]`."""
        return self.product(self._matrix(outputs, inputs), self._biases(outputs) if bias else None)

    def product(self, matrix: Tensor, bias: Tensor | None = None) -> Product:
        """The product with an `[outputs, inputs]` matrix that was read earlier, such as a tied embedding."""
        return Linear(self._place(matrix), bias)

    def experts(
        self,
        prefix: str,
        count: int,
        hidden: int,
        inner: int,
        activation: Activation | Clamped = "silu",
        names: tuple[str, str, str] = EXPERT_NAMES,
    ) -> Experts:
        """From `PREFIX0.gate_proj` and so on, with any biases. A checkpoint may hold them in one tensor."""
        gate, up, down = names
        bias = f"{prefix}0.{down}.bias" in self

        def expert(own: str) -> GatedMlp:
            gate_up = self.linear({own + gate: inner, own + up: inner}, hidden, bias)
            return GatedMlp(gate_up, self.linear({own + down: hidden}, inner, bias), activation)

        return Experts([expert(f"{prefix}{index}.") for index in range(count)])

    def _matrix(self, outputs: Mapping[str, int], inputs: int) -> Tensor:
        matrices = [self.tensors.read(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        return matrices[0] if len(matrices) == 1 else torch.cat(matrices)

    def _biases(self, outputs: Mapping[str, int]) -> Tensor:
        return torch.cat([self.read(f"{name}.bias", size) for name, size in outputs.items()])

    def _place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype)


class Int8Weights(Weights):
    def embedding(self, name: str, vocab: int, hidden: int) -> Tensor:
        return self.tensors.read(f"{name}.weight", vocab, hidden).to(self.device)

    def product(self, matrix: Tensor, bias: Tensor | None = None) -> Any:
        return msr_kernels.linear(matrix.to(self.device), bias, precision="int8")


class Int4Weights(Int8Weights):
    """Quantised matrices stay as they are."""

    def __init__(self, source: Source, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(source, device, dtype)
        self._source = source

    def linear(self, outputs: Mapping[str, int], inputs: int, bias: bool = False) -> Any:
        if is_head(outputs):
            return super().linear(outputs, inputs, bias)
        parts: list[Any] = [self._source.matrix(f"{it}.weight", size, inputs) for it, size in outputs.items()]
        matrix: Tensor | Blocks
        if all(isinstance(part, Blocks) and part.kind == parts[0].kind for part in parts):
            matrix = Blocks(parts[0].kind, np.concatenate([part.data for part in parts]), inputs)
        else:
            matrix = self._matrix(outputs, inputs)
        biases = self._biases(outputs) if bias else None
        return msr_kernels.linear(matrix, biases, precision="int4", device=self.device)


def is_head(outputs: Mapping[str, int]) -> bool:
    """Four bits cost the most quality in the output matrix, and save the least."""
    return any(name.endswith("lm_head") for name in outputs)


def sample_tokens(vocab: int, limit: int | None) -> Tensor:
    """To see how large a model's states are. Most are low, as most vocabularies' common tokens are."""
    count = min(limit or _SAMPLE_TOKENS, _SAMPLE_TOKENS)
    powers = 0.4 + 0.6 * torch.rand(count, generator=torch.Generator().manual_seed(0))
    return torch.pow(vocab - 1, powers).long()
