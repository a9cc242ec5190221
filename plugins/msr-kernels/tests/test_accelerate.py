import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from msr_kernels import accelerate, linear

X = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(0))
TOKENS = torch.arange(3, 15).view(2, 6)


def seeded(module):
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            gain = parameter.dim() == 1 and name.endswith("weight")
            parameter.copy_(gain + torch.randn(parameter.shape, generator=generator) * 0.15)
    return module.eval()


def mlp():
    return seeded(nn.Sequential(nn.Linear(32, 50), nn.GELU(), nn.Linear(50, 7, bias=False)))


def error(found, wanted):
    return float((found.float() - wanted).norm().detach() / wanted.norm().detach())


def widened(model):
    """The layers whose weights something has read as floats."""
    return [name for name, weight in model.named_parameters() if getattr(weight, "_kept", None)]


@pytest.mark.parametrize("precision", ["auto", "int8", "int4", "bf16", "fp32"])
def test_each_layer_gets_the_product_that_linear_gives(precision):
    model = mlp()
    first, second = (linear(layer.weight, layer.bias, precision=precision) for layer in model[::2])
    assert accelerate(model, precision=precision) is model
    assert torch.equal(model(X), second(F.gelu(first(X))))


def test_the_floats_are_freed():
    model = mlp()
    weights = [weakref.ref(layer.weight) for layer in model[::2]]
    accelerate(model)(X)
    gc.collect()
    assert [weight() for weight in weights] == [None, None]
    assert widened(model) == []


def test_a_weight_still_tells_its_shape_dtype_and_values():
    layer = seeded(nn.Linear(32, 50)).bfloat16()
    before = layer.weight.detach().float()
    weight = accelerate(layer).weight
    assert isinstance(weight, nn.Parameter)
    assert (weight.shape, weight.dtype, weight.device.type) == ((50, 32), torch.bfloat16, "cpu")
    assert widened(layer) == []
    assert error(weight[3:9], before[3:9]) < 0.01
    assert weight.float().numpy()[2].tolist() == weight[2].tolist()
    assert error(X @ weight.float().T, X @ before.T) < 0.01


@pytest.mark.parametrize("made_in_it", [False, True])
@pytest.mark.parametrize("read_in_it", [False, True])
def test_a_view_of_a_weight_is_read_in_and_out_of_inference_mode(made_in_it, read_in_it):
    layer = seeded(nn.Linear(32, 50))
    wanted = X @ layer.weight[:9].T
    with torch.inference_mode(made_in_it):
        accelerate(layer)
    with torch.inference_mode(read_in_it):
        assert error(X @ layer.weight.detach()[:9].T, wanted) < 0.01


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.mul_(2),
        lambda layer: layer.weight.data.zero_(),
        lambda layer: layer.weight.__setitem__(0, 1.0),
        lambda layer: layer.weight.data[0].zero_(),
        lambda layer: setattr(layer.weight, "data", torch.zeros(50, 32)),
        lambda layer: layer.load_state_dict(nn.Linear(32, 50).state_dict()),
        lambda layer: layer.reset_parameters(),
        lambda layer: torch._foreach_mul_([layer.weight], 2),
    ],
)
def test_a_change_to_the_weights_is_refused_rather_than_lost(change):
    with pytest.raises(RuntimeError, match="cannot be changed"):
        change(accelerate(nn.Linear(32, 50)))


def test_a_new_weight_or_bias_is_used():
    layer, other = accelerate(seeded(nn.Linear(32, 50))), nn.Linear(32, 50)
    before = layer(X)
    layer.bias.data += 1
    torch.testing.assert_close(layer(X), before + 1)
    layer.weight, layer.bias = other.weight, other.bias
    assert torch.equal(layer(X), other(X))
    assert 0 < error(accelerate(layer)(X), other(X)) < 0.01


def test_the_state_loads_into_a_plain_model():
    model, plain = accelerate(mlp()), mlp()
    plain.load_state_dict(model.state_dict())
    assert {type(tensor) for tensor in model.state_dict().values()} == {torch.Tensor}
    assert error(model(X), plain(X)) < 1e-4
    assert widened(model) == []


def test_hooks_stay():
    model, seen = mlp(), []
    model[0].register_forward_pre_hook(lambda layer, inputs: (inputs[0] * 0,))
    model[0].register_forward_hook(lambda layer, inputs, output: seen.append(output))
    accelerate(model)(X)
    assert torch.equal(seen[0][0, 0], model[0].bias)


def test_a_layer_that_multiplies_in_its_own_way_is_left_as_it_is():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Named(nn.Linear):
        pass

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))
    model = seeded(nn.Sequential(Doubled(32, 32), normed, Named(32, 32)))
    wanted = [layer(X) for layer in model]
    assert [torch.equal(layer(X), y) for layer, y in zip(accelerate(model), wanted, strict=True)] == [
        True,
        True,
        False,
    ]
    assert isinstance(model[2], Named)


def test_tied_weights_share_a_product_and_an_embedding_keeps_its_floats():
    model = nn.ModuleList([nn.Embedding(20, 32), nn.Linear(32, 20), nn.Linear(32, 20)])
    model[1].weight = model[2].weight = model[0].weight
    table, wanted = model[0](TOKENS), [layer(X) for layer in model[1:]]
    accelerate(model)
    assert torch.equal(model[0](TOKENS), table)
    assert model[1].weight is model[2].weight
    assert all(0 < error(layer(X), y) < 0.01 for layer, y in zip(model[1:], wanted, strict=True))


def test_a_second_call_changes_nothing_and_refuses_another_precision():
    model = accelerate(mlp(), precision="int4")
    wanted = model(X)
    assert torch.equal(accelerate(accelerate(model), precision="int4")(X), wanted)
    with pytest.raises(ValueError, match="0 is accelerated in int4 already"):
        accelerate(model, precision="fp32")


def test_a_model_can_be_copied_and_cast():
    model = accelerate(mlp())
    wanted, other = model(X), copy.deepcopy(model).to("cpu", torch.bfloat16)
    assert {parameter.dtype for parameter in other.parameters()} == {torch.bfloat16}
    assert error(other(X.bfloat16()), wanted) < 0.01
    assert torch.equal(model.to("cpu").float()(X), wanted)
    assert widened(other) == widened(model) == []


def test_training_is_refused():
    with pytest.raises(RuntimeError, match="inference only"):
        accelerate(mlp())(X).sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_tracing_is_refused():
    with pytest.raises(TypeError, match="traced"):
        torch.jit.trace(accelerate(mlp()), X)


def test_a_mistake_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, device="meta"))
    with pytest.raises(ValueError, match="of 1 is on the meta device"):
        accelerate(model)
    model[1] = nn.Linear(4, 4)
    model[1].weight.data[2, 3] = torch.nan
    with pytest.raises(ValueError, match="of 1 has values that are not finite"):
        accelerate(model)
    with pytest.raises(ValueError, match="precision must be"):
        accelerate(model, precision="fp8")
    with pytest.raises(TypeError, match="not function"):
        accelerate(mlp)
    assert type(model[0]) is nn.Linear


def test_torchs_own_transformer_uses_the_products():
    model = seeded(nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2))
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    wanted = model(X, src_key_padding_mask=padding)
    with torch.inference_mode():
        found = accelerate(model)(X, src_key_padding_mask=padding)
    assert 1e-4 < error(found[~padding], wanted[~padding]) < 0.01
    assert widened(model) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        (
            "bert",
            {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2},
        ),
        ("gpt2", {"n_embd": 32, "n_head": 4, "n_layer": 2, "bos_token_id": 1, "eos_token_id": 1}),
        ("t5", {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_heads": 4, "num_layers": 2}),
    ],
)
def test_a_stock_model_of_transformers_keeps_its_outputs(family, sizes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, vocab_size=40, **sizes)
    model = seeded(transformers.AutoModel.from_config(config))
    inputs = {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS} if family == "t5" else {})
    wanted = model(**inputs).last_hidden_state
    assert 1e-4 < error(accelerate(model)(**inputs).last_hidden_state, wanted) < 0.03
    assert (model.dtype, widened(model)) == (torch.float32, [])
