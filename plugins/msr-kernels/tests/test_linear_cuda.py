"""`linear` and `accelerate` on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from msr_framework.modeling import capture_graph
from msr_kernels import accelerate, linear
from msr_kernels.attention import Context
from msr_kernels.blocks import Blocks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

ERRORS = {"auto": 0.008, "int8": 0.012, "int4": 0.1, "fp32": 1e-5}


@pytest.fixture(autouse=True)
def as_on_a_lane():
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        yield


def seeded(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def error(found, wanted):
    return float((found.float().cpu() - wanted).norm() / wanted.norm())


def mlp():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 128))


@pytest.mark.parametrize(
    ("precision", "outputs", "inputs"),
    [*((precision, 128, 128) for precision in ERRORS), ("auto", 77, 50), ("int8", 77, 50)],
)
def test_a_product_is_close_to_the_cpus_floats(precision, outputs, inputs):
    weight, bias, x = seeded(outputs, inputs), seeded(outputs), seeded(inputs, 3, 2).permute(2, 1, 0)
    product = linear(weight.cuda(), bias.cuda(), precision=precision)
    found = product(x.cuda())
    assert (found.shape, found.dtype) == ((2, 3, outputs), torch.float32)
    assert error(found, F.linear(x, weight, bias)) < ERRORS[precision]
    assert product(x[:0].cuda()).shape == (0, 3, outputs)


def test_blocks_go_to_the_device_that_is_named():
    blocks, bias, x = Blocks.quantize(seeded(128, 128), "Q4_0"), seeded(128), seeded(6, 128)
    product = linear(blocks, bias, device="cuda")
    assert error(product(x.cuda()), F.linear(x, blocks.widened(), bias)) < 0.01
    with pytest.raises(ValueError, match=r"on cuda.*on cpu"):
        product(x)


@pytest.mark.parametrize("precision", ["auto", "int4"])
def test_a_graph_replays_a_product_whose_tokens_do_not_depend_on_each_other(precision):
    product = linear(seeded(128, 128).cuda(), seeded(128).cuda(), precision=precision)
    x = torch.zeros(6, 128, dtype=torch.bfloat16, device="cuda")
    replay = capture_graph(lambda: product(x))
    x.copy_(seeded(6, 128))
    x[5, 0] = torch.nan
    found = replay()
    assert torch.equal(found[2:4], product(x[2:4]))
    assert found.isnan().sum(1).tolist() == [0, 0, 0, 0, 0, 128]


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_an_accelerated_model_runs_in_a_graph(precision):
    wanted, x = mlp()(seeded(6, 128)), seeded(6, 128).cuda()
    model = accelerate(mlp().cuda(), precision=precision)
    assert 1e-4 < error(capture_graph(lambda: model(x))(), wanted) < 0.015


def test_an_accelerated_model_moves_between_devices():
    model, x = accelerate(mlp()), seeded(6, 128)
    wanted = model(x)
    assert error(model.cuda()(x.cuda()), wanted) < 0.015
    assert {parameter.device.type for parameter in model.parameters()} == {"cuda"}
    assert error(model.cpu()(x), wanted) < 0.015


def test_a_context_attends_as_on_the_cpu():
    (keys, values), queries, bias = seeded(2, 40, 2, 64), seeded(3, 2, 64), seeded(40)
    found = Context(keys.cuda(), values.cuda()).attend(queries.cuda(), bias.cuda())
    assert error(found, Context(keys, values).attend(queries, bias)) < 0.015
