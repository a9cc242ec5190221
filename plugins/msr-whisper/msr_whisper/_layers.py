"""The parts that the encoder and the decoder share."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from msr_whisper._checkpoint import Weights

Layer = Callable[[Tensor], Tensor]
MakeLinear = Callable[[Tensor, Tensor | None], Layer]


def plain_linear(weight: Tensor, bias: Tensor | None) -> Layer:
    return partial(F.linear, weight=weight, bias=bias)


def can_pack() -> bool:
    """Whether `half_linear` works here. It needs FBGEMM, and so an x86 processor with AVX2."""
    backend = torch.backends.quantized
    return "fbgemm" in backend.supported_engines and backend.engine in ("x86", "fbgemm")


def half_linear(weight: Tensor, bias: Tensor | None) -> Layer:
    """Weights packed as float16, sums in float32. Whisper was trained in float16, so nothing is rounded."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: multiply(x, packed)


def attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
    if not queries.is_cuda:
        return F.scaled_dot_product_attention(queries, keys, values, bias)
    # The kernel that torch would pick for float16 does not give the same bits twice, and the switches that
    # steer its choice are process-wide.
    bias = None if bias is None else bias.expand(*queries.shape[:3], -1)
    result: Tensor = torch.ops.aten._scaled_dot_product_efficient_attention(
        queries, keys, values, bias, False
    )[0]
    return result


def causal_bias(new: int, length: int) -> Tensor:
    """For the last `new` of `length` tokens: none may attend to a later one."""
    return torch.full((new, length), -torch.inf).triu(length - new + 1)


def norm(weights: Weights, name: str) -> Layer:
    weight, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
    shape = weight.shape
    return lambda x: torch.layer_norm(x, shape, weight, bias)


def linear(make: MakeLinear, weights: Weights, *names: str) -> Layer:
    """One product for all the named projections, side by side. Whisper's keys have no bias."""
    matrices = [weights[f"{name}.weight"] for name in names]
    biases = [
        matrix.new_zeros(len(matrix)) if name.endswith("k_proj") else weights[f"{name}.bias"]
        for name, matrix in zip(names, matrices, strict=True)
    ]
    return make(torch.cat(matrices), torch.cat(biases))


class Block:
    """The self-attention and feed-forward weights of one transformer layer."""

    def __init__(self, make: MakeLinear, weights: Weights, name: str) -> None:
        self.attention_norm = norm(weights, f"{name}.self_attn_layer_norm")
        self.qkv = linear(make, weights, *(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        self.out = linear(make, weights, f"{name}.self_attn.out_proj")
        self._final_norm = norm(weights, f"{name}.final_layer_norm")
        self._up = linear(make, weights, f"{name}.fc1")
        self._down = linear(make, weights, f"{name}.fc2")

    def feed_forward(self, x: Tensor) -> Tensor:
        return self._down(F.gelu(self._up(self._final_norm(x))))
