# mypy: allow-untyped-decorators, disable-error-code="import-not-found, import-untyped"
"""Matrix products whose rounding does not depend on the number of tokens.

cuBLAS picks its order of summation by shape, so a request's logits would change with its neighbours. Here
each output is summed along the inputs in one order, whatever the tile.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from msr_llm._cuda._overlap import overlap, prefetch, take_turn

MAX_PARTS = 8


class Tile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    prefetch: int = 0
    """How many inputs of its weights a program asks for while it waits for the kernel before it."""


# With the relative time that each takes, as measured on an H100.
_LARGE_TILES = {
    Tile(64, 64, 128, 4, 4): 19,
    Tile(128, 64, 128, 4, 4): 28,
    Tile(128, 128, 64, 8, 5): 50,
    Tile(256, 128, 64, 8, 4): 82,
}


def parts_for(weight: Tensor) -> int:
    """Into how many parts a product of a few tokens is best cut, so that it keeps the whole card reading."""
    outputs, inputs = weight.shape
    processors, _ = _limits(weight.device)
    parts = 1
    while parts < MAX_PARTS and triton.cdiv(outputs, 64) * parts < 0.9 * processors and inputs >= 512 * parts:
        parts *= 2
    return parts


def multiply(x: Tensor, weight: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
    """`x @ weight.T + bias`, as `[tokens, outputs]`, or as `[parts, tokens, outputs]` to be summed."""
    _launch(x, weight, bias, out, gated=False)


def multiply_gated(x: Tensor, gate_up: Tensor, out: Tensor) -> None:
    """`silu(x @ gate.T) * (x @ up.T)`, for `gate` stacked on `up`."""
    _launch(x, gate_up, None, out, gated=True)


def _launch(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, gated: bool) -> None:
    count, (outputs, inputs) = len(x), weight.shape
    parts = len(out) if out.dim() == 3 else 1
    tile = _tile(count, outputs, parts, x.device)
    span = triton.cdiv(inputs, parts * 64) * 64
    even = inputs == span * parts and span % tile.inputs == 0
    _multiply[(triton.cdiv(count, tile.tokens) * triton.cdiv(outputs, tile.outputs), parts)](
        x,
        weight,
        bias,
        out,
        count,
        out.shape[-1],
        inputs,
        span,
        min(tile.prefetch, span) if inputs == span * parts else 0,
        gated,
        even,
        tile.tokens,
        tile.outputs,
        tile.inputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **overlap(x.device),
    )


def _tile(count: int, outputs: int, parts: int, device: torch.device) -> Tile:
    processors, memory = _limits(device)

    def waves(tile: Tile) -> int:
        programs = triton.cdiv(count, tile.tokens) * triton.cdiv(outputs, tile.outputs) * parts
        return int(triton.cdiv(programs, processors))

    if count > 64:
        tile = min(_LARGE_TILES, key=lambda tile: waves(tile) * _LARGE_TILES[tile])
    else:
        tile = Tile(max(triton.next_power_of_2(count), 16), 64, 128, 4, 4, prefetch=256)
        # Too deep for two programs to fit one multiprocessor, which would leave another idle.
        tile = tile._replace(stages=6) if waves(tile) == 1 else tile
    fit = (memory - 1024) // (2 * tile.inputs * (tile.tokens + tile.outputs))
    return tile._replace(stages=min(tile.stages, fit))


@functools.cache
def _limits(device: torch.device) -> tuple[int, int]:
    """The card's multiprocessors, and the bytes of shared memory that one program may have."""
    card = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return card["multiprocessor_count"], card["max_shared_mem"]


@triton.jit(do_not_specialize=["count"])
def _multiply(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    inputs: tl.tensor,
    span: tl.tensor,
    ahead: tl.tensor,
    GATED: tl.constexpr,
    EVEN: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Neighbouring programs share their weights, which then come from memory once.
    token_tiles, part = tl.cdiv(count, TOKENS), tl.program_id(1)
    tokens = tl.program_id(0) % token_tiles * TOKENS + tl.arange(0, TOKENS)
    block = tl.program_id(0) // token_tiles
    lines = block * OUTPUTS + tl.arange(0, OUTPUTS)
    # A gated tile alternates lines of the gate and of the values that it gates.
    lines = tl.minimum(lines // 2, width - 1) + lines % 2 * width if GATED else tl.minimum(lines, width - 1)
    weight += lines.to(tl.int64)[:, None] * inputs + part * span
    if OVERLAP and ahead > 0:
        # Half a line's share to a thread.
        prefetch(weight + tl.arange(0, 2)[None, :] * (ahead // 2), ahead // 2)
    take_turn(OVERLAP)

    steps = tl.arange(0, INPUTS)
    weight += steps[None, :]
    x += tokens[None, :] * inputs + part * span + steps[:, None]
    present = tokens[None, :] < count
    # The weights are the left operand, because the matrix units want that one tall.
    total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    length = tl.minimum(span, inputs - part * span)
    for done in range(0, length, INPUTS):
        if EVEN:
            left, right = tl.load(weight), tl.load(x, present, 0.0)
        else:
            left = tl.load(weight, steps[None, :] < length - done, 0.0)
            right = tl.load(x, present & (steps[:, None] < length - done), 0.0)
        total = tl.dot(left, right, total)
        weight += INPUTS
        x += INPUTS

    if bias is not None:
        total += tl.load(bias + lines, part == 0, 0.0).to(tl.float32)[:, None]
    if GATED:
        gate, up = tl.split(tl.reshape(tl.trans(total), (TOKENS, OUTPUTS // 2, 2)))
        result = gate * tl.sigmoid(gate) * up
        columns = block * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
    else:
        result = tl.trans(total)
        columns = block * OUTPUTS + tl.arange(0, OUTPUTS)
    out += (part * count + tokens[:, None]) * width + columns[None, :]
    tl.store(out, result, (tokens[:, None] < count) & (columns[None, :] < width))
