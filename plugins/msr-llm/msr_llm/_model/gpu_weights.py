"""The forms that a GPU's weights take."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor

from msr_kernels.blocks import Blocks, Source
from msr_kernels.cuda.needs import kernels_run_on
from msr_kernels.grouped import Fp4Linear, GroupedLinear, grouped
from msr_kernels.products import Linear, Product, SlicedLinear
from msr_llm._model.experts import Experts
from msr_llm._model.layers import GatedMlp
from msr_llm._model.weights import Weights, is_head

_LINES = 8192


class GpuWeights(Weights):
    """Matrices of floats get `bits`, if that is given. Quantised ones stay so, unless it is 16.

    `sliced` is for a model that runs in the kernels. Any other would put its matrices together at each use.
    """

    def __init__(self, source: Source, device: torch.device, bits: int | None, sliced: bool = False) -> None:
        super().__init__(source, device, torch.bfloat16)
        self._source, self._bits, self._sliced = source, bits, sliced

    def embedding(self, name: str, vocab: int, hidden: int) -> Tensor:
        read = self._source.read if self._bits == 16 else self._source.matrix
        if isinstance(stored := read(f"{name}.weight", vocab, hidden), Tensor):
            return self._place(stored)
        # In runs, since a large vocabulary would take gigabytes of the host's memory in fp32.
        table = torch.empty(vocab, hidden, dtype=self.dtype, device=self.device)
        for first in range(0, vocab, _LINES):
            table[first : first + _LINES] = self._place(stored[first : first + _LINES].widened())
        return table

    def linear(self, outputs: Mapping[str, int], inputs: int, bias: bool = False) -> Product:
        read = self._source.read if self._bits == 16 else self._source.matrix
        matrices = [read(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        bits = 8 if self._bits == 4 and is_head(outputs) else self._bits
        return self._joined(matrices, inputs, bits, self._biases(outputs) if bias else None)

    def product(self, matrix: Tensor, bias: Tensor | None = None) -> Product:
        # Left as it is, a tied embedding is in memory only once.
        return (
            self._joined([matrix], matrix.shape[1], 8, bias)
            if self._bits in (4, 8)
            else super().product(matrix, bias)
        )

    def experts(self, *arguments: Any, **options: Any) -> Experts:
        if not self._sliced:
            return super().experts(*arguments, **options)
        reader = _ExpertWeights(self._source, self.device, self._bits, sliced=True)
        mlps = Weights.experts(reader, *arguments, **options).mlps
        pairs = zip(_gathered([it.gate_up for it in mlps]), _gathered([it.down for it in mlps]), strict=True)
        return Experts([GatedMlp(*pair, mlps[0].activation) for pair in pairs])

    def _joined(
        self, matrices: list[Tensor | Blocks], inputs: int, bits: int | None, bias: Tensor | None
    ) -> Product:
        floats = [matrix for matrix in matrices if isinstance(matrix, Tensor)]
        if bits in (None, 16) and len(floats) == len(matrices):
            make = SlicedLinear.of if self._sliced and inputs % SlicedLinear.SLICE == 0 else Linear
            return make(torch.cat(list(map(self._place, floats))), bias)
        parts = [part for matrix in matrices for part in grouped(matrix, bits or 8, self.device)]
        return GroupedLinear.of(parts, inputs, bias)


class _ExpertWeights(GpuWeights):
    """Only the experts' kernel reads MXFP4 as it is."""

    def _joined(
        self, matrices: list[Tensor | Blocks], inputs: int, bits: int | None, bias: Tensor | None
    ) -> Product:
        kept = [it for it in matrices if isinstance(it, Blocks) and it.kind == "MXFP4"]
        if len(kept) == len(matrices):
            return Fp4Linear.of(kept, self.device, bias)
        return super()._joined(matrices, inputs, bits, bias)


def _gathered(products: Sequence[Product]) -> Sequence[Product]:
    """With their weights in one tensor. Torch's allocator wastes a tenth on those of a few megabytes."""
    if len({it.weight.shape for it in products}) > 1:
        return products
    whole = torch.stack([it.weight for it in products])
    return [attrs.evolve(it, weight=weight) for it, weight in zip(products, whole, strict=True)]


class CalledGpuWeights(GpuWeights):
    """For a model that runs in torch. Its quantised products are our kernels all the same."""

    def _joined(
        self, matrices: list[Tensor | Blocks], inputs: int, bits: int | None, bias: Tensor | None
    ) -> Any:
        product = super()._joined(matrices, inputs, bits, bias)
        quantised = isinstance(product, GroupedLinear)
        return in_kernels(product) if quantised and kernels_run_on(self.device, self.dtype) else product


def in_kernels(product: Product) -> Callable[[Tensor], Tensor]:
    from msr_kernels.cuda.product import multiplied

    return partial(multiplied, product=product)
