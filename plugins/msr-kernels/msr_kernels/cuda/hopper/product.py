"""Launches `product.cu`, in the tiles that share the work most evenly among the multiprocessors."""

import functools
import math

import torch
from torch import Tensor

from msr_kernels.cuda.hopper.kernel import Kernel, tensor_map
from msr_kernels.cuda.tiles import card_of
from msr_kernels.products import Linear, SlicedLinear

_SLICE = SlicedLinear.SLICE
_OUTPUTS = (256, 224, 192, 128, 96, 64, 32)
_RING_BYTES = 180 * 1024


def takes(x: Tensor, product: Linear | SlicedLinear, out: Tensor, gate: str | None) -> bool:
    """Triton's narrow tiles are quicker for a few tokens."""
    aligned = (
        x.shape[1] % _SLICE == out.shape[-1] % 4 == x.data_ptr() % 16 == product.weight.data_ptr() % 16 == 0
    )
    return len(x) > 32 and aligned and (gate is None or product.bias is None)


def launch(x: Tensor, product: Linear | SlicedLinear, out: Tensor, parts: int, gate: str | None) -> None:
    (count, inputs), width, processors = x.shape, out.shape[-1], card_of(x.device).processors
    tokens, gated = 64 if count <= 64 else 128, gate is not None

    def tiles(outputs: int) -> int:
        return math.ceil(count / tokens) * math.ceil(width / (outputs >> gated)) * parts

    def waves(outputs: int) -> int:
        return math.ceil(tiles(outputs) / processors)

    # Fetching a tile's tokens takes about as long as 64 more outputs would.
    outputs = min(_OUTPUTS, key=lambda outputs: waves(outputs) * (outputs + 64))
    weights = product.weight if isinstance(product, SlicedLinear) else _sliced(product.weight)
    _kernel(x.device, tokens, outputs, gate, out.dtype == torch.bfloat16)(
        (math.ceil(tiles(outputs) / waves(outputs)), 1, 1),
        tensor_map(_sliced(x), tokens),
        tensor_map(weights, outputs >> gated),
        product.bias,
        out,
        count,
        width,
        parts,
        math.ceil(inputs / (parts * _SLICE)),
    )


def _sliced(matrix: Tensor) -> Tensor:
    return torch.unflatten(matrix, 1, (-1, _SLICE)).transpose(0, 1)


@functools.cache
def _kernel(device: torch.device, tokens: int, outputs: int, gate: str | None, narrow: bool) -> Kernel:
    stage_bytes, held = 2 * _SLICE * (tokens + outputs), outputs // 2
    stages = max(_RING_BYTES // stage_bytes, 4)
    # The instruction names every register of its sums.
    registers = ", ".join(f"%{n}" for n in range(held))
    sums = ", ".join(f'"+f"(sums[{n}])' for n in range(held))
    operands = f"{{{registers}}}, %{held}, %{held + 1}, 1, 1, 1, 0, 0"
    instruction = f"wgmma.mma_async.sync.aligned.m64n{outputs}k16.f32.bf16.bf16 {operands};"
    macros = {
        "TOKENS": tokens,
        "OUTPUTS": outputs,
        "STAGES": stages,
        "GATED": int(gate is not None),
        "GATE": '"{}"'.format((gate or "").replace("$", "%")),
        "NARROW": int(narrow),
        "ADD_PRODUCT(sums, left, right)": f'asm volatile("{instruction}" : {sums} : "l"(left), "l"(right))',
    }
    return Kernel("product", macros, 2 * tokens + 32, stages * (stage_bytes + 16))
