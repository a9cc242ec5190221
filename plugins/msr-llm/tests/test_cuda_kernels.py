"""Each GPU kernel against stock torch in higher precision."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)

from msr_kernels.cuda.attention import TokenAttention, attend_tiles, cut_tiles
from msr_kernels.cuda.needs import hopper_kernels_run_on
from msr_kernels.cuda.product import multiply, multiply_gated
from msr_kernels.grouped import GroupedLinear, grouped
from msr_kernels.products import Linear, SlicedLinear
from msr_llm._config import Sampling
from msr_llm._engine.cuda.sampling import DeviceSampler, likeliest
from msr_llm._model.layers import Norm, Rotary, Shape, rotate

DEVICE = torch.device("cuda", 0)
VOCAB = 20011


def noise(*size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed)).to(DEVICE, torch.bfloat16)


def poisoned(*size, dtype=torch.float32):
    return torch.full(size, torch.nan, dtype=dtype, device=DEVICE)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def error(result, expected):
    return ((result.double() - expected).norm() / expected.norm()).item()


def product(weight, bits, bias=None):
    """With the weights that it stands for."""
    if bits in ("plain", "sliced"):
        fits = bits == "sliced" and weight.shape[1] % 64 == 0
        return (SlicedLinear.of if fits else Linear)(weight, bias), weight.double()
    small = GroupedLinear.of(grouped(weight, bits, DEVICE), weight.shape[1], bias)
    return small, small.widened().double()


@pytest.mark.usefixtures("any_card")
@pytest.mark.parametrize("bits", ["plain", "sliced", 8, 4])
@pytest.mark.parametrize(
    ("outputs", "inputs", "parts"),
    [(4096, 2048, 1), (2048, 2048, 4), (259, 1000, 2), (259, 960, 2), (260, 960, 2), (28_500, 128, 1)],
)
def test_a_product_is_right_and_the_same_for_any_number_of_tokens(outputs, inputs, parts, bits):
    x, bias = noise(1000, inputs), noise(outputs, seed=2)
    linear, weight = product(noise(outputs, inputs, seed=1), bits, bias)
    results = {count: poisoned(parts, count, outputs) for count in (1, 16, 23, 64, 128, 256, 1000)}
    for count, out in results.items():
        multiply(x[:count], linear, out)
    assert error(results[1000].sum(0), x.double() @ weight.T + bias) < 1e-5
    assert all(torch.equal(out, results[1000][:, :count]) for count, out in results.items())


@pytest.mark.usefixtures("any_card")
@pytest.mark.parametrize("bits", ["plain", "sliced", 8, 4])
def test_a_gated_product_is_right_and_the_same_for_any_number_of_tokens(bits):
    x, (gate_up, weight) = noise(1000, 576), product(noise(2 * 6064, 576, seed=1) / 16, bits)
    results = {count: poisoned(count, 6064, dtype=x.dtype) for count in (1, 23, 64, 128, 256, 1000)}
    for count, out in results.items():
        multiply_gated(x[:count], gate_up, out)
    gate, up = (x.double() @ weight.T).chunk(2, dim=1)
    assert error(results[1000], F.silu(gate) * up) < 4e-3
    assert all(torch.equal(out, results[1000][:count]) for count, out in results.items())


def attention(queries, keys, values, row, start):
    """For consecutive tokens of one row."""
    end = start + len(queries)
    mask = torch.ones(len(queries), end, dtype=torch.bool, device=DEVICE).tril(start)
    q, k, v = queries.transpose(0, 1), keys[row, :, :end], values[row, :, :end]
    return F.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), mask, enable_gqa=True
    ).transpose(0, 1)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(4, 2, 128), (7, 1, 64), (2, 2, 80)])
def test_attention_reads_each_row_to_its_own_length_and_no_further(heads, kv_heads, head_dim):
    positions = [0, 63, 255, 256, 1000, 2999]
    keys, values = (noise(len(positions), kv_heads, 3000, head_dim, seed=seed) for seed in (1, 2))
    for row, position in enumerate(positions):
        keys[row, :, position + 1 :] = values[row, :, position + 1 :] = torch.nan
    queries = noise(200, heads, head_dim) * 2

    attend = TokenAttention(8, heads, head_dim, DEVICE)
    for _ in range(2):
        out = poisoned(8, heads, head_dim, dtype=queries.dtype)
        attend(queries[:8], keys, values, ints([*range(6), -1, -1]), ints([*positions, 0, 0]), out)
        for row, position in enumerate(positions):
            assert error(out[row], attention(queries[row : row + 1], keys, values, row, position)[0]) < 5e-3

    out = poisoned(*queries.shape, dtype=queries.dtype)
    tiles = [*cut_tiles(0, 1, 0, 64), *cut_tiles(64, 4, 865, 136), (0, 0, 0, 0)]
    attend_tiles(queries, keys, values, ints(tiles), out)
    expected = attention(queries[:64], keys, values, 1, 0), attention(queries[64:], keys, values, 4, 865)
    assert error(out, torch.cat(expected)) < 5e-3


def test_attention_over_scattered_pages_gives_the_same_bits():
    keys, values = (noise(2, 2, 1280, 128, seed=seed) for seed in (1, 2))
    table = torch.randperm(40, generator=torch.Generator().manual_seed(0)).to(DEVICE, torch.int32)
    paged = [
        it.unflatten(2, (20, 64)).transpose(1, 2).flatten(0, 1)[table.argsort()] for it in (keys, values)
    ]
    queries, rows, positions = noise(600, 4, 128), ints([0, 1] * 300), ints(range(80, 1280, 2))
    attend, tiles = TokenAttention(600, 4, 128, DEVICE), ints(cut_tiles(0, 1, 601, 600))
    whole, scattered = (poisoned(*queries.shape, dtype=queries.dtype) for _ in range(2))
    # Few tokens share their rows among many programs, and many among few.
    for first in range(0, 600, 4):
        attend(queries[first:][:4], keys, values, rows[first:], positions[first:], whole[first:])
    attend(queries, *paged, rows, positions, scattered, _pages=table.view(2, 20))
    assert torch.equal(scattered, whole)
    attend_tiles(queries, keys, values, tiles, whole)
    attend_tiles(queries, *paged, tiles, scattered, _pages=table.view(2, 20))
    assert torch.equal(scattered, whole)


@pytest.mark.skipif(not hopper_kernels_run_on(DEVICE), reason="needs a Hopper card")
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "parts", "head_norms"),
    [(8, 2, 128, 2, False), (7, 1, 64, 1, True), (8, 1, 128, 4, True), (3, 3, 64, 1, False)],
)
def test_hoppers_attention_rotates_stores_and_sums_alike_in_any_company(
    heads, kv_heads, head_dim, parts, head_norms
):
    from msr_kernels.cuda.hopper.attention import StepAttention

    # Runs of tokens across the edges of a warp's keys, a page and a split.
    starts, length = [0, 50, 500, 1010, 4600], 30
    rows = ints(range(len(starts))).repeat_interleave(length)
    positions = ints([start + n for start in starts for n in range(length)])
    rope = Rotary.plain(head_dim, 1e4).to(DEVICE)(torch.arange(4672, device=DEVICE))
    q_norm, k_norm = (Norm(1 + noise(head_dim, seed=n) / 4, 1e-5) if head_norms else None for n in (3, 4))
    qkv = noise(parts, len(rows), (heads + 2 * kv_heads) * head_dim).float() / parts**0.5
    q, k, v = qkv.sum(0).unflatten(1, (-1, head_dim)).split([heads, kv_heads, kv_heads], 1)
    q, k = (
        rotate(norm(it) if norm else it, *(table[positions] for table in rope)).bfloat16()
        for it, norm in ((q, q_norm), (k, k_norm))
    )
    whole = [noise(len(starts), kv_heads, 4672, head_dim, seed=seed) for seed in (1, 2)]
    table = torch.randperm(len(starts) * 73, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    for row, start in enumerate(starts):
        whole[0][row, :, start:] = whole[1][row, :, start:] = torch.nan
    paged = [it.unflatten(2, (-1, 64)).transpose(1, 2).flatten(0, 1)[table.argsort()] for it in whole]
    whole[0][rows, :, positions], whole[1][rows, :, positions] = k, v.bfloat16()

    shape = Shape(0, 0, 0, 1, heads, kv_heads, head_dim, 1e-5)
    attend = StepAttention(shape, len(rows), rope, table.int().view(len(starts), -1))
    layer = SimpleNamespace(q_norm=q_norm, k_norm=k_norm)
    together = poisoned(*q.shape, dtype=q.dtype)
    attend(layer, qkv, *(it.clone() for it in paged), together, rows, positions, rows_repeat=True)
    for row, start in enumerate(starts):
        own = slice(row * length, (row + 1) * length)
        assert error(together[own], attention(q[own], *whole, row, start)) < 5e-3
    for step in range(length):
        own = ints([*range(step, len(rows), length), 0])
        inputs = qkv[:, own], torch.cat([rows[own[:-1]], ints([-1])]), positions[own]
        out = poisoned(len(own), heads, head_dim, dtype=q.dtype)
        attend(layer, inputs[0], *paged, out, *inputs[1:], rows_repeat=False)
        assert torch.equal(out[:-1], together[own[:-1]])
        assert out[-1].isnan().all()


def test_a_draft_is_told_its_likeliest_tokens_and_their_chances():
    logits, out = 4 * noise(3, VOCAB, 2).float().sum(2), poisoned(3, 2)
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
    logits, counts, expected = noise(VOCAB, 2).float().sum(1), torch.zeros(VOCAB, device=DEVICE), []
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
