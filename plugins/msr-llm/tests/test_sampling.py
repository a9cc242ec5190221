import pytest
import torch
import transformers

from msr_llm._backend import Feed
from msr_llm._checkpoint import Checkpoint
from msr_llm._config import Sampling
from msr_llm._cpu import _step
from msr_llm._cpu._native import NativeBackend
from msr_llm._cpu._weights import PackedWeights
from msr_llm._decoder import Decoder
from msr_llm._portable import PortableBackend

ROWS = 100


@pytest.fixture(scope="module", params=["portable", *_step.instruction_sets()])
def backend(request, make_checkpoint):
    checkpoint = Checkpoint(make_checkpoint(num_hidden_layers=1))
    if request.param == "portable":
        return PortableBackend(Decoder(checkpoint, "fp32", torch.device("cpu")), checkpoint.rope(4), ROWS)
    return NativeBackend(PackedWeights(checkpoint, request.param), checkpoint.rope(4), ROWS, 2)


def draw(backend, rounds, prompt=(7,), eos=frozenset(), **options):
    """Tokens drawn again and again from the same logits, a row of them for each round."""
    for row in range(ROWS):
        backend.begin(row, prompt, Sampling(seed=row, **options), eos)
    return torch.tensor([backend.step([Feed(row, 0, [7]) for row in range(ROWS)]) for _ in range(rounds)])


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.3},
        {"temperature": 1.5, "top_k": 5},
        {"temperature": 0.7, "top_p": 0.4},
        {"temperature": 1.0, "top_k": 12, "top_p": 0.7},
        {"temperature": 0.3, "top_k": 10**12},
        {"temperature": 1.0, "top_p": 1e-9},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(backend, options):
    scores = backend.forward([Feed(0, 0, [7])])[0][None] / options["temperature"]
    scores = transformers.TopKLogitsWarper(options.get("top_k", 259))(None, scores)
    expected = (
        transformers.TopPLogitsWarper(options.get("top_p", 1.0))(None, scores)[0].softmax(0) * 15 * ROWS
    )
    counts = draw(backend, 15, **options).flatten().bincount(minlength=259)
    assert not counts[expected == 0].any()
    assert ((counts - expected).abs() < 4.5 * expected.sqrt() + 3).all()


def test_the_penalty_covers_the_prompt_and_the_reply(backend):
    ranked = backend.forward([Feed(0, 0, [7])])[0].argsort(descending=True).tolist()
    assert draw(backend, 3, prompt=ranked[:2], repetition_penalty=50)[:, 0].tolist() == ranked[2:5]


def test_the_end_token_is_barred_until_min_tokens(backend):
    best, second = backend.forward([Feed(0, 0, [7])])[0].topk(2).indices.tolist()
    assert draw(backend, 3, eos=frozenset([best]), min_tokens=2)[:, 0].tolist() == [second, second, best]


def test_requests_without_a_seed_differ(backend):
    for row in range(ROWS):
        backend.begin(row, [7], Sampling(temperature=5), frozenset())
    assert len(set(backend.step([Feed(row, 0, [7]) for row in range(ROWS)]))) > 20
