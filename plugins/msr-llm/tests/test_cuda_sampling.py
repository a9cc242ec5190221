"""Drawing tokens on a GPU."""

import numpy as np
import pytest
import torch

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)

from msr_llm._config import Sampling
from msr_llm._engine.cuda.sampling import DeviceSampler, likeliest

DEVICE = torch.device("cuda", 0)
VOCAB = 20011


def noise():
    return torch.randn(VOCAB, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def test_a_draft_is_told_its_likeliest_tokens_and_their_chances():
    logits, out = torch.stack([noise().roll(n) * (4 + n) for n in range(3)]), noise()[:6].view(3, 2)
    likeliest(logits, out)
    chances, tokens = logits.softmax(1).max(1)
    torch.testing.assert_close(out, torch.stack([tokens.float(), chances], 1))


def draws(logits, steps, rows=1, prompt=(0,), eos=(), **options):
    """`[steps, rows]` tokens, each row with its own number as its seed."""
    sampler = DeviceSampler(rows, len(logits), DEVICE)
    for row in range(rows):
        sampler.begin(row, prompt, Sampling(seed=row, **options), eos)
    lines, numbers, drawn = logits.to(DEVICE).repeat(rows, 1), ints(range(rows)), []
    for _ in range(steps):
        sampler(lines, numbers)
        drawn.append(sampler.tokens.device.clone())
    return torch.stack(drawn).cpu()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.4},
        {"temperature": 1.0, "top_k": 7},
        {"temperature": 0.5, "top_p": 0.6},
        {"temperature": 2.0, "top_k": 40, "top_p": 0.3},
        {"temperature": 0.05, "top_k": 5000},
        {"temperature": 1.0, "top_p": 1e-9},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_defines(options):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits = 3 * torch.randn(VOCAB, generator=torch.Generator().manual_seed(0))
    scores = TopKLogitsWarper(options.get("top_k", VOCAB))(None, logits[None] / options["temperature"])
    expected = TopPLogitsWarper(options.get("top_p", 1.0))(None, scores)[0].softmax(0)
    drawn = draws(logits, steps=250, rows=64, **options).flatten()
    assert expected[drawn].min() > 0
    spread = (expected * (1 - expected) / len(drawn)).sqrt()
    assert ((drawn.bincount(minlength=VOCAB) / len(drawn) - expected).abs() < 5 * spread + 3e-4).all()


def test_the_penalty_counts_prompt_and_reply_and_the_end_waits_for_min_tokens():
    logits = torch.full((VOCAB,), -1.0)
    logits[[20010, 5, 3000, 9000, 17]] = torch.tensor([9.0, 8.0, 7.0, 6.0, 5.0])
    drawn = draws(logits, steps=5, prompt=[5], eos=[20010], min_tokens=2, repetition_penalty=2.5)
    assert drawn.flatten().tolist() == [3000, 9000, 20010, 17, 20010]


@pytest.mark.parametrize(("presence", "frequency"), [(0.7, 0), (0, 0.3), (1.1, -0.2)])
def test_presence_and_frequency_penalties_count_only_this_reply(presence, frequency):
    logits, counts, expected = noise(), torch.zeros(VOCAB, device=DEVICE), []
    for _ in range(20):
        expected.append(int((logits - presence * (counts > 0) - frequency * counts).argmax()))
        counts[expected[-1]] += 1
    sampler = DeviceSampler(1, VOCAB, DEVICE)
    for _ in range(2):
        sampler.begin(0, expected[:2], Sampling(presence_penalty=presence, frequency_penalty=frequency), ())
        assert [sampler(logits[None], ints([0])).item() for _ in expected] == expected


def test_the_mask_comes_before_top_k():
    logits, sampler, drawn = (
        torch.linspace(9, 0, VOCAB, device=DEVICE),
        DeviceSampler(2, VOCAB, DEVICE),
        set(),
    )
    bits = np.zeros(-(-VOCAB // 32) * 32, np.uint8)
    bits[[4095, 4096, 9000, 20010]] = 1
    masks = ints(np.packbits(bits, bitorder="little").view(np.int32)[None])
    sampler.begin(1, [0], Sampling(temperature=9, top_k=3, seed=0), (), constrained=True)
    for _ in range(60):
        sampler(logits[None], ints([1]))
        sampler.draw_kept(ints([1]), ints([0]), masks)
        drawn.add(sampler.tokens.device[1].item())
    assert drawn == {4095, 4096, 9000}


def test_tokens_that_tie_at_the_edge_of_top_k_all_stay():
    logits = torch.zeros(VOCAB)
    logits[[1, 4000, 20010]] = 1.0
    assert set(draws(logits, steps=60, temperature=1.0, top_k=2).flatten().tolist()) == {1, 4000, 20010}


def test_logits_that_are_not_numbers_still_give_a_token_of_the_vocabulary():
    drawn = draws(torch.full((VOCAB,), torch.nan), steps=2, temperature=1.0, top_k=5, top_p=0.5)
    assert 0 <= drawn.min() <= drawn.max() < VOCAB
