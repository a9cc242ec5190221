"""The experts' two products alone, in the tile that msr-kernels chooses and in others.

    python tests/benchmarks/experts_gpu.py [SHAPE ...] [--tokens 1 32] [--tiles 16,64,128,4,3 ...]

A tile is its tokens, outputs, inputs, warps and stages, as in `msr_kernels.cuda.tiles`. Tokens choose their
experts evenly, and the layers take turns, so that no weight comes from the L2 cache.
"""

import argparse
from functools import partial
from unittest import mock

import measure
import torch
import triton

from msr_framework.modeling import capture_graph
from msr_kernels.cuda import tiles
from msr_kernels.cuda.experts import Bank, Groups, Routing, multiply_in, multiply_out, route
from msr_kernels.grouped import CHUNK, GROUP, Fp4Linear
from msr_kernels.products import SlicedLinear

# Experts, how many a token chooses, the widths of the stream and of an expert, and whether they are MXFP4.
SHAPES = {"qwen3-30b-a3b": (128, 8, 2048, 768, False), "gpt-oss-20b": (32, 4, 2880, 2880, True)}
LAYERS = 4


def bank(experts, outputs, inputs, in_fp4):
    if not in_fp4:
        weights = torch.randn(experts, inputs // 64, outputs, 64, device="cuda", dtype=torch.bfloat16) / 50
        return Bank.of([SlicedLinear(it) for it in weights])
    size = experts, triton.cdiv(inputs, CHUNK), outputs
    words = torch.randint(-(2**15), 2**15, (*size, GROUP), device="cuda", dtype=torch.int16)
    powers = torch.full((*size, 4), 120 + Fp4Linear.RAISED, device="cuda", dtype=torch.uint8)
    return Bank.of([Fp4Linear(*pair, inputs) for pair in zip(words, powers, strict=True)])


def neighbours(tile, in_fp4):
    """The same but for one size."""
    changes = [{"outputs": tile.outputs // 2}, {"outputs": tile.outputs * 2}, {"stages": tile.stages + 2}]
    changes += [{"tokens": max(tile.tokens // 2, 8)}, {"warps": 8 if tile.warps == 4 else 4}, {"warps": 2}]
    changes += [] if in_fp4 else [{"inputs": 192 - tile.inputs}]
    return [tile._replace(**change) for change in changes]


def rows_for(shape, layers, count, wanted):
    experts, chosen, hidden, inner, in_fp4 = SHAPES[shape]
    integers = partial(torch.zeros, dtype=torch.int32, device="cuda")
    groups = Groups(
        integers(experts), integers(experts, count), torch.zeros(chosen + 1, count, device="cuda")
    )
    route(
        torch.randn(1, count, experts, device="cuda"), integers(count), Routing(experts, chosen, True), groups
    )
    x = torch.randn(count, hidden, device="cuda", dtype=torch.bfloat16)
    between, out = (x.new_empty(chosen, count, width) for width in (inner, hidden))
    values = 3 * hidden * inner
    size, operations = (
        int((groups.sizes > 0).sum()) * values * (17 / 32 if in_fp4 else 2),
        2 * chosen * count * values,
    )

    def run():
        for gate_up, down in layers:
            multiply_in(x, gate_up, groups, between, "silu")
            multiply_out(between, down, groups, out)

    own, rows, first = tiles.expert_tile_for(layers[0][0].products[0], chosen * count, experts), [], None
    for tile in dict.fromkeys([own, *(wanted or neighbours(own, in_fp4))]):
        try:
            with mock.patch.object(tiles, "expert_tile_for", return_value=tile):
                replay = capture_graph(run)
        except triton.OutOfResources:
            continue
        micros = 1000 * triton.testing.do_bench(replay, return_mode="median") / LAYERS
        first = out.clone() if first is None else first
        row = {"tokens": count, "tile": ",".join(map(str, tile[:5])), "own": tile == own, "us": micros}
        rates = {"tb_s": size / micros / 1e6, "tflop_s": operations / micros / 1e6}
        rows.append(row | rates | {"same_bits": torch.equal(out, first)})
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 32, 2048])
    parser.add_argument("--tiles", type=lambda it: tiles.Tile(*map(int, it.split(","))), nargs="+")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    for shape in options.shapes or SHAPES:
        experts, _, hidden, inner, in_fp4 = SHAPES[shape]
        with torch.cuda.stream(torch.cuda.Stream()):
            sizes = (2 * inner, hidden), (hidden, inner)
            layers = [[bank(experts, *size, in_fp4) for size in sizes] for _ in range(LAYERS)]
            rows = [row for count in options.tokens for row in rows_for(shape, layers, count, options.tiles)]
        measure.report(f"experts_gpu_{shape}", rows)


if __name__ == "__main__":
    main()
