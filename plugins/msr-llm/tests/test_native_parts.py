"""The native step on descriptions of our own, against the same parts called in torch."""

import math
import zlib
from functools import partial

import attrs
import pytest
import torch

from msr_kernels import cpu
from msr_kernels.blocks import Blocks
from msr_llm._engine.backend import Feed, Unfit
from msr_llm._engine.native.backend import NativeBackend
from msr_llm._engine.native.weights import PackedWeights, pack
from msr_llm._engine.portable.backend import PortableBackend
from msr_llm._model.experts import Mixture, SharedExpert
from msr_llm._model.family import Family, Transformer
from msr_llm._model.layers import Clamped, GatedMlp, InputGate, Layer, Norm, Rotary, Shape, capped
from msr_llm._model.stack import LayerInputs, Stack
from msr_llm._model.states import DeltaRule, ShortConv, StateLayer
from msr_llm._model.weights import Weights

SHAPE = Shape(vocab=100, hidden=64, intermediate=96, layers=2, heads=4, kv_heads=2, head_dim=32, eps=1e-5)
TOKENS = torch.randint(100, (200,), generator=torch.Generator().manual_seed(0)).tolist()
CPU = torch.device("cpu")
every_instruction_set = pytest.mark.parametrize("instructions", cpu.instruction_sets())


class Seeded:
    """Has every tensor, and its matrices in blocks if `kind` is given."""

    def __init__(self, kind=None):
        self._kind = kind

    def __contains__(self, name):
        return True

    def matrix(self, name, *shape):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        if len(shape) == 1:
            return 0.3 * values + ("norm" in name)
        values /= shape[1] ** 0.5
        return Blocks.quantize(values, self._kind) if self._kind else values

    def read(self, name, *shape):
        found = self.matrix(name, *shape)
        return found.widened() if isinstance(found, Blocks) else found


class Described(Family):
    """Each argument is one layer's options, `inputs` has those of `LayerInputs`, and `whole` the model's."""

    def __init__(self, *layers, inputs=None, **whole):
        self.shape, self.options, self.whole = attrs.evolve(SHAPE, layers=len(layers)), layers, whole
        self.inputs = inputs

    def load(self, weights):
        layers = [Maker(weights, n).layer(self.shape, **options) for n, options in enumerate(self.options)]
        stack = Stack(self.shape, layers, Norm(weights.read("norm", 64), 0.1, 0.5), Rotary.plain(32, 1e4))
        if self.inputs is not None:
            own, width = Maker(weights, "own"), 32 * len(layers)
            parts = weights.embedding("own", 100, width), own.linear("product", width), own.norm("norm", 32)
            stack = attrs.evolve(stack, inputs=LayerInputs(*parts, **self.inputs))
        head = weights.linear({"head": 100}, 64, bias=True)
        return Transformer(weights.embedding("table", 100, 64), stack, head, **self.whole)


@attrs.define
class Maker:
    """Of the parts of layer `n`."""

    weights: Weights
    n: int
    bias: bool = False
    offset: float = 0

    def values(self, name, *shape):
        return self.weights.read(f"{self.n}.{name}", math.prod(shape)).view(shape)

    def norm(self, name, size=64, gain=1):
        # Each has an epsilon of its own, large enough to show.
        return Norm(gain * self.values(f"{name}.norm", size) - self.offset, 0.01 * len(name), self.offset)

    def linear(self, name, outputs, inputs=64):
        return self.weights.linear({f"{self.n}.{name}": outputs}, inputs, self.bias)

    def mlp(self, inner, activation):
        return GatedMlp(self.linear("gate_up", 2 * inner), self.linear("down", 64, inner), activation)

    def mixture(self, count, chosen, activation="silu", having=(), dtype=torch.float32, **more):
        """`having` names its optional tensors and norms."""
        parts = {
            "router_bias": self.values("router_bias", count),
            "gains": 1 + self.values("gains", count),
            "before": 1 + self.values("before", 64),
            "after": self.norm("after"),
        }
        shared = {
            "gate": self.values("shared gate", 1, 64),
            "before": 1 + self.values("shared before", 64),
            "after": self.norm("shared after"),
        }
        if shared := {name: it for name, it in shared.items() if f"shared {name}" in having}:
            more["shared"] = SharedExpert(self.mlp(96, "gelu"), **shared)
        experts = self.weights.experts(f"{self.n}.", count, 64, 32, activation)
        router = self.values("router", count, 64).to(dtype).float()
        return Mixture(
            router, experts, chosen, **{name: parts[name] for name in parts.keys() & having}, **more
        )

    def conv(self, channels, taps):
        into, out = self.linear("into", 3 * channels), self.linear("out", 64, channels)
        bias = self.values("tap_bias", channels) if self.bias else None
        return ShortConv(into, self.values("taps", channels, taps), out, bias)

    def delta(self, key_heads, key_dim, heads, width, tiled=False):
        channels = 2 * key_heads * key_dim + heads * width
        sizes = {"qkv": channels, "gates": heads * width, "strengths": heads, "steps": heads}
        into = self.weights.linear({f"{self.n}.{name}": size for name, size in sizes.items()}, 64)
        taps, decay = 2 * self.values("taps", channels, 4), -self.values("decay", heads).abs()
        rest = (
            self.values("step_bias", heads),
            self.norm("result", width),
            self.linear("out", 64, heads * width),
        )
        return DeltaRule(into, taps, decay, *rest, key_heads, key_dim, heads, width, tiled)

    def layer(self, shape, sizes=None, norms=(), offset=0, bias=False, activation="silu", loud=1, **more):
        shape, self.bias, self.offset = attrs.evolve(shape, **sizes or {}), bias, offset
        first, second = self.norm("attention_norm"), self.norm("mlp_norm", gain=loud)
        mixture = more.pop("mixture", None)
        mlp = self.mlp(shape.intermediate, activation) if mixture is None else self.mixture(**mixture)
        if "conv" in more or "delta" in more:
            mixer = self.conv(*more["conv"]) if "conv" in more else self.delta(*more["delta"])
            return StateLayer(self.n, first, mixer, second, mlp)
        if more.get("sinks"):
            more["sinks"] = 6 * self.values("sinks", shape.heads)
        if gate := more.get("input_gate"):
            products = self.linear("input gate", 32), self.linear("input down", 64, 32)
            more["input_gate"] = InputGate(*products, self.norm("input"), gate)
        parts = {"q_norm": None, "k_norm": None, "out": self.linear("out", 64, shape.heads * shape.head_dim)}
        parts |= {name: self.norm(name, 64 if "after" in name else shape.head_dim) for name in norms}
        parts |= {"attention_norm": first, "mlp_norm": second, "mlp": mlp}
        layer = Layer(index=self.n, shape=shape, qkv=None, **parts | more)
        return attrs.evolve(layer, qkv=self.linear("qkv", sum(layer.qkv_heads) * shape.head_dim))


def sized(heads, kv_heads, head_dim, **more):
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim} | more
    return {"sizes": sizes, "rotary": Rotary.plain(head_dim, 100)}


ALL_NORMS = ("q_norm", "k_norm", "after_attention", "after_mlp")
NEAR, FAR = Rotary.plain(24, 1e4).frequencies, Rotary.plain(24, 50).frequencies
EVERYTHING = Described(
    {"window": 7, "norms": ALL_NORMS, "offset": 1, "activation": "gelu_tanh", "cap": 1.5, "bias": True},
    sized(3, 1, 96, intermediate=32) | {"scale": 0.2, "gain": 0.6, "activation": "gelu"},
    sized(2, 2, 64) | {"window": 40},
    {"window": 7, "rotary": Rotary(NEAR, 1.2, far=(128, FAR))},
    embedding_gain=8,
    logit_gain=3,
    logit_cap=4,
)
ALL_OF_A_MIXTURE = ("router_bias", "gains", "before", "after", "shared gate", "shared before", "shared after")
HYBRID = Described(
    {"delta": (2, 32, 4, 80), "mixture": {"count": 9, "chosen": 3, "having": ALL_OF_A_MIXTURE}},
    sized(6, 1, 32) | {"window": 20, "gated": True, "sinks": True, "input_gate": "gelu_tanh"},
    {"conv": (64, 3), "mixture": {"count": 4, "chosen": 2, "activation": Clamped(1.7, 0.8)}},
    sized(2, 1, 32) | {"window": 20, "shares": 1, "input_gate": "silu", "stream_gain": 0.7},
    inputs={},
)
DESCRIPTIONS = {
    "heads": Described(sized(1, 1, 512), sized(5, 1, 80, intermediate=48), sized(6, 3, 96), sized(4, 1, 256)),
    "ropes": Described({"rotary": Rotary(NEAR[:5], 1.3)}, {"rotary": Rotary(torch.empty(0))}, {}),
    "longrope": Described({"rotary": Rotary(NEAR, far=(255, FAR))}, {"rotary": Rotary(NEAR, far=(256, FAR))}),
    "windows": Described({"window": 1}, {}, {"window": 32}, {"window": 33}, {"window": 5}, {"window": 999}),
    "scores": Described({"scale": 0.5}, {"scale": 0.6, "cap": 2}),
    "norms": Described({"norms": ALL_NORMS, "offset": 1}, {"norms": ["after_mlp"], "gain": 0.3}, {"gain": 2}),
    "activations": Described({"activation": "gelu", "bias": True}, {"activation": "gelu_tanh", "bias": True}),
    "gains": Described({}, embedding_gain=8, logit_gain=0.25),
    # Its feed-forward part and its stream hold values far past fp16's largest, as Gemma's do.
    "loud": Described({"loud": 2000, "activation": "gelu_tanh"}, {"loud": 2000, "activation": "gelu"}, {}),
    "everything": EVERYTHING,
    "sinks and gates": Described(
        {"sinks": True, "window": 3}, sized(5, 1, 48) | {"gated": True, "sinks": True, "norms": ALL_NORMS}
    ),
    "a key for each head": Described(sized(3, 3, 48) | {"gated": True, "norms": ALL_NORMS, "cap": 2}),
    "values": Described({"norms": ["v_norm"]}, {"values_are_keys": True, "norms": [*ALL_NORMS, "v_norm"]}),
    "shared caches": Described(
        {"window": 9}, {}, {"shares": 0, "window": 9}, {}, {"shares": 1, "norms": ["q_norm"]}, {"shares": 3}
    ),
    "own inputs": Described(
        {"input_gate": "gelu_tanh", "stream_gain": 0.5},
        {"stream_gain": 3},
        {"input_gate": "silu", "shares": 0, "gain": 0.5},
        inputs={"table_gain": 5, "product_gain": 0.2, "gain": 0.7, "stand_ins": {TOKENS[4]: 1, TOKENS[9]: 2}},
        embedding_gain=8,
    ),
    "clamped": Described({"activation": Clamped(1.7, 0.8), "bias": True}),
    "mixtures": Described(
        {"mixture": {"count": 17, "chosen": 4, "normalise": False, "dtype": torch.bfloat16}},
        {"mixture": {"count": 2, "chosen": 2, "activation": Clamped(1.7, 0.8), "having": ["shared gate"]}},
    ),
    "all of a mixture": Described(
        {"mixture": {"count": 8, "chosen": 3, "having": ALL_OF_A_MIXTURE}, "norms": ALL_NORMS, "gain": 0.6}
    ),
    "convolutions": Described({"conv": (528, 3), "bias": True}, {}, {"conv": (64, 1)}, {"conv": (32, 4)}),
    "delta rules": Described(
        {"delta": (2, 32, 6, 80)}, {"delta": (2, 48, 4, 16, True)}, {"delta": (1, 16, 1, 128)}
    ),
}


def native(family, instructions, source=None, max_seq=256, rows=3, threads=2, **more):
    weights = PackedWeights(family, pack(family, source or Seeded(), "int8"), instructions)
    return NativeBackend(weights, max_seq, rows, threads, **more)


def read(backend, row, tokens, piece):
    """The logits after each piece."""
    feeds = [Feed(row, first, tokens[first : first + piece]) for first in range(0, len(tokens), piece)]
    return torch.stack([backend.forward([feed])[0] for feed in feeds])


def in_torch(family, weights):
    model, cache, tokens = family.load(weights), {}, torch.tensor(TOKENS)

    def attend(layer, q, k, v, window=None, scale=None, cap=None, sinks=None):
        k, v = (it.repeat_interleave(q.shape[1] // it.shape[1], 1) for it in cache.setdefault(layer, (k, v)))
        scores = capped(torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[2] ** -0.5), cap)
        seen = torch.ones(len(q), len(q), dtype=torch.bool).tril().triu(1 - (window or len(q)))
        scores = scores.masked_fill(~seen, -torch.inf).double().exp()
        shares = scores / (scores.sum(2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None]))
        return torch.einsum("hqk,khd->qhd", shares.float(), v)

    stack = model.stack.reaching(256, CPU)
    return model.logits(stack(model.embed(tokens), torch.arange(len(TOKENS)), attend, tokens=tokens))


def error(ours, theirs):
    return float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max())


@every_instruction_set
@pytest.mark.parametrize("family", DESCRIPTIONS.values(), ids=DESCRIPTIONS)
def test_logits_equal_those_of_the_parts_in_torch(family, instructions, rounded_weights):
    theirs = in_torch(family, rounded_weights(Seeded()))
    assert error(read(native(family, instructions), 0, TOKENS, 5), theirs[4::5]) < 2e-3


class LowGates(Seeded):
    """Only far below zero do the two GELUs differ by more than rounding does."""

    def read(self, name, *shape):
        return super().read(name, *shape) - 5 * name.endswith("gate_up.bias")


@every_instruction_set
def test_the_two_gelus_are_told_apart(instructions, rounded_weights):
    families = [Described({"activation": name, "bias": True, "gain": 0.3}) for name in ("gelu", "gelu_tanh")]
    theirs = [in_torch(it, rounded_weights(LowGates()))[4::5] for it in families]
    for family, expected in zip(families, theirs, strict=True):
        assert (
            error(read(native(family, instructions, LowGates()), 0, TOKENS, 5), expected) < error(*theirs) / 4
        )


@every_instruction_set
@pytest.mark.parametrize("kind", ["Q5_0", "Q8_0"])
def test_fused_matrices_in_blocks_run_with_every_part(kind, instructions):
    theirs = in_torch(EVERYTHING, Weights(Seeded(kind), CPU, torch.float32))
    assert error(read(native(EVERYTHING, instructions, Seeded(kind)), 0, TOKENS, 40), theirs[39::40]) < 0.05


@every_instruction_set
@pytest.mark.parametrize("kind", [None, "Q5_0"])
def test_no_bit_depends_on_the_pass_with_any_part(kind, instructions):
    start = partial(native, EVERYTHING, instructions, Seeded(kind))
    alone, backend = read(start(threads=1), 0, TOKENS, 1), start(threads=3)
    for piece in (2, 5, 40):
        backend.keep(1, 0)
        assert torch.equal(read(backend, 1, TOKENS, piece), alone[piece - 1 :: piece])
    backend.copy_prefix(1, 2, 190)
    feeds = [Feed(0, 0, TOKENS[:9]), Feed(2, 190, TOKENS[190:]), Feed(1, 199, TOKENS[199:])]
    assert torch.equal(torch.stack(backend.forward(feeds)), alone[[8, 199, 199]])


@every_instruction_set
@pytest.mark.parametrize("kind", ["MXFP4", "Q8_0"])
def test_experts_and_states_run_in_blocks(kind, instructions):
    theirs = in_torch(HYBRID, Weights(Seeded(kind), CPU, torch.float32))[4::5]
    ours = read(native(HYBRID, instructions, Seeded(kind)), 0, TOKENS, 5)
    # Inputs of eight bits send a token to another expert now and then.
    assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).quantile(0.7) < 0.05


@every_instruction_set
@pytest.mark.parametrize("kind", [None, "MXFP4"])
def test_no_bit_depends_on_the_pass_with_experts_and_states(kind, instructions):
    start = partial(native, HYBRID, instructions, Seeded(kind))
    alone, backend = read(start(threads=1), 0, TOKENS, 1), start(threads=3, longest_run=100)
    for piece in (2, 100, 40):
        backend.keep(1, 0)
        backend.mark(1, [160])
        assert torch.equal(read(backend, 1, TOKENS, piece), alone[piece - 1 :: piece])
    backend.copy_prefix(1, 2, 160)
    backend.copy_prefix(1, 0, 160)
    backend.keep(1, 0)
    feeds = [Feed(0, 160, TOKENS[160:161]), Feed(1, 0, TOKENS[:9], sample=False), Feed(2, 160, TOKENS[160:])]
    assert torch.equal(torch.stack(backend.forward(feeds)), alone[[160, 199]])


@pytest.mark.parametrize("right", range(3))
def test_a_state_goes_on_from_any_guess(right):
    alone, backend = read(native(HYBRID, "plain"), 0, TOKENS[:20], 1), native(HYBRID, "plain")
    read(backend, 0, TOKENS[:10], 10)
    guesses = [*TOKENS[11 : 11 + right], 0, 0][:2]
    checked = torch.stack(backend.forward([Feed(0, 10, TOKENS[10:11], guesses=guesses)]))
    assert torch.equal(checked[: right + 1], alone[10 : 11 + right])
    backend.keep(0, 11 + right)
    assert torch.equal(backend.forward([Feed(0, 11 + right, TOKENS[11 + right : 20])])[0], alone[19])


@every_instruction_set
def test_a_picture_has_its_axes_levels_and_sight_ahead(instructions, rounded_weights):
    turned = {"rotary": Rotary(NEAR, axes=torch.arange(12) % 3), "input_gate": "silu"}
    ahead = turned | {"sees_ahead": True}
    family = Described(
        ahead | {"window": 30}, turned, ahead, turned | {"shares": 1}, inputs={"stand_ins": {7: 0}}
    )
    generator = torch.Generator().manual_seed(0)
    embeds = torch.randn(150, 5, 64, generator=generator) / 4
    positions = torch.randint(20, (150, 3), generator=generator)
    picture = Feed(0, 9, [7] * 150, embeds=embeds, positions=positions, together=[range(9, 159)])
    passes = [[Feed(0, 0, TOKENS[:9])], [Feed(1, 0, TOKENS[:4]), picture], [Feed(0, 159, [3], shift=-139)]]
    model = family.load(rounded_weights(Seeded()))
    backends = (
        native(family, instructions, levels=5, longest_run=150),
        PortableBackend(model, family.shape, 256, 2, CPU, torch.float32, longest_run=150),
    )
    assert (
        error(*(torch.stack([it for feeds in passes for it in one.forward(feeds)]) for one in backends))
        < 2e-3
    )


def test_an_input_that_is_not_a_number_chooses_experts_and_shows():
    family = Described({"conv": (32, 2), "mixture": {"count": 9, "chosen": 3}})
    feeds = [Feed(0, 0, [0], embeds=torch.full((1, 64), torch.nan)), Feed(1, 0, [0])]
    spoilt, sound = native(family, "plain").forward(feeds)
    assert spoilt.isnan().all() and sound.isfinite().all()


def test_experts_of_different_types_are_refused():
    class Unlike(Seeded):
        def matrix(self, name, *shape):
            return Seeded("Q4_0" if name.startswith("0.1.") else "Q8_0").matrix(name, *shape)

    with pytest.raises(Unfit, match="different types"):
        pack(Described({"mixture": {"count": 3, "chosen": 1}}), Unlike(), "int8")


def test_a_page_that_a_window_needs_must_be_there():
    backend = native(Described({"window": 40}), "plain")
    read(backend, 0, TOKENS, 40)
    with pytest.raises(ValueError, match="out of range"):
        backend.forward([Feed(0, 50, [0])])


def test_a_cache_larger_than_any_memory_costs_only_what_is_used():
    family = Described(sized(64, 64, 512))
    short, long = (native(family, "plain", max_seq=length, rows=2) for length in (64, 2**22))
    assert torch.equal(read(short, 1, TOKENS[:2], 2), read(long, 1, TOKENS[:2], 2))


class LoudNorm(Norm):
    def __call__(self, x):
        return 2 * super().__call__(x)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"mlp": torch.nn.Identity()}, "layer 1's mlp is of the type Identity"),
        ({"after_mlp": LoudNorm(torch.ones(64), 1e-5)}, "layer 1's after_mlp is of the type LoudNorm"),
        ({"out": torch.nn.Linear(128, 64)}, "layer 1's out is of the type Linear"),
        ({"mlp_norm": Norm(torch.ones(1), 1e-5)}, "layer 1's mlp_norm has the shape"),
        (sized(1, 1, 528), "head size, 528"),
        (sized(2, 2, 40), "head size, 40"),
        (sized(2, 2, 32, intermediate=100), "intermediate size, 100"),
        ({"shares": 0, "window": 5}, "layer 1 shares no earlier layer's cache"),
        ({"rotary": Rotary(NEAR, axes=torch.arange(12))}, "layer 1's rotary has more than 4 axes"),
        ({"delta": (1, 24, 1, 16)}, "head size, 24"),
        ({"conv": (40, 3)}, "number of channels, 40"),
        ({"input_gate": "silu"}, "layer 1's input_gate's gate is 32 by 64"),
    ],
)
def test_a_part_without_a_kernel_is_named(options, named):
    with pytest.raises(Unfit, match=named):
        pack(Described({}, options), Seeded(), "int8")


@pytest.mark.parametrize(
    ("layer", "part", "change"),
    [
        *((1, "attention", {"heads": it}) for it in (0, 8, 2**30)),
        *((1, "attention", {"head_dim": it}) for it in (16, 1024)),
        *((1, "attention", it) for it in ({"kv_heads": 4}, {"window": -1}, {"rope": 1}, {"gated": False})),
        *((3, "attention", {"shares": it}) for it in (-2, -1, 0, 3)),
        *((1, "mlp", it) for it in ({"width": 2**30}, {"width": -96}, {"width": 0}, {"activation": 5})),
        *((0, "state", it) for it in ({"taps": 5}, {"key_heads": 1}, {"value_heads": 0}, {"key_dim": 16})),
        *((0, "mixture", it) for it in ({"experts": 10}, {"chosen": 10}, {"chosen": -1}, {"format": 1})),
        (0, "expert", {"width": 64}),
        (1, "input_gate", {"width": 64}),
    ],
    ids=str,
)
def test_the_c_step_refuses_a_plan_that_does_not_fit_its_weights(layer, part, change):
    packed = pack(HYBRID, Seeded(), "int8")
    plan = packed.plan.layers[layer]
    packed.plan.layers[layer] = plan._replace(**{part: getattr(plan, part)._replace(**change)})
    with pytest.raises(ValueError, match=r"not fit|not support"):
        NativeBackend(PackedWeights(HYBRID, packed, "plain"), 32, 1, 1)
