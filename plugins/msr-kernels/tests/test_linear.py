import copy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import msr_kernels
from msr_kernels import cpu
from msr_kernels.blocks import Blocks

#: The error that each precision may have, as a share of the result's norm.
ERRORS = {"auto": 0.012, "int8": 0.012, "int4": 0.1, "bf16": 0.008, "fp32": 1e-6}


def seeded(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def error(found, wanted):
    return float((found.float() - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize(("outputs", "inputs", "tokens"), [(64, 128, 1), (77, 50, 401), (5, 7, 2100)])
def test_a_product_of_any_size_is_close_to_torchs(code, precision, outputs, inputs, tokens):
    weight, bias, x = seeded(outputs, inputs), seeded(outputs), seeded(tokens, inputs, seed=1)
    found = msr_kernels.linear(weight, bias, precision=precision)(x)
    assert error(found, F.linear(x, weight, bias)) < ERRORS[precision]


@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 3, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("precision", ["int8", "int4", "bf16"])
def test_the_result_has_the_inputs_leading_dimensions_and_dtype(leading, dtype, precision):
    product = msr_kernels.linear(seeded(33, 40).to(dtype), seeded(33).to(dtype), precision=precision)
    x = seeded(*leading, 40).to(dtype)
    found = product(x)
    assert (found.shape, found.dtype) == ((*leading, 33), dtype)
    assert torch.equal(found.reshape(-1, 33), product(x.reshape(-1, 40)))


@pytest.mark.parametrize("shape", [(0, 8), (8, 0)])
def test_a_matrix_may_be_empty(shape):
    weight, bias, x = seeded(*shape), seeded(shape[0]), seeded(3, shape[1])
    assert torch.equal(msr_kernels.linear(weight, bias)(x), F.linear(x, weight, bias))


def test_strides_do_not_matter():
    weight, bias = seeded(64, 48).T, seeded(96)[::2]
    product, plain = msr_kernels.linear(weight, bias), msr_kernels.linear(weight.contiguous(), bias.clone())
    for x in (seeded(64, 5).T, seeded(5, 128)[:, ::2], seeded(1, 64).expand(4, 64), seeded(9, 64)[3:]):
        assert torch.equal(product(x), plain(x.clone(memory_format=torch.contiguous_format)))


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_tokens_result_does_not_depend_on_its_batch(precision):
    product, x = msr_kernels.linear(seeded(70, 256), seeded(70), precision=precision), seeded(500, 256)
    x[1] *= 1e6
    whole = product(x)
    for rows in (slice(0, 1), slice(2, 9), slice(380, 390), slice(499, 500)):
        assert torch.equal(product(x[rows]), whole[rows])


def test_an_outlier_does_not_drown_the_other_inputs(code):
    weight, x = seeded(64, 768), seeded(20, 768, seed=1)
    weight[:, 5], x[:, 5] = 0, 500
    assert error(msr_kernels.linear(weight)(x), F.linear(x, weight)) < 0.012


def test_an_outlier_does_not_magnify_the_rounding_of_a_small_column():
    weight, x = seeded(300, 768), seeded(20, 768, seed=1)
    weight[:, 9] /= 100
    x[:, 9] *= 100
    assert error(msr_kernels.linear(weight)(x), F.linear(x, weight)) < 0.012


def test_each_output_is_close_where_few_rows_use_a_column(code):
    weight, x = seeded(700, 768).tril(), seeded(64, 768, seed=1)
    found, wanted = msr_kernels.linear(weight)(x), F.linear(x, weight)
    assert max(map(error, found.T, wanted.T)) < 0.02


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4"])
def test_blocks_keep_their_values(code, kind):
    blocks, bias, x = Blocks.quantize(seeded(45, 96), kind), seeded(45), seeded(400, 96)
    product = msr_kernels.linear(blocks, bias)
    assert error(product(x), F.linear(x, blocks.widened(), bias)) < 0.015
    exact = code != "not built" and kind in cpu.encodings()
    assert error(product.widened(), blocks.widened()) < (1e-5 if exact else 0.01)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("form", ["int8", "int4", "Q8_0"])
def test_an_input_that_is_not_finite_shows_in_its_own_token_only(code, form, bad):
    weight, x = seeded(40, 96), seeded(3, 96)
    blocks = form == "Q8_0"
    product = msr_kernels.linear(
        Blocks.quantize(weight, form) if blocks else weight, precision="auto" if blocks else form
    )
    x[1, 70] = bad
    assert product(x).isfinite().sum(1).tolist() == [40, 0, 40]


@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_a_weight_that_is_not_finite_is_refused(bad):
    weight = seeded(4, 96)
    weight[2, 70] = bad
    with pytest.raises(ValueError, match="not finite"):
        msr_kernels.linear(weight)


def test_threads_with_counts_of_their_own_share_a_product():
    product, inputs = msr_kernels.linear(seeded(256, 256)), [seeded(n, 256) for n in (1, 7, 100, 300)]
    wanted, before, start = list(map(product, inputs)), torch.get_num_threads(), threading.Barrier(4)

    def work(index):
        torch.get_num_threads()
        torch.set_num_threads(index + 1)
        start.wait()
        return all(torch.equal(product(inputs[index]), wanted[index]) for _ in range(10))

    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(work, range(4)))
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize("count", [1, 3])
def test_a_product_runs_on_as_many_of_torchs_threads_as_the_caller_has(count):
    product, x, before = msr_kernels.linear(seeded(256, 256)), seeded(300, 256), torch.get_num_threads()

    def started():
        torch.get_num_threads()
        torch.set_num_threads(count)
        known, counts = set(Path("/proc/self/task").iterdir()), []
        for work in (product, torch.sin):
            work(x)
            counts.append(len(set(Path("/proc/self/task").iterdir()) - known))
        return counts

    try:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(started).result() == [count - 1, count - 1]
    finally:
        torch.set_num_threads(before)


def test_a_copy_gives_the_same_results():
    product, x = msr_kernels.linear(seeded(40, 50), seeded(40)), seeded(3, 50)
    assert torch.equal(copy.deepcopy(product)(x), product(x))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: msr_kernels.linear(seeded(4, 8), precision="int2"), ValueError, "auto, int8.*not 'int2'"),
        (lambda: msr_kernels.linear(seeded(4)), ValueError, r"\[outputs, inputs\].*\[4\]"),
        (lambda: msr_kernels.linear(seeded(4, 8).long()), ValueError, "floats.*int64"),
        (lambda: msr_kernels.linear(seeded(4, 8).numpy()), TypeError, "not ndarray"),
        (lambda: msr_kernels.linear(seeded(4, 8).to("meta")), ValueError, "no values yet"),
        (lambda: msr_kernels.linear(seeded(4, 8), seeded(8)), ValueError, r"bias.*\[4\].*\[8\]"),
        (lambda: msr_kernels.linear(seeded(4, 8))(seeded(2, 9)), ValueError, r"\[\.\.\., 8\].*\[2, 9\]"),
        (lambda: msr_kernels.linear(seeded(4, 8))(torch.tensor(1.0)), ValueError, r"shape \[\]"),
        (lambda: msr_kernels.linear(seeded(4, 8))(seeded(8).long()), ValueError, "floats.*int64"),
        (lambda: msr_kernels.linear(seeded(4, 8))(seeded(8).to("meta")), ValueError, "on cpu.*on meta"),
        (lambda: msr_kernels.linear(seeded(4, 8))(seeded(2, 8).to_sparse()), TypeError, "dense"),
        (lambda: msr_kernels.linear(seeded(4, 8))([1.0] * 8), TypeError, "not list"),
    ],
)
def test_a_mistake_is_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_a_gradient_is_refused():
    y = msr_kernels.linear(seeded(4, 8))(seeded(8).requires_grad_())
    with pytest.raises(RuntimeError, match="inference only"):
        y.sum().backward()


@pytest.mark.parametrize("precision", ERRORS)
def test_a_result_may_be_changed_in_place_outside_inference_mode(precision):
    product, x = msr_kernels.linear(seeded(4, 8), seeded(4), precision=precision), seeded(2, 3, 8)
    assert torch.equal(product(x).relu(), product(x.requires_grad_()).relu_())


def test_importing_the_package_does_not_import_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, msr_kernels; assert 'torch' not in sys.modules"], check=True
    )
