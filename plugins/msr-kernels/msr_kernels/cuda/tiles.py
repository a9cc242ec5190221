# mypy: disable-error-code="import-not-found, import-untyped"
"""How a product is cut up among a card's multiprocessors. The dense choices were measured on an H200."""

import functools
from typing import NamedTuple

import torch
import triton

from msr_kernels.grouped import CHUNK, Fp4Linear, GroupedLinear
from msr_kernels.products import Product, SlicedLinear

MAX_PARTS = 8


class Tile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    prefetch: int = 0
    """How many inputs of its weights a program asks for while it waits for the kernel before it."""


class _Card(NamedTuple):
    processors: int
    shared_bytes: int


# The first that gives every program a multiprocessor of its own is taken, or else the last, which is so
# shallow that two programs fit one.
_MIDDLE = (Tile(64, 64, 64, 4, 8), Tile(64, 128, 64, 4, 8), Tile(64, 128, 64, 4, 4))
_LARGE = (Tile(128, 64, 64, 4, 8), Tile(128, 128, 64, 4, 6), Tile(128, 128, 64, 4, 3))
_LARGEST = Tile(128, 256, 64, 8, 4)


def size_of(product: Product) -> tuple[int, int]:
    """Its outputs and inputs."""
    if isinstance(product, GroupedLinear | SlicedLinear | Fp4Linear):
        return product.outputs, product.inputs
    return len(product.weight), product.weight.shape[1]


def parts_for(product: Product) -> int:
    """Into how many parts a product of a few tokens is best cut, so that it keeps the whole card reading."""
    outputs, inputs = size_of(product)
    processors, blocks, parts = card_of(product.weight.device).processors, triton.cdiv(outputs, 64), 1
    # Programs for each multiprocessor, and the fewest inputs for which they pay. Unpacking has waits to hide.
    aims = ((1.9, 256), (3.5, 1024)) if isinstance(product, GroupedLinear) else ((0.7, 256), (1.0, 2048))
    for share, least in aims:
        while parts < MAX_PARTS and blocks * parts < share * processors and inputs >= 2 * parts * least:
            parts *= 2
    return parts


def tile_for(product: Product, count: int, parts: int) -> Tile:
    outputs, card = size_of(product)[0], card_of(product.weight.device)

    def waves(tile: Tile) -> int:
        programs = triton.cdiv(count, tile.tokens) * triton.cdiv(outputs, tile.outputs) * parts
        return int(triton.cdiv(programs, card.processors))

    few = triton.next_power_of_2(count)
    if isinstance(product, GroupedLinear):
        if count <= 8:
            tile = Tile(
                8, 64, CHUNK, 2, 5 if product.bits == 4 else 3, prefetch=512 if parts < MAX_PARTS else 0
            )
        else:
            tile = Tile(few, 128, CHUNK, 4, 3) if count <= 64 else Tile(128, 128, CHUNK, 8, 3)
    else:
        if count <= 32:
            tile = Tile(max(few, 16), 64, 128, 4, 4, prefetch=256)
            # Too deep for two programs to fit one multiprocessor, which would leave another idle.
            tile = tile._replace(stages=6) if waves(tile) == 1 else tile
            # Shallow enough for three to fit, so that none is left for a wave of its own.
            tile = tile._replace(stages=3) if waves(tile) == 3 and count <= 16 else tile
        else:
            choices = _MIDDLE if count <= 64 else _LARGE
            tile = next((tile for tile in choices if waves(tile) == 1), choices[-1])
            tile = _LARGEST if count > 64 and waves(tile) > 3 else tile
    return _fitted(tile, product)


def expert_tile_for(product: Product, pairs: int, experts: int) -> Tile:
    """For so many pairs of a token and an expert.

    Quantised experts take the tiles that were quickest for MXFP4 on an H200. Those for bf16 follow from the
    dense ones, and have not been compared with others.
    """
    # Room for more than the mean, since a second tile of an expert goes through all its weights again.
    tokens = min(triton.next_power_of_2(triton.cdiv(3 * pairs, 2 * experts)), 128)
    few = pairs <= 16
    if isinstance(product, GroupedLinear | Fp4Linear):
        if few:
            tile = Tile(8, 32, CHUNK, 2, 5)
        elif tokens <= 8:
            tile = Tile(8, 64, CHUNK, 2, 3)
        else:
            tile = Tile(min(tokens, 64), 128, CHUNK, 4, 3)
    elif tokens <= 32:
        tile = Tile(max(tokens, 16), 64, 128, 4, 4 if few else 3)
    else:
        tile = _MIDDLE[-1] if tokens == 64 else _LARGE[-1]
    return _fitted(tile, product)


def _fitted(tile: Tile, product: Product) -> Tile:
    """With no more stages than the card's shared memory holds."""
    weight_bytes = 17 / 32 if isinstance(product, Fp4Linear) else 2
    if isinstance(product, GroupedLinear):
        weight_bytes = (product.bits + 1) / 8
    room = card_of(product.weight.device).shared_bytes - 1024
    fit = room / (tile.inputs * (2 * tile.tokens + weight_bytes * tile.outputs))
    return tile._replace(stages=min(tile.stages, int(fit)))


@functools.cache
def card_of(device: torch.device) -> _Card:
    found = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return _Card(found["multiprocessor_count"], found["max_shared_mem"])
