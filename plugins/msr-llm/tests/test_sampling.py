import numpy as np
import pytest
import torch
import transformers

from msr_kernels import cpu
from msr_llm._config import Sampling
from msr_llm._engine.backend import Feed

ROWS = 100


@pytest.fixture(scope="module", params=["fp32", *cpu.instruction_sets()])
def backend(request, make_checkpoint, open_backend):
    return open_backend(make_checkpoint(num_hidden_layers=1), request.param, 4, ROWS)


def mask(tokens):
    bits = np.zeros(9 * 32, np.uint8)
    bits[list(tokens)] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


def draw(backend, rounds, prompt=(7,), eos=frozenset(), allowed=None, **options):
    """Tokens drawn again and again from the same logits, a row of them for each round."""
    for row in range(ROWS):
        backend.begin(row, prompt, Sampling(seed=row, **options), eos, constrained=allowed is not None)
    feeds = [Feed(row, 0, [7], allowed=allowed and mask(allowed)) for row in range(ROWS)]
    return torch.tensor([backend.step(feeds) for _ in range(rounds)])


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


@pytest.mark.parametrize(("presence", "frequency"), [(0.7, 0), (0, 0.3), (1.1, -0.2), (-0.5, 0.4)])
def test_presence_and_frequency_penalties_count_only_the_reply(backend, presence, frequency):
    logits, counts, expected = backend.forward([Feed(0, 0, [7])])[0], torch.zeros(259), []
    for _ in range(12):
        expected.append(int((logits - presence * (counts > 0) - frequency * counts).argmax()))
        counts[expected[-1]] += 1
    assert len(set(expected)) > 1
    # Twice, since a row's counts must not outlast its request.
    for _ in range(2):
        drawn = draw(backend, 12, expected[:2], presence_penalty=presence, frequency_penalty=frequency)
        assert drawn[:, 0].tolist() == expected


def test_the_mask_comes_before_top_k_and_top_p(backend):
    ranked = backend.forward([Feed(0, 0, [7])])[0].argsort(descending=True).tolist()
    allowed = ranked[100:]
    assert set(draw(backend, 2, allowed=allowed, temperature=2, top_k=3).flatten().tolist()) == set(
        allowed[:3]
    )
    assert draw(backend, 1, allowed=allowed, temperature=1, top_p=1e-6).unique().tolist() == allowed[:1]
    assert draw(backend, 2, allowed=[31, 32, 258], temperature=50).unique().tolist() == [31, 32, 258]


def test_a_mask_holds_for_one_draw_of_one_row(backend):
    best = int(backend.forward([Feed(0, 0, [7])])[0].argmax())
    for row in (0, 1):
        backend.begin(row, [7], Sampling(), frozenset(), constrained=row == 1)
    assert backend.step([Feed(0, 0, [7]), Feed(1, 0, [7], allowed=mask([best ^ 1]))]) == [best, best ^ 1]
    assert backend.step([Feed(0, 0, [7]), Feed(1, 0, [7])]) == [best, best]


def test_a_mask_of_only_end_tokens_wins_over_min_tokens(backend):
    ranked = backend.forward([Feed(0, 0, [7])])[0].argsort(descending=True).tolist()
    options = {"eos": frozenset(ranked[3:5]), "min_tokens": 5}
    assert draw(backend, 1, allowed=ranked[3:5], **options).unique().tolist() == [ranked[3]]
    assert draw(backend, 1, allowed=ranked[3:6], **options).unique().tolist() == [ranked[5]]
