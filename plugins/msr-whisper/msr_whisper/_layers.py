"""The parts that the encoder and the decoder share."""

import torch
import torch.nn.functional as F
from torch import Tensor

from msr_whisper._parts import Layer, Parts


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


def norm(parts: Parts, name: str) -> Layer:
    weight, bias = parts[f"{name}.weight"], parts[f"{name}.bias"]
    shape = weight.shape
    return lambda x: torch.layer_norm(x, shape, weight, bias)


class Block:
    """The self-attention and feed-forward weights of one transformer layer."""

    def __init__(self, parts: Parts, name: str) -> None:
        self.attention_norm = norm(parts, f"{name}.self_attn_layer_norm")
        self.qkv: Layer = parts[f"{name}.self_attn.qkv"]
        self.out: Layer = parts[f"{name}.self_attn.out"]
        self._final_norm = norm(parts, f"{name}.final_layer_norm")
        self._up: Layer = parts[f"{name}.fc1"]
        self._down: Layer = parts[f"{name}.fc2"]

    def feed_forward(self, x: Tensor) -> Tensor:
        return self._down(F.gelu(self._up(self._final_norm(x))))
