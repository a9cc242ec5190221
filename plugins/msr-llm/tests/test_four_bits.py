"""`int4` on a model that has, as trained ones do, a few channels which are far larger than the others."""

import pytest
import torch
import transformers

from msr_framework import testing
from msr_framework.modeling import Tensors
from msr_kernels.blocks import Blocks
from msr_llm._engine.backend import Feed
from msr_llm._engine.portable.backend import PortableBackend
from msr_llm._engine.through_transformers import products
from msr_llm._engine.through_transformers.open import open_model
from msr_llm._loading.checkpoint import Checkpoint
from msr_llm._loading.four_bits import InFourBits, _attend
from msr_llm._model.weights import Int4Weights

pytestmark = pytest.mark.slow

TOKENS = torch.randint(259, (24,), generator=torch.Generator().manual_seed(1)).tolist()
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def uneven(make_checkpoint):
    folder = make_checkpoint(initializer_range=0.05, tie_word_embeddings=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    model.model.embed_tokens.weight[:, [5, 40]] *= 100
    # So that the logits show what the layers add, and not those two channels.
    model.model.norm.weight[[5, 40]] = 0
    model.save_pretrained(folder / "uneven")
    (folder / "uneven/model.safetensors").replace(folder / "model.safetensors")
    return folder


def error_of(backend, expected):
    found = [backend.forward([Feed(0, n, [token])])[0] for n, token in enumerate(TOKENS)]
    return (torch.stack(found) - expected).norm()


@torch.inference_mode()
def test_a_pass_over_made_up_tokens_lessens_the_error(uneven, reference_logits):
    checkpoint, expected = Checkpoint(uneven), reference_logits(uneven, TOKENS)
    family, source = checkpoint.architecture(), checkpoint.source()

    def error(source):
        model = family.load(Int4Weights(source, CPU, torch.float32))
        return error_of(PortableBackend(model, family.shape, 32, 1, CPU, torch.float32), expected)

    assert error(InFourBits(source, family, CPU)) < 0.8 * error(source)


@torch.inference_mode()
def test_experts_that_no_made_up_token_reaches_are_fitted_too(family_checkpoint, monkeypatch):
    monkeypatch.setattr("msr_llm._model.weights._SAMPLE_TOKENS", 1)
    checkpoint = Checkpoint(family_checkpoint("qwen3-moe"))
    source = InFourBits(checkpoint.source(), checkpoint.architecture(), CPU)
    for expert in range(8):
        for name, shape in (("up", (32, 64)), ("down", (64, 32))):
            name = f"model.layers.1.mlp.experts.{expert}.{name}_proj.weight"
            fitted, plain = source.matrix(name, *shape), Blocks.quantize(source.read(name, *shape), "Q4_1")
            assert fitted.kind == "Q4_1"
            assert (fitted.data != plain.data).any()


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-e2b", "gemma4-moe", "gpt-oss", "lfm2"])
@torch.inference_mode()
def test_each_kind_of_part_stays_near_the_exact_logits(family_checkpoint, reference_logits, name):
    checkpoint = Checkpoint(family_checkpoint(name))
    family, expected = checkpoint.architecture(), reference_logits(checkpoint.folder, TOKENS)
    model = family.load(Int4Weights(InFourBits(checkpoint.source(), family, CPU), CPU, torch.float32))
    error = error_of(PortableBackend(model, family.shape, 32, 1, CPU, torch.float32), expected)
    assert 0.03 < error / expected.norm() < 0.5


@torch.inference_mode()
def test_the_pass_takes_attentions_options_in_the_manuals_order():
    heads = torch.randn(3, 5, 2, 8, generator=torch.Generator().manual_seed(0))
    assert torch.equal(_attend({}, 0, *heads, 4096, 0.5), _attend({}, 0, *heads, window=4096, scale=0.5))


@torch.inference_mode()
def test_through_transformers_too(uneven, reference_logits, monkeypatch):
    def error():
        opened = open_model(
            transformers.AutoConfig.from_pretrained(uneven), Tensors(uneven), CPU, "int4", 512
        )
        return error_of(opened.backend(32, 1, None), reference_logits(uneven, TOKENS))

    ours = error()
    monkeypatch.setattr(products, "_JOINED", ())
    monkeypatch.setattr(products, "_SINGLE", ())
    assert ours < 0.8 * error()


@pytest.mark.parametrize(
    ("changes", "backend"),
    [({}, "native"), ({"intermediate_size": 100}, "torch"), ({"hidden_act": "relu"}, "transformers")],
)
def test_every_back_end_takes_int4(backbone, make_checkpoint, changes, backend):
    inputs = {"prompt": "Hi", "sampling": {"max_tokens": 4, "min_tokens": 4}}
    out = testing.run(backbone, inputs, config={"precision": "int4"}, artifact=make_checkpoint(**changes))
    assert (out.diagnostics["completion_tokens"], out.diagnostics["backend"]) == (4, backend)
