"""The kernels for a mixture of experts, against stock torch in higher precision."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)

from msr_kernels.blocks import Blocks
from msr_kernels.cuda.experts import Bank, Groups, Routing, multiply_in, multiply_out, route
from msr_kernels.cuda.product import multiply_gated
from msr_kernels.grouped import Fp4Linear, GroupedLinear, grouped
from msr_kernels.products import Linear, SlicedLinear

DEVICE = torch.device("cuda", 0)
CLAMPED = SimpleNamespace(slope=1.702, limit=0.8)
# Neither is a whole number of tiles or of chunks, as gpt-oss's are not.
EXPERTS, CHOSEN, HIDDEN, INNER = 12, 3, 448, 192
# One for each kind of tile.
COUNTS = (600, 1, 32, 150)


def noise(*size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed)).to(DEVICE, torch.bfloat16)


def error(result, expected):
    return ((result.double() - expected).norm() / expected.norm()).item()


def clamped(y):
    gate, up = y.chunk(2, -1)
    gate = gate.clamp(max=CLAMPED.limit)
    return gate * (CLAMPED.slope * gate).sigmoid() * (up.clamp(-CLAMPED.limit, CLAMPED.limit) + 1)


def product(form, outputs, inputs, seed):
    """With the weights that it stands for. Those in bf16 have no bias."""
    weight, bias = noise(outputs, inputs, seed=seed) * inputs**-0.5, noise(outputs, seed=seed + 99) / 4
    if form in ("plain", "sliced"):
        return (Linear if form == "plain" else SlicedLinear.of)(weight, None), weight.double()
    if form == "MXFP4":
        blocks = Blocks.quantize(weight.cpu(), form)
        return Fp4Linear.of([blocks], DEVICE, bias), blocks.widened().to(DEVICE).double()
    small = GroupedLinear.of(grouped(weight, form, DEVICE), inputs, bias)
    return small, small.widened().double()


def routed(scores, rows, routing):
    sizes = torch.zeros(routing.experts, dtype=torch.int32, device=DEVICE)
    shares = torch.full((routing.chosen + 1, len(rows)), torch.nan, device=DEVICE)
    groups = Groups(sizes, sizes.new_full((routing.experts, len(rows)), -1), shares)
    route(scores, rows, routing, groups)
    return groups


@pytest.mark.parametrize(("experts", "chosen", "normalise"), [(128, 8, True), (60, 4, False)])
def test_each_token_is_filed_under_its_likeliest_experts_and_padding_under_none(experts, chosen, normalise):
    scores = torch.randn(2, 20, 192, generator=torch.Generator().manual_seed(0)).to(DEVICE) - 2
    rows, gains = torch.arange(20, dtype=torch.int32, device=DEVICE), noise(experts).float()
    rows[3], scores[:, 4] = -1, torch.nan
    groups = routed(scores, rows, Routing(experts, chosen, normalise, gains, has_gate=True))
    found = torch.full((chosen * 20,), -1, device=DEVICE)
    for expert, size in enumerate(groups.sizes.tolist()):
        found[groups.members[expert, :size].long()] = expert
    found, usual = found.view(chosen, 20).T, (rows >= 0) & (rows != 4)
    assert groups.sizes.sum() == 19 * chosen and found[3].max() == -1 and found[4].min() >= 0
    shares, best = scores.sum(0)[usual, :experts].softmax(1).topk(chosen)
    shares = shares / shares.sum(1, keepdim=True) if normalise else shares
    assert torch.equal(found[usual], best)
    torch.testing.assert_close(groups.shares[:-1].T[usual], shares * gains[best])
    torch.testing.assert_close(groups.shares[-1, usual], scores.sum(0)[usual, experts].sigmoid())


@pytest.mark.parametrize("form", ["plain", "sliced", "MXFP4", 8, 4])
def test_experts_are_right_and_the_same_for_any_number_of_tokens(form):
    ins, in_weights = zip(*(product(form, 2 * INNER, HIDDEN, n) for n in range(EXPERTS)), strict=True)
    outs, out_weights = zip(*(product(form, HIDDEN, INNER, 50 + n) for n in range(EXPERTS)), strict=True)
    x, results = noise(COUNTS[0], HIDDEN), {}
    scores = torch.randn(1, COUNTS[0], EXPERTS, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    # One expert has several tiles, and one has none.
    scores[..., 2] += 3
    scores[..., 5] -= 99
    for count in COUNTS:
        rows = torch.zeros(count, dtype=torch.int32, device=DEVICE)
        groups = routed(scores[:, :count], rows, Routing(EXPERTS, CHOSEN, True))
        inner, results[count] = (x.new_full((CHOSEN, count, n), torch.nan) for n in (INNER, HIDDEN))
        banks = Bank.of(ins), Bank.of(outs)
        multiply_in(x[:count], banks[0], groups, inner, CLAMPED if form == "MXFP4" else "silu")
        multiply_out(inner, banks[1], groups, results[count])

    def exact(n):
        y = x.double() @ in_weights[n].T + (0 if ins[n].bias is None else ins[n].bias)
        y = clamped(y) if form == "MXFP4" else F.silu(y[:, :INNER]) * y[:, INNER:]
        return y @ out_weights[n].T + (0 if outs[n].bias is None else outs[n].bias)

    shares, best = scores[0].topk(CHOSEN)
    each = torch.stack([exact(n) for n in range(EXPERTS)])[best.T, torch.arange(len(x), device=DEVICE)]
    assert error(results[len(x)], each * shares.softmax(1).T[..., None]) < 5e-3
    assert all(torch.equal(result, results[len(x)][:, :count]) for count, result in results.items())


def test_a_dense_product_takes_the_clamped_activation_too():
    x, (gate_up, weight) = noise(40, 128), product("sliced", 256, 128, 1)
    many, one = (x.new_empty(count, 128) for count in (40, 1))
    for out in (many, one):
        multiply_gated(x[: len(out)], gate_up, out, CLAMPED)
    assert error(many, clamped(x.double() @ weight.T)) < 4e-3
    assert torch.equal(one, many[:1])
