"""Rounding to four bits, and GGUF's blocks in a GPU's form."""

import gguf
import numpy as np
import pytest
import torch

from msr_kernels.blocks import Blocks
from msr_kernels.grouped import Fp4Linear, GroupedLinear, grouped

CPU = torch.device("cpu")


def seeded(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def between_the_extremes(matrix):
    lines = gguf.quantize(matrix.numpy(), gguf.GGMLQuantizationType.Q4_1)
    return Blocks("Q4_1", lines, matrix.shape[1]).widened()


@pytest.mark.parametrize("form", ["blocks", "groups"])
def test_four_bits_err_less_than_steps_between_each_group_s_extremes(form):
    # More lines than are rounded at once.
    matrix = 0.02 * seeded(600, 256)
    rounded = (
        Blocks.quantize(matrix, "Q4_1")
        if form == "blocks"
        else GroupedLinear.of(grouped(matrix, 4, CPU), 256)
    )
    error, plain = ((it - matrix).square().sum() for it in (rounded.widened(), between_the_extremes(matrix)))
    assert error < 0.85 * plain


def test_weights_whose_inputs_are_large_are_kept_best():
    matrix, sizes = seeded(64, 256), torch.ones(256)
    sizes[[3, 100, 200]] = 100
    samples, x = seeded(20, 256) * sizes, seeded(50, 256) * sizes
    with_samples, without = (Blocks.quantize(matrix, "Q4_1", it).widened() - matrix for it in (samples, None))
    assert (x @ with_samples.T).norm() < 0.2 * (x @ without.T).norm()
    assert with_samples.norm() < 1.3 * without.norm()


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e30, torch.nan])
def test_flat_groups_and_useless_samples_round_soundly(size):
    matrix = seeded(4, 64)
    matrix[0], matrix[1], matrix[2, 1:] = 0, 0.25, 0
    samples = torch.zeros(64)
    samples[5] = size
    rounded = Blocks.quantize(matrix, "Q4_1", samples).widened()
    assert torch.equal(rounded[:2], matrix[:2])
    assert (rounded - matrix)[2].abs().max() < 2e-3
    assert (rounded - matrix)[3].norm() < 0.12 * matrix[3].norm()


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"])
def test_for_a_gpu_blocks_keep_every_value_but_for_bf16(kind):
    length, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    data = np.random.default_rng(0).integers(0, 256, (8 * 512 // length, size), dtype=np.uint8)
    # A scale that bf16 holds too.
    data[:, :2] = np.array([3 / 1024], np.float16).view(np.uint8)
    blocks = Blocks(kind, data.reshape(8, -1), 512)
    assert torch.equal(GroupedLinear.of(grouped(blocks, 8, CPU), 512).widened(), blocks.widened().bfloat16())


def test_mxfp4_keeps_its_values_and_a_scale_that_no_model_has_is_refused():
    data = np.random.default_rng(0).integers(256, size=(6, 5, 17), dtype=np.uint8)
    data[..., 0] = 100 + data[..., 0] % 60
    blocks = Blocks("MXFP4", data.reshape(6, -1), 160)
    assert torch.equal(Fp4Linear.of([blocks[:2], blocks[2:]], CPU).widened().float(), blocks.widened())
    blocks.data[3, 17] = 255
    with pytest.raises(ValueError, match=r"damaged: an MXFP4 block has the scale 2 \*\* 128"):
        Fp4Linear.of([blocks], CPU)
