"""Rounds a checkpoint's matrices to four bits, with most care for the weights whose inputs are large.

A few of a trained model's channels are hundreds of times the others, whatever the text. So one pass over
made-up tokens finds them, and nothing need be downloaded.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from msr_kernels.blocks import Blocks, Source
from msr_kernels.grouped import GROUP
from msr_llm._model.architecture import Architecture
from msr_llm._model.experts import Experts
from msr_llm._model.family import Transformer
from msr_llm._model.weights import Weights, sample_tokens


class InFourBits:
    """A `Source` that gives the layers' matrices of floats as Q4_1."""

    def __init__(self, source: Source, design: Architecture, device: torch.device) -> None:
        self._source, self._design, self._device = source, design, device
        self._sizes: dict[str, Tensor] | None = None

    def __contains__(self, name: str) -> bool:
        return name in self._source

    def read(self, name: str, *shape: int) -> Tensor:
        return self._source.read(name, *shape)

    def matrix(self, name: str, outputs: int, inputs: int) -> Tensor | Blocks:
        stored = self._source.matrix(name, outputs, inputs)
        if isinstance(stored, Blocks) or inputs % GROUP:
            return stored
        if self._sizes is None:
            self._sizes = _input_sizes(self._source, self._design, self._device)
        if name not in self._sizes:
            return stored
        return Blocks.quantize(stored.to(self._device), "Q4_1", self._sizes[name])


def _input_sizes(source: Source, design: Architecture, device: torch.device) -> dict[str, Tensor]:
    """The root mean square of each input of each matrix that a pass uses, which the output matrix is not."""
    weights = _Watching(source, device, torch.float32)
    model, tokens = design.load(weights), sample_tokens(design.shape.vocab, design.max_positions).to(device)
    run = partial(model, tokens=tokens) if isinstance(model, Transformer) else model
    run(model.embed(tokens).float(), torch.arange(len(tokens), device=device), partial(_attend, {}))
    return weights.sizes


def _attend(
    held: dict[int, tuple[Tensor, Tensor]],
    layer: int,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    window: int | None = None,
    scale: float | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
    sees_ahead: bool = False,
) -> Tensor:
    """Windows, soft caps and sinks say too little of which inputs are large to matter here."""
    if k is not None and v is not None:
        held[layer] = k, v
    q, k, v = (x.transpose(0, 1)[None] for x in (q, *held[layer]))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return mixed[0].transpose(0, 1).contiguous()


@attrs.frozen
class _AllExperts(Experts):
    """Gives every token to each expert, since so few tokens reach some seldom and others never."""

    def __call__(self, x: Tensor, chosen: Tensor) -> Tensor:
        out = x.new_empty(*chosen.shape, x.shape[1])
        for expert, mlp in enumerate(self.mlps):
            tokens, places = (chosen == expert).nonzero(as_tuple=True)
            out[tokens, places] = mlp(x)[tokens]
        return out


class _Watching(Weights):
    """Its products read their matrices when they are called, so that only one is in memory at a time."""

    def __init__(self, source: Source, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(source, device, dtype)
        self.sizes: dict[str, Tensor] = {}

    def embedding(self, name: str, vocab: int, hidden: int) -> Tensor:
        return self.tensors.read(f"{name}.weight", vocab, hidden).to(self.device)

    def linear(self, outputs: Mapping[str, int], inputs: int, bias: bool = False) -> Any:
        def product(x: Tensor) -> Tensor:
            if x.numel():
                size = x.reshape(-1, inputs).square().mean(0).sqrt()
                self.sizes |= {f"{name}.weight": size for name in outputs}
            matrix = self._place(self._matrix(outputs, inputs))
            return F.linear(x, matrix, self._biases(outputs) if bias else None)

        return product

    def experts(self, *args: Any, **options: Any) -> Experts:
        return _AllExperts(super().experts(*args, **options).mlps)

    def product(self, matrix: Tensor, bias: Tensor | None = None) -> Any:
        return lambda x: F.linear(x, self._place(matrix), bias)
