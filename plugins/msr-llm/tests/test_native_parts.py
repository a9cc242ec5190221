"""The native step on descriptions of our own, against the same parts called in torch."""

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
from msr_llm._model.family import Family, Transformer
from msr_llm._model.layers import GatedMlp, Layer, Norm, Rotary, Shape, capped
from msr_llm._model.stack import Stack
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
    """Each argument is one layer's options, and `whole` has the model's."""

    def __init__(self, *layers, **whole):
        self.shape, self.options, self.whole = attrs.evolve(SHAPE, layers=len(layers)), layers, whole

    def load(self, weights):
        layers = [self.described(weights, n, **options) for n, options in enumerate(self.options)]
        stack = Stack(self.shape, layers, Norm(weights.read("norm", 64), 0.1, 0.5), Rotary.plain(32, 1e4))
        head = weights.linear({"head": 100}, 64, bias=True)
        return Transformer(weights.embedding("table", 100, 64), stack, head, **self.whole)

    def described(
        self, weights, n, sizes=None, norms=(), offset=0, bias=False, activation="silu", loud=1, **more
    ):
        shape = attrs.evolve(self.shape, **sizes or {})

        def norm(name, gain=1):
            size = shape.head_dim if name in ("q_norm", "k_norm") else 64
            # Each has an epsilon of its own, large enough to show.
            return Norm(gain * weights.read(f"{n}.{name}.norm", size) - offset, 0.01 * len(name), offset)

        def linear(name, outputs, inputs):
            return weights.linear({f"{n}.{name}": outputs}, inputs, bias)

        inner = shape.intermediate
        parts = {
            "attention_norm": norm("attention_norm"),
            "qkv": linear("qkv", (shape.heads + 2 * shape.kv_heads) * shape.head_dim, 64),
            "q_norm": None,
            "k_norm": None,
            "out": linear("out", 64, shape.heads * shape.head_dim),
            "mlp_norm": norm("mlp_norm", loud),
            "mlp": GatedMlp(linear("gate_up", 2 * inner, 64), linear("down", 64, inner), activation),
        }
        return Layer(index=n, shape=shape, **parts | {name: norm(name) for name in norms} | more)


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
}


def native(family, instructions, source=None, max_seq=256, rows=3, threads=2):
    weights = PackedWeights(family, pack(family, source or Seeded(), "int8"), instructions)
    return NativeBackend(weights, max_seq, rows, threads)


def read(backend, row, tokens, piece):
    """The logits after each piece."""
    feeds = [Feed(row, first, tokens[first : first + piece]) for first in range(0, len(tokens), piece)]
    return torch.stack([backend.forward([feed])[0] for feed in feeds])


def attend(_, q, k, v, window=None, scale=None, cap=None):
    k, v = (it.repeat_interleave(q.shape[1] // it.shape[1], 1) for it in (k, v))
    scores = capped(torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[2] ** -0.5), cap)
    seen = torch.ones(len(q), len(q), dtype=torch.bool).tril().triu(1 - (window or len(q)))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(2), v)


def in_torch(family, weights):
    model = family.load(weights)
    stack = model.stack.reaching(256, CPU)
    return model.logits(stack(model.embed(torch.tensor(TOKENS)), torch.arange(len(TOKENS)), attend))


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
    ],
)
def test_a_part_without_a_kernel_is_named(options, named):
    with pytest.raises(Unfit, match=named):
        pack(Described({}, options), Seeded(), "int8")


@pytest.mark.parametrize(
    "change",
    [
        {"heads": 8},
        {"heads": 2**30},
        {"kv_heads": 3},
        {"head_dim": 16},
        {"head_dim": 1024},
        {"intermediate": 2**30},
        {"intermediate": -96},
        {"window": -1},
        {"rope": 1},
        {"activation": 3},
        {"after_mlp": True},
    ],
    ids=str,
)
def test_the_c_step_refuses_a_plan_that_does_not_fit_its_weights(change):
    family = Described({})
    packed = pack(family, Seeded(), "int8")
    plan = packed.plan._replace(layers=[packed.plan.layers[0]._replace(**change)])
    with pytest.raises(ValueError, match=r"not fit|not support"):
        NativeBackend(PackedWeights(family, packed._replace(plan=plan), "plain"), 32, 1, 1)
