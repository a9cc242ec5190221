"""Each GPU kernel against stock torch in higher precision."""

from functools import partial
from types import SimpleNamespace

import attrs
import pytest
import torch
import torch.nn.functional as F

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)

from msr_kernels.cuda import needs
from msr_kernels.cuda.attention import Heads, cut_tiles
from msr_kernels.cuda.heads import Attention
from msr_kernels.cuda.norm import GIVEN, SAMPLED, add_norm, cap_logits, embed, normed
from msr_kernels.cuda.product import multiplied, multiplied_gated, multiply, multiply_gated
from msr_kernels.grouped import GroupedLinear, grouped
from msr_kernels.products import Linear, SlicedLinear

DEVICE = torch.device("cuda", 0)
ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh")}


@pytest.fixture(params=["this card's kernels", "Triton alone"])
def any_kernels(request, monkeypatch):
    if request.param == "Triton alone":
        monkeypatch.setattr(needs, "hopper_kernels_run_on", lambda _: False)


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


@pytest.mark.usefixtures("any_kernels")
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


@pytest.mark.usefixtures("any_kernels")
@pytest.mark.parametrize("bits", ["plain", "sliced", 8, 4])
def test_a_gated_product_is_right_and_the_same_for_any_number_of_tokens(bits):
    x, (gate_up, weight) = noise(1000, 576), product(noise(2 * 6064, 576, seed=1) / 16, bits)
    results = {count: poisoned(count, 6064, dtype=x.dtype) for count in (1, 23, 64, 128, 256, 1000)}
    for count, out in results.items():
        multiply_gated(x[:count], gate_up, out)
    gate, up = (x.double() @ weight.T).chunk(2, dim=1)
    assert error(results[1000], F.silu(gate) * up) < 4e-3
    assert all(torch.equal(out, results[1000][:count]) for count, out in results.items())


@pytest.mark.parametrize(
    ("activation", "biased"), [("silu", True), ("gelu", False), ("gelu_tanh", False), ("gelu_tanh", True)]
)
def test_each_activation_is_rounded_once_and_alike_for_any_number_of_tokens(activation, biased):
    x, bias = noise(100, 128), noise(400, seed=2) if biased else None
    gate_up, weight = product(noise(400, 128, seed=1) / 4, "sliced", bias)
    gate, up = (x.double() @ weight.T + (bias if biased else 0)).chunk(2, dim=1)
    result = multiplied_gated(x, gate_up, activation)
    # So near that one GELU would not pass for the other.
    torch.testing.assert_close(result.double(), ACTIVATIONS[activation](gate) * up, rtol=2**-8, atol=5e-5)
    assert torch.equal(multiplied_gated(x[:3], gate_up, activation), result[:3])


@pytest.mark.parametrize(("bits", "inputs"), [("sliced", 128), ("sliced", 1024), ("plain", 100), (8, 512)])
def test_a_product_that_allocates_takes_any_leading_dimensions_and_strides(bits, inputs):
    x, bias = noise(inputs, 2, 25).permute(1, 2, 0), noise(72, seed=2)
    linear, weight = product(noise(72, inputs, seed=1), bits, bias)
    result, expected = multiplied(x, linear), x.double() @ weight.T + bias
    assert result.dtype == x.dtype
    assert error(result, expected) < 4e-3
    assert error(multiplied(x[1, 7].float(), linear), expected[1, 7]) < 1e-5
    assert torch.equal(multiplied(x[1, 7], linear), result[1, 7])
    assert multiplied(x[:0], linear).shape == (0, 25, 72)
    with pytest.raises(ValueError, match=f"takes {inputs} inputs"):
        multiplied(x[..., 1:], linear)


def norm_of(size, seed, offset=0.0):
    return SimpleNamespace(weight=1 - offset + noise(size, seed=seed) / 4, eps=0.1 * seed, offset=offset)


def exactly_normed(x, norm):
    return F.rms_norm(x.double(), norm.weight.shape, norm.weight.double() + norm.offset, norm.eps)


@pytest.mark.parametrize(
    ("offset", "after", "gain"), [(0.0, False, 1.0), (1.0, True, 0.5), (0.0, False, 0.2)]
)
def test_an_update_is_summed_normed_and_scaled_on_its_way_into_the_stream(offset, after, gain):
    stream, update, out = noise(3, 2560).float(), noise(4, 3, 2560, seed=1).float(), noise(3, 2560)
    norm, after = norm_of(2560, 2, offset), norm_of(2560, 3, offset) if after else None
    expected = stream + gain * (exactly_normed(update.sum(0), after) if after else update.double().sum(0))
    add_norm(stream, norm, out, update, after, gain)
    assert error(stream, expected) < 1e-6
    assert error(out, exactly_normed(expected, norm)) < 4e-3


def test_a_norm_that_allocates_takes_any_strides():
    norm = norm_of(96, 1, offset=1.0)
    for x in (noise(5, 1, 300)[..., 104:200], noise(96, 5).T, noise(2, 3, 96).transpose(0, 1)):
        assert error(normed(x, norm.weight, norm.eps, norm.offset), exactly_normed(x, norm)) < 4e-3


def test_the_embeddings_gain_is_for_tokens_and_not_for_what_is_given():
    table, out = noise(9, 48), torch.ones(4, 48, device=DEVICE)
    embed(table, ints([7, GIVEN.value, SAMPLED.value, 2]), ints([0, 0, 1, -1]), ints([0, 5]), out, 3.0)
    assert out.tolist() == [
        (3 * table[7].float()).tolist(),
        [1] * 48,
        (3 * table[5].float()).tolist(),
        [0] * 48,
    ]


def test_logits_are_multiplied_and_then_capped():
    logits = noise(2, 3001).float() ** 9
    expected = (logits.double() / 2 / 30).tanh() * 30
    cap_logits(logits, 0.5, 30.0)
    torch.testing.assert_close(logits.double(), expected, rtol=0, atol=3e-5)


# Heads, heads of keys, their width, and what else a layer has.
LAYERS = {
    "plain": (8, 2, 128, {}),
    "64, normed": (7, 1, 64, {"offset": 0.0}),
    "80, partly turned": (2, 2, 80, {"turned": 16, "window": 100}),
    "96, not turned": (2, 1, 96, {"turned": 0, "scale": 0.2}),
    "128, partly turned": (3, 1, 128, {"turned": 48, "offset": 1.0, "window": 5}),
    "256": (4, 2, 256, {"offset": 1.0, "window": 700, "scale": 0.1}),
    "256, capped": (2, 1, 256, {"cap": 2.0}),
    "512": (2, 1, 512, {"turned": 64, "offset": 0.0, "window": 600}),
    "64, with sinks": (8, 1, 64, {"sinks": True}),
    "256, gated": (4, 1, 256, {"gated": True, "turned": 32, "offset": 1.0}),
    "512, keys as values": (8, 1, 512, {"values_are_keys": True, "v_norm": True, "offset": 0.0}),
}
# Runs of tokens across the edges of a warp's keys, a page, a split and a window.
STARTS, RUN, LONGEST = [0, 60, 508, 760, 2300], 8, 2432


class Case:
    """A layer whose cache holds each row up to its start, and the exact attention of the next tokens."""

    def __init__(self, layer, starts, run, shift=0):
        count, kv_heads, width, extra = LAYERS[layer]
        self.rows = ints(range(len(starts))).repeat_interleave(run)
        self.places = ints([start + n for start in starts for n in range(run)])
        gated, same = extra.get("gated", False), extra.get("values_are_keys", False)
        self.projected = count * (1 + gated), kv_heads, 0 if same else kv_heads
        self.qkv = noise(2, len(self.rows), sum(self.projected) * width).float() * 0.7
        angles = noise(LONGEST + shift, extra.get("turned", width // 2), seed=5).float()
        norms = tuple(norm_of(width, n, extra["offset"]) for n in (3, 4)) if "offset" in extra else None
        if norms:
            norms[1].eps = norms[0].eps
        whole = [noise(len(starts), kv_heads, LONGEST, width, seed=seed) for seed in (1, 2)]
        for row, start in enumerate(starts):
            whole[0][row, :, start:] = whole[1][row, :, start:] = torch.nan
        options = {name: extra.get(name) for name in ("window", "scale", "cap")}
        options["sinks"] = 5 + noise(count, seed=6).float() if "sinks" in extra else None
        options["v_norm"] = norm_of(width, 7) if "v_norm" in extra else None
        options |= {"gated": gated, "values_are_keys": same}
        self.whole = Heads(count, *whole, rope=(angles.cos(), angles.sin()), norms=norms, **options)
        self.paged = self._scattered(starts)
        self.expected = self._exact(angles[self.places + shift].double()[:, None])
        self.attention = Attention([self.whole], len(self.rows), len(self.rows))

    def _scattered(self, starts):
        """Pages behind a window are gone: their entries lead to one that holds no numbers."""
        heads, count = self.whole, len(starts) * LONGEST // 64
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0)).to(DEVICE)
        keys, values = (
            it.unflatten(2, (-1, 64)).transpose(1, 2).flatten(0, 1)[order.argsort()]
            for it in (heads.keys, heads.values)
        )
        table = order.int().view(len(starts), -1)
        for row, start in enumerate(starts):
            table[row, : max(start + 1 - (heads.window or LONGEST), 0) // 64] = table[0, -1]
        return attrs.evolve(heads, keys=keys, values=values, pages=table)

    def _exact(self, angles):
        heads, half = self.whole, angles.shape[-1]
        projected = self.qkv.double().sum(0).unflatten(1, (-1, heads.head_dim))
        q, k, v = projected.split(self.projected, 1)
        turning, gates = ([q[:, ::2], k], q[:, 1::2].sigmoid()) if heads.gated else ([q, k], 1)
        v = k if heads.values_are_keys else v
        v = exactly_normed(v, heads.v_norm) if heads.v_norm else v
        for n, x in enumerate(turning):
            x = exactly_normed(x, heads.norms[n]) if heads.norms else x
            low, high, rest = x.split([half, half, heads.head_dim - 2 * half], -1)
            cos, sin = angles.cos(), angles.sin()
            turning[n] = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).bfloat16()
        keys, values, results = heads.keys.double(), heads.values.double(), []
        keys[self.rows, :, self.places], values[self.rows, :, self.places] = turning[1].double(), v
        for q, row, place in zip(turning[0].double(), self.rows.tolist(), self.places.tolist(), strict=True):
            seen = slice(max(place + 1 - (heads.window or LONGEST), 0), place + 1)
            scores = q.unflatten(0, (heads.kv_heads, -1)) @ keys[row, :, seen].mT
            scores *= heads.scale or heads.head_dim**-0.5
            scores = (scores / heads.cap).tanh() * heads.cap if heads.cap else scores
            if heads.sinks is not None:
                scores = torch.cat([scores, heads.sinks.view(heads.kv_heads, -1, 1)], -1)
            weights = scores.softmax(-1)[..., : seen.stop - seen.start]
            results.append((weights @ values[row, :, seen]).flatten(0, 1))
        return torch.stack(results) * gates

    def fresh(self, heads):
        return attrs.evolve(heads, keys=heads.keys.clone(), values=heads.values.clone())

    def worst(self, result):
        return max(map(error, result, self.expected)) if result.isfinite().all() else torch.inf


@pytest.mark.usefixtures("any_kernels")
@pytest.mark.parametrize("layer", LAYERS)
def test_decoding_attends_within_the_window_and_alike_in_any_company(layer):
    case = Case(layer, STARTS, RUN)
    together = case.attention.decode(
        case.fresh(case.paged), case.qkv, rows=case.rows, places=case.places
    ).clone()
    assert case.worst(together) < 6e-3
    for step in range(RUN):
        own = ints([*range(step, len(case.rows), RUN), 0])
        rows, qkv = torch.cat([case.rows[own[:-1]], ints([-1])]), case.qkv[:, own].contiguous()
        alone = case.attention.decode(case.paged, qkv, rows=rows, places=case.places[own], rows_repeat=False)
        assert torch.equal(alone[:-1], together[own[:-1]])


@pytest.mark.parametrize("layer", LAYERS)
def test_a_prompt_attends_within_the_window_and_alike_wherever_it_is_cut(layer):
    starts = [0, 730]
    case = Case(layer, starts, 80)
    results = []
    for cut in (80, 23):
        tiles = [(0, 0, 0, 0)]
        for row, start in enumerate(starts):
            tiles += cut_tiles(80 * row, row, start, cut) + cut_tiles(
                80 * row + cut, row, start + cut, 80 - cut
            )
        inputs = {"rows": case.rows, "places": case.places, "tiles": ints(tiles)}
        results.append(case.attention.read(case.fresh(case.paged), case.qkv, **inputs).clone())
    assert case.worst(results[0]) < 6e-3
    assert torch.equal(*results)


def test_tokens_may_see_ahead_in_a_cache_that_another_layer_wrote():
    case, zeros = Case("80, partly turned", [730], 80), ints([0] * 80)
    inputs = {"rows": case.rows, "places": case.places, "tiles": ints(cut_tiles(0, 0, 730, 80))}
    case.attention.read(case.whole, case.qkv, **inputs)
    borrower, q = attrs.evolve(case.whole, borrows=True, rope=None), case.qkv[:1, :, :160].bfloat16()
    result = case.attention.read(borrower, q.contiguous(), ahead=zeros + 809, **inputs)
    k, v = (it[0, :, :810].double() for it in (borrower.keys, borrower.values))
    seen = torch.arange(810, device=DEVICE) > case.places[:, None] - borrower.window
    expected = F.scaled_dot_product_attention(q.double().view(80, 2, 80).transpose(0, 1), k, v, seen)
    assert error(result, expected.transpose(0, 1)) < 6e-3


@pytest.mark.parametrize("paged", [False, True])
def test_decoding_takes_given_angles_and_a_projection_in_bf16(paged):
    case = Case("256", STARTS, 1, shift=9)
    qkv = case.qkv.sum(0, keepdim=True).bfloat16()
    inputs = {"rows": case.rows, "places": case.places, "angles": case.places + 9}
    assert case.worst(case.attention.decode(case.paged if paged else case.whole, qkv, **inputs)) < 0.015
