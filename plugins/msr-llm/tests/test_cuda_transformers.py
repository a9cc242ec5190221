"""Models that run through transformers on a GPU, in our graphs and outside them."""

import pytest
import torch
import transformers

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)

from msr_framework import testing
from msr_framework.modeling import Tensors
from msr_llm._config import Sampling
from msr_llm._engine.backend import Feed
from msr_llm._engine.cuda.backend import CudaBackend
from msr_llm._engine.through_transformers.open import open_model

DEVICE = torch.device("cuda", 0)
PROMPTS = [list(range(5, 45)), [7, 3]]
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "head_dim": 64}
SIZES |= {"initializer_range": 0.08}
OWN_HEADS = {"head_dim": ..., "num_key_value_heads": ...}
WINDOWS = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"], "pad_token_id": 256}
CHANGES = {
    "olmo2": {},
    "gpt2": OWN_HEADS,
    "vaultgemma": WINDOWS | {"attn_logit_softcapping": 2.0},
    # It attends twice in a layer, and then uses both results.
    "diffllama": {},
}


@pytest.fixture
def lane():
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream(DEVICE)):
        yield
    torch.cuda.synchronize()


def replies(backend, prompts):
    """Three greedy tokens for each prompt, decoded together, and the logits that follow them."""
    drawn = []
    for row, prompt in enumerate(prompts):
        backend.begin(row, prompt, Sampling(), frozenset())
        assert backend.reserve(row, 0, len(prompt) + 3)
    feeds = [Feed(row, 0, prompt) for row, prompt in enumerate(prompts)]
    for _ in range(3):
        drawn.append(backend.step(feeds))
        feeds = [Feed(it.row, it.start + len(it.tokens), [drawn[-1][it.row]]) for it in feeds]
    return list(zip(*drawn, strict=True)), backend._passes.logits[: len(prompts)].cpu()


@pytest.mark.usefixtures("lane")
@pytest.mark.parametrize(
    ("family", "precision", "most"),
    [*((family, "bf16", 0.04) for family in CHANGES), ("olmo2", "int8", 0.06), ("olmo2", "int4", 0.4)],
)
def test_a_step_is_a_graph_whose_logits_are_near_transformers(
    make_checkpoint, reference_logits, caplog, family, precision, most
):
    folder = make_checkpoint(family, **SIZES | CHANGES[family])
    model = open_model(
        transformers.AutoConfig.from_pretrained(folder), Tensors(folder), DEVICE, precision, 512
    )
    backend = model.backend(64, 2, None)
    assert isinstance(backend, CudaBackend), caplog.text
    drawn, logits = replies(backend, PROMPTS)
    for prompt, tokens, found in zip(PROMPTS, drawn, logits, strict=True):
        expected = reference_logits(folder, [*prompt, *tokens])[-1]
        assert (found - expected).norm() < most * expected.norm()
    if family == "olmo2":
        assert torch.equal(replies(backend, PROMPTS[:1])[1][0], logits[0])
    backend.close()


def test_a_model_that_no_graph_can_hold_runs_outside_one_and_spoils_nothing(
    backbone, make_checkpoint, caplog
):
    request = {"prompt": "Hi", "sampling": {"max_tokens": 4, "min_tokens": 4}}
    for family, changes in (
        ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2, "head_dim": ...}),
        ("olmo2", {}),
    ):
        caplog.clear()
        folder = make_checkpoint(family, **SIZES | changes)
        out = testing.run(backbone, request, config={"max_seq": 32}, artifact=folder, device="cuda")
        assert (out.diagnostics["completion_tokens"], out.diagnostics["backend"]) == (4, "transformers")
        assert ("its own attention" in caplog.text) == (family == "olmoe")
